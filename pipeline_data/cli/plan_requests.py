"""The part of `plan` that counts the requests to object storage."""

import functools
from collections import Counter
from collections.abc import Iterator

import numpy as np

from ..order.permutation import Permutation
from ..storage.threads import in_parallel
from ..tokens.parts import Era
from ..tokens.reader import Reading
from ..tokens.stream import TokenStream
from .console import Report, table

_SAMPLED_ROWS = 2048  # of all sources together
_SAMPLED_ROWS_EACH = range(4, 257)


def request_report(stream: TokenStream, phases: list[Report]) -> Report | None:
    """For one reader of each row, without retries. None if all files are local."""
    parts = stream.parts
    if not parts.is_remote:
        return None
    is_exact = True

    @functools.cache
    def requests_a_row(source: int, era_step: int, num_rows: int) -> float:
        nonlocal is_exact
        spans = parts.corpus.spans[source]
        counts = {parts.files.num_requests(span.file_index) for span in spans}
        is_searched = any(s.ends and s.ends.stored and s.ends.stored.is_remote for s in spans)
        is_packed = stream.recipe.sources[source].is_packed
        if not is_searched and (counts == {0} or (len(counts) == 1 and not is_packed)):
            return counts.pop()
        is_exact = False
        return _sampled(stream, source, parts.era_at(era_step), num_rows)

    reports = []
    for phase in phases:
        start, stop = phase["start_step"], phase["end_step"]
        leg, courses = next(pair for pair in parts.schedule.legs if start < pair[0].stop_step)
        era, sources = parts.era_at(start), leg.mix.sources.tolist()
        total = sum(
            drawn["tokens_drawn"]
            // era.seq_len
            * requests_a_row(source, era.start_step, course.num_rows)
            for drawn, source, course in zip(phase["sources"], sources, courses, strict=True)
        )
        steps = {"start_step": start, "end_step": stop}
        reports.append(steps | {"total": round(total), "per_step": total / (stop - start)})
    total = sum(report["total"] for report in reports)
    return {"total": total, "is_exact": is_exact, "phases": reports}


def _sampled(stream: TokenStream, source: int, era: Era, num_rows: int) -> float:
    """Each row is looked up on its own, as in a corpus too large for rows to share requests."""

    def count(number: int) -> int:
        tally = Counter[str]()
        sources, passes, numbers = np.array([[source], [0], [number]], np.int64)
        plan = era.row_space.plan(sources, passes, numbers, Reading(tally=tally))
        of_pieces = sum(map(stream.parts.files.num_requests, plan.file.tolist()))
        return of_pieces + max(0, tally["requests"] - tally["retries"])

    wanted = _SAMPLED_ROWS // len(stream.recipe.sources)
    size = min(max(wanted, _SAMPLED_ROWS_EACH[0]), _SAMPLED_ROWS_EACH[-1])
    return float(np.mean(in_parallel(count, Permutation(num_rows, key=0)[:size].tolist())))


def request_lines(report: Report) -> Iterator[str]:
    about = "" if report["is_exact"] else "about "
    yield ""
    yield f"Object storage gets {about}{report['total']:,} requests, if each row is read once:"
    yield from table(
        ["steps", "requests a step", "requests"],
        (
            [f"{p['start_step']:,} to {p['end_step'] - 1:,}", round(p["per_step"]), p["total"]]
            for p in report["phases"]
        ),
    )
