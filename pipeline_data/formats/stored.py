"""An array of integers in a file (tokens, a mask or an index), and how to know the file again."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .._allow import doubt
from .._native import kernels
from ..errors import TokenFileError
from ..storage.local import LocalStore
from ..storage.store import OpenFile
from .layout import Candidate, Layout

HEAD_ITEMS = 64

ReadBytes = Callable[[int, int], bytes]  # from an offset and a number of bytes

_SAMPLES = 3


class Stored(NamedTuple):
    store: Any  # a `LocalStore` or a `RemoteStore`
    path: str
    size_bytes: int
    version: Hashable
    head_bytes: int  # of the first `HEAD_ITEMS`, which `head_checksum` covers
    head_checksum: int
    tail_checksum: int  # of as many last items
    layout: Layout

    @classmethod
    def of(cls, candidate: Candidate, layout: Layout, tail: bytes | None = None) -> Self:
        """`tail` is its `last_items`, if they have been read. A remote file has an ETag instead."""
        head, file, store = first_items(candidate, layout), candidate.file, candidate.store.store
        if tail is None:
            tail = last_items(candidate.read, layout) if isinstance(store, LocalStore) else b""
        checksums = kernels.checksum(head), kernels.checksum(tail)
        return cls(
            store, candidate.path, file.size_bytes, file.version, len(head), *checksums, layout
        )

    @property
    def is_remote(self) -> bool:
        return not isinstance(self.store, LocalStore)

    @contextlib.contextmanager
    def opened(self, tally: Counter[str] | None = None) -> Iterator[ReadBytes]:
        """Gives a function that reads exact ranges, once the file is known to be the same."""
        if self.is_remote:
            yield lambda at, count: self.request(at, count, tally, is_urgent=True).result()
            return
        with self.store.open(self.path, tally, was_there=True) as file:
            self._check_same(file)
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
        future: Future[bytes] = self.store.request(
            self.path, self.version, offset, num_bytes, tally, is_urgent=is_urgent
        )
        return future

    def _check_same(self, file: OpenFile) -> None:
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
        elif self.store.accepts_touched or self.store.is_untouched(self.version, file.version):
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


def first_items(candidate: Candidate, layout: Layout) -> bytes:
    return candidate.read(
        layout.header_bytes, min(layout.num_tokens, HEAD_ITEMS) * layout.dtype.itemsize
    )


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
