"""Several steps in one native call: they are what Python makes of them one by one."""

import contextlib
import os
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

from pipeline_data import (
    Exclude,
    FillInTheMiddle,
    MaskRepeats,
    Phase,
    PipelineLoader,
    Source,
    TokenFileError,
)
from pipeline_data.batch.fields import empty_batch
from pipeline_data.loaders.pipeline import step_reader
from pipeline_data.loaders.pipeline.step_reader import StepReader
from pipeline_data.rows import shuffled
from pipeline_data.storage.ranges import ReadOptions
from tests.corpora import counting_source, documents, stream_of, write_megatron
from tests.loaders.expected import FIELDS, assert_is_share, steps_of
from tests.ranks.world import topology_of

KINDS = {
    "windows": {},
    "windows by the index": {"boundaries": "index"},
    "best_fit": {"packing": "best_fit"},
    "whole": {"packing": "whole", "overlong": "split", "pad_to_multiple": 4},
    "shuffled windows": {"shuffle": "documents"},
    "shuffled whole": {"shuffle": "documents", "packing": "whole", "overlong": "truncate"},
}
NUM_STEPS = 150


def stream_with(folder, kinds, has_masks=False, **options):
    sources = []
    for seed, kind in enumerate(kinds):
        tokens = documents(12_000, seed, mean_length=11)
        path = write_megatron(folder / f"part{seed}", tokens, "int32" if seed % 2 else "uint16")
        if has_masks:
            (tokens % 3 > 0).tofile(f"{path}.loss")
        sources.append(Source(f"part{seed}", path, **KINDS[kind], **options))
    phases = [Phase(70, global_batch_size=8), Phase(111, seq_len=16)]
    return stream_of(*sources, seq_len=32, global_batch_size=4, eot_token_id=0, phases=phases)


def by_python(stream, step, rows, touched):
    plan, reader = stream.plan(step, rows), stream.reader_at(step)
    batch = empty_batch(len(rows), reader.rule.seq_len, FIELDS)
    edits = stream.edits(step, rows, plan)
    reader.read_and_assemble(
        plan, reader.rule.outputs(batch, len(rows)), ReadOptions(1, touched), edits
    )
    return batch, Counter(plan.source), reader.files.stored_bytes(plan)


@contextlib.contextmanager
def counting(name):
    """Calls of a method of `StepReader`."""
    method = getattr(StepReader, name)
    with mock.patch.object(StepReader, name, autospec=True, side_effect=method) as calls:
        yield calls


def check_run(stream, topology=None, **options):
    """Returns the loader's statistics, its rounds, and those that were Python's."""
    samples, touched, num_bytes = Counter(), Counter(), 0
    loader = PipelineLoader(stream, topology, micro_batch_size=1, end_step=NUM_STEPS, **options)
    with loader, counting("_read") as rounds, counting("_read_in_python") as in_python:
        for step, batch in enumerate(loader):
            expected, drawn, size = by_python(stream, step, batch.rows.tolist(), touched)
            for name in FIELDS:
                assert np.array_equal(getattr(batch, name), getattr(expected, name))
            assert_is_share(batch, loader)
            samples, num_bytes = samples + drawn, num_bytes + size
    assert step == NUM_STEPS - 1
    assert {s: loader.stats[f"samples/part{s}"] for s in samples} == samples
    if not topology:  # else it has read and changed only its own rows
        assert loader.stats["bytes_read"] == num_bytes
        assert {name: loader.stats[name] for name in touched} == touched
    return loader.stats, rounds.call_count, in_python.call_count


@pytest.mark.parametrize("has_masks", [False, True], ids=["plain", "masks"])
@pytest.mark.parametrize("kinds", [*([kind] for kind in KINDS), [*KINDS]], ids="+".join)
def test_every_kind_of_row_is_made_natively_in_rounds(tmp_path, kinds, has_masks):
    _, num_rounds, in_python = check_run(stream_with(tmp_path, kinds, has_masks))
    assert num_rounds < NUM_STEPS / 2
    # Python makes each pass of shuffled documents, and with it the first step that needs it.
    assert in_python <= (8 if any("shuffled" in kind for kind in kinds) else 0)


TRANSFORMS = [
    MaskRepeats(min_count=2, max_period=1, start_step=23),
    FillInTheMiddle(60, 61, 62, start_step=42),
    Exclude(range(0, 500, 3), start_step=53),
    Exclude(range(0, 500, 5), start_step=90),
]


@pytest.mark.parametrize("kind", KINDS)
def test_built_in_transforms_run_natively_from_their_own_steps_on(tmp_path, kind):
    stream = stream_with(tmp_path, [kind, "windows"], has_masks=True, transforms=TRANSFORMS)
    stats, _, in_python = check_run(stream)
    assert in_python <= (8 if "shuffled" in kind else 0)
    assert all(stats[counter] for counter in stream.changes.counters)


def drop_first_target(row):
    row.is_target[0] = False


def test_a_function_among_the_transforms_leaves_every_step_to_python(tmp_path):
    stream = stream_with(tmp_path, ["windows"], transforms=[*TRANSFORMS, drop_first_target])
    assert check_run(stream)[1:] == (NUM_STEPS, NUM_STEPS)


def test_an_excluded_document_does_not_hide_a_bad_id(tmp_path):
    path = write_megatron(tmp_path / "a", [*range(1, 30), 999, 0], lengths=[31])
    source = Source("a", path, transforms=[Exclude([0])])
    with pytest.raises(TokenFileError, match="has the id 999"):
        stream_of(source, seq_len=30, eot_token_id=0, vocab_size=50).batch(0)


def test_the_next_pass_is_begun_in_time_also_when_python_finds_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffled, "_MANY_DOCUMENTS", 1)
    stream = stream_with(tmp_path, ["shuffled windows"])
    rows = stream.finder_at(0).rows[0]
    half = rows.num_rows // 2 // 4
    for step in range(half + 3):
        assert rows.has_yet_to_begin(1) or step >= half
        stream.batch(step)
    assert not rows.has_yet_to_begin(1)


def run_in_a_pipeline(stream, prefetches):
    prefetch = prefetches[dist.get_rank()]
    return check_run(stream, topology_of(pp=4), prefetch=prefetch, timeout=60)[:2]


def test_a_pipeline_exchanges_whole_rounds_and_its_ranks_may_prefetch_differently(ranks, tmp_path):
    kinds = ["best_fit", "shuffled whole", "windows"]
    stream = stream_with(tmp_path, kinds, has_masks=True, transforms=TRANSFORMS)
    alike, mixed = (ranks.run(run_in_a_pipeline, stream, own) for own in ([2] * 4, [2, 0, 5, 1]))
    for (stats, num_rounds), (mixed_stats, mixed_rounds) in zip(alike, mixed, strict=True):
        assert num_rounds < NUM_STEPS / 2 and mixed_rounds == NUM_STEPS
        assert stats["bytes_read"] == mixed_stats["bytes_read"]


def run_into_a_bad_id(stream, pp_size):
    topology = topology_of(pp=4) if pp_size > 1 else None
    loader, steps = PipelineLoader(stream, topology, micro_batch_size=1, timeout=60), []
    with loader, pytest.raises(TokenFileError, match="has the id 9,999") as error:
        for batch in loader:
            assert_is_share(batch, loader)
            steps.append(batch.step)
    return len(steps), loader.state_dict()["step"], str(error.value)


@pytest.mark.parametrize("bad_step", [41, 42, 45])
def test_an_error_within_a_round_comes_at_its_own_step(ranks, tmp_path, bad_step):
    source = counting_source(tmp_path, "a", [4 * 4 * 100 + 1])
    options = {"global_batch_size": 4, "vocab_size": 5000}
    stream = stream_of(source, **options)
    tokens = np.load(stream.files[0].path)
    tokens[stream.locate(bad_step).offset[2] + 1] = 9999
    np.save(stream.files[0].path, tokens)
    stream = stream_of(source, **options)
    for taken, saved, message in (
        run_into_a_bad_id(stream, 1),
        *ranks.run(run_into_a_bad_id, stream, 4),
    ):
        assert taken == saved == bad_step and f"could not read step {bad_step}." in message


def test_rounds_begin_anew_where_validation_repeats(tmp_path):
    source = counting_source(tmp_path, "a", [4000], validation_tokens=4 * 8 * 30 + 13)
    stream = stream_of(source, split="validation")
    with PipelineLoader(stream, micro_batch_size=8) as loader:
        micros = loader.micro_batches(repeat=True)
        assert [next(micros).step for _ in range(100)] == [step % 31 for step in range(100)]
        assert steps_of(loader) == [*range(31)]


def test_rounds_stay_small_while_reading_is_slow(tmp_path, monkeypatch):
    monkeypatch.setattr(step_reader, "_SLOW_SECONDS", 0)
    assert check_run(stream_with(tmp_path, ["windows"]))[1] == NUM_STEPS


def test_an_index_that_is_overwritten_in_place_is_not_called_damaged(tmp_path):
    stream = stream_with(tmp_path, ["best_fit"])
    stream.batch(0)
    with open(tmp_path / "part0.idx", "r+b") as index:
        size = index.seek(0, os.SEEK_END)
        index.seek(0)
        index.write(np.random.default_rng(0).bytes(size))
    os.utime(tmp_path / "part0.idx", (1, 1))
    with pytest.raises(TokenFileError, match="has been replaced"):
        stream.batch(1)
