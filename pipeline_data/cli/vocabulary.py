"""Between text and ids: UTF-8 bytes, or a tokenizer of the `tokenizers` library."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .. import _checks
from .console import CommandError, import_extra

_USUAL_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
_PIECE_BYTES = 2**17
_CONTEXT_BYTES = 2**10
_WORD_END = re.compile(rb"(?<=\S)\s")


class Piece(NamedTuple):
    """Text that is encoded at once. The first `context_tokens` belong to the piece before."""

    text: bytes
    context_tokens: int
    ends_document: bool


class Vocabulary(Protocol):
    size: int
    definition: str | None  # the content of a tokenizer.json

    def cut(self, piece: Piece) -> list[Piece]:
        """Short pieces with the tokens of a long one. More text may be added to the last."""

    def encode(self, texts: Sequence[bytes]) -> tuple[NDArray[Any], list[int]]:
        """The ids of all `texts`, end to end, and how many each has."""

    def decode(self, ids: list[int]) -> str: ...

    def choose_eot(self, token: str | None) -> int:
        """The id that ends documents. From now on, no text is encoded as a special token."""


def load_vocabulary(name: str) -> Vocabulary:
    return _Bytes() if name == "bytes" else _Learned(name)


@contextlib.contextmanager
def one_thread_a_call() -> Iterator[None]:
    """Keep the library's own thread pool out of it, so that --workers is what decides."""
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        yield
    finally:
        del os.environ["TOKENIZERS_PARALLELISM"]
        if before is not None:
            os.environ["TOKENIZERS_PARALLELISM"] = before


class _Bytes:
    size = 257
    definition: str | None = None

    def cut(self, piece: Piece) -> list[Piece]:
        return [piece] if piece.ends_document else [piece, Piece(b"", 0, False)]

    def encode(self, texts: Sequence[bytes]) -> tuple[NDArray[Any], list[int]]:
        return np.frombuffer(b"".join(texts), np.uint8), list(map(len, texts))

    def decode(self, ids: list[int]) -> str:
        eot = b"<|endoftext|>"
        return b"".join([bytes([i]) if i < 256 else eot for i in ids]).decode(errors="replace")

    def choose_eot(self, token: str | None) -> int:
        if token is not None:
            raise CommandError(
                "The `bytes` tokenizer ends documents with the id 256. "
                "Leave --eot-token out, or give a --tokenizer."
            )
        return 256


class _Learned:
    def __init__(self, name: str) -> None:
        self._name = name
        self._kind = import_extra("tokenizers", f"The tokenizer {name}").Tokenizer
        self._tokenizer = _load(self._kind, name)
        # Settings that were saved for a model's inputs would drop text or add tokens here.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.size: int = max(self._tokenizer.get_vocab().values(), default=0) + 1
        self.definition: str | None = self._tokenizer.to_str()
        self._encoder = self._tokenizer

    def cut(self, piece: Piece) -> list[Piece]:
        # The library needs over 100 bytes for each byte of a text, and gives a text one thread.
        text, context_tokens, ends_document = piece
        pieces, start, search_from = [], 0, _PIECE_BYTES
        while found := _WORD_END.search(text, search_from, len(text) - _CONTEXT_BYTES):
            end = found.start()
            search_from = end + _CONTEXT_BYTES
            context = text[end - _CONTEXT_BYTES : end].decode(errors="ignore")
            alone, joined = self._ids(
                [context, context + text[end:search_from].decode(errors="ignore")]
            )
            if joined[: len(alone)] == alone:  # else a token spans this place
                pieces.append(Piece(text[start:end], context_tokens, False))
                start, context_tokens = end - len(context.encode()), len(alone)
                search_from = end + _PIECE_BYTES
        return [*pieces, Piece(text[start:], context_tokens, ends_document)]

    def encode(self, texts: Sequence[bytes]) -> tuple[NDArray[Any], list[int]]:
        ids = self._ids([text.decode() for text in texts])
        lengths = list(map(len, ids))
        return np.fromiter(itertools.chain.from_iterable(ids), np.int64, sum(lengths)), lengths

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def choose_eot(self, token: str | None) -> int:
        added = self._tokenizer.get_added_tokens_decoder().values()
        special = [entry.content for entry in added if entry.special]
        usual = [name for name in _USUAL_ENDINGS if self._tokenizer.token_to_id(name) is not None]
        usual = [name for name in usual if name in special] or usual
        if token is None and len(usual) == 1:
            token = usual[0]
        if token is None or self._tokenizer.token_to_id(token) is None:
            fault = "has no obvious end-of-text token" if token is None else f"has no {token!r}"
            raise CommandError(
                f"The tokenizer {self._name} {fault}. Name one of its tokens with --eot-token. "
                f"Its special tokens are: {' '.join(special[:12]) or 'none'}"
                f"{' ...' * (len(special) > 12)}{_checks.nearest(token or '', special)}"
            )
        definition = json.loads(self._tokenizer.to_str())
        _hide_tokens(definition, {*special, token})
        definition["model"].pop("dropout", None)  # it is random
        self._encoder = self._kind.from_str(json.dumps(definition))
        self._encoder.encode_special_tokens = True
        return int(self._tokenizer.token_to_id(token))

    def _ids(self, texts: list[str]) -> list[list[int]]:
        try:
            encodings = self._encoder.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # the library raises nothing narrower
            raise CommandError(f"The tokenizer {self._name} fails on the text: {error}") from None
        return [encoding.ids for encoding in encodings]


def _load(kind: Any, name: str) -> Any:
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        path = os.path.join(path, "tokenizer.json")
    if os.path.exists(path) or path.endswith(".json"):
        with open(path, "rb") as file:
            data = file.read()
        load = functools.partial(kind.from_str, data.decode(json.detect_encoding(data), "replace"))
        fault = f"{path} is not a tokenizer.json of the `tokenizers` library"
    else:
        load = functools.partial(kind.from_pretrained, name)
        fault = f"{name} is no file, and Hugging Face gave no tokenizer.json for that name"
    try:
        return load()
    except Exception as error:  # the library raises nothing narrower
        raise CommandError(f"{fault}: {' '.join(str(error).split())}") from None


def _hide_tokens(definition: dict[str, Any], tokens: set[str]) -> None:
    """Give `tokens` spellings that no text has, and keep all ids.

    `encode_special_tokens` is not enough: a model such as T5's has "</s>" among its own pieces.
    Single characters and fallback bytes stay, because text could not be encoded without them.
    """
    model = definition["model"]
    names = {
        token: f"\U0010ffff{token}\U0010fffe"
        for token in tokens
        if not re.fullmatch(r"(?s).|<0x[0-9A-F]{2}>", token)
    }
    for entry in definition["added_tokens"]:
        entry["content"] = names.get(entry["content"], entry["content"])
    if isinstance(vocab := model["vocab"], dict):
        model["vocab"] = {names.get(token, token): number for token, number in vocab.items()}
    else:
        model["vocab"] = [(names.get(token, token), score) for token, score in vocab]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        prefix = model.get("continuing_subword_prefix") or ""
        model["merges"] = [
            (left, right)
            for left, right in model["merges"]
            if names.keys().isdisjoint((left, right, left + right.removeprefix(prefix)))
        ]
