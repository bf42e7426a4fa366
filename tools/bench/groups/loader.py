"""`PipelineLoader` in one process: its rate, on slow storage too, and its size in a long run."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from pipeline_data import PipelineLoader, TokenStream, Topology

from ..checks import require
from ..contenders import RATE, Contender, StreamCalls, Work, race, work_of
from ..corpus import SEQ_LEN, STEP_ROWS, Corpus
from ..processes import in_a_process
from ..results import Case
from ..setting import Setting
from ..timing import peak_megabytes

_DELAY_MICROSECONDS = 2000


def cases(setting: Setting) -> Iterator[Case]:
    with setting.corpus() as corpus:
        stream = corpus.stream()
        work = work_of(corpus, stream, STEP_ROWS)
        plain = StreamCalls(work, stream, fresh=True)
        loader = _LoaderSteps("PipelineLoader", work, stream)
        rates = race([plain, loader], setting.turns, 4 * setting.turn_steps)
        case = Case("PipelineLoader, warm, 128 rows a step", RATE, rates)
        yield case.compare(loader.name, plain.name, "percent", at_least=0.85)

        shim = setting.compiled("slow_reads.c", f"-DDELAY_MICROSECONDS={_DELAY_MICROSECONDS}")
        rates = in_a_process(partial(_slow_rates, corpus, setting.size(3, 1)), LD_PRELOAD=str(shim))
        case = Case("PipelineLoader, 2 ms a read", RATE, rates)
        for fewer, more in itertools.pairwise(rates):
            case.compare(more, fewer, "times", at_least=2)
        yield case

        num_steps = setting.size(100_000, 5_000)
        early, late = setting.apart(partial(_peak_sizes, corpus, num_steps))
        sizes = {f"after {num_steps // 10:,} steps": [early], f"after {num_steps:,} steps": [late]}
        first, last = sizes
        case = Case("PipelineLoader, peak resident size", "MB", sizes)
        yield case.compare(last, first, "percent", at_most=1.01)


class _LoaderSteps(Contender):
    def __init__(self, name: str, work: Work, stream: TokenStream, **options: Any) -> None:
        super().__init__(work)
        self.name = name
        self._make = partial(
            PipelineLoader, stream, micro_batch_size=8, fields=work.fields, **options
        )

    def calls(self, steps: range) -> Iterator[Any]:
        return iter(self._make(start_step=steps.start, end_step=steps.stop))


def _slow_rates(corpus: Corpus, turns: int) -> dict[str, list[float]]:
    stream = corpus.stream()
    work = work_of(corpus, stream, STEP_ROWS)
    loaders = [_LoaderSteps(f"read_threads={n}", work, stream, read_threads=n) for n in (1, 4, 16)]
    rates = race(loaders, turns, turn_steps=2)
    require(max(rates[loaders[0].name]) < SEQ_LEN / _DELAY_MICROSECONDS, "reads were not delayed")
    return rates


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
