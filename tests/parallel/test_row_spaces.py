"""A new kind of row is one class: reading, exchange and assembly need not know of it."""

from dataclasses import replace

import numpy as np
import pytest

from pipeline_data import PipelineLoader
from pipeline_data.tokens.marks import pack_marks
from pipeline_data.tokens.plan import Plan
from pipeline_data.tokens.row_spaces import Combined, Windows
from tests.corpora import counting_source, stream_of
from tests.parallel.expected import steps_of
from tests.parallel.ranks import topology_of

SEQ_LEN = 8


class TwoPieces:
    """Serves source 1. Row `n` is 3 tokens from `n`, 2 tokens from `n + 50`, and padding."""

    def __init__(self, file, num_rows):
        self.file, self.num_rows = file, {1: num_rows}

    def plan(self, source, pass_index, number):
        count = len(source)
        ends = np.tile(np.isin(range(SEQ_LEN), [2, 4]), (count, 1))
        return Plan(
            source,
            pass_index,
            row=np.arange(count).repeat(2),
            file=np.full(2 * count, self.file),
            offset=np.add.outer(number, [0, 50]).ravel(),
            length=np.tile([3, 2], count),
            marks=pack_marks(ends, no_target=ends | (np.arange(SEQ_LEN) > 4)),
        )


@pytest.fixture
def stream(tmp_path):
    sources = counting_source(tmp_path, "a", [100], 1), counting_source(tmp_path, "b", [100], 1000)
    stream = stream_of(*sources, seq_len=SEQ_LEN, global_batch_size=16, eot_token_id=1001)
    spaces = [Windows({0: stream.parts.spans[0]}, SEQ_LEN), TwoPieces(1, stream.num_windows["b"])]
    stream.parts = replace(stream.parts, row_space=Combined(spaces, SEQ_LEN))
    return stream


def test_rows_of_several_pieces_mix_with_windows(stream):
    batch, where = stream.batch(0), stream.locate(0)
    assert sorted(where.source) == [0] * 8 + [1] * 8
    for row, (source, offset) in enumerate(zip(where.source, where.offset, strict=True)):
        found = [getattr(batch, name)[row].tolist() for name in batch.fields]
        if source == 0:
            tokens = [*range(offset + 1, offset + 10)]
            assert found == [tokens[:-1], tokens[1:], [0] * 8, [*range(8)]]
        else:
            first = 1000 + offset
            assert found == [
                [first, first + 1, first + 2, first + 50, first + 51, 0, 0, 0],
                [first + 1, first + 2, -100, first + 51, -100, -100, -100, -100],
                [0, 0, 0, 1, 1, 2, 2, 2],
                [0, 1, 2, 0, 1, 0, 1, 2],
            ]


def load_on_a_pipeline(stream, ownership):
    options = {"micro_batch_size": 1, "ownership": ownership, "end_step": 3}
    return steps_of(PipelineLoader(stream, topology_of(pp=4), **options))


@pytest.mark.parametrize("ownership", ["full", "min", "replicated"])
def test_their_marks_travel_with_them(ranks, stream, ownership):
    assert ranks.run(load_on_a_pipeline, stream, ownership) == [[0, 1, 2]] * 4
