"""Iteration and state, for samplers that can start at any position."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from .. import _accelerate, _checks, _states
from .._epochs import Bookmark
from .._states import State
from ..errors import StateError

Indices = NDArray[np.int64]
EpochOrder = Callable[[int, int], Indices]  # this rank's indices from `start` to `stop` of an epoch

_BLOCK = 4096


@dataclass(frozen=True)
class IndexStream:
    """A rank's epochs, end to end. A position counts this rank's samples over all epochs."""

    epoch_length: int
    order: Callable[[int], EpochOrder]  # of the given epoch
    positions: Callable[[int], range]  # that one iteration yields in the given epoch
    first_epoch: int = 0  # `set_epoch` never goes back before it
    has_epochs: bool = True  # if not, `set_epoch` has no effect


@dataclass
class _Place:
    epoch: int
    position: int


class SeekableSampler(Sampler[int]):
    """Yields a part of an `IndexStream`. Its state is a position in that stream.

    `settings` are what decides the order. They leave out the rank, so one state serves all ranks.
    """

    num_replicas: int

    def __init__(self, stream: IndexStream, settings: State) -> None:
        self._stream, self._settings = stream, settings
        self._given_epoch: int | None = None
        self._bookmark: Bookmark[_Place] = Bookmark()

    @property
    def epoch(self) -> int:
        return self._stream.first_epoch if self._given_epoch is None else self._given_epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next iteration yields."""
        epoch = _checks.integer("epoch", epoch)
        if self._stream.has_epochs:
            self._given_epoch = max(epoch, self._stream.first_epoch)
            self._bookmark.set_epoch(self._given_epoch)

    def __len__(self) -> int:
        return len(self._stream.positions(self.epoch))

    def __iter__(self) -> Iterator[int]:
        place = self._bookmark.begin(self._given_epoch, self._epoch_start())
        positions = self._stream.positions(place.epoch)
        if place.position > positions.stop:
            raise StateError(
                f"The loaded state is at sample {place.position:,} of this rank, but this "
                f"iteration ends at {positions.stop:,}. Resume with the arguments that it was "
                "saved with."
            )
        place.position = max(place.position, positions.start)
        return self._indices(place, positions.stop)

    def state_dict(self) -> State:
        place = self._bookmark.place or self._epoch_start()
        return {"version": 1, **self._settings, "epoch": place.epoch, "position": place.position}

    def load_state_dict(self, state: State) -> None:
        """Make the next iteration go on from `state`, unless `set_epoch` names a later epoch."""
        cure = "Resume with the arguments that it was saved with."
        _states.check(self, state, self.state_dict(), same=tuple(self._settings), cure=cure)
        epoch, position = _states.count(state, "epoch"), _states.count(state, "position")
        if self._stream.has_epochs and position:
            # A sampler with `num_samples` may have saved it, under the epoch in which it started.
            epoch = max(epoch, (position - 1) // max(1, self._stream.epoch_length))
        self._bookmark.loaded = _Place(epoch, position)

    def _epoch_start(self) -> _Place:
        return _Place(self.epoch, self._stream.positions(self.epoch).start)

    def _indices(self, place: _Place, stop: int) -> Iterator[int]:
        _accelerate.refuse_second_sharding(self, self.num_replicas)
        epoch_length = self._stream.epoch_length
        while place.position < stop:
            epoch, first = divmod(place.position, epoch_length)
            end = min(epoch_length, stop - epoch * epoch_length)
            order = self._stream.order(epoch)
            for start in range(first, end, _BLOCK):
                for index in order(start, min(start + _BLOCK, end)).tolist():
                    place.position += 1
                    yield index


def size_of(name: str, dataset: Any) -> int:
    if not hasattr(dataset, "__len__"):
        raise TypeError(f"{name} must have a length, but a {type(dataset).__name__} has none.")
    return len(dataset)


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
