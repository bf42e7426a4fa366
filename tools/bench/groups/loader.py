"""`PipelineLoader` in one process, beside the limit and other loaders, by processor time."""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from pipeline_data import PipelineLoader, Topology
from pipeline_data.order.balance import in_plain_order

from ..baselines import LIMIT, NUMPY, TUNED_NUMPY, LoaderLimit, NumPyRows, TunedNumPyRows
from ..checks import require
from ..contenders import (
    FOUR_FIELDS,
    LOADER,
    RATE,
    THREE_FIELDS,
    Contender,
    Places,
    Work,
    race,
    work_of,
)
from ..corpus import SEQ_LEN, STEP_ROWS, Corpus
from ..loaders import LoaderSteps, PackedSteps
from ..processes import in_a_process
from ..results import Case
from ..setting import Setting
from ..timing import in_turns, peak_megabytes

HEADLINE, BEST_FIT = "Windows, 128 rows a step", "best_fit, 128 rows a step"

_MEMSET, _ONES = "limit, with memset", "limit, writing ones"
_DELAY_MICROSECONDS = 2000


def cases(setting: Setting) -> Iterator[Case]:
    if not setting.peers:
        setting.skipped.append("The rates of Grain, OLMo-core and megatron-core need --peers.")
    with setting.corpus() as corpus:
        yield _headline(setting, corpus)
        yield _windows(setting, corpus, "Windows, 16 rows a step", 16, at_least=0.7)
        if setting.peers:
            yield _two_fields(setting, corpus)
        yield _slow_reads(setting, corpus)
        yield _resident_size(setting, corpus)
    with setting.corpus(dtype="uint16") as corpus:
        yield _windows(setting, corpus, "Windows of uint16, 128 rows a step", STEP_ROWS)
    with setting.corpus(num_files=1000) as corpus:
        yield _windows(setting, corpus, "Windows of 1,000 sources, 128 rows a step", STEP_ROWS)
    with setting.corpus(is_log_normal=True) as corpus:
        yield _best_fit(setting, corpus)
        yield _fine_tuning(setting, corpus)
    with setting.corpus(document_tokens=20) as corpus:
        yield _short_documents(setting, corpus)


def _work(corpus: Corpus, step_rows: int = STEP_ROWS) -> Work:
    stream = corpus.stream()
    rows = in_plain_order(STEP_ROWS, STEP_ROWS // step_rows, 8)[0]

    def places_of(step: int) -> Places:
        return np.column_stack(stream.locate(step, rows)[1:3])

    return Work(corpus, places_of, step_rows, FOUR_FIELDS, step_rows, time.process_time)


def _in_calls_of_8(work: Work) -> Work:
    """Peers and NumPy are quicker with few rows at once, which stay in the cache."""
    return replace(work, call_rows=8, fields=THREE_FIELDS)


def _beside_limit(
    setting: Setting,
    title: str,
    ours: Contender,
    bound: dict[str, float],
    others: Sequence[Contender] = (),
) -> Case:
    work, library = ours.work, setting.compiled("limit.c")
    limits = {
        LIMIT: LoaderLimit(work, library, streams=True),
        _MEMSET: LoaderLimit(work, library),
        _ONES: LoaderLimit(work, library, streams=True, value=1),
    }
    for name, limit in limits.items():
        limit.name = name
    turn_steps = setting.turn_steps * min(4, STEP_ROWS // work.step_rows)
    turns = race([*limits.values(), ours, *others], setting.turns, turn_steps)
    turns[LIMIT] = np.maximum(turns[LIMIT], turns[_MEMSET]).tolist()
    case = Case(title, RATE, turns).compare(LOADER, LIMIT, "percent", **bound)
    return case.compare(LOADER, _MEMSET, "percent", **bound).compare(LOADER, _ONES, "percent")


def _windows(setting: Setting, corpus: Corpus, title: str, step_rows: int, **bound: float) -> Case:
    ours = LoaderSteps(_work(corpus, step_rows), corpus.stream())
    return _beside_limit(setting, title, ours, bound)


def _headline(setting: Setting, corpus: Corpus) -> Case:
    work = _work(corpus)
    kinds: list[type[Contender]] = [NumPyRows, TunedNumPyRows]
    if setting.peers:
        from .. import peers

        kinds += [peers.Grain, peers.OlmoCore, peers.MegatronCore]
    others = [kind(_in_calls_of_8(work)) for kind in kinds]
    case = _beside_limit(
        setting, HEADLINE, LoaderSteps(work, corpus.stream()), {"at_least": 0.9}, others
    )
    for name in (NUMPY, TUNED_NUMPY, "Grain", "OLMo-core", "megatron-core"):
        case.compare(LOADER, name, "times")
    return case


def _two_fields(setting: Setting, corpus: Corpus) -> Case:
    from ..peers import TurboLoader

    work = replace(_work(corpus), fields=("input_ids", "targets"))
    peers = [TurboLoader(replace(work, call_rows=rows)) for rows in (2, 8, STEP_ROWS)]
    turns = race([LoaderSteps(work, corpus.stream()), *peers], setting.turns, setting.turn_steps)
    case = Case("Two fields, 128 rows a step", RATE, turns)
    best = max((peer.name for peer in peers), key=case.median)
    return case.compare(LOADER, best, "times", at_least=3)


def _best_fit(setting: Setting, corpus: Corpus) -> Case:
    work, others = _work(corpus), []
    with setting.scratch() as folder:
        if setting.peers:
            from .. import peers

            others.append(peers.OlmoCorePacked(_in_calls_of_8(work), folder))
        ours = PackedSteps(work, corpus.stream(packing="best_fit"))
        case = _beside_limit(setting, BEST_FIT, ours, {"at_least": 0.25}, others)
    return case.compare(LOADER, "OLMo-core", "times", at_least=10)


def _fine_tuning(setting: Setting, corpus: Corpus) -> Case:
    """As in chats, masked tokens and targets take turns, in runs of 200 on average."""
    work, rng = _work(corpus), np.random.default_rng(0)
    num_tokens = corpus.file_windows * SEQ_LEN + 1
    for path in corpus.paths:
        runs = rng.geometric(1 / 200, num_tokens // 100)
        (np.arange(len(runs)) % 2 == 1).repeat(runs)[:num_tokens].tofile(f"{path}.loss")
    os.sync()
    ours = PackedSteps(work, corpus.stream(packing="whole", overlong="split", shuffle="documents"))
    share = next(ours.calls(range(1))).num_targets / (STEP_ROWS * SEQ_LEN)
    require(0.4 < share < 0.6, "the masks have not taken half of the targets")
    title = "whole, with masks and shuffled documents, 128 rows a step"
    return _beside_limit(setting, title, ours, {"at_least": 0.4})


def _short_documents(setting: Setting, corpus: Corpus) -> Case:
    work, seq_len = _work(corpus, 8), setting.size(2**20, 2**16)
    streams = {n: replace(corpus, seq_len=n).stream(packing="best_fit") for n in (SEQ_LEN, seq_len)}
    loaders = {f"seq_len {n:,}": PackedSteps(work, own, prefetch=0) for n, own in streams.items()}
    for loader in loaders.values():
        loader.check(range(1))

    def rate(loader: PackedSteps, _: int) -> float:
        return loader.rate(range(max(1, 2**18 // loader.stream.recipe.seq_len)))

    case = Case(
        "best_fit, documents of 20 tokens", RATE, in_turns(loaders, setting.size(5, 1), rate)
    )
    return case.hold(f"seq_len {SEQ_LEN:,}", at_least=10).hold(
        f"seq_len {seq_len:,}", at_least=2.62
    )


def _slow_reads(setting: Setting, corpus: Corpus) -> Case:
    shim = setting.compiled("slow_reads.c", f"-DDELAY_MICROSECONDS={_DELAY_MICROSECONDS}")
    rates = in_a_process(partial(_slow_rates, corpus, setting.size(3, 1)), LD_PRELOAD=str(shim))
    case = Case("Windows, 2 ms a read, by the clock", RATE, rates)
    for fewer, more in itertools.pairwise(rates):
        case.compare(more, fewer, "times", at_least=2)
    return case


def _slow_rates(corpus: Corpus, turns: int) -> dict[str, list[float]]:
    stream = corpus.stream()
    work = work_of(corpus, stream, STEP_ROWS)
    loaders = [
        LoaderSteps(work, stream, f"read_threads={n}", read_threads=n, prefetch=0)
        for n in (1, 4, 16)
    ]
    rates = race(loaders, turns, turn_steps=2)
    require(max(rates[loaders[0].name]) < SEQ_LEN / _DELAY_MICROSECONDS, "reads were not delayed")
    return rates


def _resident_size(setting: Setting, corpus: Corpus) -> Case:
    num_steps = setting.size(100_000, 5_000)
    early, late = setting.apart(partial(_peak_sizes, corpus, num_steps))
    sizes = {f"after {num_steps // 10:,} steps": [early], f"after {num_steps:,} steps": [late]}
    first, last = sizes
    return Case("Peak resident size", "MB", sizes).compare(last, first, "percent", at_most=1.01)


def _peak_sizes(corpus: Corpus, num_steps: int) -> tuple[float, float]:
    """Of one DP rank in 16, which has 8 rows of each step."""
    early = 0.0
    with PipelineLoader(
        corpus.stream(), Topology(dp_size=16), micro_batch_size=8, end_step=num_steps
    ) as loader:
        for batch in loader:
            if batch.step == num_steps // 10:
                early = peak_megabytes()
        return early, peak_megabytes()
