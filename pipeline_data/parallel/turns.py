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


class Way(Enum):
    STEPS = auto()  # iter(loader)
    MICRO_BATCHES = auto()
    SERVING = auto()


@dataclass
class Turn:
    """One call of `iter`, `micro_batches` or `serve`."""

    way: Way
    per_step: PerStep = None
    repeats: bool = False
    number: int = 0
    iterator: "weakref.ref[Any] | None" = None

    @property
    def is_left(self) -> bool:
        """Whether the trainer has dropped or closed the iterator, as `break` does."""
        if self.iterator is None:
            return False
        iterator = self.iterator()
        if inspect.isgenerator(iterator):
            return inspect.getgeneratorstate(iterator) == inspect.GEN_CLOSED
        return iterator is None


class Turns:
    def __init__(self) -> None:
        self.latest = Turn(Way.STEPS)
        self._latest_advanced = self._latest_exclusive = 0

    def begin(self, turn: Turn) -> Turn:
        turn.number = self.latest.number + 1
        if turn.way is not Way.STEPS:
            self._latest_exclusive = turn.number
        self.latest = turn
        return turn

    def check(self, turn: Turn) -> None:
        """Call this whenever the iterator of `turn` is advanced."""
        if turn is not self.latest and turn.number <= self._latest_exclusive:
            raise StateError(
                "Another loop has started on this loader, so this iterator is over. Make one "
                "iterator and keep it. For virtual pipeline stages, integrations.megatron makes "
                "copies of it."
            )
        if turn.number < self._latest_advanced:
            warnings.warn(
                "Two iterators of one loader are in use, and they share its steps: each step goes "
                "to only one of them. For virtual pipeline stages, use integrations.megatron.",
                stacklevel=3,
            )
        self._latest_advanced = max(self._latest_advanced, turn.number)
