"""Which documents a split has of a source with `shuffle="documents"`. They are held in memory."""

import hashlib
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..errors import RecipeError
from ..order.permutation import Permutation
from ..order.schedule import FRACTION, share_of
from .document_lists import numbers_of

if TYPE_CHECKING:
    from .documents import Documents

MOST_DOCUMENTS = 2**27

Numbers = NDArray[np.int64]


class Selection:
    """Document `i` of it is the tokens from `bounds[i * stride]` up to `bounds[i * stride + 1]`.

    Tokens count through the source's files. If it has all documents they adjoin, and `stride` is 1.
    """

    def __init__(self, documents: "Documents", numbers: Numbers | None) -> None:
        """`numbers` are sorted. None is all of them."""
        self.count = documents.count if numbers is None else len(numbers)
        _check_count(documents, self.count)
        self.file_starts = documents.file_starts
        if numbers is None or self.count == documents.count:
            self.bounds, self.stride = documents.all_bounds(), 1
        else:
            self.bounds, self.stride = documents.bounds_of(numbers).reshape(-1), 2

    @cached_property
    def num_tokens(self) -> int:
        if self.stride == 1:
            return int(self.bounds[-1])
        return int((self.bounds[1::2] - self.bounds[::2]).sum())

    def indices_of(self, starts: Numbers) -> Numbers:
        """Of documents that start at those tokens and are not empty: -1 for one that it lacks."""
        places = np.searchsorted(self.bounds, starts, "right") - 1
        is_own = (places % self.stride == 0) & (places >= 0) & (places < len(self.bounds) - 1)
        return np.where(is_own, places // self.stride, -1)

    def ranges_in(self, place: int) -> Numbers:
        """[documents, 2]: where those of one file start and stop in it. Empty ones are left out."""
        start, stop = self.file_starts[place : place + 2]
        if self.stride == 1:
            return np.array([[0, stop - start]])
        ranges = self.bounds.reshape(-1, 2)
        ranges = ranges[slice(*np.searchsorted(ranges[:, 0], [start, stop]))]
        return ranges[ranges[:, 0] < ranges[:, 1]] - int(start)

    def fingerprint(self) -> dict[str, Any]:
        if self.stride == 1:
            return {}
        digest = hashlib.sha256(self.bounds.astype("<i8", copy=False).data).hexdigest()[:12]
        return {"selection": f"{self.count} #{digest}"}


def divide(
    documents: "Documents", held_out_tokens: int, num_later: int
) -> tuple[Selection, Selection, int]:
    """For training and for validation, and the tokens that were drawn to be held out.

    `select` may also name the `num_later` documents of `validation_paths`, which has no effect.
    """
    source, selected = documents.source, None
    if source.select is not None:
        name = f"select of source {source.name!r}"
        selected = numbers_of(
            name, source.select, documents.count + num_later, source.storage_options
        )
        selected = selected[: np.searchsorted(selected, documents.count)]
        if not len(selected):
            raise RecipeError(
                f"{name} has no document to train on. List some, or leave the source out."
            )
    drawn, num_tokens = np.empty(0, np.int64), 0
    if held_out_tokens:
        drawn, num_tokens = _draw(documents, held_out_tokens)
    if selected is None:
        validation, count = drawn, documents.count - len(drawn)
        training = _fraction_of(documents, count)
        if len(drawn):  # from places among the others to numbers
            training = np.arange(count) if training is None else training
            training += np.searchsorted(drawn - np.arange(len(drawn)), training, "right")
    else:
        is_drawn = np.isin(selected, drawn, assume_unique=True)
        training, validation = selected[~is_drawn], selected[is_drawn]
        if (places := _fraction_of(documents, len(training))) is not None:
            training = training[places]
    return Selection(documents, training), Selection(documents, validation), num_tokens


def _fraction_of(documents: "Documents", count: int) -> Numbers | None:
    """Which of so many are trained on, sorted. None is all of them."""
    _check_count(documents, wanted := share_of(count, documents.source.fraction))
    return None if wanted == count else np.sort(Permutation(count, FRACTION)[:wanted])


def _draw(documents: "Documents", num_tokens: int) -> tuple[Numbers, int]:
    """The first documents of one fixed order that have so many tokens, sorted, and their tokens."""
    order = Permutation(documents.count, ("held out",))
    count = 64 + 5 * num_tokens * documents.count // (4 * documents.num_tokens)
    while True:
        numbers = order[:count]
        by_number, lengths = np.argsort(numbers), np.empty(len(numbers), np.int64)
        lengths[by_number] = np.diff(documents.bounds_of(numbers[by_number]))[:, 0]
        totals = np.cumsum(lengths)
        if (last := int(np.searchsorted(totals, num_tokens))) < len(numbers):
            return np.sort(numbers[: last + 1]), int(totals[last])
        count *= 2


def _check_count(documents: "Documents", count: int) -> None:
    if count > MOST_DOCUMENTS:
        raise RecipeError(
            f"Source {documents.source.name!r} has {count:,} documents, but at most "
            f'{MOST_DOCUMENTS:,} can be shuffled. Use shuffle="rows", which has no limit, or '
            "divide its files among several sources."
        )
