"""Writes Megatron pairs."""

import contextlib
import os
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import TokenFileError
from ..formats import megatron
from ..storage import atomic

_MAX_DOCUMENT_TOKENS = 2**31 - 1  # the index stores lengths as int32
_INDEX_BLOCK = 2**16


def smallest_dtype(vocab_size: int) -> np.dtype[Any]:
    """The smallest dtype for this vocabulary that Megatron-Core reads. It reads no uint32."""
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
                stack.callback(atomic.hidden(path).unlink, missing_ok=True)
            self._data = stack.enter_context(open(atomic.hidden(self._data_path), "wb"))
            self._index = stack.enter_context(open(atomic.hidden(self._index_path), "w+b"))
            self._index.seek(megatron.HEADER.size)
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
            atomic.sync(file)
        for path in (self._index_path, self._data_path):
            atomic.publish(path)

    def _finish_index(self) -> None:
        index, count, offset_bytes = self._index, self.num_documents, 0
        index.flush()
        for first in range(0, count, _INDEX_BLOCK):
            num_bytes = 4 * min(_INDEX_BLOCK, count - first)
            lengths = os.pread(index.fileno(), num_bytes, megatron.HEADER.size + 4 * first)
            sizes = np.frombuffer(lengths, "<i4").astype(np.int64) * self._dtype.itemsize
            index.write((offset_bytes + np.cumsum(sizes) - sizes).astype("<i8").data)
            offset_bytes += int(sizes.sum())
        for first in range(0, count + 1, _INDEX_BLOCK):
            index.write(np.arange(first, min(first + _INDEX_BLOCK, count + 1), dtype="<i8").data)
        code = next(code for code, name in megatron.DTYPES.items() if name == self._dtype.name)
        index.seek(0)
        index.write(megatron.HEADER.pack(megatron.MAGIC, 1, code, count, count + 1))
