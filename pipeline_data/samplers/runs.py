"""Long lists of indices that are held as a few runs."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from .seekable import Indices

Run = tuple[range, int]


class Runs:
    """A list of indices. A run is a range, and how many times in a row each of its indices comes.

    `Runs([(range(0, 2), 1), (range(7, 9), 2)])` is 0 1 7 7 8 8.
    """

    def __init__(self, runs: Iterable[Run]) -> None:
        self._runs = [(indices, times) for indices, times in runs if indices and times]
        bounds = [0, *itertools.accumulate(len(indices) * times for indices, times in self._runs)]
        self.size = bounds[-1]
        self._bounds = np.array(bounds, np.int64)
        self._firsts = np.array([indices.start for indices, _ in self._runs], np.int64)
        self._times = np.array([times for _, times in self._runs], np.int64)

    @classmethod
    def merged(cls, runs: Iterable[Run]) -> "Runs":
        """The indices of runs that may overlap, in rising order."""
        changes: Counter[int] = Counter()
        for indices, times in runs:
            changes[indices.start] += times
            changes[indices.stop] -= times
        edges = sorted(changes)
        pieces = itertools.starmap(range, itertools.pairwise(edges))
        depths = itertools.accumulate(changes[edge] for edge in edges)
        return cls(zip(pieces, depths, strict=False))

    def __getitem__(self, positions: Indices) -> Indices:
        run = np.searchsorted(self._bounds, positions, "right") - 1
        return self._firsts[run] + (positions - self._bounds[run]) // self._times[run]

    def around(self, start: int, count: int) -> Iterator[Run]:
        """`count` entries from `start` on, wrapping around. No index of this list may repeat."""
        laps, rest = divmod(count, self.size)
        start %= self.size
        for (indices, _), before in zip(self._runs, self._bounds.tolist(), strict=False):
            yield indices, laps
            for first in (start - before, start - before - self.size):
                yield indices[max(0, first) : max(0, first + rest)], 1
