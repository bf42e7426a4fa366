"""Fixed shapes, and a background thread that can be kept off the device."""

import threading
import time

import pytest
import torch

from pipeline_data import PipelineLoader, RecipeError, TransposedLoader
from tests.loaders.expected import steps_of


def test_max_segments_fixes_every_shape_and_keeps_the_bounds(stream):
    options = {"micro_batch_size": 4, "end_step": 6}
    fixed = PipelineLoader(stream, max_segments=20, **options)
    for batch, plain in zip(fixed, PipelineLoader(stream, **options), strict=True):
        assert batch.cu_seqlens.shape == (batch.micro_batch_num, 21)
        assert {part.cu_seqlens.shape for part in batch.split(2)} == {(2, 21)}
        for m in range(batch.micro_batch_num):
            micro, bounds = batch.micro(m), plain.micro(m).cu_seqlens.tolist()
            assert micro.cu_seqlens.tolist() == bounds + [32] * (21 - len(bounds))
            assert (micro.max_seqlen, micro.num_targets) == (8, plain.micro(m).num_targets)


def test_too_many_segments_are_an_error_that_gives_the_number_needed(stream):
    options = {"micro_batch_size": 4, "end_step": 9}
    counts = [batch.cu_seqlens.shape[1] - 1 for batch in PipelineLoader(stream, **options)]
    most, step = max(counts), counts.index(max(counts))
    loader = PipelineLoader(stream, max_segments=most - 1, **options)
    with pytest.raises(RecipeError, match=f"step {step} has {most} segments, but max_segments"):
        list(loader)
    assert loader.state_dict()["step"] == step
    assert len(list(PipelineLoader(stream, max_segments=most, **options))) == 9
    with pytest.raises(ValueError, match="max_segments must be at least 4"):
        PipelineLoader(stream, max_segments=3, **options)


def test_a_pause_holds_the_thread_back_until_it_ends():
    loaded, is_at_4 = [], threading.Event()

    def source():
        for number in range(9):
            loaded.append(number)
            if number == 4:
                is_at_4.set()
            yield {"x": torch.tensor(number)}

    with TransposedLoader(source(), None, micro_batch_num=1, prefetch=3) as loader:
        steps = iter(loader)
        next(steps)
        while len(loaded) < 4:
            time.sleep(0.001)
        with loader.paused(), loader.paused():
            assert next(steps)[0]["x"] == 1  # it was ready, and makes room for step 4
            assert not is_at_4.wait(0.1)
        assert is_at_4.wait(60)


def test_a_pause_waits_for_work_that_has_begun():
    has_begun, events = threading.Event(), []

    def source():
        yield {}
        has_begun.set()
        time.sleep(0.1)
        events.append("loaded")
        yield {}

    with TransposedLoader(source(), None, micro_batch_num=1, prefetch=1) as loader:
        next(iter(loader))
        assert has_begun.wait(60)
        with loader.paused():
            assert events == ["loaded"]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_taking_rewinding_and_closing_within_a_pause_do_not_hang(stream, prefetch):
    loader = PipelineLoader(stream, micro_batch_size=2, prefetch=prefetch, timeout=60)
    before = set(threading.enumerate())
    with loader.paused():
        assert steps_of(loader, 5) == [0, 1, 2, 3, 4]
        loader.load_state_dict(stream.state_at(1))
        assert steps_of(loader, 2) == [1, 2]
        loader.close()
        assert set(threading.enumerate()) <= before
