"""Uses the memory of batches again once nothing refers to it.

The C library gives such large blocks back to the system, and faulting them in again takes longer
than filling them.
"""

import weakref
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray


class BlockPool:
    """One thread takes blocks, and any thread may drop them.

    No code runs when a block is dropped, because Python swallows a Ctrl-C that arrives in a
    finalizer. Instead `take` looks which of the last `size` blocks are free.
    """

    def __init__(self, size: int, allocate: Callable[[int], NDArray[np.uint8]]) -> None:
        self._allocate = allocate
        self._lent: deque[tuple[NDArray[np.uint8], weakref.ref[_Loan]]] = deque(maxlen=size)

    def take(self, num_bytes: int) -> NDArray[np.uint8]:
        sizes = [0 if loan() else len(block) for block, loan in self._lent]
        free = [index for index, size in enumerate(sizes) if size == num_bytes]
        if free:
            memory, _ = self._lent[free[-1]]  # the latest, which is likeliest to be in the cache
            del self._lent[free[-1]]
        else:
            memory = self._allocate(num_bytes)
        loan = _Loan(memory)
        self._lent.append((memory, weakref.ref(loan)))
        return np.asarray(loan)


class _Loan:
    """Every array and tensor over the memory refers to this, so it is freed after the last one."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory = memory
        self.__array_interface__ = memory.__array_interface__
