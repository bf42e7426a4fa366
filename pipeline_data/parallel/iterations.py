"""How the trainer takes a loader's steps: whole, a micro-batch at a time, or not at all."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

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
    has_been_asked: bool = False  # for a micro-batch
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
