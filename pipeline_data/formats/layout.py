"""What each format's parser is given, what it returns, and the checks that parsers share."""

from typing import Any, NamedTuple

import numpy as np

from ..errors import TokenFileError
from ..storage.store import OpenFile, Store
from .signatures import LFS_POINTER

HEAD_BYTES = 4096


class Candidate(NamedTuple):
    """An open file whose format is not known yet."""

    store: Store  # for the files beside it
    path: str
    file: OpenFile
    head: bytes  # its first `HEAD_BYTES`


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


def read_head(path: str, file: OpenFile) -> bytes:
    """The first bytes of a token file or side file, unless Git LFS has left a pointer there."""
    head = file.read(0, HEAD_BYTES)
    if head.startswith(LFS_POINTER):
        raise TokenFileError(f"{path} is a Git LFS pointer. Fetch the data: git lfs pull")
    return head


def integer_at(file: OpenFile, offset: int, num_bytes: int) -> int:
    return int.from_bytes(file.read(offset, num_bytes), "little")
