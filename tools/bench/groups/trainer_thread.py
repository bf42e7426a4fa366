"""What a trainer's thread that runs pure Python loses to the loader, which needs the GIL too."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from pipeline_data import PipelineLoader, Topology

from ..corpus import Corpus
from ..ranks import TIMEOUT_SECONDS, Turns, on_ranks
from ..results import Case
from ..setting import Setting

_STEP_SECONDS = 0.1
_TURN_STEPS = 4  # a whole round, so that each turn has all of the loader's work
_FIRST_STEPS = 32  # in which rounds grow, and memory is touched for the first time


def cases(setting: Setting) -> Iterator[Case]:
    num_turns = setting.size(25, 2)
    with setting.corpus(num_windows=2**13, is_log_normal=True) as corpus:
        windows = partial(_losses, "windows", corpus, {}, num_turns)
        packed = partial(_losses, "best_fit", corpus, {"packing": "best_fit"}, num_turns)
        turns = setting.apart(partial(windows, Topology()))
        turns |= setting.apart(partial(packed, Topology()))
        ((first_rank, _),) = on_ranks(setting, 2, partial(_losses, "PP 2", corpus, {}, num_turns))
    case = Case(
        "Lost by a trainer's thread, in steps of 100 ms", "% of the time", turns | first_rank
    )
    yield case.hold("windows", at_most=0.2).hold("best_fit", at_most=0.2).hold("PP 2", at_most=0.5)


def _losses(
    name: str, corpus: Corpus, options: dict[str, Any], num_turns: int, topology: Topology
) -> Turns:
    """Only PP rank 0 spins."""
    stream, shares = corpus.stream(**options), []
    train = _spin if topology.pp_rank == 0 else _sleep
    with PipelineLoader(stream, topology, micro_batch_size=8, timeout=TIMEOUT_SECONDS) as loader:
        batches = iter(loader)
        for _ in range(_FIRST_STEPS):
            _batch = next(batches)
        time.sleep(2 * _STEP_SECONDS)
        for _ in range(num_turns):
            lost = 0.0
            for _ in range(_TURN_STEPS):
                start = time.perf_counter()
                _batch = next(batches)
                lost += time.perf_counter() - start + train()
            shares.append(100 * lost / _TURN_STEPS / _STEP_SECONDS)
        time.sleep(_STEP_SECONDS)  # so that no rank closes while another takes its last step
    return {name: shares}


def _spin() -> float:
    """The seconds of a step in which this thread did not run."""
    clock, ran_before = time.perf_counter, time.thread_time()
    start = now = clock()
    while now < start + _STEP_SECONDS:
        now = clock()
    return now - start - (time.thread_time() - ran_before)


def _sleep() -> float:
    time.sleep(_STEP_SECONDS)
    return 0
