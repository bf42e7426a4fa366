"""Uses the memory of batches again once nothing refers to it.

The C library gives such large blocks back to the system, and faulting them in again takes longer
than filling them.
"""

import weakref
from collections import deque

import numpy as np
from numpy.typing import NDArray

_MOST_SPARE_BLOCKS = 4


class BlockPool:
    """One thread takes blocks, and any thread may drop them."""

    def __init__(self) -> None:
        self._spare: deque[NDArray[np.uint8]] = deque(maxlen=_MOST_SPARE_BLOCKS)

    def take(self, num_bytes: int) -> NDArray[np.uint8]:
        memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) != num_bytes:
            memory = np.empty(num_bytes, np.uint8)
        return np.asarray(_Loan(memory, self._spare))


class _Loan:
    """Every array and tensor over the memory refers to this, so it is freed after the last one."""

    def __init__(self, memory: NDArray[np.uint8], spare: deque[NDArray[np.uint8]]) -> None:
        self._memory, self._spare = memory, weakref.ref(spare)
        self.__array_interface__ = memory.__array_interface__

    def __del__(self) -> None:
        if (spare := self._spare()) is not None:
            spare.append(self._memory)
