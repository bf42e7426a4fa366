"""Trainers that pull micro-batches, on stages that ask at different times or never."""

import itertools
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

from pipeline_data import (
    ExchangeError,
    PipelineLoader,
    RecipeError,
    StateError,
    TokenFileError,
    TokenStream,
)
from tests.corpora import counting_source, stream_of
from tests.loaders.expected import FIELDS, rows_of, steps_of
from tests.ranks.world import logged, topology_of


def validation(stream):
    return TokenStream(stream.recipe, split="validation")


def take(loader, micro_batches, count=None):
    """Checks each micro-batch against the stream, and returns its step and its number."""
    stream, size, place, found = loader.stream, loader.micro_batch_size, loader.topology, []
    for micro in itertools.islice(micro_batches, count):
        rows = rows_of(stream.batch_size(micro.step), size, place.dp_rank, place.dp_size)
        parts = [stream.batch(micro.step, rows[m : m + size]) for m in range(0, len(rows), size)]
        number = next(
            m
            for m, part in enumerate(parts)
            if all((getattr(part, n) == getattr(micro, n).numpy()).all() for n in FIELDS)
        )
        assert micro.micro_batch_num == 1 and micro.cu_seqlens.ndim == 1
        found.append((micro.step, number))
    return found


@pytest.mark.parametrize("prefetch", [0, 2])
def test_micro_batches_come_step_after_step_across_a_change_of_batch_size(stream, prefetch):
    loader = PipelineLoader(stream, micro_batch_size=8, start_step=2, end_step=4, prefetch=prefetch)
    micro_batches = loader.micro_batches()
    assert take(loader, micro_batches) == [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2), (3, 3)]
    assert list(micro_batches) == []
    assert (loader.state_dict()["step"], loader.stats["steps"]) == (4, 2)


def test_a_count_that_a_later_step_contradicts_is_refused_before_the_first_batch(stream):
    with pytest.raises(RecipeError, match="At step 3 .* is 32, but the trainer takes 16 rows"):
        PipelineLoader(stream, micro_batch_size=8).micro_batches(per_step=2)
    for options, per_step in [({"end_step": 3}, 2), ({"start_step": 3}, 4)]:
        loader = PipelineLoader(stream, micro_batch_size=8, **options)
        assert len(take(loader, loader.micro_batches(per_step=per_step), 5)) == 5


def test_a_count_that_is_a_function_is_asked_at_each_step_and_a_refusal_loses_nothing(stream):
    loader, count = PipelineLoader(stream, micro_batch_size=8, start_step=2), 2
    micro_batches = loader.micro_batches(per_step=lambda: count)
    assert take(loader, micro_batches, 2) == [(2, 0), (2, 1)]
    with pytest.raises(RecipeError, match="At step 3 .* 2 micro-batches of 8 on each of 1 DP"):
        next(micro_batches)
    count = 4
    assert take(loader, micro_batches, 1) == [(3, 0)]


@pytest.mark.parametrize(("per_step", "error"), [(0, ValueError), (2.0, TypeError)])
def test_a_bad_count_is_refused(stream, per_step, error):
    with pytest.raises(error, match="per_step must be"):
        PipelineLoader(stream, micro_batch_size=8).micro_batches(per_step=per_step)


def test_in_mid_step_the_state_is_the_steps_start_or_without_a_count_an_error(stream):
    loader = PipelineLoader(stream, micro_batch_size=8, end_step=3)
    assert [loader.state_dict()["step"] for _ in loader.micro_batches(per_step=2)] == [
        0,
        1,
        1,
        2,
        2,
        3,
    ]
    loader = PipelineLoader(stream, micro_batch_size=8)
    micro_batches = loader.micro_batches()
    take(loader, micro_batches, 3)
    with pytest.raises(StateError, match="taken 1 micro-batches of step 1, but not all"):
        loader.state_dict()
    next(micro_batches)
    assert loader.state_dict()["step"] == 2


@pytest.mark.parametrize("prefetch", [0, 2])
def test_loading_a_state_restarts_the_same_iterator_in_mid_step_and_after_its_end(stream, prefetch):
    loader = PipelineLoader(stream, micro_batch_size=8, end_step=3, prefetch=prefetch)
    micro_batches = loader.micro_batches(per_step=2)
    take(loader, micro_batches, 3)
    loader.load_state_dict(loader.state_dict())
    assert take(loader, micro_batches) == [(1, 0), (1, 1), (2, 0), (2, 1)]
    loader.load_state_dict(stream.state_at(2))
    assert take(loader, micro_batches) == [(2, 0), (2, 1)]


@pytest.mark.parametrize("later", [iter, PipelineLoader.micro_batches, PipelineLoader.serve])
def test_another_loop_ends_an_iterator_of_micro_batches(stream, later):
    loader = PipelineLoader(stream, micro_batch_size=8)
    older = loader.micro_batches()
    take(loader, older, 2)
    newer = later(loader)
    with pytest.raises(StateError, match="Another loop has started"):
        next(older)
    assert newer is None or next(newer).step == 1


def test_micro_batches_end_an_iterator_of_steps(stream):
    loader = PipelineLoader(stream, micro_batch_size=8)
    older = iter(loader)
    next(older)
    assert take(loader, loader.micro_batches(), 1) == [(1, 0)]
    with pytest.raises(StateError, match="Another loop has started"):
        next(older)


def test_a_closed_loader_refuses_rather_than_ends(stream):
    with PipelineLoader(stream, micro_batch_size=8) as loader:
        micro_batches = loader.micro_batches()
        next(micro_batches)
    with pytest.raises(ValueError, match="closed"):
        next(micro_batches)


def test_a_read_error_loses_no_micro_batch(tmp_path):
    stream = stream_of(counting_source(tmp_path, "a", [4 * 8 + 1]), allow="touched_files")
    path = stream.files[0].path
    loader = PipelineLoader(stream, micro_batch_size=4, prefetch=0)
    micro_batches = loader.micro_batches()
    take(loader, micro_batches, 2)
    with open(path, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        last = file.read()
        file.truncate(file.tell() - 4)
    with pytest.raises(TokenFileError):
        next(micro_batches)
    with open(path, "ab") as file:
        file.write(last)
    assert take(loader, micro_batches, 2) == [(1, 0), (1, 1)]


def test_repeat_goes_round_and_round(stream):
    loader = PipelineLoader(validation(stream), micro_batch_size=16)
    micro_batches = loader.micro_batches(repeat=True)
    assert [step for step, _ in take(loader, micro_batches, 7)] == [0, 1, 2, 0, 1, 2, 0]
    loader.load_state_dict(loader.stream.state_at(3))
    assert [step for step, _ in take(loader, micro_batches, 4)] == [0, 1, 2, 0]


@pytest.mark.parametrize("start", [iter, PipelineLoader.micro_batches])
def test_a_validation_loop_that_was_left_starts_again_also_after_a_resume(stream, start):
    def resumed(state):
        fresh = PipelineLoader(validation(stream), micro_batch_size=16)
        fresh.load_state_dict(state)
        return [batch.step for batch in start(fresh)]

    loader = PipelineLoader(validation(stream), micro_batch_size=16)
    for batch in start(loader):
        in_mid_pass = loader.state_dict()
        if batch.step == 1:
            break
    assert resumed(loader.state_dict()) == [0, 1, 2]
    assert resumed(in_mid_pass) == resumed(loader.stream.state_at(2)) == [2]
    loader.load_state_dict(in_mid_pass)
    assert loader.state_dict() == in_mid_pass


def test_a_training_loop_that_was_left_goes_on(stream):
    loader = PipelineLoader(stream, micro_batch_size=16)
    take(loader, loader.micro_batches(), 2)
    assert loader.state_dict()["step"] == 2


def test_a_serving_loader_has_no_state(stream):
    loader = PipelineLoader(stream, micro_batch_size=8)
    loader.serve()
    with pytest.raises(StateError, match=r"state_at\(step\)"):
        loader.state_dict()


def ask_one_after_another(stream, serving, ownership):
    """As in 1F1B, a stage asks only after it has heard from the one before."""
    rank, found = dist.get_rank(), []
    with PipelineLoader(
        stream, topology_of(pp=4), micro_batch_size=4, ownership=ownership, timeout=60
    ) as loader:
        micro_batches = loader.serve() if rank in serving else loader.micro_batches()
        for first_step in (0, 6, 1):
            if first_step:
                loader.load_state_dict(stream.state_at(first_step))
            for _ in range(20):
                if rank > 0:
                    dist.recv(torch.zeros(1), rank - 1)
                if rank not in serving:
                    found += take(loader, micro_batches, 1)
                if rank < 3:
                    dist.send(torch.zeros(1), rank + 1)
            dist.barrier()
        return found, loader.stats


@pytest.mark.slow
@pytest.mark.parametrize(
    ("serving", "ownership"),
    [((), "full"), ((1, 2), "full"), ((1, 2), "replicated"), ((0,), "min")],
)
def test_stages_ask_at_their_own_times_or_serve(ranks, stream, serving, ownership):
    def from_step(first):
        steps = range(first, 10)
        return [(step, m) for step in steps for m in range(stream.batch_size(step) // 4)][:20]

    results = ranks.run(ask_one_after_another, stream, serving, ownership)
    for rank, (found, _) in enumerate(results):
        assert found == ([] if rank in serving else from_step(0) + from_step(6) + from_step(1))
    stats = results[3][1]
    if ownership == "full":  # the serving ranks have done their share, and been sent nothing
        rows = sum(count for name, count in stats.items() if name.startswith("samples/"))
        assert stats["bytes_received"] == rows * 3 // 4 * 9 * 4
        assert stats["bytes_sent"] == rows // 4 * 9 * 4 * (3 - len(serving))


def serve_three_passes(stream):
    with PipelineLoader(stream, topology_of(pp=4), micro_batch_size=4, timeout=60) as loader:
        steps = []
        for _ in range(3):
            if dist.get_rank() in (1, 2):
                loader.serve()
            else:
                steps += [micro.step for micro in loader.micro_batches()][::4]
            dist.barrier()
        return steps


@pytest.mark.slow
def test_a_rank_serves_one_validation_pass_after_another(ranks, stream):
    passes = [0, 1, 2] * 3
    assert ranks.run(serve_three_passes, validation(stream)) == [passes, [], [], passes]


def serve_and_be_left(stream):
    loader = PipelineLoader(stream, topology_of(pp=4), micro_batch_size=4, timeout=60)
    if dist.get_rank() != 1:
        with loader:
            take(loader, loader.micro_batches(), 1)
            dist.barrier()
        return None
    with logged() as messages:
        before = set(threading.enumerate())
        loader.serve()
        (thread,) = set(threading.enumerate()) - before
        time.sleep(0.2)
        dist.barrier()
        thread.join(60)
        return messages()[-1]


@pytest.mark.slow
def test_a_serving_rank_keeps_its_peers_pace_and_ends_with_them(ranks, stream):
    message = ranks.run(serve_and_be_left, stream)[1]
    assert "has stopped serving" in message
    assert int(message.partition("get step ")[2].partition(":")[0]) <= 3


def repeat_on_one_rank(stream):
    with PipelineLoader(stream, topology_of(pp=4), micro_batch_size=4, timeout=60) as loader:
        with pytest.raises(ExchangeError, match="repeat is"):
            next(loader.micro_batches(repeat=dist.get_rank() == 2))
        dist.barrier()


@pytest.mark.slow
def test_stages_must_agree_on_repeating(ranks, stream):
    ranks.run(repeat_on_one_rank, validation(stream))


def never_ask_on_rank_1(stream):
    topology = topology_of(pp=4)
    with PipelineLoader(stream, topology, micro_batch_size=4, timeout=2) as loader:
        if dist.get_rank() != 1:
            with pytest.raises(
                ExchangeError, match=r"rank 1 did not come.* micro_batches\(\), and serve"
            ):
                steps_of(loader)
        dist.barrier()


@pytest.mark.slow
def test_the_timeout_at_the_first_step_names_the_cure(ranks, stream):
    ranks.run(never_ask_on_rank_1, stream)


def test_a_new_loop_in_mid_step_is_refused_unless_the_step_is_loaded_again(stream):
    with PipelineLoader(stream, micro_batch_size=4) as loader:
        first = next(loader.micro_batches())
        with pytest.raises(StateError, match="start step 0 again.* taken 1 micro-batches"):
            loader.micro_batches()
        loader.load_state_dict(stream.state_at(0))
        assert torch.equal(next(loader.micro_batches()).input_ids, first.input_ids)
