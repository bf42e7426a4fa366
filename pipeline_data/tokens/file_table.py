"""Files as the kernels know them, and what is done when a kernel fails to read one."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from .._native import kernels
from ..formats.stored import Stored
from ..storage.local import Version, early_end, pause_or_raise
from ..storage.retries import Backoff

log = logging.getLogger(__name__)


class FileEntry(NamedTuple):
    """What the kernel needs to know to read a file."""

    path: bytes
    size_bytes: int
    header_bytes: int
    head_bytes: int  # of the first items, which `head_checksum` covers
    head_checksum: int
    item_bytes: int
    is_swapped: bool  # the file has the other byte order
    is_remote: bool = False
    id_limit: int = 0  # an id from here on is an error
    mask: int = -1  # the index of its loss mask among the entries
    time: int | None = None  # of its last change, in nanoseconds


class TableRow(NamedTuple):
    stored: Stored
    id_limit: int = 0
    mask: int = -1


class FileTable:
    """The kernel opens files on demand. All tables of a process share one bounded set of them."""

    def __init__(self, rows: Sequence[TableRow]) -> None:
        self.rows = rows
        self.kernel = kernels.Files(tuple(_entry(*row) for row in rows))
        self.has_remote_files = any(row.stored.is_remote for row in rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return FileTable, (self.rows,)


class Recovery:
    """Prepares the next attempt after each failure of one call, or raises if there is no hope."""

    def __init__(self, table: FileTable, tally: Counter[str] | None) -> None:
        self._table, self._tally = table, Counter() if tally is None else tally
        self._backoff: Backoff | None = None
        self._touched: set[int] = set()

    def read(self, file: int, offset: int, num_bytes: int) -> bytes:
        """Read a range in the kernel's place. A later failure gets the whole time again."""
        with self._table.rows[file].stored.opened(self._tally) as read:
            data = read(offset, num_bytes)
        self._backoff = None
        return data

    def after(self, file: int, cause: str, detail: int) -> None:
        stored = self._table.rows[file].stored
        if cause != "errno":
            with stored.opened(self._tally):  # it raises if this is another file now
                pass
        self._table.kernel.drop(file, cause == "touched")
        if cause == "touched" and file not in self._touched:
            self._touched.add(file)
            log.debug("%s has another time now, and is read again.", stored.path)
            return
        self._backoff = self._backoff or Backoff(stored.store.retry_seconds, self._tally)
        error = OSError(detail, os.strerror(detail)) if cause == "errno" else early_end()
        if cause in ("touched", "changed"):
            error.strerror = "It keeps changing"
        pause_or_raise(stored.path, error, self._backoff)


def _entry(stored: Stored, id_limit: int, mask: int) -> FileEntry:
    return FileEntry(
        path=os.fsencode(stored.path),
        size_bytes=stored.size_bytes,
        header_bytes=stored.layout.header_bytes,
        head_bytes=stored.head_bytes,
        head_checksum=stored.head_checksum,
        item_bytes=stored.layout.dtype.itemsize,
        is_swapped=not stored.layout.dtype.isnative,
        is_remote=stored.is_remote,
        id_limit=id_limit,
        mask=mask,
        time=None if stored.is_remote else cast("Version", stored.version)[1] % 2**64,
    )
