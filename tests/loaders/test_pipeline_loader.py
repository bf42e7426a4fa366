"""The loader in one process. Its topology may still be any that exchanges nothing."""

import gc
import io
import json
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import (
    ExchangeError,
    Phase,
    PipelineLoader,
    RecipeError,
    Source,
    StateError,
    TokenFileError,
    TokenStream,
    Topology,
)
from tests.corpora import counting_source, stream_of, write_npy
from tests.loaders.expected import FIELDS, assert_is_share, rows_of, steps_of


def validation(stream):
    return TokenStream(stream.recipe, split="validation")


def prefetch_threads():
    return [thread for thread in threading.enumerate() if "pipeline_data" in thread.name]


@given(
    dp_size=st.sampled_from([1, 2, 4]),
    micro_batch_size=st.sampled_from([1, 2, 4]),
    prefetch=st.integers(0, 3),
    read_threads=st.integers(1, 5),
    split=st.sampled_from(["train", "validation"]),
    ignore=st.booleans(),
    delimiter=st.sampled_from([(0, None), (None, 0), (None, None)]),
)
def test_a_batch_is_the_ranks_rows_of_the_step(
    stream, dp_size, micro_batch_size, prefetch, read_threads, split, ignore, delimiter
):
    recipe = replace(
        stream.recipe,
        eot_token_id=delimiter[0],
        bos_token_id=delimiter[1],
        ignore_boundary_targets=ignore and 0 in delimiter,
    )
    loader = PipelineLoader(
        TokenStream(recipe, split=split),
        Topology(dp_rank=dp_size - 1, dp_size=dp_size),
        micro_batch_size=micro_batch_size,
        prefetch=prefetch,
        read_threads=read_threads,
        start_step=1,
        end_step=5,
    )
    assert steps_of(loader) == ([1, 2, 3, 4] if split == "train" else [1, 2])


@pytest.mark.parametrize(
    ("layout", "cp_size", "columns"),
    [
        ("zigzag", 2, [[0, 1, 6, 7], [2, 3, 4, 5]]),
        ("zigzag", 4, [[0, 7], [1, 6], [2, 5], [3, 4]]),
        ("contiguous", 2, [[0, 1, 2, 3], [4, 5, 6, 7]]),
    ],
)
def test_context_parallel_ranks_get_columns_of_whole_rows(stream, layout, cp_size, columns):
    for cp_rank in range(cp_size):
        topology = Topology(cp_rank=cp_rank, cp_size=cp_size)
        options = {"micro_batch_size": 4, "context_layout": layout}
        loader = PipelineLoader(validation(stream), topology, **options)
        for batch in loader:
            assert_is_share(batch, loader, columns[cp_rank])
            assert batch.targets.is_contiguous()
        assert loader.stats["steps"] == 3


def test_split_and_micro_are_views_with_their_own_counts(stream):
    batch = next(iter(PipelineLoader(stream, micro_batch_size=4, start_step=3)))
    parts = batch.split(2)
    assert [(part.step, part.micro_batch_num) for part in parts] == [(3, 2)] * 4
    for name in (*FIELDS, "source_ids", "cu_seqlens"):
        assert torch.equal(torch.cat([getattr(part, name) for part in parts]), getattr(batch, name))
    for m in range(8):
        micro = batch.micro(m)
        starts = (micro.position_ids.flatten() == 0).nonzero().flatten().tolist()
        assert torch.equal(micro.targets, batch.targets[4 * m : 4 * m + 4])
        assert (micro.cu_seqlens.tolist(), micro.cu_seqlens.dtype) == ([*starts, 32], torch.int32)
        assert torch.equal(parts[m // 2].micro(m % 2).micro(0).cu_seqlens, micro.cu_seqlens)
    for part in [*parts, *map(batch.micro, range(8))]:
        assert part.num_targets == (part.targets != -100).sum()
        assert part.max_seqlen == part.position_ids.max() + 1
    with pytest.raises(ValueError, match="8 micro-batches, which is not a multiple of 3"):
        batch.split(3)
    with pytest.raises(IndexError):
        batch.micro(8)


def test_a_stage_that_asks_for_few_fields_still_knows_the_counts(stream):
    whole = next(iter(PipelineLoader(stream, micro_batch_size=4)))
    batch = next(iter(PipelineLoader(stream, micro_batch_size=4, fields=["segment_ids"])))
    assert batch.input_ids is batch.targets is batch.micro(1).position_ids is None
    assert (batch.num_targets, batch.max_seqlen) == (whole.num_targets, whole.max_seqlen)
    assert torch.equal(batch.cu_seqlens, whole.cu_seqlens)


def test_a_batch_that_is_kept_is_never_overwritten(stream):
    loader = PipelineLoader(stream, micro_batch_size=2, end_step=40)
    kept = list(loader)
    assert len(kept) == 40
    for batch in kept:
        assert_is_share(batch, loader)


def test_training_goes_on_and_validation_starts_again(stream):
    training = PipelineLoader(stream, micro_batch_size=2, end_step=6)
    held_out = PipelineLoader(validation(stream), micro_batch_size=2)
    assert (steps_of(training, 2), steps_of(held_out, 2)) == ([0, 1], [0, 1])
    assert (steps_of(training), steps_of(held_out)) == ([2, 3, 4, 5], [0, 1, 2])
    assert (steps_of(training), steps_of(held_out)) == ([], [0, 1, 2])


def test_a_loaded_validation_state_is_resumed_unless_its_pass_was_over(stream):
    loader = PipelineLoader(validation(stream), micro_batch_size=2)
    loader.load_state_dict(loader.stream.state_at(2))
    assert steps_of(loader) == [2]
    loader.load_state_dict(loader.state_dict())
    assert steps_of(loader) == [0, 1, 2]


@pytest.mark.parametrize("dp_size", [1, 2, 4, 8])
def test_validation_covers_each_window_once_in_equally_many_steps(tmp_path, dp_size):
    source = counting_source(tmp_path, "a", [200], validation_tokens=4 * 17 + 1)
    stream = stream_of(source, split="validation")
    shares = [
        list(PipelineLoader(stream, Topology(dp_rank=rank, dp_size=dp_size), micro_batch_size=1))
        for rank in range(dp_size)
    ]
    assert [len(share) for share in shares] == [3] * dp_size
    targets = torch.cat([batch.targets for share in shares for batch in share])
    assert sorted(targets[targets != -100].tolist()) == list(range(132, 200))
    assert sum(batch.num_targets for share in shares for batch in share) == 68


def through_json(loader, folder):
    return json.loads(json.dumps(loader.state_dict()))


def through_torch_save(loader, folder):
    buffer = io.BytesIO()
    torch.save(loader.state_dict(), buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def through_checkpoint(loader, folder):
    dcp.save({"loader": loader}, checkpoint_id=folder / "checkpoint")
    fresh = PipelineLoader(loader.stream, micro_batch_size=1)
    dcp.load({"loader": fresh}, checkpoint_id=folder / "checkpoint")
    return fresh.state_dict()


@pytest.mark.filterwarnings("ignore:.*(torch.distributed is|existing checkpoint)")
@pytest.mark.parametrize("store", [through_json, through_torch_save, through_checkpoint])
def test_a_state_survives_storage(stream, tmp_path, store):
    loader = PipelineLoader(stream, micro_batch_size=2)
    steps_of(loader, 4)
    resumed = PipelineLoader(stream, micro_batch_size=4)
    resumed.load_state_dict(store(loader, tmp_path))
    assert steps_of(resumed, 2) == [4, 5]


def test_stopping_twice_at_any_steps_on_other_layouts_gives_the_rows_of_an_unbroken_run(tmp_path):
    # The first pass ends with step 2, and the phases start at steps 4 and 5.
    source = counting_source(tmp_path, "a", [4 * 24 + 1])
    stream = stream_of(source, phases=[Phase(4, global_batch_size=16), Phase(5, skip_steps=1)])
    unbroken = [stream.batch(step).input_ids.tolist() for step in range(7)]
    for stops in [(first, second, 7) for first in range(7) for second in range(first, 7)]:
        state, seen = stream.state_at(0), []
        for stop, (dp_size, pp_size, size) in zip(
            stops, [(2, 1, 2), (4, 2, 1), (1, 3, 8)], strict=True
        ):
            steps = range(state["step"], stop)
            batches = [np.zeros((stream.batch_size(step), 4), int) for step in steps]
            for dp_rank in range(dp_size):
                topology = Topology(dp_rank=dp_rank, dp_size=dp_size, pp_size=pp_size)
                loader = PipelineLoader(
                    stream, topology, micro_batch_size=size, ownership="replicated"
                )
                loader.load_state_dict(state)
                for whole, batch in zip(batches, loader, strict=False):
                    whole[rows_of(len(whole), size, dp_rank, dp_size)] = batch.input_ids
            state = loader.state_dict()
            seen += [whole.tolist() for whole in batches]
        assert seen == unbroken


@pytest.mark.parametrize("prefetch", [0, 2])
def test_loading_in_mid_iteration_rewinds(stream, prefetch):
    loader, steps = PipelineLoader(stream, micro_batch_size=2, end_step=5, prefetch=prefetch), []
    for batch in loader:
        steps.append(batch.step)
        assert loader.state_dict()["step"] == batch.step + 1
        if steps == [0, 1, 2, 3]:
            loader.load_state_dict(stream.state_at(2))
    assert steps == [0, 1, 2, 3, 2, 3, 4]


def test_a_refused_state_leaves_the_loader_as_it_was(stream):
    loader = PipelineLoader(stream, micro_batch_size=2)
    steps_of(loader, 2)
    foreign = TokenStream(replace(stream.recipe, seed=5)).state_at(9)
    with pytest.raises(StateError, match="seed was 5"):
        loader.load_state_dict(foreign)
    assert steps_of(loader, 1) == [2]
    with pytest.warns(UserWarning, match="seed was 5") as warnings:
        loader.load_state_dict(foreign, strict=False)
    assert (steps_of(loader, 1), warnings[0].filename) == ([9], __file__)


def test_max_passes_ends_the_loop_and_a_later_end_step_is_refused_at_once(tmp_path):
    stream = stream_of(counting_source(tmp_path, "a", [4 * 20 + 1], max_passes=1))
    assert steps_of(PipelineLoader(stream, micro_batch_size=2)) == [0, 1]
    for options in ({"end_step": 3}, {"start_step": 3}):
        with pytest.raises(IndexError, match="source 'a' beyond max_passes"):
            PipelineLoader(stream, micro_batch_size=2, **options)


def test_a_batch_that_the_layout_does_not_divide_is_refused_before_the_first_step(tmp_path):
    source = counting_source(tmp_path, "a", [100])
    stream = stream_of(source, global_batch_size=96)
    message = r"96 is not a multiple of .* = 8 \* 8. Use micro_batch_size 4, 6 or 12"
    with pytest.raises(RecipeError, match=message):
        PipelineLoader(stream, Topology(dp_size=8), micro_batch_size=8)
    with pytest.raises(RecipeError, match="Use dp_size 4, 6 or 8"):
        PipelineLoader(stream, Topology(dp_size=5), micro_batch_size=1)
    phases = [Phase(50, global_batch_size=6), Phase(60, global_batch_size=8)]
    loader = PipelineLoader(stream_of(source, phases=phases), micro_batch_size=4)
    with pytest.raises(RecipeError, match="global_batch_size 6"):
        next(iter(loader))
    loader.load_state_dict(loader.stream.state_at(60))
    assert steps_of(loader, 1) == [60]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"micro_batch_size": 0}, ValueError, "micro_batch_size"),
        ({"ownership": "ful"}, ValueError, "Did you mean 'full'"),
        ({"context_layout": "ring"}, ValueError, "context_layout"),
        (
            {"topology": Topology(cp_size=8), "context_layout": "zigzag"},
            RecipeError,
            "16 chunks, but seq_len 8",
        ),
        ({"topology": Topology(pp_size=2)}, ValueError, "needs its pp_group"),
        ({"topology": "pp"}, TypeError, "must be a Topology"),
        ({"stream": "recipe.toml"}, TypeError, "must be a TokenStream"),
        ({"fields": ["labels"]}, ValueError, "A field must be one of"),
        ({"device": "gpu"}, ValueError, "device"),
        ({"prefetch": -1}, ValueError, "prefetch"),
        ({"read_threads": 0}, ValueError, "read_threads"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"start_step": 3, "end_step": 2}, ValueError, "end_step"),
    ],
)
def test_a_bad_argument_is_refused_at_once(stream, options, error, message):
    with pytest.raises(error, match=message):
        PipelineLoader(**{"stream": stream, "micro_batch_size": 2} | options)


def test_no_layout_is_guessed_when_a_launcher_has_announced_a_world(stream, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(ValueError, match="world of 8 ranks the loader needs a topology"):
        PipelineLoader(stream, micro_batch_size=2)
    with pytest.raises(ValueError, match="init_process_group first"):
        Topology.data_parallel()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_stats_are_flat_and_count_consumed_steps(stream, prefetch):
    loader = PipelineLoader(stream, micro_batch_size=2, prefetch=prefetch)
    assert set(loader.stats.values()) == {0}
    steps_of(loader, 2)
    stats = loader.stats
    assert stats.pop("wait_seconds") > 0 or prefetch  # then the steps may have been ready
    assert stats == {
        "steps": 2,
        "bytes_read": 9 * (24 * 4 + 8 * 2),
        "retries": 0,
        "bytes_sent": 0,
        "bytes_received": 0,
        "samples/web": 24,
        "samples/code": 8,
    }


@pytest.mark.parametrize("prefetch", [0, 3])
def test_a_read_error_comes_at_its_own_step_and_loses_nothing(tmp_path, prefetch):
    tokens = np.arange(161)
    path = write_npy(tmp_path / "a", np.where(tokens == 81, 999, tokens))
    stream = stream_of(Source("a", path), vocab_size=200, allow="touched_files")
    bad_step = next(step for step in range(5) if 80 in stream.locate(step).offset)
    loader = PipelineLoader(stream, micro_batch_size=2, prefetch=prefetch)
    with pytest.raises(TokenFileError, match=f"PP rank 0 .* step {bad_step}. {path} has the id"):
        steps_of(loader)
    assert loader.state_dict()["step"] == bad_step > 0
    write_npy(path, range(161))
    assert steps_of(loader, 1) == [bad_step]


@pytest.mark.slow
def test_only_the_trainers_wait_times_out(stream, monkeypatch):
    loader = PipelineLoader(stream, micro_batch_size=2, timeout=0.5, prefetch=1)
    steps_of(loader, 1)
    time.sleep(0.7)
    release, kernel_at = threading.Event(), type(stream).kernel_at
    monkeypatch.setattr(type(stream), "kernel_at", lambda *a: release.wait() and kernel_at(*a))
    batches = iter(loader)
    assert next(batches).step == 1
    with pytest.raises(ExchangeError, match="Step 2 has not come in 0.5 s: this rank is still"):
        next(batches)
    release.set()
    assert steps_of(loader, 1) == [2]


def test_a_thread_runs_only_while_it_is_needed(stream):
    gc.collect()
    before = prefetch_threads()
    inline = PipelineLoader(stream, micro_batch_size=2, prefetch=0)
    with PipelineLoader(stream, micro_batch_size=2) as loader:
        steps_of(inline, 1)
        assert prefetch_threads() == before
        steps_of(loader, 1)
        assert len(prefetch_threads()) == len(before) + 1
    assert prefetch_threads() == before
    assert loader.state_dict()["step"] == 1
    with pytest.raises(ValueError, match="closed"):
        iter(loader)
    steps_of(PipelineLoader(stream, micro_batch_size=2), 1)  # dropped without close()
    assert prefetch_threads() == before


def test_a_device_that_is_no_gpu_is_honoured(stream):
    batch = next(iter(PipelineLoader(stream, micro_batch_size=2, device="meta")))
    assert {getattr(batch, n).device.type for n in (*FIELDS, "source_ids", "cu_seqlens")} == {
        "meta"
    }
    assert batch.micro(1).max_seqlen > 0


def test_a_source_that_is_not_drawn_is_still_in_the_stats(stream):
    unused = Source("later", stream.recipe.sources[1].paths, weight=0)
    recipe = replace(stream.recipe, sources=[*stream.recipe.sources, unused])
    assert PipelineLoader(TokenStream(recipe), micro_batch_size=2).stats["samples/later"] == 0
