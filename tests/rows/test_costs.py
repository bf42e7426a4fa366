"""The tables of costs give what the rows really cost."""

from pathlib import Path

import numpy as np
import pytest

from pipeline_data import Phase, Recipe, Source, TokenFileError, TokenStream
from pipeline_data.formats import document_ends
from pipeline_data.rows import costs, packed
from pipeline_data.rows.kinds import cost_unit
from tests.cli.conftest import cli  # noqa: F401
from tests.corpora import documents, write_megatron

KINDS = [
    {},
    {"boundaries": "index"},
    {"packing": "best_fit"},
    {"packing": "whole", "overlong": "split", "pad_to_multiple": 4},
    {"packing": "whole", "overlong": "truncate"},
]


def recipe_in(folder, seq_len, **options):
    for number, size in enumerate([700, 1, 90]):
        tokens = documents(size * seq_len, number, mean_length=seq_len / 2)
        write_megatron(folder / f"web/{number}", tokens)
    source = Source("web", folder / "web", validation_tokens=13 * seq_len + 3, **options)
    phases = [Phase(2, seq_len=seq_len // 2)]
    return Recipe([source], seq_len=seq_len, global_batch_size=900, eot_token_id=0, phases=phases)


def assert_costs_are_the_rows(stream, step):
    squares = 2 * stream.batch(step).position_ids.sum(axis=1) + stream.seq_len_at(step)
    assert (
        stream.costs(step).tolist()
        == np.ceil(squares / cost_unit(stream.seq_len_at(step))).tolist()
    )


@pytest.mark.parametrize("shuffle", ["rows", "documents"])
@pytest.mark.parametrize("options", KINDS, ids=str)
@pytest.mark.parametrize("seq_len", [8, 520])
def test_with_and_without_a_table(tmp_path, monkeypatch, seq_len, options, shuffle):
    monkeypatch.setattr(document_ends, "_BLOCK_ENDS", 97)
    monkeypatch.setattr(packed, "_GROUPS_LISTED_A_CALL", 1)
    recipe = recipe_in(tmp_path, seq_len, shuffle=shuffle, **options)
    for split, step in [("train", 0), ("train", 2), ("validation", 0)]:
        assert_costs_are_the_rows(stream := TokenStream(recipe, split=split), step)
        stream.prepare_costs(step)
        assert_costs_are_the_rows(stream, step)
        assert stream.finder_at(step).rows[0].known_costs(*np.zeros((2, 1), int)) is not None


@pytest.mark.parametrize("options", KINDS[:3], ids=str)
def test_index_writes_the_tables_of_a_large_source(cli, tmp_path, monkeypatch, caplog, options):  # noqa: F811
    monkeypatch.setattr(costs, "MOST_BYTES_AT_THE_START", 1000)
    recipe = recipe_in(tmp_path, 16, **options)
    Path("r.toml").write_text(recipe.to_toml())
    claim = TokenStream(recipe).prepare_costs(0)
    assert "slow on many ranks. Run `python -m pipeline_data index`" in caplog.text
    written = cli.json("index", "r.toml")["costs"]
    assert len(written) == 2 and cli.json("index", "r.toml")["costs"] == []
    caplog.clear()
    stream = TokenStream(recipe)
    assert stream.prepare_costs(0) != claim
    assert stream.prepare_costs(2) and not caplog.text
    assert_costs_are_the_rows(stream, 0), assert_costs_are_the_rows(stream, 2)
    data = Path(written[0]).read_bytes()
    for damaged in (data[:-2], data[:99] + bytes([data[99] ^ 1]) + data[100:]):
        Path(written[0]).write_bytes(damaged)
        with pytest.raises(TokenFileError, match="is damaged or incomplete. Run"):
            TokenStream(recipe).prepare_costs(0)
    assert cli.json("index", "r.toml")["costs"] == written[:1]
    assert Path(written[0]).read_bytes() == data


def test_index_renews_a_table_whose_files_have_changed_between_their_samples(cli, monkeypatch):  # noqa: F811
    monkeypatch.setattr(costs, "MOST_BYTES_AT_THE_START", 0)
    recipe = Recipe([Source("a", "a", packing="best_fit")], seq_len=32, global_batch_size=900)
    Path("r.toml").write_text(recipe.to_toml())
    lengths, paths, claims = np.random.default_rng(0).integers(1, 20, 9000), [], []
    for _ in range(2):
        write_megatron("a", np.ones(lengths.sum()), lengths=lengths)
        paths += cli.json("index", "r.toml")["costs"]
        claims.append((stream := TokenStream(recipe)).prepare_costs(0))
        assert_costs_are_the_rows(stream, 0)
        lengths[1000:3500] = np.sort(lengths[1000:3500])
    assert paths[0] == paths[1] and claims[0] != claims[1]


def test_rows_beyond_the_limit_are_looked_up(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(costs, "MOST_ROWS", 500)
    (stream := TokenStream(recipe_in(tmp_path, 16))).prepare_costs(0)
    assert "hold 500 rows" in caplog.text
    assert_costs_are_the_rows(stream, 0)
