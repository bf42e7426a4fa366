"""Lists of documents: a sequence of numbers, a `.npy`, or a text file with one number a line."""

import io
import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _checks
from ..errors import RecipeError, TokenFileError
from ..storage.paths import PathLike, absolute, read_whole, store_of

GivenList = PathLike | ArrayLike | Iterable[int]

_NPY_MAGIC = b"\x93NUMPY"
_MOST_ENTRIES_A_NUMBER = 16
_FORM = "A list has the numbers of documents, as `find --out` writes them: one on each line."


class DocumentList(Sequence[int]):
    """A list that was given as numbers. It is sorted, has each once, and never changes."""

    def __init__(self, numbers: NDArray[np.int64]) -> None:
        self.numbers = numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        return self.numbers[index].tolist()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DocumentList) and np.array_equal(self.numbers, other.numbers)

    def __hash__(self) -> int:
        return hash(self.numbers.tobytes())

    def __repr__(self) -> str:
        return f"<{len(self):,} documents>"


def checked_list(name: str, given: GivenList) -> str | DocumentList:
    """A file is not read yet."""
    if isinstance(given, DocumentList):
        return given
    if isinstance(given, str | os.PathLike):
        return absolute(given, error=RecipeError)
    if not isinstance(given, Iterable) or isinstance(given, bytes | Mapping):
        raise TypeError(f"{name} must be numbers or a file's path, not {_checks.shown(given)}.")
    is_array = hasattr(given, "__array__")
    return DocumentList(_sorted(name, np.asarray(given if is_array else list(given))))


def numbers_of(
    name: str, given: str | DocumentList, count: int, options: Mapping[str, Any] | None
) -> NDArray[np.int64]:
    """Sorted, and each once. `count` is the source's, and `options` are its `storage_options`."""
    if isinstance(given, str):
        name = f"{name}, {given},"
        numbers = _sorted(name, _read(name, given, options))
    else:
        numbers = given.numbers
    if len(numbers) and numbers[-1] >= count:
        raise RecipeError(
            f"{name} has the number {numbers[-1]:,}, but the source's documents are numbered from "
            f"0 to {count - 1:,}. Make the list again for these files, with `find --out`."
        )
    return numbers


def _read(name: str, path: str, options: Mapping[str, Any] | None) -> NDArray[Any]:
    try:
        data = read_whole(store_of(path, options), path)
    except TokenFileError as error:
        raise RecipeError(f"{name} cannot be read. {error}") from None
    try:
        if data.startswith(_NPY_MAGIC):
            return np.asarray(np.load(io.BytesIO(data), allow_pickle=False))
        if data[:1].isdigit() and not data.translate(None, b"0123456789\r\n"):
            return np.fromstring(data, np.int64, sep=" ")  # five times as fast as what follows
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        with warnings.catch_warnings(action="ignore"):  # of a file without a line
            # As floats, because `np.savetxt` and spreadsheets write whole numbers so.
            return np.loadtxt(io.StringIO(text.replace("\ufeff", "")), quotechar='"', ndmin=2)
    except (ValueError, EOFError) as error:
        cause = str(error).partition("; use `usecols`")[0].rstrip(".")
        raise RecipeError(f"{name} is no list of documents ({cause:.200}). {_FORM}") from None


def _sorted(name: str, values: NDArray[Any]) -> NDArray[np.int64]:
    if not values.size:
        return np.empty(0, np.int64)
    if values.dtype == bool:
        raise RecipeError(f"{name} has true and false. Give the numbers: np.flatnonzero(flags).")
    if values.shape[1:] not in ((), (1,)) or values.dtype.kind not in "iuf":
        found = "several columns" if values.dtype.kind in "iuf" else "things that are no numbers"
        raise RecipeError(f"{name} has {found}. {_FORM} `find --ids` turns ids into numbers.")
    values = values.reshape(-1)
    is_sound = (values >= 0) & (values < 2**53)
    if values.dtype.kind == "f":
        is_sound &= values == np.floor(values)
    if not is_sound.all():
        raise RecipeError(f"{name} has {values[~is_sound][0]:g}, which is no document. {_FORM}")
    numbers = values.astype(np.int64)
    largest = int(numbers.max())
    if values.dtype.kind == "f" and largest >= 2 ** (np.finfo(values.dtype).nmant + 1):
        raise RecipeError(
            f"{name} is {values.dtype.name}, which rounds numbers as large as its {largest:,}. "
            "Make the list again, of integers."
        )
    if len(numbers) > _MOST_ENTRIES_A_NUMBER * (largest + 1):
        raise RecipeError(
            f"{name} has {len(numbers):,} entries, and none above {largest:,}, like a flag or a "
            "score for each document. Give their numbers, each once: np.flatnonzero(flags)."
        )
    if (numbers[1:] > numbers[:-1]).all():
        return numbers
    numbers.sort()
    return np.compress(np.append(True, numbers[1:] != numbers[:-1]), numbers)
