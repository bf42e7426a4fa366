"""What a trainer's thread that runs pure Python loses to the loader, which needs the GIL too."""

import statistics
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
_GAP_SECONDS = 3e-6  # a turn of the loop takes a twentieth of this, unless something stops it


def cases(setting: Setting) -> Iterator[Case]:
    sizes = setting.size(7, 1), setting.size(15, 4)
    with setting.corpus(num_windows=2**13, is_log_normal=True) as corpus:
        windows = partial(_losses, "windows", corpus, {}, *sizes)
        packed = partial(_losses, "best_fit", corpus, {"packing": "best_fit"}, *sizes)
        turns = setting.apart(partial(windows, Topology())) | setting.apart(
            partial(packed, Topology())
        )
        ((first_rank, _),) = on_ranks(setting, 2, partial(_losses, "PP 2", corpus, {}, *sizes))
    case = Case(
        "Lost by a trainer's thread, in steps of 100 ms", "% of the time", turns | first_rank
    )
    for name in case.turns:
        case.hold(name, at_most=0.5)
    yield case


def _losses(
    name: str,
    corpus: Corpus,
    options: dict[str, Any],
    turns: int,
    num_steps: int,
    topology: Topology,
) -> Turns:
    """Only PP rank 0 spins. What it loses without a loader, to the machine, is taken off."""
    stream, shares = corpus.stream(**options), []
    train = _spin if topology.pp_rank == 0 else _sleep
    for _ in range(turns):
        lost = []
        with PipelineLoader(
            stream, topology, micro_batch_size=8, timeout=TIMEOUT_SECONDS
        ) as loader:
            batches = iter(loader)
            for _ in range(5 + num_steps):
                start = time.perf_counter()
                _batch = next(batches)
                lost.append(time.perf_counter() - start + train())
            time.sleep(_STEP_SECONDS)  # so that no rank closes while another takes its last step
        anyway = statistics.median(train() for _ in range(num_steps // 2))
        shares.append(100 * (statistics.median(lost[5:]) - anyway) / _STEP_SECONDS)
    return {name: shares}


def _spin() -> float:
    """The seconds of a step in which this thread stood still."""
    clock, lost = time.perf_counter, 0.0
    stop = (before := clock()) + _STEP_SECONDS
    while before < stop:
        now = clock()
        if now - before > _GAP_SECONDS:
            lost += now - before
        before = now
    return lost


def _sleep() -> float:
    time.sleep(_STEP_SECONDS)
    return 0
