"""The one way in for the bytes of a step: of tokens, masks and indexes, local or remote.

Kernels read what they can open themselves, without the GIL. What a kernel cannot read, because
the file is remote or the read has failed, it reports. `read_ranges` gets those bytes, and runs the
kernel again.
"""

import contextlib
import logging
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from itertools import chain, repeat
from typing import Any, NamedTuple, cast

from .._native import kernels
from .arrays import FileArray
from .local import FILE_PAUSES, LocalStore, early_end
from .waiting import Backoff

log = logging.getLogger(__name__)

Range = tuple[int, int, int]  # a file's place in its `FileTable`, an offset and a number of bytes
Fetched = dict[Range, bytes]
Requests = list[tuple[Sequence[Range], Future[bytes]]]  # each gives its ranges, end to end
Miss = tuple[Range, str, int]  # with a cause of csrc/files.pxi, and for "errno" its value
# Runs a kernel, which takes what is fetched in place of reading it. If the flag is set it starts
# from the beginning, and otherwise it goes on with what it has missed.
Attempt = Callable[[Fetched, bool], Sequence[Miss]]

# Fetching a gap of this size takes less time than one more request does.
_WIDEST_GAP_BYTES, _MOST_JOINED_BYTES = 2**16, 2**19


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
        self,
        runs: Iterable[Sequence[Range]],
        tally: Counter[str] | None,
        *,
        is_urgent: bool = False,
    ) -> Requests:
        """Starts to fetch what no kernel can read, with one request for each run of `joined`."""
        requests: Requests = []
        for run in dict.fromkeys(map(tuple, runs)) if self.max_requests else ():
            file, start, _ = run[0]
            if (array := self.arrays[file]).store.is_remote:
                size = max(offset + size for _, offset, size in run) - start
                whole = array.request(start, size, tally, is_urgent=is_urgent)
                requests.append((run, whole if len(run) == 1 else _without_gaps(whole, run)))
        return requests


def joined(ranges: Iterable[Range]) -> list[list[Range]]:
    """Runs of ranges that lie close together."""
    runs: list[list[Range]] = []
    last_file = start = stop = -1
    for at in sorted(ranges):
        file, offset, size = at
        is_close = file == last_file and offset - stop <= _WIDEST_GAP_BYTES
        if not (is_close and offset + size - start <= _MOST_JOINED_BYTES):
            runs.append([])
            last_file, start = file, offset
        runs[-1].append(at)
        stop = offset + size
    return runs


def _without_gaps(whole: Future[bytes], run: Sequence[Range]) -> Future[bytes]:
    """The gaps are let go as soon as they arrive, not when their step is due."""
    wanted, source = Future[bytes](), weakref.ref(whole)

    def cut(done: Future[bytes]) -> None:
        with contextlib.suppress(InvalidStateError):  # it has been cancelled meanwhile
            if done.cancelled():
                wanted.cancel()
            elif error := done.exception():
                wanted.set_exception(error)
            else:
                data, start = done.result(), run[0][1]
                parts = [data[offset - start : offset - start + size] for _, offset, size in run]
                wanted.set_result(b"".join(parts))

    wanted.add_done_callback(lambda _: (waiting := source()) and waiting.cancel())
    whole.add_done_callback(cut)
    return wanted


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
            alone = ([at] for at in wanted)
            fetched |= _results(files.request(alone, options.tally, is_urgent=True))
            fetched |= {at: recovery.read(*at) for at in wanted if at not in fetched}
        misses = attempt(fetched, restarts)


def cancel(requests: Requests | None) -> None:
    for _, request in requests or ():
        request.cancel()


def _results(requests: Requests) -> Fetched:
    fetched: Fetched = {}
    try:
        for run, request in requests:
            data, start = request.result(), 0
            for at in run:
                fetched[at], start = data[start : start + at[2]], start + at[2]
    except BaseException:
        cancel(requests)
        raise
    return fetched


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
