"""Reads many windows in one call to the extension, and puts its failures into words."""

import os
from array import array
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._native import kernels
from ..errors import TokenFileError
from . import paths
from .token_file import TokenFile

ID_LIMIT = 2**32

Numbers: TypeAlias = "NDArray[np.int64] | array[int]"


class WindowReader:
    """Windows of `seq_len + 1` tokens, each token `width` bytes wide whatever its file's dtype.

    Files are opened on demand, and all readers of a process share one bounded set of open files.
    Threads are for waiting, so a call starts them at its first window that is not cached.
    """

    def __init__(self, files: Sequence[TokenFile], seq_len: int, vocab_size: int | None) -> None:
        self._files, self._seq_len, self._vocab_size = files, seq_len, vocab_size
        dtypes = {file.dtype for file in files}
        self.width = 2 if all(dtype.itemsize <= 2 for dtype in dtypes) else 4
        self.window_bytes = (seq_len + 1) * self.width
        limits = {dtype: min(np.iinfo(dtype).max + 1, vocab_size or ID_LIMIT) for dtype in dtypes}
        entries = tuple(
            (
                os.fsencode(file),
                file._size_bytes,
                file._header_bytes,
                file._head_bytes,
                file._head_checksum,
                file.dtype.itemsize,
                not file.dtype.isnative,
                limits[file.dtype],
            )
            for file in files
        )
        self._table = kernels.FileTable(entries, seq_len, self.width)

    def __reduce__(self) -> tuple[Any, ...]:
        return WindowReader, (self._files, self._seq_len, self._vocab_size)

    def read_into(
        self,
        assembly: "kernels.Assembly",
        files: Numbers,
        offsets: Numbers,
        num_threads: int = 1,
    ) -> None:
        """Assemble a row from each window. File -1 gives zeros."""
        if failure := self._table.read(files, offsets, None, assembly, num_threads, True):
            raise self._error(files, offsets, *failure)

    def read(self, files: Numbers, offsets: Numbers, num_threads: int = 1) -> NDArray[np.uint8]:
        """The bytes of the windows, one in each row. File -1 gives zeros."""
        windows = np.empty((len(files), self.window_bytes), np.uint8)
        if failure := self._table.read(files, offsets, windows, None, num_threads, True):
            raise self._error(files, offsets, *failure)
        return windows

    def _error(
        self,
        files: Numbers,
        offsets: Numbers,
        row: int,
        cause: str,
        detail: int,
    ) -> TokenFileError:
        file = self._files[int(files[row])]
        if cause == "errno":
            return paths.unreadable(os.fspath(file), OSError(detail, os.strerror(detail)))
        if cause == "id":
            offset = int(offsets[row]) + detail
            return bad_id_error(file, offset, int(file.read(offset, 1)[0]), self._vocab_size)
        return file._changed()


def bad_id_error(
    file: TokenFile, offset: int, token_id: int, vocab_size: int | None
) -> TokenFileError:
    rule = f"vocab_size is {vocab_size:,}" if vocab_size else "ids run from 0 to 2**32 - 1"
    suspects = [f"the dtype ({file.dtype.name}) is wrong"] * (file.format == "raw")
    suspects += ["another tokenizer wrote the file"] * bool(vocab_size)
    causes = ", or ".join([*suspects, "the file is damaged"])
    return TokenFileError(
        f"{file.path} has the id {token_id:,} at offset {offset:,}, but {rule}. "
        f"Find out whether {causes}: `python -m pipeline_data check` helps."
    )
