"""Starting on object storage: the first batch after a resume, and opening many files."""

import importlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pipeline_data import PipelineLoader, Recipe, Source, TokenStream

from ..bucket import DELAY_SECONDS, Bucket, have_same_targets, recipe_of
from ..checks import require
from ..corpus import Corpus, write_corpus
from ..results import Case
from ..setting import Setting
from ..timing import in_turns

_OURS = "PipelineLoader"
_STEP, _ROWS = 100, 32


def resuming(setting: Setting, corpus: Corpus, bucket: Bucket) -> Iterator[Case]:
    """On a new machine: each turn has a new process and no cache. Imports are not timed."""
    state = TokenStream(recipe_of(corpus, None, _ROWS)).state_at(_STEP)
    jobs: dict[str, Callable[[], tuple[float, int]]] = {
        _OURS: partial(_resume, corpus, bucket, state)
    }
    if setting.peers:
        jobs |= setting.apart(partial(_zephon_jobs, corpus, bucket))
    turns = in_turns(jobs, setting.size(3, 1), lambda job, _: setting.apart(job))
    title = "Object storage, first batch after a resume"
    times = Case(f"{title}: time", "ms", {n: [t[0] * 1e3 for t in turns[n]] for n in turns})
    sizes = Case(f"{title}: bytes", "MB", {n: [t[1] / 1e6 for t in turns[n]] for n in turns})
    for peer in list(jobs)[1:]:
        times.compare(_OURS, peer, "fraction", at_most=1 / 10)
        sizes.compare(_OURS, peer, "fraction", at_most=1 / 100)
    yield from (times, sizes)


def _resume(corpus: Corpus, bucket: Bucket, state: dict[str, Any]) -> tuple[float, int]:
    importlib.import_module("pipeline_data.storage.remote")
    bucket.traffic()
    start = time.perf_counter()
    stream = TokenStream(recipe_of(corpus, bucket, _ROWS))
    with PipelineLoader(stream, micro_batch_size=8) as loader:
        loader.load_state_dict(state)
        batch = next(iter(loader))
        seconds, (_, num_bytes) = time.perf_counter() - start, bucket.traffic()
    expected = TokenStream(recipe_of(corpus, None, _ROWS)).batch(_STEP)
    require(have_same_targets(batch, expected), "the batch after a resume is wrong")
    return seconds, num_bytes


def _zephon_jobs(corpus: Corpus, bucket: Bucket) -> dict[str, Callable[[], tuple[float, int]]]:
    from ..remote_peers import Zephon, write_parquet_shards

    folder = write_parquet_shards(corpus, bucket.new_folder("parquet"))
    shuffles = {"Zephon, shuffled as a whole": "global", "Zephon, shard after shard": None}
    return {
        name: Zephon(bucket, folder, _ROWS, shuffle).job_of_resuming_at(_STEP)
        for name, shuffle in shuffles.items()
    }


def opening(setting: Setting, bucket: Bucket) -> Case:
    """Each index is longer than the 4 KB that come with opening it, as real ones are."""
    num_pairs = setting.size(1000, 50)
    corpus = write_corpus(bucket.new_folder("many"), num_pairs, 8, document_tokens=20)
    ways = {
        "by their folder": [bucket.url_of(corpus.paths[0].parent)],
        "each by its name": [bucket.url_of(path) for path in corpus.paths],
    }
    jobs = {name: partial(_open, corpus, paths) for name, paths in ways.items()}
    turns = in_turns(jobs, setting.size(3, 1), lambda job, _: setting.apart(job))
    case = Case(f"Object storage, opening {num_pairs:,} Megatron pairs", "delays of 50 ms", turns)
    for name in ways:
        case.hold(name, at_most=150)
    return case


def _open(corpus: Corpus, paths: list[str]) -> float:
    start = time.perf_counter()
    stream = TokenStream(
        Recipe([Source("web", paths)], seq_len=corpus.seq_len, global_batch_size=8)
    )
    seconds = time.perf_counter() - start
    formats = [file.format for file in stream.files]
    require(formats == ["megatron"] * len(corpus.paths), "not every pair was opened")
    return seconds / DELAY_SECONDS
