"""Compares the document ends in a file's index with those that its delimiters give."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..formats.document_ends import Delimiters, DocumentEnds
from .console import counted


class Agreement:
    """It is given blocks of tokens. Of several `readings` of the delimiters, the best counts."""

    def __init__(self, ends: DocumentEnds, readings: list[Delimiters]) -> None:
        self._ends, self._readings = ends, readings
        self._num_documents = 1
        self._unmarked = [0] * len(readings)  # ends without a delimiter
        self._unlisted = [0] * len(readings)  # delimiters without an end
        self._first_unmarked: dict[int, int] = {}
        self._first_id = self._last_id = -1

    def add(self, ids: NDArray[Any], offset: int) -> None:
        """`ids` has one token more than its block, unless the file ends with it."""
        self._first_id, self._last_id = self._first_id if offset else int(ids[0]), int(ids[-1])
        listed = np.unique(self._ends.between(offset, offset + len(ids)))
        self._num_documents += len(listed)
        for number, delimiters in enumerate(self._readings):
            marked = offset + delimiters.ends_in(ids)
            unmarked = np.setdiff1d(listed, marked, assume_unique=True)
            self._unmarked[number] += len(unmarked)
            self._unlisted[number] += len(marked) - (len(listed) - len(unmarked))
            if len(unmarked):
                self._first_unmarked.setdefault(number, int(unmarked[0]))

    def joined_documents(self, where: str) -> str | None:
        """Words on the documents that run into the next one, if there are any."""
        if not (count := self._unmarked[self._best]):
            return None
        # Only ends between two documents are compared. One more delimiter may be at an edge.
        eot, bos = self._readings[self._best]
        has_outer = self._first_id == bos if eot is None else self._last_id == eot
        num_delimiters = self._num_documents - 1 - count + has_outer
        return (
            f"has {counted(self._num_documents, 'document')} in {where} by {self._ends.origin}, "
            f"but {counted(num_delimiters, 'delimiter')} at their ends. The first "
            f"without one ends at offset {self._first_unmarked[self._best]:,}."
        )

    def inner_delimiters(self, where: str) -> str | None:
        if not (count := self._unlisted[self._best]):
            return None
        delimiters = counted(count, "delimiter")
        return f"has {delimiters} in {where} at which {self._ends.origin} ends no document."

    @property
    def _best(self) -> int:
        return int(np.argmin(np.add(self._unmarked, self._unlisted)))
