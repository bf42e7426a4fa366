"""The public members that both loaders have."""

from contextlib import AbstractContextManager
from typing import Self

from .loop import Loop


class Loader:
    """It only shows a `Loop` to the user. Each subclass makes that loop, and drives it."""

    def __init__(self, loop: Loop) -> None:
        self.__loop = loop
        self.topology = loop.settings.topology
        self.ownership = loop.settings.ownership
        self.device = loop.settings.device
        self.prefetch = loop.settings.prefetch
        self.timeout = loop.settings.timeout

    @property
    def stats(self) -> dict[str, float]:
        """This rank's totals over the steps that the trainer has taken from this loader."""
        return self.__loop.stats

    def paused(self) -> AbstractContextManager[None]:
        """Within `with loader.paused():`, the background thread does no work on the device.

        Capture CUDA graphs in such a block. If you ask for a batch in it that is not ready yet,
        the thread works until it is, so take the batch before the capture begins.
        """
        return self.__loop.side_stream.paused()

    def close(self) -> None:
        """End the background thread and the connections. The state and the statistics stay."""
        self.__loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
