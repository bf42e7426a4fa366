"""What the ids of a file stand for."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Protocol

from ..formats.manifest import TOKENIZER_NAME, Manifest
from ..formats.token_file import TokenFile
from ..formats.tokenizer import Tokenizer
from ..storage.paths import read_whole
from ..storage.store import Store
from .console import CommandError

BYTES_EOT, BYTES_EOT_ID = "<|endoftext|>", 256


class Vocabulary(Protocol):
    size: int
    special_tokens: Mapping[int, str]

    def decode(self, ids: list[int]) -> str: ...

    def spell(self, texts: list[str]) -> tuple[list[bytes], list[bytes]]:
        """The bytes of each id, and of each text as the tokens of a file would spell it."""


def load_vocabulary(name: str) -> Vocabulary:
    if name == "none":
        return _Numbers()
    return _Bytes() if name == "bytes" else LearnedVocabulary(Tokenizer(name))


class _Numbers:
    """For records of ids whose tokenizer is unknown."""

    def __init__(self) -> None:
        self.size = 2**31
        self.special_tokens: Mapping[int, str] = {}

    def decode(self, ids: list[int]) -> str:
        return "".join(f" {i}" for i in ids)

    def spell(self, texts: list[str]) -> tuple[list[bytes], list[bytes]]:
        raise CommandError("These ids came without a tokenizer. Give --tokenizer.")


class _Bytes:
    def __init__(self) -> None:
        self.size = BYTES_EOT_ID + 1
        self.special_tokens: Mapping[int, str] = {BYTES_EOT_ID: BYTES_EOT}

    def decode(self, ids: list[int]) -> str:
        eot = BYTES_EOT.encode()
        return b"".join([bytes([i]) if i < 256 else eot for i in ids]).decode(errors="replace")

    def spell(self, texts: list[str]) -> tuple[list[bytes], list[bytes]]:
        spellings = [*(bytes([i]) for i in range(256)), BYTES_EOT.encode()]
        return spellings, [text.encode() for text in texts]


class LearnedVocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.size = max(tokenizer.ids.values(), default=0) + 1
        self.special_tokens: Mapping[int, str] = {
            tokenizer.ids[token]: token for token in tokenizer.special_tokens
        }

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def spell(self, texts: list[str]) -> tuple[list[bytes], list[bytes]]:
        """The tokenizer may change a text's case or its spaces. Those at its edges are put back."""
        self.tokenizer.prepare((), allow_special=True)
        spellings, found = self.tokenizer.spellings(), []
        for text, ids in zip(texts, self.tokenizer.encode(texts), strict=True):
            core = b"".join(map(spellings.__getitem__, ids.tolist())).strip(b" ")
            if not any(spellings[i].strip() for i in ids if i != self.tokenizer.unknown_id):
                core = b""  # it would match whatever else the tokenizer does not know
            before, after = len(text) - len(text.lstrip(" ")), len(text) - len(text.rstrip(" "))
            found.append(core and b" " * before + core + b" " * after)
        return spellings, found


def vocabularies(given: str | None) -> Callable[[TokenFile], Vocabulary | None]:
    """A function from a token file to its vocabulary: the one given, or the one that wrote it."""
    manifest_of = functools.cache(Manifest.fetch)
    loaded = {given: load_vocabulary(given)} if given else {}

    @functools.cache
    def vocabulary_of(file: TokenFile) -> Vocabulary | None:
        if given:
            return loaded[given]
        store = file.array.store
        folder = os.path.dirname(path := store.real_path(os.fspath(file)))
        manifest = manifest_of(store, folder)
        if not manifest or path not in manifest.shard_paths(folder):
            return None
        if manifest.tokenizer not in loaded:
            loaded[manifest.tokenizer] = _vocabulary_in(store, folder, manifest)
        return loaded[manifest.tokenizer]

    return vocabulary_of


def _vocabulary_in(store: Store, folder: str, manifest: Manifest) -> Vocabulary:
    if manifest.tokenizer in ("bytes", "none"):
        return load_vocabulary(manifest.tokenizer)
    path = os.path.join(folder, TOKENIZER_NAME)
    return LearnedVocabulary(Tokenizer(path, read_whole(store, path).decode(errors="replace")))
