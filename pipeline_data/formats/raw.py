"""Headerless tokens. Any bytes can be read as such, so this module's work is to refuse files."""

import json
import re
import zlib
from posixpath import basename
from typing import Any

import numpy as np

from ..errors import TokenFileError
from ..storage.arrays import Layout
from . import dtypes, signatures
from .candidate import Candidate

_TOKENIZE = "Make token files from it with `python -m pipeline_data tokenize`."
_EXPORT = "Save its tokens as one flat array, with `numpy.save`."
_CURES = {
    "compressed": "Decompress it first or, if it holds text, give it to `tokenize`.",
    "archive": f"Unpack it. If `numpy.savez` or `torch.save` wrote it: {_EXPORT}",
    "records": _TOKENIZE,
    "arrays": _EXPORT,
    "other": "Name it X.idx, beside its X.bin.",
}
_CONTROL_CHARACTER = re.compile(rb"[\0-\x08\x0e-\x19\x1c-\x1f]")
_ZIP_TAIL_BYTES = 2**16 + 22  # the end of a zip's directory, and the longest comment after it
_ZSTD_PROOF_BYTES = 2**20  # eight blocks: chance does not make that many sound ones


def parse(candidate: Candidate, dtype: np.dtype[Any] | None) -> Layout:
    path, head, size_bytes = candidate.path, candidate.head, candidate.file.size_bytes
    signature = signatures.identify(head)
    if signature and _is_confirmed(signature, candidate):
        raise TokenFileError(f"{path} is {signature.description}. {_CURES[signature.holds]}")
    _refuse_containers(candidate)
    if (dtype is None or dtype.itemsize > 1) and _is_text(head):
        raise TokenFileError(
            f'{path} is text. {_TOKENIZE} If each byte is a token, give dtype="uint8".'
        )
    if size_bytes == 0:
        raise TokenFileError(f"{path} is empty. Copy it again, or leave it out.")
    if dtype is None:
        lost_index = " If Megatron wrote it, put its .idx beside it." * path.endswith(".bin")
        raise TokenFileError(
            f"{path} has no header, so it needs a dtype. Its first bytes suggest "
            f'dtype="{dtypes.likely_dtype(head, size_bytes)}".{lost_index}'
        )
    if size_bytes % dtype.itemsize:
        raise TokenFileError(
            f"{path} has {size_bytes:,} bytes, which is no whole number of {dtype.name} tokens. "
            "Either the copy is incomplete (copy it again) or the dtype is wrong (its first "
            f"bytes and its size suggest {dtypes.likely_dtype(head, size_bytes)})."
        )
    return Layout("raw", dtype, 0, size_bytes // dtype.itemsize)


def _is_confirmed(signature: signatures.Signature, candidate: Candidate) -> bool:
    """Tokens can spell a short magic number (gzip's is the uint16 id 35615), so look further."""
    file = candidate.file
    if signature is signatures.GZIP:
        return _is_gzip(candidate.head)
    if signature is signatures.ZSTD:
        return _is_zstd(candidate)
    if signature is signatures.ZIP:
        return b"PK\5\6" in file.read(max(0, file.size_bytes - _ZIP_TAIL_BYTES), _ZIP_TAIL_BYTES)
    if signature is signatures.PARQUET:  # its first page header, or its closing magic number
        has_page = re.match(rb"[\0\2\4\6][\x15\x19]", candidate.head[5:])
        return bool(has_page) or file.read(file.size_bytes - 4, 4) == b"PAR1"
    return True


def _is_gzip(head: bytes) -> bool:
    decoder = zlib.decompressobj(wbits=31)
    try:
        return bool(decoder.decompress(head)) or decoder.eof
    except zlib.error:
        return False


def _is_zstd(candidate: Candidate) -> bool:
    """Whether the file decompresses to its end, or far enough to leave no doubt."""
    try:
        import zstandard
    except ImportError:
        raise TokenFileError(
            f"{candidate.path} starts like a file that is compressed with zstd. "
            f"{_CURES['compressed']} If it does hold tokens, run `pip install zstandard`, which "
            "can tell the two apart."
        ) from None
    data = candidate.file.read(0, 2 * _ZSTD_PROOF_BYTES)
    library = zstandard.ZstdDecompressor(max_window_size=2**31)
    try:
        output = library.stream_reader(data, read_across_frames=True).read(_ZSTD_PROOF_BYTES)
        if len(output) == _ZSTD_PROOF_BYTES:
            return True
        decoder = library.decompressobj()  # unlike the reader, it tells whether a frame is whole
        decoder.decompress(data)
        return decoder.eof
    except zstandard.ZstdError:
        return False


def _is_text(head: bytes) -> bool:
    if json.detect_encoding(head) == "utf-16":  # it has a byte-order mark
        head = head.decode("utf-16", "ignore").encode("ascii", "replace").replace(b"?", b"\xff")
    if len(head) < 16 or _CONTROL_CHARACTER.search(head):
        return False
    # In a narrow range of uint16 ids every other byte is nearly constant. In text it is not.
    if len(set(head[1::2])) < min(8, len(head) // 4):
        return False
    # A few bytes that are not UTF-8 are a legacy code page, or a character cut at the end.
    return 5 * head.decode(errors="replace").count("\ufffd") < len(head)


def _refuse_containers(candidate: Candidate) -> None:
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
        f'with {reader}, and give them to `TokenWriter`. "Other containers" in '
        "docs/reference/files.md shows how."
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
