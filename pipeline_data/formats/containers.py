"""Other loaders' containers. They have no magic number, so they could pass for bare tokens."""

from posixpath import basename

import numpy as np

from ..errors import TokenFileError
from .layout import Candidate


def refuse(candidate: Candidate) -> None:
    name = basename(candidate.path).lower()
    if name.endswith(".mds"):
        kind, reader = "a Mosaic MDS shard", "`streaming.LocalDataset`"
    elif _has_offset_table(candidate):
        kind, reader = "a Mosaic MDS shard or a litData chunk", "its own library"
        if name.startswith("chunk-"):
            kind, reader = "a litData chunk", "`litdata.StreamingDataset`"
    elif name.endswith(".pbin") or _is_packed_by_modalities(candidate):
        kind, reader = "a Modalities .pbin file", "Modalities' own dataset"
    else:
        return
    raise TokenFileError(
        f"{candidate.path} is {kind}, which holds more than tokens. Convert it: read its records "
        f'with {reader}, and give them to `TokenWriter`. "Other containers" in docs/tokenize.md '
        "shows how."
    )


def _has_offset_table(candidate: Candidate) -> bool:
    """A uint32 count `n`, then `n + 1` rising offsets. The last is the file's size."""
    count, size_bytes = candidate.integer_at(0, 4), candidate.file.size_bytes
    table_bytes = 4 * (count + 2)
    if not count or table_bytes > size_bytes:
        return False
    head = candidate.head
    offsets = np.frombuffer(head, "<u4", min(count + 1, len(head) // 4 - 1), 4).astype(np.int64)
    if offsets[0] < table_bytes or (np.diff(offsets) < 0).any():
        return False
    # litData's exact first offset gives away even a chunk that is cut short.
    is_chunk = offsets[0] == table_bytes and basename(candidate.path).startswith("chunk-")
    return bool(is_chunk) or candidate.integer_at(table_bytes - 4, 4) == size_bytes


def _is_packed_by_modalities(candidate: Candidate) -> bool:
    """A uint64 length, a uint32 width of a token, the tokens, and then a pickle."""
    length, width = candidate.integer_at(0, 8), candidate.integer_at(8, 4)
    size_bytes = candidate.file.size_bytes
    if width not in (1, 2, 4) or not 0 < length < size_bytes - 14 or length % width:
        return False
    return candidate.read(12 + length, 1) == b"\x80" and candidate.read(size_bytes - 1, 1) == b"."
