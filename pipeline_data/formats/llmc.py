"""llm.c's format: a header of 256 int32, starting with a magic number, a version and a count."""

import struct

import numpy as np

from ..errors import TokenFileError
from .layout import Candidate, Layout, check_size

_HEADER_BYTES = 1024
_DTYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
_OTHER_FILES = {20240522: "evaluation", 20240328: "tokenizer"}


def parse(candidate: Candidate) -> Layout | None:
    path, head = candidate.path, candidate.head
    if len(head) < 12 or head[32:_HEADER_BYTES].strip(b"\0"):
        return None
    magic, version, num_tokens = struct.unpack_from("<3I", head)
    if magic in _OTHER_FILES:
        raise TokenFileError(
            f"{path} is an llm.c {_OTHER_FILES[magic]} file, not a token file. Leave it out."
        )
    if (magic, version) in _DTYPES:
        layout = Layout("llmc", np.dtype(_DTYPES[magic, version]), _HEADER_BYTES, num_tokens)
        return check_size(candidate, layout, "its header")
    if any(magic == known for known, _ in _DTYPES):
        raise TokenFileError(
            f"{path} has llm.c's magic number {magic} with the unknown version {version}. "
            "Write it again with version 1 (uint16) or 7 (uint32)."
        )
    return None
