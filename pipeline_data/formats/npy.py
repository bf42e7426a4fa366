"""What `numpy.save` writes."""

import io
import math
import re
import threading

import numpy as np

from ..errors import TokenFileError
from ..storage.arrays import Layout
from ..storage.store import HEAD_BYTES
from .candidate import Candidate, check_integers, check_size

_LONGEST_HEADER_BYTES = 2**14  # NumPy refuses a longer one
_WITHOUT_MAGIC = re.compile(rb".{10,48}?(\{'descr': '|'fortran_order': )", re.DOTALL)
# NumPy parses with `ast`, which in Python 3.11 fails at random if two threads use it at once.
_PARSING = threading.Lock()


def parse(candidate: Candidate, *, may_be_bool: bool = False) -> Layout | None:
    path, head = candidate.path, candidate.head
    if not head.startswith(np.lib.format.MAGIC_PREFIX) and not _WITHOUT_MAGIC.match(head):
        return None
    if int.from_bytes(head[8:10], "little") > HEAD_BYTES - 12:
        head = candidate.file.read(0, _LONGEST_HEADER_BYTES)
    header = io.BytesIO(head)
    try:
        major, _ = np.lib.format.read_magic(header)
        with _PARSING:
            if major == 1:
                shape, _, dtype = np.lib.format.read_array_header_1_0(header)
            elif major in (2, 3):  # they differ only in the encoding of field names
                shape, _, dtype = np.lib.format.read_array_header_2_0(header)
            else:
                raise ValueError(f"version {major} is unknown")
    except Exception as error:  # NumPy's parser raises ValueError, SyntaxError, TokenError and more
        raise TokenFileError(
            f"{path} has a damaged .npy header ({error}). Copy or write it again."
        ) from None
    dtype = np.dtype(np.uint8) if may_be_bool and dtype.kind == "b" else check_integers(path, dtype)
    if min(shape, default=0) < 0:
        raise TokenFileError(f"{path} has a damaged .npy header ({shape}). Copy or write it again.")
    if 0 not in shape and sum(length > 1 for length in shape) > 1:
        raise TokenFileError(
            f"{path} holds an array of shape {shape}, whose rows may be padded or shuffled. "
            "If they are neither, flatten it: numpy.save(new_path, numpy.load(path).ravel())."
        )
    layout = Layout("npy", dtype, header.tell(), math.prod(shape))
    return check_size(candidate, layout, "its header")
