"""What the three kinds of record (text, chats and ids) have in common."""

import abc
import json
import re
import reprlib
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import _checks
from ..vocabulary import Vocabulary
from .arguments import ALLOW_WORDS

Record = dict[str, Any]

# Columns that hold one half of a chat, which must not be trained on without the other.
QUESTION_KEYS = ("prompt", "instruction", "question", "query", "input")
ANSWER_KEYS = ("completion", "output", "response", "answer", "chosen")

_ANSWER = re.compile(r"output|answer|response|completion|solution|target|reply", re.IGNORECASE)
_REJECTED = re.compile(r"(\w+_)?rejected(_\w+)?", re.IGNORECASE)


class Part(NamedTuple):
    """A document before it is tokenized, or a part of one: a long text comes in several."""

    data: bytes  # decides where shards end, and lets a later run recognize its input
    payload: Any  # what the converter needs to make the tokens
    ends_document: bool = True


class Tokenized(NamedTuple):
    tokens: NDArray[Any]
    document_ends: NDArray[np.int64]
    loss_mask: NDArray[np.bool_] | None = None


class RecordError(Exception):
    """What is wrong with one record. The file and the line are added later.

    It may stand for a whole kind of record, so skipping it is possible but not advised.
    """

    skipped_by: str | None = "skip_bad_records"


class DamageError(RecordError):
    """The record is broken in itself, and little is lost by skipping it."""


class UnfitChatError(RecordError):
    """The record is sound, but the chat template cannot carry it."""

    skipped_by = "skip_unfit_chats"


class WrongInputError(RecordError):
    """The file as a whole would be misread."""

    skipped_by = None


class Converter(abc.ABC):
    """Turns records into parts, and parts into tokens. Each worker has a copy."""

    kind: str  # as in --records
    description: str  # a sentence for the summary
    left_out = "without a target"  # what is said of records that give no document
    settings: dict[str, Any]  # by option, what a resumed run must repeat
    tokenizer_name: str
    vocabulary: Vocabulary
    eot_token_id: int | None = None  # what it adds after each document
    chunk_bytes = 2**17  # of input, that a worker gets at a time

    @abc.abstractmethod
    def wants(self, key: str, is_list: bool) -> bool:
        """Whether it may look at this column of a table."""

    @abc.abstractmethod
    def check_keys(self, keys: Collection[str]) -> None:
        """Raise a `RecordError` if a record with these keys cannot be converted."""

    @abc.abstractmethod
    def parts(self, record: Record) -> list[Part]:
        """Empty for a record that is left out. A bad one raises a `RecordError`."""

    @abc.abstractmethod
    def tokenize(self, batch: list[Part]) -> Tokenized: ...


def way_round(word: str, condition: str) -> str:
    assert word in ALLOW_WORDS
    return f"{condition}, give --allow {word}."


def lacking(key: str, keys: Collection[str], cure: str) -> RecordError:
    """`cure` names the option for another key. It is not given where that would read only half."""
    if rejected := next(filter(is_rejected, keys), None):
        return preferences(rejected)
    has = _checks.listed([f"{name!r:.40}" for name in keys], ", ") or "none"
    if any(map(_ANSWER.search, keys)):
        cure = "For questions and answers, name both with --prompt-key and --completion-key."
    return RecordError(
        f"the record has no key {key!r}. It has {has}. {cure}{_checks.nearest(key, keys)}"
    )


def is_rejected(key: str) -> bool:
    return bool(_REJECTED.fullmatch(key))


def preferences(key: str) -> WrongInputError:
    return WrongInputError(
        f"the records are preferences, as {key!r} shows, and hold answers that a model must not "
        "learn. To fine-tune on the good ones, write each with its question as 'messages', "
        "without the other keys."
    )


def parsed(value: Any) -> Any:
    """Tables often hold a value of varying shape as a string of JSON."""
    try:
        is_json = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
        return json.loads(value) if is_json else value
    except ValueError:
        return value


def shown(value: object) -> str:
    """A short form of any value, however long or deeply nested it is."""
    return json.dumps(value) if value is None or isinstance(value, bool) else reprlib.repr(value)


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise DamageError(
            f"the text holds {text[error.start]!a}, half of a surrogate pair, which is no "
            "character. Mend or remove the record."
        ) from None


def joined(ids: list[NDArray[Any]], masks: list[NDArray[np.bool_]] | None) -> Tokenized:
    """Whole documents as one batch."""
    ends = np.cumsum([len(document) for document in ids], dtype=np.int64)
    return Tokenized(np.concatenate(ids), ends, np.concatenate(masks) if masks else None)
