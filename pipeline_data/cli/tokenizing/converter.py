"""What the three kinds of record (text, chats and ids) have in common."""

import abc
import json
import reprlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import _checks
from ..vocabulary import Vocabulary

Record = dict[str, Any]


class Part(NamedTuple):
    """A document before it is tokenized, or a part of one: a long text file comes in several."""

    data: bytes  # decides where shards end, and lets a later run recognize its input
    ends_document: bool = True
    payload: Any = None  # whatever else the converter needs to make the tokens


class Tokenized(NamedTuple):
    tokens: NDArray[Any]
    document_ends: NDArray[np.int64]
    loss_mask: NDArray[np.bool_] | None = None


class RecordError(Exception):
    """What is wrong with one record. The reader adds the file and the line."""


class Converter(abc.ABC):
    """Turns records into parts on the thread that reads, and parts into tokens on the workers."""

    kind: str  # as in --records
    keys: Collection[str]  # all that it may look at in a record
    description: str  # a sentence for the summary
    settings: dict[str, Any]  # by option, what a resumed run must repeat
    tokenizer_name: str
    vocabulary: Vocabulary
    eot_token_id: int | None = None  # what it adds after each document
    num_without_target = 0
    batch_bytes = 2**17  # of parts, for one call of `tokenize`
    cores_for_reading = 0  # by default, the workers get the others

    @abc.abstractmethod
    def check_keys(self, keys: Collection[str]) -> None:
        """Raise a `RecordError` if a record with these keys cannot be converted."""

    @abc.abstractmethod
    def part(self, record: Record) -> Part | None:
        """None for a record that is left out. A bad one raises a `RecordError`."""

    @abc.abstractmethod
    def tokenize(self, batch: list[Part]) -> Tokenized: ...

    def split(self, parts: Iterable[Part]) -> Iterator[Part]:
        """The parts as `tokenize` wants them."""
        return iter(parts)


def lacking(key: str, keys: Collection[str], cure: str) -> RecordError:
    has = _checks.listed([f"{name!r:.40}" for name in keys], ", ") or "none"
    return RecordError(
        f"the record has no key {key!r}. It has {has}. {cure}{_checks.nearest(key, keys)}"
    )


def shown(value: object) -> str:
    """A short form of any value, however long or deeply nested it is."""
    return json.dumps(value) if value is None or isinstance(value, bool) else reprlib.repr(value)


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise RecordError(
            f"the text holds {text[error.start]!a}, half of a surrogate pair, which is no "
            "character. Mend or remove the record."
        ) from None


def joined(ids: list[NDArray[Any]], masks: list[NDArray[np.bool_]] | None) -> Tokenized:
    """Whole documents as one batch."""
    ends = np.cumsum([len(document) for document in ids], dtype=np.int64)
    return Tokenized(np.concatenate(ids), ends, np.concatenate(masks) if masks else None)
