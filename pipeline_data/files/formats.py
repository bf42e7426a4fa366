"""Tells a token file's format from its content and the files beside it. See docs/formats.md."""

import os
import re
import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..errors import TokenFileError
from . import content

MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
MEGATRON_DTYPES = {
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

_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
_LLMC_OTHER_FILES = {20240522: "evaluation", 20240328: "tokenizer"}
_SNIFFED_BYTES = 4096


class Layout(NamedTuple):
    format: str
    dtype: np.dtype[Any]
    header_bytes: int
    num_tokens: int


def token_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """An integer dtype. Of strings only names and codes like ">u2" pass: "u8" has two readings."""
    parsed = None
    if not isinstance(dtype, str):
        try:
            parsed = np.dtype(dtype)
        except (TypeError, ValueError):
            dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str):
        name = dtype.strip().lower()
        if re.fullmatch(r"u?int(8|16|32|64)|[<>|][ui][1248]", name):
            parsed = np.dtype(name)
    if parsed is None or parsed.kind not in "iu":
        raise TokenFileError(
            f'dtype must be an integer type, such as "uint16" or "uint32", not {dtype!r}.'
        )
    return parsed


def layout_of(path: str, file: BinaryIO, raw_dtype: np.dtype[Any] | None) -> Layout:
    """The layout of the open `file`, checked against its size."""
    size_bytes = os.fstat(file.fileno()).st_size
    head = file.read(_SNIFFED_BYTES)
    _refuse_lfs_pointer(path, head)
    return (
        _megatron(path, size_bytes)
        or _llmc(path, size_bytes, head)
        or _npy(path, size_bytes, head, file)
        or _datatrove(path, size_bytes)
        or _raw(path, size_bytes, head, file, raw_dtype)
    )


def _megatron(path: str, size_bytes: int) -> Layout | None:
    index_path = path.removesuffix(".bin") + ".idx"
    if not path.endswith(".bin") or not os.path.lexists(index_path):
        return None
    header_bytes = MEGATRON_HEADER.size
    with open_regular_file(index_path) as index:
        header = index.read(header_bytes)
        _refuse_lfs_pointer(index_path, header)
        if header.startswith(b"TNTIDX"):
            raise TokenFileError(
                f"{index_path} is in the old TNTIDX format, which is not supported. "
                "Write the corpus again with the mmap implementation."
            )
        if not MEGATRON_MAGIC.startswith(header[:9]):
            return None
        padded = header.ljust(header_bytes, b"\0")
        _, version, code, count, documents = MEGATRON_HEADER.unpack(padded)
        index_bytes = os.fstat(index.fileno()).st_size
        is_fairseq = index_bytes == 26 + 12 * count
        if not is_fairseq and index_bytes < header_bytes + 12 * count + 8 * documents:
            raise TokenFileError(
                f"{index_path} has {index_bytes:,} bytes, fewer than a whole index. "
                "The copy is incomplete: copy it again."
            )
        if version != 1 or code not in MEGATRON_DTYPES:
            raise TokenFileError(
                f"{index_path} has version {version} and dtype code {code}, but Megatron writes "
                "version 1 and codes 1 to 10. It is damaged or foreign: copy or write it again."
            )
        dtype = _integer_dtype(index_path, np.dtype(MEGATRON_DTYPES[code]))
        promised_bytes = 0
        if count:
            lengths_start = 26 if is_fairseq else header_bytes
            last_length = _integer_at(index, lengths_start + 4 * count - 4, 4)
            last_offset = _integer_at(index, lengths_start + 12 * count - 8, 8)
            promised_bytes = last_offset + last_length * dtype.itemsize
    layout = Layout("megatron", dtype, 0, promised_bytes // dtype.itemsize)
    return _of_promised_size(layout, path, size_bytes, index_path)


def _llmc(path: str, size_bytes: int, head: bytes) -> Layout | None:
    if len(head) < 12 or head[32:_LLMC_HEADER_BYTES].strip(b"\0"):
        return None
    magic, version, num_tokens = struct.unpack_from("<3I", head)
    if magic in _LLMC_OTHER_FILES:
        raise TokenFileError(
            f"{path} is an llm.c {_LLMC_OTHER_FILES[magic]} file, not a token file. Leave it out."
        )
    if (magic, version) in _LLMC_DTYPES:
        dtype = np.dtype(_LLMC_DTYPES[magic, version])
        layout = Layout("llmc", dtype, _LLMC_HEADER_BYTES, num_tokens)
        return _of_promised_size(layout, path, size_bytes, "its header")
    if any(magic == known for known, _ in _LLMC_DTYPES):
        raise TokenFileError(
            f"{path} has llm.c's magic number {magic} with the unknown version {version}. "
            "Write it again with version 1 (uint16) or 7 (uint32)."
        )
    return None


def _npy(path: str, size_bytes: int, head: bytes, file: BinaryIO) -> Layout | None:
    if not head.startswith(b"\x93NUMPY"):
        return None
    file.seek(0)
    try:
        major, _ = np.lib.format.read_magic(file)
        if major == 1:
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        elif major in (2, 3):  # they differ in the encoding of field names, which integers lack
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        else:
            raise ValueError(f"version {major} is unknown")
    except Exception as error:  # NumPy's parser raises ValueError, SyntaxError, TokenError and more
        raise TokenFileError(
            f"{path} has a damaged .npy header ({error}). Copy or write it again."
        ) from None
    _integer_dtype(path, dtype)
    if 0 not in shape and sum(length > 1 for length in shape) > 1:
        raise TokenFileError(
            f"{path} holds an array of shape {shape}, whose rows may be padded or shuffled. "
            "If they are neither, flatten it: numpy.save(new_path, numpy.load(path).ravel())."
        )
    layout = Layout("npy", dtype, file.tell(), int(np.prod(shape)))
    return _of_promised_size(layout, path, size_bytes, "its header")


def _datatrove(path: str, size_bytes: int) -> Layout | None:
    if not path.endswith(".ds"):
        return None
    if os.path.lexists(promiser := path + ".metadata"):
        with open_regular_file(promiser) as metadata:
            text = metadata.read(_SNIFFED_BYTES)
        _refuse_lfs_pointer(promiser, text)
        match = re.match(rb"(?:.*\|([24])|[^|\n]*)\s*?\n\s*(\d+)\s*?(\n|$)", text)
        if not match:
            raise TokenFileError(
                f"{promiser} must hold `tokenizer|2` or `tokenizer|4`, then a line with the "
                "number of tokens. It is damaged: copy it again."
            )
        item_bytes, num_tokens = int(match[1] or 2), int(match[2])
    elif os.path.lexists(promiser := path + ".index"):
        with open_regular_file(promiser) as index:
            _refuse_lfs_pointer(promiser, index.read(34))
            num_tokens = _integer_at(index, max(0, index.seek(0, os.SEEK_END) - 8), 8)
        item_bytes = 4 if size_bytes > 2 * num_tokens else 2
    else:
        return None
    layout = Layout("datatrove", np.dtype(f"<u{item_bytes}"), 0, num_tokens)
    return _of_promised_size(layout, path, size_bytes, promiser)


def _raw(
    path: str, size_bytes: int, head: bytes, file: BinaryIO, dtype: np.dtype[Any] | None
) -> Layout:
    may_be_text = dtype is not None and dtype.itemsize == 1
    if verdict := content.foreign_content(file, head, may_be_text=may_be_text):
        raise TokenFileError(f"{path} {verdict}")
    if size_bytes == 0:
        raise TokenFileError(f"{path} is empty. Copy it again, or leave it out.")
    if dtype is None:
        lost_index = " If Megatron wrote it, put its .idx beside it." * path.endswith(".bin")
        raise TokenFileError(
            f"{path} has no header, so it needs a dtype. Its first bytes suggest "
            f'dtype="{content.likely_dtype(head, size_bytes)}".{lost_index}'
        )
    if size_bytes % dtype.itemsize:
        raise TokenFileError(
            f"{path} has {size_bytes:,} bytes, which is no whole number of {dtype.name} tokens. "
            "Either the copy is incomplete (copy it again) or the dtype is wrong (its first "
            f"bytes and its size suggest {content.likely_dtype(head, size_bytes)})."
        )
    return Layout("raw", dtype, 0, size_bytes // dtype.itemsize)


def open_regular_file(path: str) -> BinaryIO:
    """Open a file for reading. A pipe is refused, not waited for."""
    if not os.path.isfile(path):
        os.stat(path)  # says why, if it cannot be reached
        raise TokenFileError(f"{path} is not a regular file. Name a token file.")
    return open(path, "rb")


def _integer_at(file: BinaryIO, offset_bytes: int, num_bytes: int) -> int:
    return int.from_bytes(os.pread(file.fileno(), num_bytes, offset_bytes), "little")


def _integer_dtype(path: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind not in "iu":
        kind = "floats" if dtype.kind == "f" else f"values of dtype {dtype}"
        raise TokenFileError(
            f"{path} describes {kind}, but token ids are integers. "
            "Write the tokens again as uint16 or uint32, or leave the file out."
        )
    return dtype


def _of_promised_size(layout: Layout, path: str, size_bytes: int, promiser: str) -> Layout:
    promised_bytes = layout.header_bytes + layout.num_tokens * layout.dtype.itemsize
    if size_bytes == promised_bytes:
        return layout
    cure = (
        "The copy is incomplete: copy it again."
        if size_bytes < promised_bytes
        else "They do not belong together, or the writer was stopped: copy or write it again."
    )
    raise TokenFileError(
        f"{path} has {size_bytes:,} bytes, but {promiser} describes {promised_bytes:,}. {cure}"
    )


def _refuse_lfs_pointer(path: str, head: bytes) -> None:
    if head.startswith(content.LFS_POINTER):
        raise TokenFileError(f"{path} is a Git LFS pointer. Fetch the data: git lfs pull")
