"""Iteration and state, for samplers that can start at any position."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from .. import _checks, _states
from .._states import State
from ..errors import StateError

Indices = NDArray[np.int64]
EpochOrder = Callable[[int, int], Indices]

_BLOCK = 4096


class SeekableSampler(Sampler[int], ABC):
    """A rank's epochs, end to end, are one stream, and a state is a position in it."""

    def __init__(self, epoch_length: int, settings: State, first_epoch: int = 0) -> None:
        """`settings` decide the order. They leave out the rank, so one state serves all ranks."""
        self._epoch_length = epoch_length
        self._settings = settings
        self._first_epoch = first_epoch
        self._epoch: int | None = None
        self._loaded: State | None = None
        self._progress: State | None = None

    @abstractmethod
    def _positions(self, epoch: int) -> range:
        """The part of the stream that an iteration yields after `set_epoch(epoch)`."""

    @abstractmethod
    def _order(self, epoch: int) -> EpochOrder:
        """A function that gives this rank's indices from `start` to `stop` of that epoch."""

    @property
    def epoch(self) -> int:
        return self._first_epoch if self._epoch is None else self._epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = _checks.integer("epoch", epoch)
        if self._progress and self._progress["epoch"] != self._epoch:
            self._progress = None

    def __len__(self) -> int:
        return len(self._positions(self.epoch))

    def __iter__(self) -> Iterator[int]:
        # No generator: a loaded state is for this iterator, even if it is never advanced.
        progress = self._resumed(self._loaded) if self._loaded else self._start(self.epoch)
        self._loaded, self._progress = None, progress
        return self._indices(progress, self._positions(progress["epoch"]).stop)

    def state_dict(self) -> State:
        return dict(self._loaded or self._progress or self._start(self.epoch))

    def load_state_dict(self, state: State) -> None:
        """Make the next iteration go on from `state`, unless `set_epoch` names a later epoch."""
        cure = "Resume with the arguments that it was saved with."
        _states.check(self, state, self._start(0), same=tuple(self._settings), cure=cure)
        position = _states.count(state, "position")
        self._loaded = self._start(_states.count(state, "epoch")) | {"position": position}

    def _start(self, epoch: int) -> State:
        position = self._positions(epoch).start
        return {"version": 1, **self._settings, "epoch": epoch, "position": position}

    def _resumed(self, loaded: State) -> State:
        epoch = loaded["epoch"] if self._epoch is None else self._epoch
        positions = self._positions(epoch)
        if loaded["position"] > positions.stop:
            _states.continues(loaded["epoch"], epoch)  # names the likelier cause
            raise StateError(
                f"The loaded state is at sample {loaded['position']:,} of this rank, but this "
                f"iteration ends at {positions.stop:,}. Resume with the arguments that it was "
                "saved with."
            )
        return self._start(epoch) | {"position": max(loaded["position"], positions.start)}

    def _indices(self, progress: State, stop: int) -> Iterator[int]:
        while progress["position"] < stop:
            epoch, first = divmod(progress["position"], self._epoch_length)
            end = min(self._epoch_length, stop - epoch * self._epoch_length)
            order = self._order(epoch)
            for start in range(first, end, _BLOCK):
                for index in order(start, min(start + _BLOCK, end)).tolist():
                    progress["position"] += 1
                    yield index


def size_of(name: str, dataset: Any) -> int:
    if not hasattr(dataset, "__len__"):
        raise TypeError(f"{name} must have a length, but a {type(dataset).__name__} has none.")
    return len(dataset)
