"""Ctrl-C, handlers that save, exits and forks. Each runs in a process of its own."""

import contextlib
import gc
import os
import random
import signal
import sys
import threading
import weakref
from unittest import mock

import pytest
import torch.distributed as dist

from pipeline_data import ExchangeError, PipelineLoader, TransposedLoader
from pipeline_data.loaders.loop import Loop
from tests.loaders.expected import steps_of
from tests.ranks.world import Ranks, topology_of

pytestmark = pytest.mark.slow


@pytest.fixture
def alone():
    with Ranks(1, join=False) as process:
        yield process


class Counting:
    """A stateful iterable of micro-batches."""

    def __init__(self):
        self.next = 0

    def __iter__(self):
        while True:
            self.next += 1
            yield {"n": self.next - 1}

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def interrupt_at_random(stream, way, prefetch, count):
    """Each time that Ctrl-C was swallowed, or that a batch was lost or repeated."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    faults, swallowed, generator = [], [], random.Random(0)
    sys.unraisablehook = lambda unraisable: swallowed.append(repr(unraisable.object))
    gc.disable()  # other libraries' finalizers would swallow some
    if way == "transposed":
        loader, due = TransposedLoader(Counting(), None, micro_batch_num=1, prefetch=prefetch), 0
    else:
        loader, due = (
            PipelineLoader(stream, micro_batch_size=32, start_step=3, prefetch=prefetch),
            3,
        )
    batches = loader.micro_batches() if way == "micro_batches" else loader

    def train(steps):  # in Python 3.13, an interrupt at a loop's end can escape its `with`
        for batch in batches:
            steps.append(batch[0]["n"] if way == "transposed" else batch.step)
            if swallowed:
                faults.append(f"swallowed in {swallowed.pop()}")
                break

    for _ in range(count):
        steps, delay = [], 10 ** generator.uniform(-5, -2.5)
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay)
            train(steps)
        if steps != list(range(due, due + len(steps))):
            faults.append(f"{steps} came in place of step {due}")
        due = steps[-1] + 1 if steps else due
        if way == "transposed":  # it has lost its place, and goes on only from a state
            loader.load_state_dict(loader.state_dict())
        elif loader.state_dict()["step"] != due:
            faults.append(f"the state is not at step {due}")
    return faults


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("way", ["steps", "micro_batches", "transposed"])
def test_ctrl_c_at_any_moment_arrives_and_loses_no_batch(alone, stream, way, prefetch):
    assert alone.run(interrupt_at_random, stream, way, prefetch, 300) == [[]]


def save_in_a_handler(stream):
    loader, steps, saved = PipelineLoader(stream, micro_batch_size=2), [], []

    def save(*_):
        saved.append((loader.state_dict()["step"], len(steps)))
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))

    signal.signal(signal.SIGALRM, save)
    save()
    for batch in loader:
        steps.append(batch.step)
        if len(saved) > 300:
            break
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    assert steps == list(range(len(steps)))
    return [pair for pair in saved if pair[0] != pair[1]]


def test_a_handler_saves_exactly_the_steps_that_the_trainer_has_got(alone, stream):
    assert alone.run(save_in_a_handler, stream) == [[]]


def stuck():
    yield {}
    threading.Event().wait()


def close_in_a_handler():
    loader = TransposedLoader(stuck(), None, micro_batch_num=1, timeout=10_000)
    signal.signal(signal.SIGALRM, lambda *_: loader.close())
    steps = iter(loader)
    next(steps)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    with (
        mock.patch.object(Loop.stop, "__defaults__", (0.1,)),
        pytest.raises(ExchangeError) as error,
    ):
        next(steps)
    return str(error.value)


def test_a_handler_that_closes_the_loader_wakes_the_trainer_with_an_error_not_an_end(alone):
    assert "closed or rewound while the trainer waited" in alone.run(close_in_a_handler)[0]


def drop_a_stuck_loader_beside_a_busy_thread():
    def spin():
        while True:
            pass

    threading.Thread(target=spin, daemon=True).start()
    loader = TransposedLoader(stuck(), None, micro_batch_num=1, timeout=10_000)
    next(iter(loader))
    reference = weakref.ref(loader)
    del loader
    return reference() is None


def test_dropping_a_stuck_loader_does_not_wait_for_other_threads_work(alone):
    assert alone.run(drop_a_stuck_loader_beside_a_busy_thread, timeout=60) == [True]


def in_a_fork(function):
    """What it returns or raises, as text."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, repr(function()).encode())
        except Exception as error:
            os.write(writing, repr(error).encode())
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    return os.read(reading, 10_000).decode()


def fork_alone(stream):
    loader = PipelineLoader(stream, micro_batch_size=2, timeout=10_000)
    assert in_a_fork(lambda: steps_of(loader, 2)) == "[0, 1]"  # it has no thread yet
    steps = iter(loader)
    next(steps)
    for use in (lambda: next(steps)), (lambda: steps_of(loader)), loader.micro_batches:
        assert "belongs to the process from which this one was forked" in in_a_fork(use)
    assert in_a_fork(loader.state_dict) == repr(stream.state_at(1))
    return steps_of(loader, 5, steps)


def test_a_forked_child_is_told_at_once_that_the_loader_is_its_parents(alone, stream):
    assert alone.run(fork_alone, stream) == [[1, 2, 3, 4, 5]]


def fork_in_a_pipeline(stream):
    with PipelineLoader(stream, topology_of(pp=4), micro_batch_size=2, timeout=10_000) as loader:
        assert "was forked" in in_a_fork(lambda: steps_of(loader, 1))
        steps = iter(loader)
        next(steps)
        assert in_a_fork(loader.close) == "None"
        found = steps_of(loader, 5, steps)
        dist.barrier()
    return found


def test_a_forked_child_leaves_its_parents_connections_alone(ranks, stream):
    assert ranks.run(fork_in_a_pipeline, stream) == [[1, 2, 3, 4, 5]] * 4
