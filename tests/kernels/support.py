"""Arguments for the kernels. Tests pass them by name, so that no test pins their order."""

import os

import numpy as np
import pytest

from pipeline_data._native import kernels
from pipeline_data.rows.plan import Plan
from pipeline_data.storage.ranges import FileEntry

# A signal cannot interrupt a kernel, so only a thread can report one that hangs.
ends_in_time = pytest.mark.timeout(120, method="thread")

FIELDS = {
    "input_ids": np.int64,
    "targets": np.int64,
    "segment_ids": np.int32,
    "position_ids": np.int64,
}
OUTPUTS = FIELDS | {"marks": np.uint8}
UNTOUCHED = 0x5A


def int64(values):
    return np.array(values, np.int64)


def outputs_for(num_rows, seq_len):
    columns = dict.fromkeys(OUTPUTS, seq_len) | {"marks": 2 * ((seq_len + 7) // 8) + 1}
    return {name: np.full((num_rows, columns[name]), UNTOUCHED, OUTPUTS[name]) for name in OUTPUTS}


def assembly_of(num_rows, seq_len, **given):
    """With no delimiter and no outputs, but for those given."""
    rule = {"eot_token_id": -1, "bos_token_id": -1, "ignore_boundary_targets": False}
    arguments = rule | dict.fromkeys(OUTPUTS) | given
    return kernels.Assembly(num_rows=num_rows, seq_len=seq_len, **arguments)


def marks_of(ends, no_target, has_ends=True):
    planes = [np.packbits(plane, axis=1, bitorder="little") for plane in (ends, no_target)]
    return np.column_stack([*planes, np.broadcast_to(has_ends, len(ends))]).astype(np.uint8)


def plan_of(num_rows, row, file, offset, length, marks=None):
    unused = int64([0] * num_rows)
    pieces = {"row": row, "file": file, "offset": offset, "length": length}
    return Plan(unused, unused, **{k: int64(v) for k, v in pieces.items()}, marks=marks)


def plan_of_windows(files, offsets, seq_len):
    """File -1 stands for a row without a piece."""
    files, offsets = int64(files), int64(offsets)
    rows = np.flatnonzero(files != -1)
    return plan_of(len(files), rows, files[rows], offsets[rows], [seq_len + 1] * len(rows))


def table_of(entries, seq_len=9, width=2):
    return kernels.Reader(files=kernels.Files(tuple(entries)), seq_len=seq_len, width=width)


def evict(path):
    """Drop a file from the page cache."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def words_of(seed):
    state = np.random.PCG64(seed).state["state"]
    return np.array([*divmod(state["state"], 2**64), *divmod(state["inc"], 2**64)], np.uint64)


def write_entry(path, tokens, *, header=b"", id_limit=2**16):
    """Write a token file, and return its entry for `Files`."""
    path.write_bytes(header + tokens.tobytes())
    head = tokens[:64].tobytes()
    return FileEntry(
        path=os.fsencode(path),
        size_bytes=len(header) + tokens.nbytes,
        header_bytes=len(header),
        head_bytes=len(head),
        head_checksum=kernels.checksum(head),
        item_bytes=tokens.itemsize,
        is_swapped=not tokens.dtype.isnative,
        id_limit=id_limit,
    )


def read(table, files, offsets, *, seq_len, width=2, num_threads=1):
    """A failure's piece, cause and detail, and the windows. All threads start, cached or not."""
    windows = np.full((len(files), seq_len + 1), UNTOUCHED, f"u{width}")
    plan, tokens = plan_of_windows(files, offsets, seq_len), windows.view(np.uint8)
    failure = table.read(plan, tokens=tokens, num_threads=num_threads, cached_first=False)
    return failure and failure[:3], windows
