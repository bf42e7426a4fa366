"""Reading from the disk."""

from collections.abc import Iterator, Sequence

from ..baselines import LIMIT, NUMPY, Limit, LoaderLimit, NumPyRows
from ..contenders import (
    FOUR_FIELDS,
    LOADER,
    RATE,
    Contender,
    Work,
    check_all,
    steps_of_turn,
    work_of,
)
from ..corpus import STEP_ROWS
from ..loaders import LoaderSteps
from ..results import Case
from ..setting import Setting
from ..timing import bytes_from_disk, in_turns
from .read_once import READ_ONCE, ReadOnceCalls, read_once_work

HEADLINE = "Cold, 128 rows a step"


def cases(setting: Setting) -> Iterator[Case]:
    with setting.corpus() as corpus:
        stream = corpus.stream()
        work = work_of(corpus, stream, STEP_ROWS, FOUR_FIELDS)
        ours = LoaderSteps(work, stream, prefetch=0)  # so that no step is read before the eviction
        by_numpy = NumPyRows(work_of(corpus, stream, STEP_ROWS))
        contenders = [_best_limit(setting, work), ours, by_numpy]
        rates, traffic = _race(setting, HEADLINE, contenders)
        if min(traffic.turns[LOADER]) < 1:
            setting.skipped.append(
                "The cold cases: evicted files were not read from a disk again. "
                "Give --dir a folder on a local disk."
            )
            return
        rates.compare(LOADER, LIMIT, "percent", at_least=0.9)
        yield rates.compare(LOADER, NUMPY, "times", at_least=10)
        yield traffic.hold(LOADER, at_most=1.5)

        work = read_once_work(corpus)
        contenders = [ReadOnceCalls(work), NumPyRows(work)]
        rates, _ = _race(setting, "ReadOnceDataset, cold, 8 rows a call", contenders)
        yield rates.compare(READ_ONCE, NUMPY, "times", at_least=8)


def _best_limit(setting: Setting, work: Work) -> Limit:
    """Of several ways to keep reads in flight, the one that is quickest on this disk."""
    limits: list[Limit] = []
    for hints, threads in ((True, 1), (True, 2), (True, 8), (False, 32), (False, 128)):
        library = setting.compiled("limit.c")
        limits.append(LoaderLimit(work, library, streams=True, hints=hints, threads=threads))
        limits[-1].name = f"{hints} {threads}"
    rates, _ = _race(setting, "", limits)
    best = max(limits, key=lambda limit: rates.median(limit.name))
    best.name = LIMIT
    return best


def _race(setting: Setting, title: str, contenders: Sequence[Contender]) -> tuple[Case, Case]:
    check_all(contenders)

    def measure(contender: Contender, turn: int) -> tuple[float, float]:
        corpus = contender.work.corpus
        # So few that read-ahead seldom fetches a later window, as in a corpus of real size.
        steps = steps_of_turn(contender.work, turn, max(1, corpus.num_steps // 256))
        for each in contenders:
            each.unmap()
        corpus.evict()
        before = bytes_from_disk()
        rate = contender.rate(steps)
        return rate, (bytes_from_disk() - before) / (len(steps) * STEP_ROWS * corpus.window_bytes)

    turns = in_turns({each.name: each for each in contenders}, setting.turns, measure)
    rates, traffic = ({name: [t[i] for t in turns[name]] for name in turns} for i in (0, 1))
    return Case(title, RATE, rates), Case(f"{title}: bytes read", "per byte needed", traffic)
