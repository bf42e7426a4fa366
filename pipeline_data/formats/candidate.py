"""What each format's parser is given, what it returns, and the checks that parsers share."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..errors import TokenFileError
from ..storage.arrays import FileArray, Layout
from ..storage.cached import CachedStore
from ..storage.store import HEAD_BYTES, OpenFile
from .signatures import LFS_POINTER


class Candidate(NamedTuple):
    """An open file whose format is not known yet."""

    store: CachedStore  # for the files beside it
    path: str
    file: OpenFile
    head: bytes  # its first `HEAD_BYTES`

    def read(self, offset: int, num_bytes: int) -> bytes:
        if offset + num_bytes <= len(self.head):
            return self.head[offset : offset + num_bytes]
        return self.file.read(offset, num_bytes)

    def integer_at(self, offset: int, num_bytes: int) -> int:
        return int.from_bytes(self.read(offset, num_bytes), "little")

    def array(self, layout: Layout, tail: bytes | None = None) -> FileArray:
        """What is kept of the file, to read it later and to know it again."""
        return FileArray.of(self.store.store, self.path, self.file, self.read, layout, tail)


@contextlib.contextmanager
def open_candidate(store: CachedStore, path: str) -> Iterator[Candidate]:
    with store.open(path) as file:
        head = file.read(0, HEAD_BYTES)
        if head.startswith(LFS_POINTER):
            raise TokenFileError(f"{path} is a Git LFS pointer. Fetch the data: git lfs pull")
        yield Candidate(store, path, file, head)


def check_size(candidate: Candidate, layout: Layout, described_by: str) -> Layout:
    """`layout`, if the file has the size that its header or index describes."""
    size_bytes = candidate.file.size_bytes
    if size_bytes == layout.size_bytes:
        return layout
    cure = (
        "The copy is incomplete: copy it again."
        if size_bytes < layout.size_bytes
        else "They do not belong together, or the writer was stopped: copy or write it again."
    )
    raise TokenFileError(
        f"{candidate.path} has {size_bytes:,} bytes, but {described_by} describes "
        f"{layout.size_bytes:,}. {cure}"
    )


def check_integers(path: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind not in "iu":
        kind = "floats" if dtype.kind == "f" else f"values of dtype {dtype}"
        raise TokenFileError(
            f"{path} describes {kind}, but token ids are integers. "
            "Write the tokens again as uint16 or uint32, or leave the file out."
        )
    return dtype
