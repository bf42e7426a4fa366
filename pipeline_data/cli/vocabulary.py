"""What ids stand for: UTF-8 bytes, or the tokens of a tokenizer of the `tokenizers` library."""

from collections.abc import Mapping
from typing import Protocol

from .hugging_face import Tokenizer

BYTES_EOT, BYTES_EOT_ID = "<|endoftext|>", 256


class Vocabulary(Protocol):
    size: int
    special_tokens: Mapping[int, str]

    def decode(self, ids: list[int]) -> str: ...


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


class _Bytes:
    def __init__(self) -> None:
        self.size = BYTES_EOT_ID + 1
        self.special_tokens: Mapping[int, str] = {BYTES_EOT_ID: BYTES_EOT}

    def decode(self, ids: list[int]) -> str:
        eot = BYTES_EOT.encode()
        return b"".join([bytes([i]) if i < 256 else eot for i in ids]).decode(errors="replace")


class LearnedVocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.size = max(tokenizer.ids.values(), default=0) + 1
        self.special_tokens: Mapping[int, str] = {
            tokenizer.ids[token]: token for token in tokenizer.special_tokens
        }

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)
