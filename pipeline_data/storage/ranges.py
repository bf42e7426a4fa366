"""The one way in for the bytes of a step: of tokens, masks and indexes, local or remote.

Kernels read what they can open themselves, without the GIL. What a kernel cannot read, because
the file is remote or the read has failed, it reports. `read_ranges` gets those bytes, and runs the
kernel again.
"""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from itertools import chain, repeat
from typing import Any, NamedTuple, cast

from .._native import kernels
from .arrays import FileArray
from .local import FILE_PAUSES, LocalStore, early_end
from .waiting import Backoff

log = logging.getLogger(__name__)

Range = tuple[int, int, int]  # a file's place in its `FileTable`, an offset and a number of bytes
Fetched = dict[Range, bytes]
Requests = dict[Range, Future[bytes]]
Miss = tuple[Range, str, int]  # with a cause of csrc/files.pxi, and for "errno" its value
# Runs a kernel, which takes what is fetched in place of reading it. If the flag is set it starts
# from the beginning, and otherwise it goes on with what it has missed.
Attempt = Callable[[Fetched, bool], Sequence[Miss]]


class ReadOptions(NamedTuple):
    num_threads: int = 1
    tally: Counter[str] | None = None  # counts requests and retries
    requests: Requests | None = None  # that have been made beforehand


DEFAULT_OPTIONS = ReadOptions()


class FileEntry(NamedTuple):
    """What a kernel needs to know to read a file."""

    path: bytes | None  # None if only Python can get its bytes
    size_bytes: int
    header_bytes: int
    head_bytes: int  # of the first items, which `head_checksum` covers
    head_checksum: int
    item_bytes: int
    is_swapped: bool  # the file has the other byte order
    id_limit: int = 0  # an id from here on is an error
    mask: int = -1  # the place of its loss mask among the entries
    time: int | None = None  # of its last change, in nanoseconds


class FileTable:
    """Files as the kernels take them. All tables of a process share one bounded set of open ones.

    `id_limits` and `masks` are those of `FileEntry`, for the first of `arrays`.

    Attributes:
        max_requests: How many its remote stores take at once. 0 if all its files are local.
    """

    def __init__(
        self, arrays: Sequence[FileArray], id_limits: Sequence[int] = (), masks: Sequence[int] = ()
    ) -> None:
        self.arrays = arrays
        entries = map(_entry, arrays, chain(id_limits, repeat(0)), chain(masks, repeat(-1)))
        self.kernel = kernels.Files(tuple(entries))
        stores = {array.store for array in arrays}
        self.max_requests = sum(store.max_requests for store in stores if store.is_remote)

    def request(
        self, ranges: Iterable[Range], tally: Counter[str] | None, *, is_urgent: bool = False
    ) -> Requests:
        """Starts to fetch those of `ranges` that no kernel can read."""
        if not self.max_requests:
            return {}
        return {
            (file, offset, size): array.request(offset, size, tally, is_urgent=is_urgent)
            for file, offset, size in dict.fromkeys(ranges)
            if (array := self.arrays[file]).store.is_remote
        }


def read_ranges(files: FileTable, attempt: Attempt, options: ReadOptions) -> None:
    """Runs `attempt` until it misses nothing, or raises a `TokenFileError`."""
    fetched = _results(options.requests) if options.requests else {}
    if not (misses := attempt(fetched, True)):
        return
    recovery = _Recovery(files, options.tally)
    while misses:
        failures = {at[0]: (cause, detail) for at, cause, detail in misses if cause != "no path"}
        for file, (cause, detail) in failures.items():
            recovery.after(file, cause, detail)
        if restarts := any(cause == "touched" for cause, _ in failures.values()):
            # Anything that was read from a disk may be wrong. Requests name their file's version.
            fetched = {at: fetched[at] for at in fetched if files.arrays[at[0]].store.is_remote}
        else:
            # Local ranges are read here too, so that every attempt gets further than the last.
            wanted = dict.fromkeys(at for at, _, _ in misses if at not in fetched)
            fetched |= _results(files.request(wanted, options.tally, is_urgent=True))
            fetched |= {at: recovery.read(*at) for at in wanted if at not in fetched}
        misses = attempt(fetched, restarts)


def cancel(requests: Requests | None) -> None:
    for request in (requests or {}).values():
        request.cancel()


def _results(requests: Requests) -> Fetched:
    try:
        return {at: request.result() for at, request in requests.items()}
    except BaseException:
        cancel(requests)
        raise


class _Recovery:
    """Prepares the next attempt after a local file has failed, or raises if there is no hope."""

    def __init__(self, files: FileTable, tally: Counter[str] | None) -> None:
        self._files, self._tally = files, Counter() if tally is None else tally
        self._backoff: Backoff | None = None
        self._touched: set[int] = set()

    def read(self, file: int, offset: int, num_bytes: int) -> bytes:
        """Read a range in the kernel's place. A later failure gets the whole time again."""
        with self._files.arrays[file].opened(self._tally) as read:
            data = read(offset, num_bytes)
        self._backoff = None
        return data

    def after(self, file: int, cause: str, detail: int) -> None:
        array = self._files.arrays[file]
        if cause != "errno":
            with array.opened(self._tally):  # it raises if this is another file now
                pass
        self._files.kernel.drop(file, cause == "touched")
        if cause == "touched" and file not in self._touched:
            self._touched.add(file)
            log.debug("%s has another time now, and is read again.", array.path)
            return
        error = OSError(detail, os.strerror(detail)) if cause == "errno" else early_end()
        if cause in ("touched", "changed"):
            error.strerror = "It keeps changing"
        self._backoff = self._backoff or Backoff(*FILE_PAUSES)
        store = cast("LocalStore", array.store)
        store.pause_or_raise(array.path, error, self._backoff, self._tally)


def _entry(array: FileArray, id_limit: int, mask: int) -> FileEntry:
    is_remote, version = array.store.is_remote, cast("Any", array.version)
    return FileEntry(
        path=None if is_remote else os.fsencode(array.path),
        size_bytes=array.size_bytes,
        header_bytes=array.layout.header_bytes,
        head_bytes=array.head_bytes,
        head_checksum=array.head_checksum,
        item_bytes=array.layout.dtype.itemsize,
        is_swapped=not array.layout.dtype.isnative,
        id_limit=id_limit,
        mask=mask,
        time=None if is_remote else version[1] % 2**64,
    )
