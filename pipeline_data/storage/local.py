"""The store of local and mounted file systems."""

import contextlib
import difflib
import errno
import glob
import io
import os
import socket
import stat
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from ..errors import TokenFileError
from . import atomic
from .store import Kind, OpenFile, Store, WriteError
from .waiting import Backoff

Result = TypeVar("Result")
OnLink = Callable[[str], None]  # is told of each link that is met

RETRY_SECONDS = 60
FILE_PAUSES = 0.01, 2  # the first and the longest, in seconds

# Network file systems and FUSE mounts give these while a server restarts or fails over.
_TRANSIENT_ERRORS = frozenset(
    {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT, errno.EBUSY, errno.ENOTCONN}
    | {errno.ECONNABORTED, errno.ECONNRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH}
)
# After these, the name leads nowhere. Any other error leaves open whether it does.
_NOT_FOUND = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class LocalStore(Store):
    """It retries errors that may pass for `retry_seconds`, and counts the retries in `tally`."""

    is_remote = False

    def __init__(self, retry_seconds: float = RETRY_SECONDS, accepts_touched: bool = True) -> None:
        self.retry_seconds, self.accepts_touched = retry_seconds, accepts_touched
        self.tally: Counter[str] = Counter()
        self._host = socket.gethostname()
        self._arrival: int | None = None  # when it was unpickled

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        return vars(self), get_spawning_popen() is not None

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        attributes, is_for_a_worker = state  # which has the files of its parent
        vars(self).update(attributes)
        if not is_for_a_worker:
            self._arrival = time.time_ns()

    def is_untouched(self, noted: Any, found: Any) -> bool:
        """A stream may be sent to a node with a copy of its own, which has another time."""
        is_other_file = noted[0] != found[0] or self._host != socket.gethostname()
        is_copy = is_other_file and self._arrival is not None and found[2] <= self._arrival
        return bool(noted[1] == found[1] or is_copy)

    def kind(self, path: str, on_link: OnLink = lambda path: None) -> Kind | None:
        return self.with_retries(path, lambda: _kind(path, on_link), was_there=False)

    def list(self, folder: str, on_link: OnLink = lambda path: None) -> dict[str, Kind]:
        def listing() -> dict[str, Kind]:
            with os.scandir(folder) as entries:
                return {entry.name: _kind_of(entry, on_link) for entry in entries}

        return self.with_retries(folder, listing)

    @contextlib.contextmanager
    def open(
        self, path: str, tally: Counter[str] | None = None, *, was_there: bool = False
    ) -> Iterator[OpenFile]:
        file = _LocalFile(self, path, tally)
        self.with_retries(path, file.open, tally, was_there=was_there)
        try:
            yield file
        finally:
            file.close()

    def real_path(self, path: str) -> str:
        return os.path.realpath(path)

    def stream(self, path: str) -> io.RawIOBase:
        return io.FileIO(path)

    @contextlib.contextmanager
    def writing(self, path: str) -> Iterator[BinaryIO]:
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with atomic.writing(Path(path), replace=True, is_shared=True) as file:
                yield file
        except OSError as error:
            raise WriteError(f"{path} cannot be written: {error.strerror}.") from None

    def with_retries(
        self,
        path: str,
        attempt: Callable[[], Result],
        tally: Counter[str] | None = None,
        *,
        was_there: bool = True,
    ) -> Result:
        """A path that `was_there` may come back. Any other that is missing is likely misspelt."""
        backoff = None
        while True:
            try:
                return attempt()
            except OSError as error:
                backoff = backoff or Backoff(*FILE_PAUSES)
                self.pause_or_raise(path, error, backoff, tally, was_there=was_there)

    def pause_or_raise(
        self,
        path: str,
        error: OSError,
        backoff: Backoff,
        tally: Counter[str] | None,
        *,
        was_there: bool = True,
    ) -> None:
        """Wait for the next attempt if `error` may pass, and if there is time left."""
        if error.errno not in _TRANSIENT_ERRORS and not (was_there and error.errno == errno.ENOENT):
            raise unreadable(path, error) from None
        if not backoff.pause(self.retry_seconds, f"{path}: {error.strerror}"):
            message = str(unreadable(path, error))
            if self.retry_seconds:
                message += f" It was tried again for {self.retry_seconds:g} s; "
                message += "retry_seconds sets that time."
            raise TokenFileError(message) from None
        (self.tally if tally is None else tally)["retries"] += 1


class _LocalFile:
    def __init__(self, store: LocalStore, path: str, tally: Counter[str] | None) -> None:
        self._store, self._path, self._tally = store, path, tally
        self._descriptor: int | None = None
        self.size_bytes = -1
        self.version: Hashable = None

    def open(self) -> int:
        # Without O_NONBLOCK, opening a pipe would wait for a writer.
        self._descriptor = descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise TokenFileError(f"{self._path} is not a regular file. Name a token file.")
            if self.size_bytes not in (-1, status.st_size):
                raise TokenFileError(
                    f"{self._path} has changed its size while it was read. Wait until it is whole."
                )
            os.set_blocking(descriptor, True)
        except BaseException:
            self.close()
            raise
        self.size_bytes = status.st_size
        # The two times are those at which its content, and anything of it, last changed.
        self.version = status.st_ino, status.st_mtime_ns, status.st_ctime_ns
        return descriptor

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):  # a stale one is closed all the same
                os.close(descriptor)

    def read(self, offset: int, num_bytes: int) -> bytes:
        stop = min(offset + num_bytes, self.size_bytes)
        return self._store.with_retries(self._path, lambda: self._read(offset, stop), self._tally)

    def _read(self, offset: int, stop: int) -> bytes:
        descriptor = self.open() if self._descriptor is None else self._descriptor
        parts = []
        try:
            while offset < stop:
                parts.append(os.pread(descriptor, stop - offset, offset))
                if not parts[-1]:
                    raise early_end()
                offset += len(parts[-1])
        except OSError:
            self.close()  # it may be stale
            raise
        return b"".join(parts)


def early_end() -> OSError:
    return OSError(errno.EIO, "It ends before its stated size")


def unreadable(path: str, error: OSError) -> TokenFileError:
    """The error for a file or folder that the operating system failed to read."""
    if not isinstance(error, FileNotFoundError):
        cure = "Check its permissions and its file system."
        return TokenFileError(f"{path} cannot be read: {error.strerror}. {cure}")
    if os.path.islink(path):
        return TokenFileError(
            f"{path} is a link to {os.readlink(path)}, which does not exist. Mend or remove it."
        )
    folder, name = os.path.split(path)
    near = difflib.get_close_matches(name, glob.glob("*", root_dir=folder), n=1, cutoff=0.8)
    offer = f" Did you mean {near[0]}?" if near else ""
    return TokenFileError(f"{path} does not exist. Check the path, and that it is mounted.{offer}")


def _kind(path: str, on_link: OnLink) -> Kind | None:
    try:
        mode = os.lstat(path).st_mode
    except OSError as error:
        if error.errno in _NOT_FOUND:
            return None
        raise
    return _kind_of_target(path, on_link) if stat.S_ISLNK(mode) else _kind_of_mode(mode)


def _kind_of(entry: os.DirEntry[str], on_link: OnLink) -> Kind:
    """The listing itself gives the kind of all but links, so this seldom costs a request."""
    if entry.is_symlink():
        return _kind_of_target(entry.path, on_link)
    return Kind.FILE if entry.is_file() else Kind.FOLDER if entry.is_dir() else Kind.OTHER


def _kind_of_target(link: str, on_link: OnLink) -> Kind:
    on_link(link)
    try:
        return _kind_of_mode(os.stat(link).st_mode)
    except OSError as error:
        if error.errno in _TRANSIENT_ERRORS:
            raise
        return Kind.OTHER  # opening it will report the cause, if it is wanted


def _kind_of_mode(mode: int) -> Kind:
    return Kind.FOLDER if stat.S_ISDIR(mode) else Kind.FILE if stat.S_ISREG(mode) else Kind.OTHER
