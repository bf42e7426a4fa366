"""The part of `plan` that counts what all ranks of a job together ask of object storage."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ...errors import TokenFileError
from ...rows import costs
from ...rows.kinds import Rows, draws_of
from ...storage.ranges import ReadOptions
from ...storage.waiting import in_parallel
from ...tokens.stream import TokenStream
from ..console import Report, counted

_SERVED_A_SECOND = 5500  # by S3, for each prefix
_SAMPLED_ROWS = 16


def requests_so_far(stream: TokenStream) -> int:
    """Right after the stream is made, those are the requests of opening it."""
    stores = {array.store for array in stream.token_files.table.arrays if array.store.is_remote}
    return sum(getattr(store, "tally", Counter())["requests"] for store in stores)


def job_report(
    stream: TokenStream, report: Report, opening: int, *, copies: int, step_seconds: float
) -> Report:
    """At the phase with the most requests. `copies` is how many ranks load each row."""
    layout, phases = report["layout"], report["requests"]["phases"]
    num_ranks = layout["dp_size"] * layout["pp_size"] * copies
    plain = [phase["per_step"] * copies for phase in phases]
    balanced = [
        requests + num_ranks * _look_ups(stream, phase)
        for requests, phase in zip(plain, report["phases"], strict=True)
    ]
    per_step, with_balance = max(plain, default=0), max(balanced, default=0)
    return {
        "ranks": num_ranks,
        "step_seconds": step_seconds,
        "opening": opening,
        "opening_on_every_rank": opening * num_ranks,
        "per_step": per_step,
        "per_step_with_balance": with_balance,
        "is_too_many": per_step > _SERVED_A_SECOND * step_seconds,
        "is_too_many_with_balance": with_balance > _SERVED_A_SECOND * step_seconds,
    }


def _look_ups(stream: TokenStream, phase: Report) -> float:
    """The requests that each rank makes in a step, for the costs of rows without a table."""
    start, stop = phase["start_step"], phase["end_step"]
    finder, total = stream.finder_at(start), 0.0
    sources, held = stream.schedule.timeline.interval_at(start).sources, costs.within_limit(finder)

    def requests_for(row: tuple[int, int]) -> int:
        tally = Counter[str]()
        finder.plan_with_costs(draws_of(row[0], np.array(row[1:])), ReadOptions(tally=tally))
        return tally["requests"] - tally["retries"]

    for drawn, source in zip(phase["sources"], sources.tolist(), strict=True):
        rows = finder.rows[source]
        if not rows.varies and not (rows in held and _has_table(rows)):
            numbers = (np.arange(_SAMPLED_ROWS) * rows.num_rows // _SAMPLED_ROWS).tolist()
            try:
                each = np.mean(in_parallel(requests_for, [(source, n) for n in numbers]))
            except TokenFileError:  # it has no document ends, and cannot be balanced
                continue
            total += float(each) * drawn["tokens_drawn"] / finder.seq_len / (stop - start)
    return total


def _has_table(rows: Rows) -> bool:
    if not costs.is_large(rows):
        return True
    store, path = costs.side_file_of(rows)
    return store.has_file(path)


def job_lines(job: Report) -> Iterator[str]:
    yield ""
    yield (
        f"A job of {counted(job['ranks'], 'rank')} makes {job['opening']:,} requests to open the "
        f"files with shared_stream, and {job['opening_on_every_rank']:,} with TokenStream on every "
        f"rank. Then it makes up to {job['per_step']:,.0f} a step, and with balance=True "
        f"{job['per_step_with_balance']:,.0f}."
    )
    rate = f"in steps of {job['step_seconds']:g} s that is beyond the {_SERVED_A_SECOND:,} a second"
    if job["is_too_many"]:
        yield (
            f"Even without balance, {rate} that S3 serves for a prefix. Spread the files over "
            "several prefixes, or copy them to a disk."
        )
    elif job["is_too_many_with_balance"]:
        yield f"With balance=True, {rate} that S3 serves for a prefix."
    if job["per_step_with_balance"] > job["per_step"]:
        yield "To spare balance=True its requests, run `python -m pipeline_data index`."
