"""Megatron's pair: `X.bin` holds the tokens, and `X.idx` describes them.

After its header, the index has the int32 length of each sequence, the int64 byte offset of each
sequence, and the int64 first sequence of each document. fairseq writes no documents.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import TokenFileError
from ..storage.arrays import Layout
from ..storage.store import Kind, Store
from .candidate import Candidate, check_integers, check_size, open_candidate

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float64",
    7: "float32",
    8: "uint16",
    9: "uint32",
    10: "uint64",
}

_FAIRSEQ_HEADER_BYTES = HEADER.size - 8
_BLOCK = 2**20


class Index(NamedTuple):
    """Where the three arrays of an index are."""

    dtype: np.dtype[Any]
    num_sequences: int
    num_documents: int | None  # None in fairseq's, where each sequence is one
    lengths_byte: int

    @property
    def offsets_byte(self) -> int:
        return self.lengths_byte + 4 * self.num_sequences

    @property
    def documents_byte(self) -> int:
        return self.lengths_byte + 12 * self.num_sequences


def index_path_of(path: str) -> str:
    return path.removesuffix(".bin") + ".idx"


def data_path(store: Store, path: str) -> str:
    """The file that holds the tokens, when `path` may be a Megatron prefix or index."""
    kind_of = store.kind
    kind = kind_of(path)
    if kind is not Kind.FILE and kind_of(path + ".idx"):
        path, kind = path + ".idx", Kind.FILE
    elif not kind and kind_of(path + ".bin"):
        return path + ".bin"
    if not path.endswith(".idx"):
        return path
    data = path.removesuffix(".idx") + ".bin"
    if kind and not kind_of(data):
        raise lone_index_error(path, data)
    return data


def lone_index_error(index: str, data: str) -> TokenFileError:
    return TokenFileError(
        f"{index} is an index whose tokens are missing. Copy {data} too, or remove the index."
    )


def parse(candidate: Candidate) -> Layout | None:
    index_path = index_path_of(candidate.path)
    if not candidate.path.endswith(".bin") or not candidate.store.kind(index_path):
        return None
    with open_candidate(candidate.store, index_path) as file:
        if not (index := parse_index(file)):
            return None
        num_bytes = bytes_by_last_offset(file, index)
        if num_bytes != candidate.file.size_bytes:
            # Some merged indexes have offsets that wrapped at 2**31. Their lengths are right.
            num_bytes = index.dtype.itemsize * sum(int(n.sum()) for n in lengths(file, index))
    layout = Layout("megatron", index.dtype, 0, num_bytes // index.dtype.itemsize)
    return check_size(candidate, layout, index_path)


def parse_index(file: Candidate) -> Index | None:
    path, header, size_bytes = file.path, file.head[: HEADER.size], file.file.size_bytes
    if header.startswith(b"TNTIDX"):
        raise TokenFileError(
            f"{path} is in the old TNTIDX format, which is not supported. "
            "Write the corpus again with the mmap implementation."
        )
    # An index that is cut inside the magic, or has a damaged byte there, is still one.
    num_wrong = sum(found != wanted for found, wanted in zip(header, MAGIC, strict=False))
    if num_wrong > (1 if len(header) >= HEADER.size else 0):
        return None
    _, version, code, count, documents = HEADER.unpack(header.ljust(HEADER.size, b"\0"))
    is_fairseq = size_bytes == _FAIRSEQ_HEADER_BYTES + 12 * count
    if not is_fairseq and size_bytes < HEADER.size + 12 * count + 8 * documents:
        raise TokenFileError(
            f"{path} has {size_bytes:,} bytes, fewer than a whole index. "
            "The copy is incomplete: copy it again."
        )
    if num_wrong:
        raise TokenFileError(f"{path} has a damaged magic number. Copy it again.")
    if version != 1 or code not in DTYPES:
        raise TokenFileError(
            f"{path} has version {version} and dtype code {code}, but Megatron writes "
            "version 1 and codes 1 to 10. It is damaged or foreign: copy or write it again."
        )
    dtype = check_integers(path, np.dtype(DTYPES[code]))
    if is_fairseq:
        return Index(dtype, count, None, _FAIRSEQ_HEADER_BYTES)
    return Index(dtype, count, documents - 1, HEADER.size)


def bytes_by_last_offset(file: Candidate, index: Index) -> int:
    """The size of the `.bin`, unless the offsets have wrapped."""
    if not index.num_sequences:
        return 0
    last_length = file.integer_at(index.offsets_byte - 4, 4)
    last_offset = file.integer_at(index.documents_byte - 8, 8)
    return (last_offset // index.dtype.itemsize + last_length) * index.dtype.itemsize


def lengths(file: Candidate, index: Index, start: int = 0) -> Iterator[NDArray[np.int64]]:
    """Of the sequences from `start` on, a block at a time."""
    for first in range(start, index.num_sequences, _BLOCK):
        count = min(_BLOCK, index.num_sequences - first)
        data = file.read(index.lengths_byte + 4 * first, 4 * count)
        yield np.frombuffer(data, "<u4").astype(np.int64)
