"""Between text and ids: UTF-8 bytes, or a tokenizer of the `tokenizers` library."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .. import _checks
from .console import CommandError
from .hugging_face import Tokenizer

_USUAL_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
_BYTES_EOT = "<|endoftext|>"
_CHUNK_BYTES = 2**17
_CONTEXT_BYTES = 2**10
_WORD_END = re.compile(rb"(?<=\S)\s")


class Chunk(NamedTuple):
    """Text that is encoded at once. The first `context_tokens` belong to the chunk before."""

    text: bytes
    context_tokens: int
    ends_document: bool


class Vocabulary(Protocol):
    size: int
    definition: str | None  # the content of a tokenizer.json

    def cut(self, chunk: Chunk) -> list[Chunk]:
        """Cut a long chunk into short ones that give the same tokens. The last may be extended."""

    def encode(self, texts: Sequence[bytes]) -> list[NDArray[Any]]:
        """The ids of each text, all in one dtype."""

    def decode(self, ids: list[int]) -> str: ...

    def choose_eot(self, token: str | None) -> tuple[str, int]:
        """The token that ends documents, and its id. `encode` needs this call first."""

    def one_thread_a_call(self) -> AbstractContextManager[None]: ...


def load_vocabulary(name: str) -> Vocabulary:
    return _Bytes() if name == "bytes" else _Learned(name)


class _Bytes:
    size = 257
    definition: str | None = None

    def cut(self, chunk: Chunk) -> list[Chunk]:
        return [chunk] if chunk.ends_document else [chunk, Chunk(b"", 0, False)]

    def encode(self, texts: Sequence[bytes]) -> list[NDArray[Any]]:
        return [np.frombuffer(text, np.uint8).astype(np.uint16) for text in texts]

    def decode(self, ids: list[int]) -> str:
        eot = _BYTES_EOT.encode()
        return b"".join([bytes([i]) if i < 256 else eot for i in ids]).decode(errors="replace")

    def choose_eot(self, token: str | None) -> tuple[str, int]:
        if token is not None:
            raise CommandError(
                "The `bytes` tokenizer ends documents with the id 256. "
                "Leave --eot-token out, or give a --tokenizer."
            )
        return _BYTES_EOT, 256

    def one_thread_a_call(self) -> AbstractContextManager[None]:
        return nullcontext()


class _Learned:
    def __init__(self, name: str) -> None:
        self._tokenizer = Tokenizer(name)
        self.size = max(self._tokenizer.ids.values(), default=0) + 1
        self.definition: str | None = self._tokenizer.definition

    def cut(self, chunk: Chunk) -> list[Chunk]:
        # The library may need 100 bytes for each byte of a text, and gives a text one thread.
        text, context_tokens, ends_document = chunk
        chunks, start, search_from = [], 0, _CHUNK_BYTES
        while found := _WORD_END.search(text, search_from, len(text) - _CONTEXT_BYTES):
            end = found.start()
            search_from = end + _CONTEXT_BYTES
            context = text[end - _CONTEXT_BYTES : end].decode(errors="ignore")
            following = text[end:search_from].decode(errors="ignore")
            alone, joined = self._tokenizer.encode([context, context + following])
            if np.array_equal(alone, joined[: len(alone)]):  # else a token spans this place
                chunks.append(Chunk(text[start:end], context_tokens, False))
                start, context_tokens = end - len(context.encode()), len(alone)
                search_from = end + _CHUNK_BYTES
        return [*chunks, Chunk(text[start:], context_tokens, ends_document)]

    def encode(self, texts: Sequence[bytes]) -> list[NDArray[Any]]:
        return self._tokenizer.encode([text.decode() for text in texts])

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)

    def choose_eot(self, token: str | None) -> tuple[str, int]:
        ids, special = self._tokenizer.ids, self._tokenizer.special_tokens
        usual = [name for name in _USUAL_ENDINGS if name in ids]
        usual = [name for name in usual if name in special] or usual
        if token is None and len(usual) == 1:
            token = usual[0]
        if token is None or token not in ids:
            fault = "has no obvious end-of-text token" if token is None else f"has no {token!r}"
            raise CommandError(
                f"The tokenizer {self._tokenizer.name} {fault}. Name one of its tokens with "
                f"--eot-token. Its special tokens are: {' '.join(special[:12]) or 'none'}"
                f"{' ...' * (len(special) > 12)}{_checks.nearest(token or '', special)}"
            )
        self._tokenizer.hide({*special, token})
        return token, ids[token]

    def one_thread_a_call(self) -> AbstractContextManager[None]:
        return self._tokenizer.one_thread_a_call()
