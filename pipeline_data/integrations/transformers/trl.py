"""TRL takes only instances of `datasets.Dataset`."""

from collections.abc import Iterator
from typing import Any

import datasets

from .dataset import StreamDataset
from .inputs import Item


class DatasetForTRL(StreamDataset, datasets.Dataset):  # type: ignore[misc]
    """It has no Arrow table, so the methods that would change its rows fail."""

    # A model card and TRL's constructor ask for these.
    _info, _split, cache_files = datasets.DatasetInfo(), None, ()

    @property
    def column_names(self) -> list[str]:
        return list(self[0])

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"A StreamDataset has no {name}. It is no table that could be mapped, filtered or "
            "shuffled: its recipe decides the rows."
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        return f"<StreamDataset of {self.stream}>"
