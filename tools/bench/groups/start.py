"""Time and memory from a list of paths to the first batch."""

import ctypes
import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from pipeline_data import Batch, Phase, Recipe, Source, TokenStream

from ..checks import check_rows, require
from ..contenders import STREAM, work_of
from ..corpus import STEP_ROWS, Corpus
from ..processes import costs, in_a_process
from ..results import Case
from ..setting import Setting
from ..timing import Cost, cost_of

HEADLINE = "First batch, 10 million samples over 100 sources"

_NUM_SAMPLES = 10_000_000
_ONE_BY_ONE = "6 calls a pair, one after the other"
_FIRST, _CACHED = "megatron-core, first start", "megatron-core, cached"


def cases(setting: Setting) -> Iterator[Case]:
    yield from _beside_megatron(setting)
    with setting.scratch() as folder:
        few, many = (_zeros(folder / str(n), 1, n) for n in (250_000, 250_000_000))
        yield from _growth(
            setting,
            "by windows and step",
            {
                "250,000 windows": partial(_plain_start, few),
                "250 million windows": partial(_plain_start, many),
                "250 million windows, step 10**7": partial(_plain_start, many, 10**7),
            },
            at_most=1.5,
        )
        counts = (100, 1000) if setting.quick else (1000, 10_000)
        jobs = {
            f"{n:,} files": partial(_plain_start, _zeros(folder / str(n), n, 99)) for n in counts
        }
        yield from _growth(setting, "by files", dict(jobs), at_most=12)
    yield _slow_metadata(setting)
    yield _transition(setting)


def _transition(setting: Setting) -> Case:
    with setting.corpus(60, 600) as corpus:
        recipe = corpus.stream().recipe
        weights = {source.name: 1 / (1 + n) for n, source in enumerate(recipe.sources)}
        recipe = replace(recipe, phases=(Phase(9, weights=weights, transition_steps=10**6),))
        times = [cost_of(partial(TokenStream, recipe))[0][0] for _ in range(setting.size(5, 1))]
    case = Case(
        "A stream with a transition of a million steps over 60 sources", "ms", {STREAM: times}
    )
    return case.hold(STREAM, at_most=1000)


def _slow_metadata(setting: Setting) -> Case:
    count, shim = setting.size(2000, 50), str(setting.compiled("slow_metadata.c"))
    with setting.corpus(count, 2 * count) as corpus:
        times = in_a_process(partial(_opening_times, corpus), LD_PRELOAD=shim)
    case = Case(f"Opening {count:,} Megatron pairs, 2 ms a metadata call", "ms", times)
    for name in ("named by their folder", "each a source"):
        case.compare(name, _ONE_BY_ONE, "fraction", at_most=1 / 20)
    return case


def _opening_times(corpus: Corpus) -> dict[str, list[float]]:
    def one_by_one() -> None:
        for path in corpus.paths:
            for name in (path, path.with_suffix(".idx")):
                os.stat(name)
                os.fstat(descriptor := os.open(name, os.O_RDONLY))
                os.close(descriptor)

    def milliseconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return 1e3 * (time.perf_counter() - start)

    by_folder = Recipe([Source("all", corpus.paths[0].parent)], seq_len=4, global_batch_size=1)
    recipes = {"named by their folder": by_folder, "each a source": corpus.stream().recipe}
    ctypes.c_int.in_dll(ctypes.CDLL(None), "delay_microseconds").value = 2000
    times = {name: [milliseconds(partial(TokenStream, own))] for name, own in recipes.items()}
    times[_ONE_BY_ONE] = [milliseconds(one_by_one)]
    require(times[_ONE_BY_ONE][0] > 12 * len(corpus.paths), "metadata calls were not delayed")
    return times


def _beside_megatron(setting: Setting) -> Iterator[Case]:
    with setting.corpus(100, setting.size(25_600, 3200)) as corpus:
        jobs = {STREAM: partial(_our_start, corpus)}
        if setting.peers:
            cache = corpus.paths[0].with_name("megatron-cache")
            jobs[_FIRST] = partial(megatron_start, corpus, cache, _NUM_SAMPLES, is_first=True)
            jobs[_CACHED] = partial(megatron_start, corpus, cache, _NUM_SAMPLES, is_first=False)
        else:
            setting.skipped.append("The start of megatron-core needs --peers.")
        duration, memory = costs(HEADLINE, jobs, setting.size(3, 1))
    for case in (duration, memory.hold(STREAM, at_most=20)):
        case.compare(STREAM, _FIRST, "fraction", at_most=0.01)
        yield case.compare(STREAM, _CACHED, "fraction", at_most=1)


def _our_start(corpus: Corpus) -> Cost:
    cost, batch = cost_of(lambda: corpus.stream().batch(0, range(8)))
    work = work_of(corpus, corpus.stream(), 8)
    check_rows({name: getattr(batch, name) for name in batch.fields}, work.windows(range(1))[:8])
    return cost


def megatron_start(corpus: Corpus, cache: Path, num_samples: int, *, is_first: bool) -> Cost:
    from .. import peers

    if is_first:
        shutil.rmtree(cache, ignore_errors=True)
    require(is_first or cache.exists(), "megatron-core has left no cache")
    peers.join_a_world_of_one()
    build = partial(peers.megatron_dataset, corpus, num_samples, cache)
    cost, batch = cost_of(lambda: peers.megatron_batch(build(), range(8)))
    check_rows({name: tensor.numpy() for name, tensor in batch.items()}, None)
    os.sync()  # or the writing of its cache would slow the next contender
    return cost


def _growth(
    setting: Setting, title: str, jobs: dict[str, Callable[[], Cost]], at_most: float
) -> Iterator[Case]:
    smallest, *others = jobs
    for case in costs(f"First batch, {title}", jobs, setting.size(11, 1)):
        for other in others:
            case.compare(other, smallest, "times", at_most=at_most)
        yield case


def _zeros(folder: Path, num_files: int, file_windows: int) -> Path:
    """Sparse files of uint16 for a `seq_len` of 1. Each starts with its own number."""
    folder.mkdir()
    for number in range(num_files):
        path = folder / f"{number:05}.bin"
        np.array([1, number], np.uint16).tofile(path)
        os.truncate(path, 2 * (file_windows + 1))
    return folder


def _plain_start(folder: Path, step: int = 0) -> Cost:
    def first_batch() -> Batch:
        source = Source("all", folder, dtype="uint16")
        recipe = Recipe(
            [source], seq_len=1, global_batch_size=STEP_ROWS, allow=["zeros", "wrong_dtype"]
        )
        return TokenStream(recipe).batch(step, range(8))

    cost, batch = cost_of(first_batch)
    require(batch.targets is not None and batch.targets.shape == (8, 1), "a batch is misshapen")
    return cost
