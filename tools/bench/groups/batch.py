"""`TokenStream.batch` from the page cache, into arrays that stay in the processor's cache."""

from collections.abc import Iterator

from ..baselines import LIMIT, Limit
from ..contenders import RATE, STREAM, StreamCalls, race, work_of
from ..results import Case
from ..setting import Setting


def cases(setting: Setting) -> Iterator[Case]:
    with setting.corpus() as corpus:
        stream = corpus.stream()
        work = work_of(corpus, stream, 8)
        contenders = [Limit(work, setting.compiled("limit.c")), StreamCalls(work, stream)]
        turns = race(contenders, setting.turns, setting.turn_steps)
    case = Case("TokenStream.batch, 8 rows a call", RATE, turns)
    yield case.compare(STREAM, LIMIT, "percent", at_least=0.85)
