"""How `set_epoch` and a loaded state decide where an iteration starts.

The samplers and `SourceDataset` all follow this one rule. See docs/reference/other_loaders.md.
"""

from typing import Generic, Protocol, TypeVar

from .errors import StateError


class InEpoch(Protocol):
    @property
    def epoch(self) -> int | None:
        """None if `set_epoch` was never called."""


Place = TypeVar("Place", bound=InEpoch)


class Bookmark(Generic[Place]):
    """Keeps the place that a state was loaded with, and the place of the iteration in progress.

    What a place holds beside its epoch is up to the owner, whose iterator updates it.
    """

    def __init__(self) -> None:
        self.loaded: Place | None = None
        self._current: Place | None = None

    @property
    def place(self) -> Place | None:
        """What `state_dict` should save, or None for the start of the present epoch."""
        return self.loaded or self._current

    def set_epoch(self, epoch: int | None) -> None:
        if self._current and self._current.epoch != epoch:
            self._current = None

    def begin(self, given_epoch: int | None, epoch_start: Place) -> Place:
        """Where a new iteration starts. It uses up the loaded place.

        Call it in `__iter__` itself, not in a generator: torchdata makes iterators that it never
        advances, and the loaded place belongs to the first one made after loading.
        """
        loaded = self.loaded
        self._current = loaded if loaded and _resumes(loaded.epoch, given_epoch) else epoch_start
        self.loaded = None
        return self._current


def _resumes(saved_epoch: int | None, given_epoch: int | None) -> bool:
    if saved_epoch is None or given_epoch is None:
        return True
    if given_epoch < saved_epoch:
        raise StateError(
            f"The loaded state is from epoch {saved_epoch}, but set_epoch was given {given_epoch}, "
            f"which would repeat data. Resume with set_epoch({saved_epoch}), or with "
            f"set_epoch({saved_epoch + 1}) if the state was saved after that epoch's loop."
        )
    return given_epoch == saved_epoch
