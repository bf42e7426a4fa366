"""`TokenStream.batch` from the page cache."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..baselines import LIMIT, NUMPY, TUNED_NUMPY, Limit, NumPyRows, TunedNumPyRows
from ..contenders import (
    FOUR_FIELDS,
    RATE,
    STREAM,
    THREE_FIELDS,
    Contender,
    StreamCalls,
    race,
    work_of,
)
from ..corpus import STEP_ROWS, Corpus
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
        .compare(STREAM, LIMIT, "percent", at_least=0.7)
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
    share: float = 0.55,
) -> Case:
    stream = corpus.stream()
    work = work_of(corpus, stream, call_rows, fields)
    contenders = [Limit(work, setting.compiled("limit.c")), StreamCalls(work, stream)]
    case = Case(f"Warm, {title}", RATE, race(contenders, setting.turns, setting.turn_steps))
    return case.compare(STREAM, LIMIT, "percent", at_least=share)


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
