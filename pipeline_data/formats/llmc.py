"""llm.c's format: a header of 256 int32, starting with a magic number, a version and a count."""

import struct

import numpy as np

from ..errors import TokenFileError
from ..storage.arrays import Layout
from .candidate import Candidate, check_size

_HEADER_BYTES = 1024
_DTYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
_OTHER_FILES = {20240522: "evaluation", 20240328: "tokenizer"}


def parse(candidate: Candidate) -> Layout | None:
    path, head = candidate.path, candidate.head
    if len(head) < 12:
        return None
    magic, version, num_tokens = struct.unpack_from("<3I", head)
    # Tokens can spell a magic number. So two of three signs must agree: one may be damaged.
    has_magic = magic in _OTHER_FILES or any(magic == known for known, _ in _DTYPES)
    has_padding = not head[32:_HEADER_BYTES].strip(b"\0")
    has_count = candidate.file.size_bytes - _HEADER_BYTES in (2 * num_tokens, 4 * num_tokens)
    if has_magic + has_padding + (has_count and num_tokens > 0) < 2:
        return None
    if not has_magic:
        raise TokenFileError(
            f"{path} has llm.c's header, but {magic} in place of its magic number. It is damaged, "
            "or from a fork of llm.c. Copy it again, or write it with the magic number 20240520 "
            "(uint16) or 20240801 (uint32)."
        )
    if magic in _OTHER_FILES:
        raise TokenFileError(
            f"{path} is an llm.c {_OTHER_FILES[magic]} file, not a token file. Leave it out."
        )
    if (magic, version) in _DTYPES:
        layout = Layout("llmc", np.dtype(_DTYPES[magic, version]), _HEADER_BYTES, num_tokens)
        return check_size(candidate, layout, "its header")
    raise TokenFileError(
        f"{path} has llm.c's magic number {magic} with the unknown version {version}. "
        "Write it again with version 1 (uint16) or 7 (uint32)."
    )
