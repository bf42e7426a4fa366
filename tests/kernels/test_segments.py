import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data._native import kernels

from .support import assembly_of, marks_of


@given(
    seq_len=st.integers(1, 20) | st.integers(1, 400),
    size=st.integers(1, 3),
    num_micros=st.integers(0, 3),
    density=st.sampled_from([0, 0.005, 0.05, 0.5, 1]),
    room=st.integers(0, 30),
    seed=st.integers(0, 2**32),
)
def test_bounds_and_tallies_are_those_of_the_bits(seq_len, size, num_micros, density, room, seed):
    rng = np.random.default_rng(seed)
    # Bits after a row's last position are set too, and must have no effect.
    ends, no_target = rng.random((2, num_micros * size, 8 * -(-seq_len // 8))) < density
    is_counted = rng.random(seq_len) < 0.5
    marks, columns = marks_of(ends, no_target), np.packbits(is_counted, bitorder="little")
    assembly = assembly_of(len(marks), seq_len, marks=marks)
    outputs = kernels.StepOutputs(assembly=assembly, columns=columns, micro_batch_size=size)
    outputs.count()
    facts, padded = outputs.bounds(min_segments=room)

    expected_facts, expected_bounds = [], []
    planes = (plane[:, :seq_len].reshape(num_micros, size, seq_len) for plane in (ends, no_target))
    for is_end, is_ignored in zip(*planes, strict=True):
        is_end[:, -1] = True
        bounds = [0, *np.flatnonzero(is_end) + 1]
        num_targets = (~is_ignored & is_counted).sum()
        expected_facts.append((num_targets, len(bounds) - 1, np.diff(bounds).max()))
        expected_bounds.append(bounds)
    assert facts == expected_facts
    width = max([room + 1, *map(len, expected_bounds)])
    assert padded.tolist() == [
        n for own in expected_bounds for n in (own + own[-1:] * width)[:width]
    ]
