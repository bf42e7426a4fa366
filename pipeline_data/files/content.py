"""What the bytes of a headerless file look like: which dtype, or which kind of other file.

Tokens can spell any magic number (gzip's is the uint16 token 35615), so a short one is never
enough to refuse a file.
"""

import codecs
import re
import zipfile
import zlib
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

LFS_POINTER = b"version https://git-lfs"
LARGEST_LIKELY_ID = 2**24

_DECOMPRESS = "Decompress it first or, if it holds text, give it to `tokenize`."
_TOKENIZE = "Make token files from it with `python -m pipeline_data tokenize`."
_EXPORT = "Save its tokens as one flat array, with `numpy.save`."
_SIGNATURES = [
    (rb"\xfd7zXZ\0", f"is compressed with xz. {_DECOMPRESS}"),
    (rb"BZh[1-9]1AY&SY", f"is compressed with bzip2. {_DECOMPRESS}"),
    (rb"\x04\x22\x4d\x18[\x40-\x7d][\x40\x50\x60\x70]", f"is compressed with LZ4. {_DECOMPRESS}"),
    (rb"PAR1\x15[\0\2\4\6][\x15\x19]", f"is a Parquet file. {_TOKENIZE}"),
    (rb"ARROW1\0\0|\xff{4}..\0\0\x10\0\0\0", f"is an Arrow file. {_EXPORT}"),
    (rb"\x89HDF\r\n\x1a\n", f"is an HDF5 file. {_EXPORT}"),
    (rb'(?s:.{4})\0{4}\{"', f"is a safetensors file. {_EXPORT}"),
    (rb"MMIDIDX\0\0|TNTIDX\0\0", "is a Megatron index. Name it X.idx, beside its X.bin."),
]
_CONTROL_CHARACTER = re.compile(rb"[\0-\x08\x0e-\x19\x1c-\x1f]")


def foreign_content(file: BinaryIO, head: bytes, *, may_be_text: bool) -> str | None:
    """What the file is and what to do about it, if it holds no tokens. `head` is its start."""
    for signature, verdict in _SIGNATURES:
        if re.match(signature, head):
            return verdict
    if head.startswith(b"\x1f\x8b") and _inflates(head):
        return f"is compressed with gzip. {_DECOMPRESS}"
    if head.startswith(b"\x28\xb5\x2f\xfd") and _has_zstd_blocks(file, head):
        return f"is compressed with zstd. {_DECOMPRESS}"
    if head.startswith(b"PK\3\4") and zipfile.is_zipfile(file):
        return f"is a zip archive, such as `numpy.savez` and `torch.save` write. {_EXPORT}"
    if head.startswith(b"PAR1") and file.seek(-4, 2) and file.read() == b"PAR1":
        return f"is a Parquet file. {_TOKENIZE}"
    if not may_be_text and _is_text(head):
        return f'is text. {_TOKENIZE} If each byte is a token, give dtype="uint8".'
    return None


def likely_dtype(head: bytes, size_bytes: int) -> str:
    """The widest dtype in which the first ids look real."""
    for name in ("int64", "uint32", "uint16"):
        dtype = np.dtype(name)
        ids = np.frombuffer(head, f"<u{dtype.itemsize}", len(head) // dtype.itemsize)
        if size_bytes % dtype.itemsize == 0 and not too_wide(ids):
            return name
    return "uint8"


def wider_dtype(dtype: np.dtype[Any]) -> str:
    """What to suggest when `dtype` is too narrow."""
    return {1: "uint16", 2: "uint32"}.get(dtype.itemsize, "int64")


def too_wide(ids: NDArray[Any]) -> str | None:
    """Why each of `ids` seems to be several narrower ones, if it does."""
    values = ids.astype(np.uint64)
    if 2 * np.sum(values > LARGEST_LIKELY_ID) > len(values):
        return "most ids are above 2**24"
    # Pairs from a vocabulary of characters or bytes stay below that.
    high, low = np.divmod(values, 2**16)
    if 2 * np.sum(high > 0) > len(values) and np.mean(low < 1024) > 0.9 and len(set(high)) > 3:
        return "each id looks like two small ones"
    return None


def high_halves(ids: list[int]) -> set[int] | None:
    """Every second id, if `ids` look like the halves of wider ones."""
    low, high = ids[::2], ids[1::2]
    are_halves = len(set(low)) >= 12 and max(low) >= 64 and 0 <= min(high) <= max(high) < 16
    return set(high) if are_halves else None


def _inflates(head: bytes) -> bool:
    inflater = zlib.decompressobj(wbits=31)
    try:
        return bool(inflater.decompress(head)) or inflater.eof
    except zlib.error:
        return False


def _has_zstd_blocks(file: BinaryIO, head: bytes) -> bool:
    """Whether the block headers of a frame lead from one to the next (RFC 8878, 3.1.1)."""
    if len(head) < 9:
        return False
    flags = head[4]
    is_one_segment = flags >> 5 & 1
    position = 6 - is_one_segment + (0, 1, 2, 4)[flags & 3] + (is_one_segment, 2, 4, 8)[flags >> 6]
    for _ in range(8):
        file.seek(position)
        header = int.from_bytes(file.read(3), "little")
        is_last, kind, size = header & 1, header >> 1 & 3, header >> 3
        if header == 0 or kind == 3 or size > 2**17:
            return False
        position += 3 + (1 if kind == 1 else size)
        if is_last:
            end = position + (flags & 4)
            file.seek(end - 1)
            return file.read(5)[1:] in (b"", head[:4]) and file.seek(0, 2) >= end
    return True


def _is_text(head: bytes) -> bool:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        head = head.decode("utf-16", "ignore").encode("ascii", "replace").replace(b"?", b"\xff")
    if len(head) < 16 or _CONTROL_CHARACTER.search(head):
        return False
    # In a narrow range of uint16 ids every other byte is nearly constant. In text it is not.
    if len(set(head[1::2])) < min(8, len(head) // 4):
        return False
    # A few bytes that are not UTF-8 are a legacy code page, or a character cut at the end.
    return 5 * head.decode(errors="replace").count("\ufffd") < len(head)
