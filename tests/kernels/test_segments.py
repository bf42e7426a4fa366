import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data._native import kernels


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
    bits = rng.random((num_micros * size, 8 * -(-seq_len // 8))) < density
    is_counted = rng.integers(0, 2, seq_len, np.uint8)
    arguments = np.packbits(bits, axis=1, bitorder="little"), is_counted, size
    cu_seqlens = np.full((num_micros, room), -1, np.int32)
    tallies = kernels.segment_bounds(*arguments, cu_seqlens)
    assert tallies == kernels.segment_bounds(*arguments, None)

    micros = bits[:, :seq_len].reshape(num_micros, size, seq_len)
    for is_end, tally, found in zip(micros, tallies, cu_seqlens, strict=True):
        num_counted = (is_end * is_counted).sum()
        is_end[:, -1] = True
        bounds = [0, *np.flatnonzero(is_end) + 1]
        assert tally == (len(bounds) - 1, np.diff(bounds).max(), num_counted)
        assert found.tolist() == (bounds + [size * seq_len] * room)[:room]
