"""Arguments for the kernels, made without the rest of the package."""

import os

import numpy as np
import pytest

from pipeline_data._native import kernels

# A signal cannot interrupt a kernel, so only a thread can report one that hangs.
ends_in_time = pytest.mark.timeout(120, method="thread")

OUTPUTS = {
    "input_ids": np.int64,
    "targets": np.int64,
    "segment_ids": np.int32,
    "position_ids": np.int64,
    "segment_ends": np.uint8,
}
UNTOUCHED = 0x5A


def int64(values):
    return np.array(values, np.int64)


def outputs_for(num_rows, seq_len):
    columns = dict.fromkeys(OUTPUTS, seq_len) | {"segment_ends": (seq_len + 7) // 8}
    return {name: np.full((num_rows, columns[name]), UNTOUCHED, OUTPUTS[name]) for name in OUTPUTS}


def words_of(seed):
    state = np.random.PCG64(seed).state["state"]
    return np.array([*divmod(state["state"], 2**64), *divmod(state["inc"], 2**64)], np.uint64)


def write_entry(path, tokens, *, header=b"", id_limit=2**16):
    """Write a token file, and return its entry for a `FileTable`."""
    path.write_bytes(header + tokens.tobytes())
    head = tokens[:64].tobytes()
    return (
        os.fsencode(path),
        len(header) + tokens.nbytes,
        len(header),
        len(head),
        kernels.checksum(head),
        tokens.itemsize,
        not tokens.dtype.isnative,
        id_limit,
    )


def read(table, files, offsets, *, seq_len, width=2, num_threads=1, cached_first=False):
    """The failure, if any, and the windows."""
    windows = np.full((len(files), seq_len + 1), UNTOUCHED, f"u{width}")
    places = int64(files), int64(offsets)
    return table.read(*places, windows.view(np.uint8), None, num_threads, cached_first), windows
