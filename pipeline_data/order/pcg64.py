"""NumPy 2's `permutation` and weighted `choice`, from the raw PCG64 stream that NumPy keeps."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native import kernels

MAX_TABLE_SIZE = 2**31

Draws = tuple[NDArray[np.int32], NDArray[np.int64]]


def permutation_table(seed: int, size: int) -> NDArray[np.int32]:
    """`default_rng(seed).permutation(size)`."""
    table = np.empty(size, np.int32)
    kernels.pcg64_permutation(_generator_words(seed), table)
    table.flags.writeable = False
    return table


class WeightedDraws:
    """`default_rng(seed).choice` with weights, and for each draw the earlier ones of its choice.

    The generator can jump to any draw, but the counts of earlier draws must be added up. So they
    are saved at the start of each block of draws, which takes at most half a byte a draw. Draws
    are asked for in groups of `group_size`, and a block is a whole number of groups.
    """

    def __init__(self, seed: int, weights: Sequence[float], group_size: int) -> None:
        shares = np.array(weights, np.float64)
        with np.errstate(over="ignore"):
            total = shares.sum()
        if not 0 < total < np.inf:
            raise ValueError(f"The sum of the weights must be finite and above 0, not {total}.")
        self._cumulative = np.cumsum(shares / total)
        self._cumulative /= self._cumulative[-1]
        self._words = _generator_words(seed)
        self._group_size = group_size
        self._block_groups = -(-max(4096, 16 * len(weights)) // group_size)
        self._counts = {0: np.zeros(len(weights), np.int64)}
        self._current: tuple[int, array[int], array[int]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_counts": {0: self._counts[0]}, "_current": None}

    def first(self, count: int) -> Draws:
        return self._draw(0, count, self._counts[0].copy())

    def group(self, number: int, part: slice) -> "tuple[array[int], array[int]]":
        """A part of the `group_size` draws from `number * group_size` on.

        The arrays are the standard library's, which are quicker to cut and to read from Python.
        """
        block, within = divmod(number, self._block_groups)
        current = self._current  # read once: another thread may replace it
        if current is None or current[0] != block:
            choices, earlier = (
                array("q", a.astype(np.int64).tobytes()) for a in self._block(block)
            )
            current = self._current = block, choices, earlier
        _, choices, earlier = current
        start = within * self._group_size
        part = slice(start + part.start, start + part.stop, part.step)
        return choices[part], earlier[part]

    def _block(self, wanted: int) -> Draws:
        size = self._block_groups * self._group_size
        for block in range(min(wanted, len(self._counts) - 1), wanted + 1):
            counts = self._counts[block].copy()
            draws = self._draw(block * size, size, counts)
            self._counts[block + 1] = counts
        return draws

    def _draw(self, first_draw: int, count: int, counts: NDArray[np.int64]) -> Draws:
        choices, earlier = np.empty(count, np.int32), np.empty(count, np.int64)
        kernels.pcg64_draws(self._words, self._cumulative, first_draw, counts, choices, earlier)
        return choices, earlier


def _generator_words(seed: int) -> NDArray[np.uint64]:
    state = np.random.PCG64(seed).state["state"]
    return np.array([*divmod(state["state"], 2**64), *divmod(state["inc"], 2**64)], np.uint64)
