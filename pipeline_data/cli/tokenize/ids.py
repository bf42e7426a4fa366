"""Records that are already token ids, with or without a loss mask."""

import argparse
import array
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from ...batch.fields import IGNORED_TARGET
from ...tokens.writer import smallest_dtype
from ..vocabulary import load_vocabulary
from .converter import (
    Converter,
    Part,
    Record,
    RecordError,
    Tokenized,
    WrongInputError,
    joined,
    lacking,
    parsed,
    shown,
    way_round,
)

MASK_KEYS = ("labels", "assistant_masks", "completion_mask")
IDS_KEYS = ("attention_mask", "position_ids", "seq_lengths", *MASK_KEYS)
# Some of these are shifted by the programs that write them, and some are not.
_OTHER_MASK_KEYS = ("loss_mask", "loss_masks", "label_mask", "labels_mask", "loss_weights")
_KEYS_OF_TOKENIZERS = ("special_tokens_mask", "token_type_ids", "word_ids")  # they bear on no loss


class IdsConverter(Converter):
    """A part's payload is its ids and its mask."""

    kind = "ids"
    description = "The ids are as they were given."

    def __init__(self, arguments: argparse.Namespace, first_record: Record) -> None:
        self._key = arguments.text_key or "input_ids"
        self._keys = {self._key, *IDS_KEYS}
        self._may_drop_keys = "dropped_keys" in arguments.allow
        self.settings = {"--records": self.kind}
        self.tokenizer_name = arguments.tokenizer or "none"
        self.vocabulary = load_vocabulary(self.tokenizer_name)
        self._dtype = smallest_dtype(self.vocabulary.size)
        self._has_masks = has_mask(first_record)

    def wants(self, key: str, is_list: bool) -> bool:
        return is_list or key in self._keys

    def check_keys(self, keys: Collection[str]) -> None:
        if self._key not in keys:
            raise lacking(self._key, keys, "Name that of the ids with --records ids --text-key.")
        others = [key for key in _OTHER_MASK_KEYS if key in keys]
        if others and not any(key in keys for key in MASK_KEYS):
            raise WrongInputError(
                f"it has {others[0]!r}, which would not be applied. If that has a 1 for each token "
                "to learn, and is not shifted, rename it to 'completion_mask'. If it is shifted, "
                "undo that first."
            )

    def parts(self, record: Record) -> list[Part]:
        self.check_keys(record)
        record = {key: None if value == "" else parsed(value) for key, value in record.items()}
        ids = _integers(record, self._key)
        mask, is_token = _loss_mask(record, ids), np.ones(len(ids), bool)
        if not self._may_drop_keys:
            self._refuse_other_columns(record, mask, len(ids))
        if record.get("attention_mask") is not None:
            is_token = _flags(record, "attention_mask", len(ids))
            ids, mask = ids[is_token], None if mask is None else mask[is_token]
        _refuse_packed(record, is_token)
        if not len(ids):
            return []
        if ids.min() < 0 or ids.max() >= self.vocabulary.size:
            raise RecordError(
                f"it has the id {ids.min() if ids.min() < 0 else ids.max():,}, but ids must be "
                f"from 0 to {self.vocabulary.size - 1:,}. Check the record, and --tokenizer."
            )
        if self._has_masks != (mask is not None):
            raise WrongInputError(
                f"it has {'no' if self._has_masks else 'a'} loss mask, unlike the first record. "
                f"Give all records one of {', '.join(MASK_KEYS)}, or none."
            )
        if mask is not None and not mask[1:].any():  # nothing predicts a document's first token
            return []
        ids = ids.astype(self._dtype)
        data = len(ids).to_bytes(4, "little") + bytes(ids) + (b"" if mask is None else bytes(mask))
        return [Part(data, (ids, mask))]

    def tokenize(self, batch: list[Part]) -> Tokenized:
        ids, masks = zip(*(part.payload for part in batch), strict=True)
        return joined(list(ids), list(masks) if self._has_masks else None)

    def _refuse_other_columns(
        self, record: Record, mask: NDArray[np.bool_] | None, length: int
    ) -> None:
        """Those with a number for each token, or for each target, that say more than the mask."""
        for key, values in record.items():
            if key in self._keys or key in _KEYS_OF_TOKENIZERS or not isinstance(values, list):
                continue
            if not values or len(values) not in (length, length - 1):
                continue
            is_numbers = all(isinstance(value, int | float) for value in values)
            if is_numbers and not np.array_equal(values, np.ones(length) if mask is None else mask):
                raise WrongInputError(
                    f"it has {key!r}, with a number for each token, which would be dropped. A "
                    "target has loss or has none, and cannot be weighted. If it says which have "
                    "none, put -100 into 'labels' there. "
                    + way_round("dropped_keys", "If it is not meant for training")
                )


def has_mask(record: Record) -> bool:
    return any(record.get(key) not in (None, "") for key in MASK_KEYS)


def _refuse_packed(record: Record, is_token: NDArray[np.bool_]) -> None:
    """A record is one document, so documents that are packed in it would attend to each other."""
    lengths = record.get("seq_lengths")
    is_packed = isinstance(lengths, list) and len(lengths) > 1
    if record.get("position_ids") is not None:
        positions = _integers(record, "position_ids", len(is_token))[is_token]
        is_packed |= bool((np.diff(positions) < 0).any())
    if is_packed:
        raise RecordError(
            "it holds several documents, as its seq_lengths or position_ids show. Give the records "
            "as they were before packing: the loader packs them."
        )


def _loss_mask(record: Record, ids: NDArray[np.int64]) -> NDArray[np.bool_] | None:
    """With several masks, a token is a target if all of them say so."""
    masks = [
        _labelled(record, ids) if key == "labels" else _flags(record, key, len(ids))
        for key in MASK_KEYS
        if record.get(key) is not None
    ]
    return np.logical_and.reduce(masks) if masks else None


def _labelled(record: Record, ids: NDArray[np.int64]) -> NDArray[np.bool_]:
    labels = _integers(record, "labels", len(ids))
    mask: NDArray[np.bool_] = labels != IGNORED_TARGET
    if len(wrong := np.flatnonzero(mask & (labels != ids))):
        at = wrong[0]
        raise RecordError(
            f"label {at} is {labels[at]}, but the id there is {ids[at]}. Each label must be its "
            "token's id or -100. If the labels are shifted, undo that: the loader shifts them."
        )
    return mask


def _flags(record: Record, key: str, length: int) -> NDArray[np.bool_]:
    values = _integers(record, key, length)
    if len(wrong := values[(values != 0) & (values != 1)]):
        raise RecordError(f"{key!r} holds {wrong[0]}, but may hold only 0 and 1. Mend the record.")
    return values.astype(bool)


def _integers(record: Record, key: str, length: int | None = None) -> NDArray[np.int64]:
    values = record[key]
    try:
        # Unlike NumPy, `array` refuses strings and nested lists. Floats, because masks often are.
        numbers = np.frombuffer(array.array("d", values)) if isinstance(values, list) else None
    except (TypeError, OverflowError):
        numbers = None
    if numbers is None or not ((np.abs(numbers) < 2**53) & (numbers == np.floor(numbers))).all():
        raise RecordError(
            f"{key!r} is {shown(values):.60}, not a list of integers. Mend or remove it."
        )
    if length is not None and len(numbers) != length:
        raise RecordError(
            f"{key!r} has {len(numbers):,} values for {length:,} ids. Mend or remove it."
        )
    return numbers.astype(np.int64)
