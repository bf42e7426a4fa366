"""A kind of row is one class, and nothing else knows of it."""

import dataclasses
import pickle

import numpy as np
import pytest

from pipeline_data import PipelineLoader, RecipeError, Source, StateError
from pipeline_data.rows.kinds import KINDS, Rows
from tests.cli.conftest import cli
from tests.corpora import stream_of, write_megatron, write_raw

__all__ = ["cli"]

LENGTHS = [3, 5, 1, 8, 11, 2, 6, 4]
TOKENS = 1 + np.arange(sum(LENGTHS))
STARTS = np.cumsum(LENGTHS) - LENGTHS


class Alone(Rows):
    """Each document has a row of its own, and loses what does not fit."""

    packing = "alone"

    @property
    def num_rows(self):
        return self.documents.count

    def pieces(self, pass_index, number):
        piece = self.documents.locate(number)
        return [piece._replace(length=min(piece.length, self.seq_len))]


del KINDS["alone", "rows"]  # so that other tests' messages do not name it


@pytest.fixture
def source(tmp_path, monkeypatch):
    with pytest.raises(RecipeError, match="packing"):
        Source("a", "a.bin", packing="alone")
    monkeypatch.setitem(KINDS, ("alone", "rows"), Alone)
    path = write_megatron(tmp_path / "a", TOKENS, lengths=LENGTHS)
    write_raw(f"{path}.loss", TOKENS % 4 > 0, "uint8")
    return Source("a", path, packing="alone")


def test_its_rows_have_all_fields_and_their_masks(source):
    batch = pickle.loads(pickle.dumps(stream_of(source, seq_len=8))).batch(0)
    rows = np.argsort(batch.input_ids[:, 0])
    for row, start, length in zip(rows, STARTS, np.minimum(LENGTHS, 8), strict=True):
        own, rest = TOKENS[start : start + length].tolist(), 8 - length
        assert batch.input_ids[row].tolist() == own + [0] * rest
        assert batch.targets[row].tolist() == [t if t % 4 else -100 for t in own[1:]] + [-100] * (
            rest + 1
        )
        assert batch.position_ids[row].tolist() == [*range(length), *range(rest)]


def test_it_is_mixed_balanced_validated_and_resumed(source, tmp_path):
    other = Source("b", write_megatron(tmp_path / "b", 100 + TOKENS), weight=1)
    own = dataclasses.replace(source, weight=1, validation_tokens=9)
    stream = stream_of(own, other, seq_len=8)
    with PipelineLoader(stream, micro_batch_size=2, balance=True, end_step=3) as loader:
        for batch in loader:
            assert np.array_equal(batch.targets, stream.batch(batch.step).targets[batch.rows])
            assert sorted(batch.source_ids.tolist()) == [0] * 4 + [1] * 4
    held_out = stream_of(own, other, seq_len=8, split="validation").batch(0).input_ids
    assert sorted(held_out[:, 0]) == [0] * 6 + TOKENS[STARTS[-2:]].tolist()
    rows = stream.documents(2)
    row, number = next((r, n) for r, s, n in zip(*rows[:3], strict=True) if s == 0)
    assert (2, row) in stream.steps_of("a", number, end_step=3)
    assert stream.resume_step(loader.state_dict()) == 3
    changed = stream_of(dataclasses.replace(own, packing="best_fit"), other, seq_len=8)
    with pytest.raises(StateError, match="had the packing 'alone' and now has 'best_fit'"):
        changed.resume_step(loader.state_dict())


def test_the_commands_know_it(source, tmp_path, cli):
    (recipe := tmp_path / "recipe.toml").write_text(stream_of(source, seq_len=8).recipe.to_toml())
    (planned,) = cli.json("plan", recipe)["sources"]
    assert planned["padding"] == 1 - np.minimum(LENGTHS, 8).sum() / 64
    rows = cli.json("show", recipe, "--step", "0")["rows"]
    assert sum(row["segments"][0]["ends_document"] for row in rows) == len(LENGTHS) - 1
