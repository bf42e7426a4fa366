"""The magic numbers of files that are neither tokens nor text."""

import re
from typing import NamedTuple

LFS_POINTER = b"version https://git-lfs"


class Signature(NamedTuple):
    description: str  # completes "the file is ..."
    holds: str  # "compressed" data, an "archive" of files, "records", "arrays" or "other"
    pattern: bytes  # matches the file's first bytes, and has no groups

    def matches(self, head: bytes) -> bool:
        return re.match(self.pattern, head, re.DOTALL) is not None


GZIP = Signature("compressed with gzip", "compressed", rb"\x1f\x8b")
ZSTD = Signature("compressed with zstd", "compressed", rb"\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18")
ZIP = Signature("a zip archive", "archive", rb"PK\x03\x04")
TAR = Signature("a tar archive", "archive", rb".{257}ustar[ \0] ?\0?[0\0]")
PARQUET = Signature("a Parquet file", "records", rb"PAR1\x15")
MEGATRON_INDEX = Signature("a Megatron index", "other", rb"MMIDIDX\0\0|TNTIDX\0\0")
LFS = Signature("a Git LFS pointer", "other", LFS_POINTER)

_ALL = (
    *(GZIP, ZSTD, ZIP, TAR, PARQUET, MEGATRON_INDEX, LFS),
    Signature("compressed with xz", "compressed", rb"\xfd7zXZ\0"),
    Signature("compressed with bzip2", "compressed", rb"BZh[1-9]1AY&SY"),
    Signature("compressed with LZ4", "compressed", rb"\x04\x22\x4d\x18[\x40-\x7d][@P`p]"),
    Signature("an Arrow file", "arrays", rb"ARROW1\0\0|\xff{4}..\0\0\x10\0\0\0"),
    Signature("an HDF5 file", "arrays", rb"\x89HDF\r\n\x1a\n"),
    Signature("a safetensors file", "arrays", rb'.{4}\0{4}\{"[^\0]{6}'),
)
_ANY = re.compile(b"|".join(b"(%s)" % signature.pattern for signature in _ALL), re.DOTALL)


def identify(head: bytes) -> Signature | None:
    """The signature with which `head`, the start of a file, begins."""
    match = _ANY.match(head)
    return _ALL[match.lastindex - 1] if match and match.lastindex else None
