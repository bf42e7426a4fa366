"""The interface between the package and a place that holds files."""

import io
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Any, BinaryIO, ClassVar, NamedTuple, Protocol

from ..errors import TokenFileError

HEAD_BYTES = 4096  # formats are told from this much of a file, so opening a remote one fetches it


class Kind(Enum):
    """What a path names. A link counts as what it points to."""

    FILE = auto()
    FOLDER = auto()
    OTHER = auto()  # such as a pipe, a device or a broken link


class OpenFile(Protocol):
    size_bytes: int
    version: Hashable  # an ETag, on which later requests are conditional, or an inode and a time

    def read(self, offset: int, num_bytes: int) -> bytes:
        """A range of the file's bytes. It is shorter than asked only if the file ends in it."""


class Probe(NamedTuple):
    """What asking for the kind of a path has shown."""

    kind: Kind | None
    file: OpenFile | None = None  # if that has opened it on the way
    is_forbidden: bool = False  # it counts as missing only because the store will not tell


class WriteError(TokenFileError):
    """A store has not taken a file."""


STORES: dict[str, type["Store"]] = {}  # by the scheme of a URL


class Store(ABC):
    """Lists, sizes and reads files, by their absolute paths or URLs. Any thread may use it.

    A subclass with a `scheme` serves the URLs that start with it. It needs `kind`, `list` and
    `open`; the other members have plain defaults, which a store may replace by quicker ones. It
    retries failures that may pass. Any other is a `TokenFileError` that names the path, the cause
    and the cure.
    """

    scheme: ClassVar[str]
    is_remote = True  # the kernels cannot open its files, so `request` fetches their bytes
    max_requests = 1  # in flight at once

    def __init_subclass__(cls) -> None:
        if "scheme" in vars(cls):
            STORES[cls.scheme] = cls

    @classmethod
    def of(cls, url: str, options: Mapping[str, Any] | None) -> "Store":
        """The store that has `url`, with a source's `storage_options`."""
        return cls()

    @abstractmethod
    def kind(self, path: str) -> Kind | None:
        """None if nothing has this name."""

    @abstractmethod
    def list(self, folder: str) -> dict[str, Kind]:
        """The names in `folder`, including hidden ones."""

    @abstractmethod
    def open(self, path: str) -> AbstractContextManager[OpenFile]: ...

    def probe(self, path: str, may_be_folder: bool) -> Probe:
        return Probe(self.kind(path))

    def real_path(self, path: str) -> str:
        """The same for all names of one file or folder."""
        return path.rstrip("/")

    def request(
        self,
        path: str,
        version: Hashable,
        offset: int,
        num_bytes: int,
        tally: Counter[str] | None = None,
        *,
        is_urgent: bool = False,
    ) -> Future[bytes]:
        """Starts to fetch exactly these bytes of this version of a file, and counts in `tally`."""
        with self.open(path) as file:
            if file.version != version:
                raise TokenFileError(
                    f"{path} has been replaced. Restore it, and resume from the last checkpoint."
                )
            future = Future[bytes]()
            future.set_result(file.read(offset, num_bytes))
        if tally is not None:
            tally.update(requests=1, bytes_fetched=num_bytes)
        return future

    def stream(self, path: str) -> io.RawIOBase:
        """For reading a file from start to end. This one needs a file that holds nothing open."""
        with self.open(path) as file:
            return FileStream(file)

    def writing(self, path: str) -> AbstractContextManager[BinaryIO]:
        """A file to write into. It appears at `path` whole, or not at all."""
        raise WriteError(f"{path} cannot be written: its store is only for reading.")


_FIRST_BYTES, _MOST_BYTES = 2**16, 2**25


class FileStream(io.RawIOBase):
    """It fetches more at a time the longer it is read in order, since each request is slow."""

    def __init__(self, file: OpenFile) -> None:
        self._file, self._position = file, 0
        self._held, self._held_from = memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size_bytes)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position - self._held_from
        if not 0 <= start < len(self._held):
            ahead = 4 * len(self._held) if start == len(self._held) else 0
            num_bytes = min(max(ahead, len(buffer), _FIRST_BYTES), _MOST_BYTES)
            self._held = memoryview(self._file.read(self._position, num_bytes))
            self._held_from, start = self._position, 0
        data = self._held[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
