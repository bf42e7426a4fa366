"""What one rank of a large job asks of a bucket."""

import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from pipeline_data import PipelineLoader, Recipe, Source, TokenStream, Topology
from pipeline_data.loaders.pipeline import look_ahead, step_reader
from pipeline_data.rows import costs
from pipeline_data.storage.remote import forget_stores
from tests.cli.conftest import cli  # noqa: F401
from tests.corpora import documents, stream_of, write_megatron
from tests.storage.remote.support import NO_HEDGES

pytestmark = pytest.mark.slow


def test_with_tables_balance_takes_no_request_and_plan_says_so(cli, folder, monkeypatch):  # noqa: F811
    monkeypatch.setattr(costs, "MOST_BYTES_AT_THE_START", 0)
    write_megatron(folder.path / "web/a", documents(100_000, 0))
    source = Source("web", f"{folder.url}/web", index_dir="tables", storage_options=NO_HEDGES)
    recipe = Recipe([source], seq_len=16, global_batch_size=512, eot_token_id=0)
    Path("r.toml").write_text(recipe.to_toml())
    plan = ["plan", "r.toml", "--dp", 512, "--steps", 3]
    printed = cli.ok(*plan)
    assert "With balance=True, in steps of 1 s that is beyond" in printed and "index`" in printed
    assert "Even without balance" in cli.ok(*plan, "--cp", 4, "--step-ms", 300)
    cli.ok("index", "r.toml")
    forget_stores()
    job = cli.json(*plan)["job"]
    assert (job["per_step"], job["per_step_with_balance"]) == (512, 512)
    folder.proxy.take_records()
    stream, topology = TokenStream(recipe), Topology(dp_rank=7, dp_size=512)
    with PipelineLoader(stream, topology, micro_batch_size=1, balance=True, end_step=3) as loader:
        assert len(list(loader)) == loader.stats["requests"] == 3
    assert len(folder.proxy.take_records()) == job["opening"] + 1 + 3  # the table, the rows


def tiny_documents(folder):
    write_megatron(folder.path / "a", documents(2**21, 0, mean_length=20))
    return [
        stream_of(
            Source("a", f"{root}/a", packing="best_fit", storage_options=NO_HEDGES),
            seq_len=1024,
            global_batch_size=16,
        )
        for root in (folder.path, folder.url)
    ]


def test_the_pieces_of_a_row_are_fetched_together_and_the_gaps_are_not_held(folder):
    local, remote = tiny_documents(folder)
    with PipelineLoader(remote, micro_batch_size=2, end_step=12) as loader:
        batches = iter(loader)
        tracemalloc.start()
        assert np.array_equal(next(batches).targets, local.batch(0).targets)
        next(batches)
        time.sleep(2)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert all(np.array_equal(b.targets, local.batch(b.step).targets) for b in batches)
    assert held < 2.5 * loader.stats["bytes_fetched"] / 12
    assert loader.stats["requests"] / 12 < len(local.pieces(0).row) / 4


def test_the_look_ahead_counts_what_a_step_holds(folder, monkeypatch):
    monkeypatch.setattr(look_ahead, "_MOST_BYTES_AHEAD", 2**19)  # sixteen steps of tokens
    begun, begin = [], step_reader.StepReader._begin  # noqa: SLF001
    monkeypatch.setattr(
        step_reader.StepReader, "_begin", lambda self, step: begun.append(step) or begin(self, step)
    )
    with PipelineLoader(tiny_documents(folder)[1], micro_batch_size=2, prefetch=0) as loader:
        batches = iter(loader)
        next(batches), next(batches)
        time.sleep(0.2)
        assert sorted(begun) == [0, 1, 2]
