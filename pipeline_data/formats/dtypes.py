"""The dtypes of token files, and how to tell that a headerless file is read with the wrong one."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _checks
from ..errors import TokenFileError

ID_LIMIT = 2**32  # every token id is below this

_LARGEST_LIKELY_ID = 2**24


class Suspicion(NamedTuple):
    """A sign that ids were read with the wrong dtype."""

    sign: str
    likely_dtype: str
    repeated_id: int | None = None  # if every other id is the same


def token_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """An integer dtype. A string must be a name, or a code with a byte order such as ">u2".

    "u8" is refused, because it means 8 bytes to NumPy and 8 bits to many people.
    """
    parsed = None
    if not isinstance(dtype, str):
        try:
            parsed = np.dtype(dtype)
        except (TypeError, ValueError):
            dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str):
        name = dtype.strip().lower()
        if re.fullmatch(r"u?int(8|16|32|64)|[<>|][ui][1248]", name):
            parsed = np.dtype(name)
    if parsed is None or parsed.kind not in "iu":
        raise TokenFileError(
            'dtype must be an integer type, such as "uint16" or "uint32", not '
            f"{_checks.shown(dtype)}."
        )
    return parsed


def suspect(ids: NDArray[Any]) -> Suspicion | None:
    """Whether `ids`, the start of a headerless file, look as if their dtype were wrong."""
    if sign := _sign_of_joined_ids(ids):
        if ids.astype(f"u{ids.itemsize}").byteswap().max() <= _LARGEST_LIKELY_ID:
            return Suspicion("its bytes are in the other order", ids.dtype.newbyteorder().str)
        return Suspicion(sign, likely_dtype(ids.tobytes(), ids.nbytes))
    if ids.itemsize < 8 and _are_halves(ids):
        repeated = int(ids[1]) if (ids[1::2] == ids[1]).all() else None
        sign = "every other id is 0 or close to it"
        return Suspicion(sign, wider_dtype(ids.dtype), repeated)
    return None


def likely_dtype(head: bytes, size_bytes: int) -> str:
    """The widest dtype in which the first ids of a file look real."""
    for name in ("int64", "uint32", "uint16"):
        item_bytes = np.dtype(name).itemsize
        ids = np.frombuffer(head, f"<u{item_bytes}", len(head) // item_bytes)
        if size_bytes % item_bytes == 0 and not _sign_of_joined_ids(ids):
            return name
    return "uint8"


def wider_dtype(dtype: np.dtype[Any]) -> str:
    return {1: "uint16", 2: "uint32"}.get(dtype.itemsize, "int64")


def _sign_of_joined_ids(ids: NDArray[Any]) -> str | None:
    """A dtype that is too wide joins neighbouring ids into one number."""
    values = ids.astype(np.uint64)
    if 2 * np.count_nonzero(values >= 2**16) <= len(values):
        return None
    if 2 * np.count_nonzero(values > _LARGEST_LIKELY_ID) > len(values):
        return "most ids are above 2**24"
    # Pairs from a vocabulary of characters or bytes stay below that.
    high, low = np.divmod(values, 2**16)
    if np.mean(low < 1024) > 0.9 and len(set(high)) > 3:
        return "each id looks like two small ones"
    return None


def _are_halves(ids: NDArray[Any]) -> bool:
    """A dtype that is too narrow splits each id into its low half and a high half near 0."""
    low, high = ids[::2], ids[1::2]
    if not len(high) or high.max() >= 16 or high.min() < 0:
        return False
    if len(ids) >= 256:
        return int(low.max()) > 16 * int(high.max())
    return len(set(low.tolist())) >= 12 and int(low.max()) >= 64  # few ids must show more
