"""Megatron's pair: `X.bin` holds the tokens, and `X.idx` describes them.

After its header, the index has the int32 length of each sequence, the int64 byte offset of each
sequence, and the int64 first sequence of each document. fairseq writes no documents.
"""

import struct

import numpy as np

from ..errors import TokenFileError
from .layout import Candidate, Layout, check_integers, check_size, integer_at, read_head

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


def parse(candidate: Candidate) -> Layout | None:
    index_path = candidate.path.removesuffix(".bin") + ".idx"
    if not candidate.path.endswith(".bin") or not candidate.store.kind(index_path):
        return None
    with candidate.store.open(index_path) as index:
        header = read_head(index_path, index)[: HEADER.size]
        if header.startswith(b"TNTIDX"):
            raise TokenFileError(
                f"{index_path} is in the old TNTIDX format, which is not supported. "
                "Write the corpus again with the mmap implementation."
            )
        if not MAGIC.startswith(header[:9]):  # an index that is cut inside the magic still counts
            return None
        _, version, code, count, documents = HEADER.unpack(header.ljust(HEADER.size, b"\0"))
        is_fairseq = index.size_bytes == _FAIRSEQ_HEADER_BYTES + 12 * count
        if not is_fairseq and index.size_bytes < HEADER.size + 12 * count + 8 * documents:
            raise TokenFileError(
                f"{index_path} has {index.size_bytes:,} bytes, fewer than a whole index. "
                "The copy is incomplete: copy it again."
            )
        if version != 1 or code not in DTYPES:
            raise TokenFileError(
                f"{index_path} has version {version} and dtype code {code}, but Megatron writes "
                "version 1 and codes 1 to 10. It is damaged or foreign: copy or write it again."
            )
        dtype = check_integers(index_path, np.dtype(DTYPES[code]))
        num_tokens = 0
        if count:
            lengths_start = _FAIRSEQ_HEADER_BYTES if is_fairseq else HEADER.size
            last_length = integer_at(index, lengths_start + 4 * count - 4, 4)
            last_offset = integer_at(index, lengths_start + 12 * count - 8, 8)
            num_tokens = last_offset // dtype.itemsize + last_length
    return check_size(candidate, Layout("megatron", dtype, 0, num_tokens), index_path)
