import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data._native import kernels
from pipeline_data.order.mixture import Mixture

from .. import oracles
from .support import int64

SEED, SEQ_LEN = 11, 7
window_counts = st.lists(st.integers(0, 5) | st.integers(0, 2**40), min_size=1, max_size=5).filter(
    any
)


@given(
    sources=st.lists(
        st.tuples(st.integers(0, 9), window_counts, st.integers(0, 1000)), min_size=1, max_size=4
    ).filter(lambda sources: any(weight for weight, _, _ in sources)),
    first_sample=st.integers(0, 100) | st.integers(0, 2**62),
    num_samples=st.integers(1, 20) | st.integers(1, 10**6),
    rows=st.lists(st.integers(0, 22), max_size=8),
)
def test_rows_are_located_as_the_oracles_say(sources, first_sample, num_samples, rows):
    weights = {f"s{i}": weight for i, (weight, _, _) in enumerate(sources)}
    source_table, file_table, files_of, total = [], [], [], 0
    for name, (_, counts, _) in zip(weights, sources, strict=True):
        source_table.append((oracles.key_of((SEED, name)), total, sum(counts)))
        files_of.append(list(enumerate(counts, len(file_table))))
        for count in counts:
            file_table.append((total, 3 * len(file_table)))
            total += count

    def plainly(row):
        if row >= num_samples:
            return [-1] * 4
        sample = first_sample + oracles.permuted(num_samples, (SEED, first_sample), row)
        name, earlier = oracles.mixture_draw(weights, sample)
        source = list(weights).index(name)
        _, counts, carried = sources[source]
        pass_index, index = divmod(earlier + carried, sum(counts))
        window = oracles.permuted(sum(counts), (SEED, name, pass_index), index)
        for file, count in files_of[source]:
            if window < count:
                return [source, file, 3 * file + window * SEQ_LEN, pass_index]
            window -= count
        raise AssertionError("the window is in no file")

    places = kernels.locate(
        np.array(source_table, np.uint64).view(np.int64),
        int64(file_table),
        SEQ_LEN,
        oracles.key_of(SEED),
        Mixture(weights).tree,
        int64([carried for _, _, carried in sources]),
        first_sample,
        num_samples,
        rows,
    )
    assert np.transpose(places).tolist() == [plainly(row) for row in rows]
