"""The documents of a source, by their number and by their tokens."""

import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import Source, TokenStream
from pipeline_data.rows.costs import side_file_of
from tests.corpora import stream_of, write_datatrove, write_megatron


@given(
    files=st.lists(st.lists(st.integers(0, 9), max_size=30), min_size=1, max_size=3),
    held_out=st.integers(3, 20),
    seed=st.integers(0, 2**32),
)
def test_numbers_and_tokens_lead_to_each_other(tmp_path_factory, files, held_out, seed):
    folder, random = tmp_path_factory.mktemp("documents"), np.random.default_rng(seed)
    files = [[25, *lengths] for lengths in [*files, []]]
    paths = []
    for number, lengths in enumerate(files):
        write, name = [(write_megatron, f"{number}"), (write_datatrove, f"{number}.ds")][seed % 2]
        paths.append(write(folder / name, 1000 * number + np.arange(sum(lengths)), lengths=lengths))
    source = Source("a", paths[::-1], validation_tokens=held_out, boundaries="index")
    every = [
        (file, int(end - length), length)
        for file, lengths in enumerate(files)
        for length, end in zip(lengths, np.cumsum(lengths), strict=True)
    ]
    expected = {"train": every, "validation": [(0, 0, 25)]}
    for split, pieces in expected.items():
        (documents,) = stream_of(source, seq_len=2, split=split).corpus.documents
        assert [documents.locate(n) for n in range(documents.count)] == pieces
        span = documents.spans[random.integers(len(documents.spans))]
        start, stop = np.sort(random.choice(span.num_tokens + 1, 2, False)) + span.first_token
        _, numbers, _, _ = documents.around(*np.array([[span.file_index], [start], [stop - start]]))
        assert numbers.tolist() == [
            number
            for number, (file, offset, length) in enumerate(pieces)
            if file == span.file_index and max(offset, start) < min(offset + length, stop)
        ]


def test_side_files_that_are_opened_later_have_the_retry_seconds_of_the_stream(tmp_path):
    recipe = stream_of(Source("a", write_megatron(tmp_path / "a", np.arange(99) % 9))).recipe
    stream = pickle.loads(pickle.dumps(TokenStream(recipe, retry_seconds=3600)))
    (ends,) = stream.corpus.documents[0].opened_ends()
    of_costs, _ = side_file_of(stream.rows.of(0, recipe.seq_len))
    assert ends.array.store.retry_seconds == of_costs.store.retry_seconds == 3600
