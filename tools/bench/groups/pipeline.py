"""Both loaders on the PP ranks of one pipeline: real processes, over gloo."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from pipeline_data import PipelineLoader, Topology, TransposedLoader, mpipe_owned_micros

from ..checks import check_rows, require
from ..contenders import FOUR_FIELDS, work_of
from ..corpus import STEP_ROWS, Corpus
from ..ranks import TIMEOUT_SECONDS, Turns, joined, on_ranks
from ..results import Case
from ..setting import Setting
from ..timing import bytes_from_read_calls, in_turns

_STEP_SECONDS = 0.1
_DECODING_MILLISECONDS = (25, 10)
_MICROS = 8


def cases(setting: Setting) -> Iterator[Case]:
    turns, num_steps = setting.size(3, 1), setting.size(30, 8)
    with setting.corpus(num_windows=2**13) as corpus:
        reads, waits, *rates = on_ranks(
            setting,
            2,
            partial(_megabytes_read, corpus),
            partial(_waits, corpus, turns, num_steps),
            *(partial(_decoding_rates, ms, turns, num_steps // 3) for ms in _DECODING_MILLISECONDS),
        )
        title = "PP 2, steps of 100 ms and 512 Ki tokens: the longest wait of a rank"
        case = Case(title, "% of the time", joined(waits, np.max))
        yield case.hold("after the first step", at_most=1)
        yield _reading(reads)
        if not setting.quick:
            yield _reading(*on_ranks(setting, 4, partial(_megabytes_read, corpus)))
    for milliseconds, ranks in zip(_DECODING_MILLISECONDS, rates, strict=True):
        title = f"PP 2, {milliseconds} ms to decode a micro-batch"
        case = Case(title, "micro-batches/s", joined(ranks, np.min))
        yield case.compare("TransposedLoader", "stage 0 alone", "times", at_least=1.7)


def _reading(ranks: list[Turns]) -> Case:
    case = Case(f"PP {len(ranks)}, read for a step by all ranks", "MB", joined(ranks, np.sum))
    # The allowance is for the reading of the counter itself.
    return case.compare("full", "replicated", "fraction", at_most=1.001 / len(ranks))


def _loader(corpus: Corpus, topology: Topology, num_steps: int, ownership: str) -> PipelineLoader:
    return PipelineLoader(
        corpus.stream(),
        topology,
        micro_batch_size=8,
        ownership=ownership,
        end_step=num_steps,
        timeout=TIMEOUT_SECONDS,
    )


def _megabytes_read(corpus: Corpus, topology: Topology) -> Turns:
    """By the operating system's count, not the loader's."""
    num_steps, megabytes = 8, {}
    # A process's first loader also reads the modules that it imports, so that turn is replaced.
    for ownership in ("full", "full", "replicated"):
        with _loader(corpus, topology, num_steps, ownership) as loader:
            before = bytes_from_read_calls()
            *_, last = loader
            megabytes[ownership] = [(bytes_from_read_calls() - before) / num_steps / 1e6]
        windows = work_of(corpus, loader.stream, STEP_ROWS).windows(range(num_steps - 1, num_steps))
        check_rows({name: getattr(last, name).numpy() for name in FOUR_FIELDS}, windows)
    return megabytes


def _waits(corpus: Corpus, turns: int, num_steps: int, topology: Topology) -> Turns:
    """A sleep stands for the step, as an accelerator leaves the processor free."""
    shares: Turns = {"after the first step": [], f"over {num_steps} steps from the start": []}
    for _ in range(turns):
        waits = []
        with _loader(corpus, topology, num_steps, "full") as loader:
            start = time.perf_counter()
            for _batch in loader:
                waits.append(time.perf_counter() - start)
                time.sleep(_STEP_SECONDS)
                start = time.perf_counter()
        for name, wait in zip(shares, (np.mean(waits[1:]), np.mean(waits)), strict=True):
            shares[name].append(float(100 * wait / (wait + _STEP_SECONDS)))
    return shares


def _decoded(milliseconds: int, numbers: Iterable[int]) -> Iterator[dict[str, torch.Tensor]]:
    for number in numbers:
        time.sleep(milliseconds / 1000)
        yield {"images": torch.full((4, 3, 128, 128), number, dtype=torch.int16)}


def _decoding_rates(milliseconds: int, turns: int, num_steps: int, topology: Topology) -> Turns:
    numbers = range(num_steps * _MICROS)
    owned = mpipe_owned_micros(topology.pp_size, _MICROS, topology.pp_rank)

    def transposed() -> Iterator[dict[str, torch.Tensor]]:
        own = _decoded(milliseconds, (number for number in numbers if number % _MICROS in owned))
        with TransposedLoader(own, topology, micro_batch_num=_MICROS) as loader:
            for micro_batches in loader:
                yield from micro_batches

    def rate(load: Callable[[], Iterator[dict[str, torch.Tensor]]], _: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        seen = [int(micro["images"][-1, -1, -1, -1]) for micro in load()]
        seconds = time.perf_counter() - start
        require(seen == list(numbers), "micro-batches are missing or out of order")
        return len(seen) / seconds

    # Stage 0 is spared the sending, so each rank may time that side by itself.
    loads = {
        "TransposedLoader": transposed,
        "stage 0 alone": lambda: _decoded(milliseconds, numbers),
    }
    return in_turns(loads, turns, rate)
