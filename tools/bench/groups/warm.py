"""`TokenStream.batch` from the page cache."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline_data import TokenStream

from ..baselines import (
    LIMIT,
    LIMIT_IN_C,
    NUMPY,
    TUNED_NUMPY,
    Limit,
    LimitInC,
    NumPyRows,
    TunedNumPyRows,
)
from ..checks import require
from ..contenders import (
    FOUR_FIELDS,
    RATE,
    STREAM,
    THREE_FIELDS,
    Contender,
    StreamCalls,
    Work,
    race,
    work_of,
)
from ..corpus import SEQ_LEN, STEP_ROWS, Corpus
from ..results import Case
from ..setting import Setting

HEADLINE = "Warm, 8 rows a call"


def cases(setting: Setting) -> Iterator[Case]:
    with setting.corpus() as corpus:
        yield _headline(setting, corpus)
        yield _beside_limit(setting, corpus, "1 row a call", call_rows=1, share=0.3)
        yield _beside_limit(setting, corpus, "128 rows a call", call_rows=STEP_ROWS)
        yield _beside_limit(setting, corpus, "all four fields", fields=FOUR_FIELDS)
        yield _two_threads(setting, corpus)
        yield _with_masks(setting, corpus)
    with setting.corpus(dtype="uint16") as corpus:
        yield _beside_limit(setting, corpus, "uint16")
    with setting.corpus(document_tokens=20) as corpus:
        yield _beside_limit(setting, corpus, "documents of 20 tokens")
    with setting.corpus(num_files=1000) as corpus:
        yield _beside_limit(setting, corpus, "1,000 sources")


def _headline(setting: Setting, corpus: Corpus) -> Case:
    stream = corpus.stream()
    work = work_of(corpus, stream, 8)
    contenders = [
        Limit(work, setting.compiled("limit.c")),
        LimitInC(work, setting.compiled("limit.c")),
        StreamCalls(work, stream),
        StreamCalls(work, stream, fresh=True),
        NumPyRows(work),
        TunedNumPyRows(work),
    ]
    if setting.peers:
        from .. import peers

        contenders += [peers.Grain(work), peers.OlmoCore(work), peers.MegatronCore(work)]
    else:
        setting.skipped.append("The rates of Grain, OLMo-core and megatron-core need --peers.")
    return (
        Case(HEADLINE, RATE, race(contenders, setting.turns, setting.turn_steps))
        .compare(STREAM, LIMIT, "percent", at_least=0.9)
        .compare(STREAM, LIMIT_IN_C, "percent", at_least=0.85)
        .compare(STREAM, NUMPY, "times", at_least=3)
        .compare(STREAM, TUNED_NUMPY, "times")
        .compare(STREAM, "Grain", "times", at_least=5)
        .compare(STREAM, "OLMo-core", "times", at_least=10)
        .compare(STREAM, "megatron-core", "times", at_least=10)
    )


def _beside_limit(
    setting: Setting,
    corpus: Corpus,
    title: str,
    *,
    call_rows: int = 8,
    fields: tuple[str, ...] = THREE_FIELDS,
    share: float = 0.85,
) -> Case:
    stream = corpus.stream()
    work = work_of(corpus, stream, call_rows, fields)
    contenders = [Limit(work, setting.compiled("limit.c")), StreamCalls(work, stream)]
    case = Case(f"Warm, {title}", RATE, race(contenders, setting.turns, setting.turn_steps))
    return case.compare(STREAM, LIMIT, "percent", at_least=share)


class _MaskedCalls(StreamCalls):
    """Its targets are checked against the masks."""

    def __init__(self, work: Work, stream: TokenStream, masks: list[NDArray[np.bool_]]) -> None:
        super().__init__(work, stream)
        self._masks = masks

    def check(self, steps: range) -> None:
        targets = np.concatenate([batch.targets.copy() for batch in self.calls(steps)])
        is_target = [self._masks[f][at + 1 :][:SEQ_LEN] for f, at in self.work.places(steps)]
        expected = np.where(is_target, self.work.windows(steps)[:, 1:], -100)
        require(np.array_equal(targets, expected), "its targets are wrong")


def _with_masks(setting: Setting, corpus: Corpus) -> Case:
    """As in chats, masked tokens and targets take turns, in runs of 200 on average."""
    rng, masks, num_tokens = np.random.default_rng(0), [], corpus.file_windows * SEQ_LEN + 1
    for path in corpus.paths:
        runs = rng.geometric(1 / 200, num_tokens // 100)
        masks.append((np.arange(len(runs)) % 2 == 1).repeat(runs)[:num_tokens])
        masks[-1].tofile(f"{path}.loss")
    os.sync()
    stream = corpus.stream()
    work = work_of(corpus, stream, 8)
    contenders = [Limit(work, setting.compiled("limit.c")), _MaskedCalls(work, stream, masks)]
    case = Case("Warm, with a loss mask", RATE, race(contenders, setting.turns, setting.turn_steps))
    return case.compare(STREAM, LIMIT, "percent", at_least=0.75)


class _InThreads(Contender):
    """Each part has a thread, which takes the next step whenever it is free."""

    def __init__(self, parts: Sequence[Contender], pool: ThreadPoolExecutor) -> None:
        super().__init__(parts[0].work)
        self.name = f"{parts[0].name}, {len(parts)} threads"
        self._parts, self._pool = parts, pool

    def calls(self, steps: range) -> Iterator[Any]:
        ready = [{s: part.calls(range(s, s + 1)) for s in steps} for part in self._parts]
        untaken = iter(steps)

        def take_steps(calls_of: dict[int, Iterator[Any]]) -> None:
            for step in untaken:
                list(calls_of[step])

        return (list(self._pool.map(take_steps, ready)) for _ in range(1))

    def check(self, steps: range) -> None:
        shares = [steps[first :: len(self._parts)] for first in range(len(self._parts))]
        list(self._pool.map(lambda part, share: part.check(share), self._parts, shares))


def _two_threads(setting: Setting, corpus: Corpus) -> Case:
    stream = corpus.stream()
    work = work_of(corpus, stream, STEP_ROWS)
    limits = [Limit(work, setting.compiled("limit.c")) for _ in range(2)]
    ours = [StreamCalls(work, stream) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        contenders = [limits[0], _InThreads(limits, pool), ours[0], _InThreads(ours, pool)]
        rates = race(contenders, setting.turns, 4 * setting.turn_steps)
    case = Case("Warm, two threads on one stream, 128 rows a call", RATE, rates)
    case.compare(f"{STREAM}, 2 threads", STREAM, "times", at_least=1.6)
    return case.compare(f"{LIMIT}, 2 threads", LIMIT, "times")
