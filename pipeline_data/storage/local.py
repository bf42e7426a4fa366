"""The store of local and mounted file systems."""

import contextlib
import difflib
import errno
import glob
import os
import stat
from collections.abc import Hashable, Iterator

from ..errors import TokenFileError
from .store import Kind, OpenFile

# After these, the name leads nowhere. Any other error leaves open whether it does.
_NOT_FOUND = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class LocalStore:
    def kind(self, path: str) -> Kind | None:
        try:
            mode = os.stat(path).st_mode
        except OSError as error:
            if error.errno not in _NOT_FOUND:
                raise unreadable(path, error) from None
            return Kind.OTHER if os.path.islink(path) else None
        if stat.S_ISDIR(mode):
            return Kind.FOLDER
        return Kind.FILE if stat.S_ISREG(mode) else Kind.OTHER

    def list(self, folder: str) -> dict[str, Kind]:
        with _explaining(folder), os.scandir(folder) as entries:
            return {entry.name: _kind_of(entry) for entry in entries}

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[OpenFile]:
        with _explaining(path):
            # Without O_NONBLOCK, opening a pipe would wait for a writer.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                status = os.fstat(descriptor)
                if not stat.S_ISREG(status.st_mode):
                    raise TokenFileError(f"{path} is not a regular file. Name a token file.")
                os.set_blocking(descriptor, True)
                yield _LocalFile(descriptor, status)
            finally:
                os.close(descriptor)

    def identity(self, path: str) -> Hashable:
        with _explaining(path):
            status = os.stat(path)
        # Folders have no hard links, and some network file systems reuse their inode numbers.
        is_folder = stat.S_ISDIR(status.st_mode)
        return os.path.realpath(path) if is_folder else (status.st_dev, status.st_ino)


class _LocalFile:
    def __init__(self, descriptor: int, status: os.stat_result) -> None:
        self._descriptor, self.size_bytes = descriptor, status.st_size
        self.version: Hashable = status.st_mtime_ns

    def read(self, offset: int, num_bytes: int) -> bytes:
        parts, stop = [], min(offset + num_bytes, self.size_bytes)
        while offset < stop and (part := os.pread(self._descriptor, stop - offset, offset)):
            parts.append(part)
            offset += len(part)
        return b"".join(parts)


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


@contextlib.contextmanager
def _explaining(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from None


def _kind_of(entry: os.DirEntry[str]) -> Kind:
    """The listing itself gives the kind of all but links, so this seldom costs a request."""
    with contextlib.suppress(OSError):  # opening the entry will report it, if it is wanted
        if entry.is_file():
            return Kind.FILE
        if entry.is_dir():
            return Kind.FOLDER
    return Kind.OTHER
