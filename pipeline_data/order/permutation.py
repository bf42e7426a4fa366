"""A shuffle that is computed, not stored."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from .. import _checks
from .._native import kernels

Key = int | tuple[int | str, ...]

_ITERATION_BLOCK = 4096


def hash_key(key: Key) -> int:
    """The 64 bits that stand for `key`. The key `7` is the key `(7,)`."""
    hashed = 0
    for part in key if isinstance(key, tuple) else (key,):
        hashed = kernels.extend_key(hashed, _word_of(part))
    return hashed


def _word_of(part: int | str) -> int:
    if isinstance(part, str):
        text = "s" + part  # an f-string would give the name of an enum's member, not its value
    else:
        number = _checks.integer("a part of a key that is no string", part, None)
        if 0 <= number < 2**64:
            return number
        text = f"i{number}"
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], "little")


class Permutation:
    """A shuffle of `range(n)` that depends on `key` alone and takes no memory per item.

    `p[i]` is an int. `p[indices]` and `p[start:stop:step]` are int64 arrays. An index is from 0
    to `n - 1`; a negative one is an `IndexError`.

    Args:
        n: The number of items, below 2**63.
        key: An integer, or a tuple of integers and strings.

    Example:
        >>> shuffle = Permutation(10**12, key=(7, "epoch", 0))
        >>> shuffle[5] == int(shuffle[0:8][5])
        True
    """

    def __init__(self, n: int, key: Key) -> None:
        self.n = _checks.integer("n", n, 0, _checks.INT64_MAX)
        self.key = key
        self._hashed_key = hash_key(key)

    def __len__(self) -> int:
        return self.n

    def __repr__(self) -> str:
        return f"Permutation({self.n}, {self.key!r})"

    def __iter__(self) -> Iterator[int]:
        for start in range(0, self.n, _ITERATION_BLOCK):
            yield from self[start : start + _ITERATION_BLOCK].tolist()

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | NDArray[Any]) -> NDArray[np.int64]: ...
    def __getitem__(self, index: Any) -> int | NDArray[np.int64]:
        if isinstance(index, slice):
            entries = as_array(range(self.n)[index])
        elif isinstance(index, int | np.integer):
            return int(self[[_checks.index("index", index, self.n, error=IndexError)]][0])
        else:
            entries = integer_array("indices", index)
        kernels.permute(self.n, self._hashed_key, entries.reshape(-1))
        return entries


def as_array(numbers: range) -> NDArray[np.int64]:
    """Like `np.arange`, which computes its length in floating point and so fails on huge steps."""
    if len(numbers) < 2:  # its step, or its stop, need not fit in 64 bits
        return np.array(list(numbers), np.int64)
    if numbers.step == 1:
        return np.arange(numbers.start, numbers.stop, dtype=np.int64)
    return numbers.start + numbers.step * np.arange(len(numbers), dtype=np.int64)


def integer_array(name: str, values: Any) -> NDArray[np.int64]:
    """A fresh int64 copy of `values`. Floats and bools are refused, not truncated."""
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers of at most 64 bits, not {array.dtype}.")
    if array.size and array.dtype.kind == "u" and int(array.max()) > _checks.INT64_MAX:
        raise IndexError(f"{name} must be below 2**63, not {array.max()}.")
    return array.astype(np.int64, order="C")
