"""An array of integers in a file (tokens, a mask or an index), and how to know the file again."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .._allow import doubt
from .._native import kernels
from ..errors import TokenFileError
from .local import LocalStore
from .store import OpenFile, Store

HEAD_ITEMS = 64

ReadBytes = Callable[[int, int], bytes]  # from an offset and a number of bytes

_SAMPLES = 3


class Layout(NamedTuple):
    """Every format is a header, which may be empty, and then nothing but tokens."""

    format: str
    dtype: np.dtype[Any]
    header_bytes: int
    num_tokens: int

    @property
    def size_bytes(self) -> int:
        return self.byte_of(self.num_tokens)

    def byte_of(self, token: int) -> int:
        return self.header_bytes + token * self.dtype.itemsize


class FileArray(NamedTuple):
    store: Store
    path: str
    size_bytes: int
    version: Hashable
    head_bytes: int  # of the first `HEAD_ITEMS`, which `head_checksum` covers
    head_checksum: int
    tail_checksum: int  # of as many last items
    layout: Layout

    @classmethod
    def of(
        cls,
        store: Store,
        path: str,
        file: OpenFile,
        read: ReadBytes,
        layout: Layout,
        tail: bytes | None = None,
    ) -> Self:
        """`tail` is its `last_items`, if they have been read. A remote file's version is enough."""
        if tail is None:
            tail = b"" if store.is_remote else last_items(read, layout)
        head = first_items(read, layout)
        checksums = kernels.checksum(head), kernels.checksum(tail)
        return cls(store, path, file.size_bytes, file.version, len(head), *checksums, layout)

    @property
    def path_or_url(self) -> Path | str:
        return self.path if self.store.is_remote else Path(self.path)

    @contextlib.contextmanager
    def opened(self, tally: Counter[str] | None = None) -> Iterator[ReadBytes]:
        """Gives a function that reads exact ranges, once the file is known to be the same."""
        if not isinstance(store := self.store, LocalStore):
            yield lambda at, count: self.request(at, count, tally, is_urgent=True).result()
            return
        with store.open(self.path, tally, was_there=True) as file:
            self._check_same(store, file)
            yield file.read

    def range_of(self, start: int, count: int) -> tuple[int, int]:
        """The offset and the number of bytes of some items."""
        return self.layout.byte_of(start), count * self.layout.dtype.itemsize

    def read(self, start: int, count: int) -> NDArray[Any]:
        """Items of the array, in a fresh one with this machine's byte order."""
        dtype = self.layout.dtype
        with self.opened() as read:
            data = read(*self.range_of(start, count))
        return np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))

    def request(
        self, offset: int, num_bytes: int, tally: Counter[str] | None, *, is_urgent: bool = False
    ) -> Future[bytes]:
        """Starts to fetch a range of a remote file."""
        return self.store.request(
            self.path, self.version, offset, num_bytes, tally, is_urgent=is_urgent
        )

    def _check_same(self, store: LocalStore, file: OpenFile) -> None:
        old, new = self.size_bytes, file.size_bytes
        if new != old:
            verb = "truncated" if new < old else "extended"
            change = f"has been {verb} or replaced: it had {old:,} bytes and now has {new:,}"
        elif (
            kernels.checksum(file.read(self.layout.header_bytes, self.head_bytes))
            != self.head_checksum
        ):
            change = "has been replaced: it no longer starts as it did"
        elif file.version == self.version:
            return
        elif kernels.checksum(last_items(file.read, self.layout)) != self.tail_checksum:
            change = "has been replaced: it no longer ends as it did"
        elif store.accepts_touched or store.is_untouched(self.version, file.version):
            return
        else:
            raise doubt(
                "touched_files",
                f"{self.path} has been written to since the stream was made. See that it has its "
                "old content, and resume from the last checkpoint. Some sites touch files, to keep "
                "them from being purged.",
            )
        raise TokenFileError(
            f"{self.path} {change}. Restore it, and resume from the last checkpoint."
        )


def digest_of(data: bytes | memoryview) -> bytes:
    """States and side files hold these, so this must not change."""
    return hashlib.blake2b(data, digest_size=8).digest()


def first_items(read: ReadBytes, layout: Layout) -> bytes:
    return read(layout.header_bytes, min(layout.num_tokens, HEAD_ITEMS) * layout.dtype.itemsize)


def last_items(read: ReadBytes, layout: Layout) -> bytes:
    count = min(layout.num_tokens, HEAD_ITEMS)
    return read(layout.byte_of(layout.num_tokens - count), count * layout.dtype.itemsize)


def sample_ranges(length: int, size: int) -> list[range]:
    """The start, the middle and the end of an array, or all of it if that is no more.

    States hold digests of such samples, so this must not change.
    """
    if length <= _SAMPLES * size:
        return [range(length)]
    starts = ((length - size) * n // (_SAMPLES - 1) for n in range(_SAMPLES))
    return [range(start, start + size) for start in starts]


def read_sample(read: ReadBytes, layout: Layout, size: int) -> NDArray[Any]:
    item_bytes, ranges = layout.dtype.itemsize, sample_ranges(layout.num_tokens, size)
    parts = [read(layout.byte_of(part.start), len(part) * item_bytes) for part in ranges]
    return np.frombuffer(b"".join(parts), layout.dtype)
