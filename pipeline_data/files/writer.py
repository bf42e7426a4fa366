"""Writes Megatron pairs and small files, so that each appears whole or not at all."""

import contextlib
import filecmp
import os
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import TokenFileError
from .formats import MEGATRON_DTYPES, MEGATRON_HEADER, MEGATRON_MAGIC

_MAX_DOCUMENT_TOKENS = 2**31 - 1  # the index stores lengths as int32
_INDEX_BLOCK = 2**16


def smallest_dtype(vocab_size: int) -> np.dtype[Any]:
    """Of those that Megatron-Core reads: it has no uint32."""
    codes = ("<u1", "<u2", "<i4", "<i8")
    return np.dtype(next(code for code in codes if vocab_size - 1 <= np.iinfo(code).max))


class MegatronWriter:
    """Writes `prefix.bin` and `prefix.idx` under hidden names, in constant memory.

    Each document is one sequence. Leaving the `with` block removes what was not published.
    """

    def __init__(self, prefix: Path, dtype: np.dtype[Any]) -> None:
        self.num_tokens = self.num_documents = 0
        self._dtype = dtype
        self._data_path, self._index_path = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        self._document_start = 0

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            for path in (self._data_path, self._index_path):
                stack.callback(_hidden(path).unlink, missing_ok=True)
            self._data = stack.enter_context(open(_hidden(self._data_path), "wb"))
            self._index = stack.enter_context(open(_hidden(self._index_path), "w+b"))
            self._index.seek(MEGATRON_HEADER.size)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add(self, tokens: NDArray[Any], document_ends: NDArray[np.int64]) -> None:
        """Append `tokens`. Those after the last of `document_ends` go on in the next call."""
        ends = self.num_tokens + document_ends
        lengths = np.diff(ends, prepend=self._document_start)
        if lengths.max(initial=0) > _MAX_DOCUMENT_TOKENS:
            raise TokenFileError(
                f"{self._data_path} would hold a document of {lengths.max():,} tokens, but a "
                f"Megatron index allows {_MAX_DOCUMENT_TOKENS:,}. Split it into several."
            )
        self._data.write(tokens.astype(self._dtype, casting="safe", copy=False).data)
        self._index.write(lengths.astype("<i4").data)
        self.num_tokens += len(tokens)
        self.num_documents += len(lengths)
        self._document_start += int(lengths.sum())

    def publish(self) -> None:
        """Give the pair its names. The index goes first: without it, tokens would pass for raw."""
        if self._document_start != self.num_tokens:
            raise ValueError(f"The last document of {self._data_path} has not ended.")
        self._finish_index()
        for file in (self._data, self._index):
            _sync(file)
        for path in (self._index_path, self._data_path):
            _publish(path, replace=False)

    def _finish_index(self) -> None:
        index, count, offset_bytes = self._index, self.num_documents, 0
        index.flush()
        for first in range(0, count, _INDEX_BLOCK):
            num_bytes = 4 * min(_INDEX_BLOCK, count - first)
            lengths = os.pread(index.fileno(), num_bytes, MEGATRON_HEADER.size + 4 * first)
            sizes = np.frombuffer(lengths, "<i4").astype(np.int64) * self._dtype.itemsize
            index.write((offset_bytes + np.cumsum(sizes) - sizes).astype("<i8").data)
            offset_bytes += int(sizes.sum())
        for first in range(0, count + 1, _INDEX_BLOCK):
            index.write(np.arange(first, min(first + _INDEX_BLOCK, count + 1), dtype="<i8").data)
        code = next(code for code, name in MEGATRON_DTYPES.items() if name == self._dtype.name)
        index.seek(0)
        index.write(MEGATRON_HEADER.pack(MEGATRON_MAGIC, 1, code, count, count + 1))


def write_text(path: Path, text: str, *, replace: bool = False) -> None:
    try:
        with open(_hidden(path), "wb") as file:
            file.write(text.encode())
            _sync(file)
        _publish(path, replace=replace)
    finally:
        _hidden(path).unlink(missing_ok=True)


def _hidden(path: Path) -> Path:
    """A name that folders and globs of token files pass over."""
    return path.with_name(f".{path.name}.partial")


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _publish(path: Path, *, replace: bool) -> None:
    if replace or not os.path.lexists(path):
        os.replace(_hidden(path), path)
    elif not (path.is_file() and filecmp.cmp(_hidden(path), path, shallow=False)):
        raise TokenFileError(
            f"{path} exists with other content, and is not overwritten. Move it away."
        )
