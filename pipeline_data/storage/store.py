"""The interface between the package and a place that holds files."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Protocol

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


class Store(Protocol):
    """Lists, sizes and reads files, by their absolute paths.

    A failure is a `TokenFileError` that names the path, the cause and the cure.
    """

    def kind(self, path: str) -> Kind | None:
        """None if nothing has this name."""

    def list(self, folder: str) -> dict[str, Kind]:
        """The names in `folder`, including hidden ones."""

    def open(self, path: str) -> AbstractContextManager[OpenFile]: ...

    def identity(self, path: str) -> Hashable:
        """A value that is the same for all names of one folder."""
