"""Which of a loader's iterators may take its steps. They all draw on the same ones."""

import inspect
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ..errors import StateError

PerStep = int | Callable[[], int] | None


class Mode(Enum):
    STEPS = auto()  # iter(loader)
    MICRO_BATCHES = auto()
    SERVING = auto()


@dataclass
class Iteration:
    """One call of `iter`, `micro_batches` or `serve`."""

    mode: Mode
    per_step: PerStep = None
    repeats: bool = False
    number: int = 0
    iterator: "weakref.ref[Any] | None" = None

    @property
    def is_abandoned(self) -> bool:
        """Whether the trainer has dropped or closed the iterator, as `break` does."""
        if self.iterator is None:
            return False
        iterator = self.iterator()
        if inspect.isgenerator(iterator):
            return inspect.getgeneratorstate(iterator) == inspect.GEN_CLOSED
        return iterator is None


class Iterations:
    def __init__(self) -> None:
        self.latest = Iteration(Mode.STEPS)
        self._latest_advanced = self._latest_exclusive = 0

    def begin(self, iteration: Iteration) -> Iteration:
        iteration.number = self.latest.number + 1
        if iteration.mode is not Mode.STEPS:
            self._latest_exclusive = iteration.number
        self.latest = iteration
        return iteration

    def check(self, iteration: Iteration) -> None:
        """Call this whenever the iterator of `iteration` is advanced."""
        if iteration is not self.latest and iteration.number <= self._latest_exclusive:
            raise StateError(
                "Another loop has started on this loader, so this iterator is over. Make one "
                "iterator and keep it. For virtual pipeline stages, integrations.megatron makes "
                "copies of it."
            )
        if iteration.number < self._latest_advanced:
            warnings.warn(
                "Two iterators of one loader are in use, and they share its steps: each step goes "
                "to only one of them. For virtual pipeline stages, use integrations.megatron.",
                stacklevel=3,
            )
        self._latest_advanced = max(self._latest_advanced, iteration.number)
