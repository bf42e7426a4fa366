"""What one rank of a large job asks of a bucket."""

import itertools
import pickle
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from pipeline_data import Exclude, Phase, PipelineLoader, Recipe, Source, TokenStream, Topology
from pipeline_data.loaders.pipeline import look_ahead, step_reader
from pipeline_data.rows import costs
from pipeline_data.storage.remote import RemoteStore, forget_stores
from pipeline_data.storage.remote.failures import Cause, Failure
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


def test_the_look_ahead_does_not_take_large_steps_for_small_ones(folder):
    write_megatron(folder.path / "a", documents(2**18, 0))
    source = Source("a", f"{folder.url}/a", storage_options=NO_HEDGES)
    stream = stream_of(source, global_batch_size=1, phases=[Phase(4, seq_len=1024)])
    folder.proxy.take_records()
    with PipelineLoader(stream, micro_batch_size=1, prefetch=0) as loader:
        assert [batch.step for batch in itertools.islice(loader, 4)] == [0, 1, 2, 3]
        time.sleep(0.2)
        assert len(folder.proxy.take_records()) == 5


def test_plan_counts_the_look_ups_of_exclude(cli, folder):  # noqa: F811
    write_megatron(folder.path / "a", documents(2**21, 0))
    source = Source("a", f"{folder.url}/a", transforms=[Exclude([5])], storage_options=NO_HEDGES)
    stream = stream_of(source, seq_len=64, eot_token_id=0)
    Path("r.toml").write_text(stream.recipe.to_toml())
    with PipelineLoader(stream, micro_batch_size=1, end_step=20) as loader:
        assert len(list(loader)) == 20
    planned = cli.json("plan", "r.toml", "--steps", 20)["requests"]["total"]
    assert planned == pytest.approx(loader.stats["requests"], rel=0.2) and planned >= 2 * 8 * 20


def test_an_outage_is_waited_out_on_a_rank_that_has_not_opened_the_files(folder):
    write_megatron(folder.path / "a", documents(20_000, 0))
    options = {"endpoint": folder.proxy.url(), "retry_seconds": 30}
    sent = pickle.dumps(
        stream := stream_of(Source("a", f"{folder.url}/a", storage_options=options))
    )
    right, attempt = stream.batch(0).targets, RemoteStore._attempt  # noqa: SLF001
    forget_stores()
    until = time.monotonic() + 3

    def unreachable(*arguments):
        if time.monotonic() < until:
            raise Failure(Cause.UNREACHABLE, "the connection is refused")
        return attempt(*arguments)

    with mock.patch.object(RemoteStore, "_attempt", unreachable):
        assert np.array_equal(pickle.loads(sent).batch(0).targets, right)
