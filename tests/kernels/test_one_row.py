"""Finding one row of a group gives what packing the whole group does.

tests/rows/test_packing.py holds both to docs/order.md, on groups that Python can pack in time.
"""

import numpy as np
import pytest

from pipeline_data._native import kernels

from .support import int64

KINDS = {
    "log-normal": lambda rng, size, n: np.ceil(rng.lognormal(np.log(size / 7), 1, n)),
    "tiny": lambda rng, size, n: rng.geometric(1 / max(2, size // 30), n),
    "around half a row": lambda rng, size, n: rng.integers(size // 3, size * 2 // 3 + 2, n),
    "few lengths": lambda rng, size, n: rng.choice([0, 1, size // 4, size, 3 * size + 1], n),
    "whole rows": lambda rng, size, n: np.full(n, size),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seq_len", [4, 64, 200])
@pytest.mark.parametrize("is_exact", [True, False], ids=["best_fit", "whole"])
def test_each_row_is_as_in_the_packed_group(kind, seq_len, is_exact):
    rng = np.random.default_rng(seq_len)
    for _ in range(20):
        size = int(rng.integers(2, 40)) * seq_len
        ends = np.cumsum(KINDS[kind](rng, seq_len, 8 * size).astype(np.int64))
        table = int64([(-1, 0, len(ends) - 1, ends[-1], 0, -1, 0)])
        indexes = kernels.Indexes(kernels.Files(()), table, (ends,))
        kept = 2**62 if is_exact else int(rng.choice([2**62, seq_len, 0]))
        multiple = 1 if is_exact else int(rng.choice([1, 2, 4]))
        num_rows = size // seq_len + 1 if is_exact else 2 * size
        groups = int64([(0, 0, 0, size, size, num_rows, is_exact, kept, multiple)])
        finder = kernels.GroupFinder(indexes, int64([0]), groups, seq_len)

        whole = finder.groups_of(*np.zeros((3, 1), np.int64))
        assert not whole.run({}, 1, True)
        _, _, offset, length, row = map(np.array, whole.pieces())
        rows = np.arange(row.max(initial=-1) + 1)
        marks = np.empty((len(rows), 2 * -(-seq_len // 8) + 1), np.uint8)
        single = finder.search(0 * rows, 0 * rows, rows, marks)
        assert not single.run({}, 1, True)
        found_row, _, found_offset, found_length, _ = single.pieces()

        order = np.argsort(row, kind="stable")
        assert np.array_equal([found_row, found_offset], [row[order], offset[order]])
        assert np.array_equal(np.minimum(found_length, seq_len), length[order])
