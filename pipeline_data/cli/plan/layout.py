"""The part of `plan` that needs a parallel layout: whether it divides, and who reads what."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ...errors import RecipeError, TokenFileError
from ...order import balance
from ...ownership import micro_batches_per_step, mpipe_owned_micros
from ...rows.kinds import cost_unit
from ...storage.ranges import ReadOptions
from ...tokens.stream import TokenStream
from ..console import Report, counted, table

_SAMPLED_TOKENS = 2**23
_SAMPLED_STEPS = 32
_MOST_MICRO_TOKENS = 2**26
_BALANCED_STEPS = 8
_MOST_BALANCED_ROWS = 2**16
# All that an 8B model computes for a token, attention aside, in the unit of a row's cost of
# attention: 7.5e9 weights in matrices, over 32 layers of width 4,096.
COST_OF_A_TOKEN = 57_000


def layout_report(
    stream: TokenStream,
    dp_size: int,
    pp_size: int,
    micro_batch_size: int,
    *,
    steps: int,
    problems: list[str],
) -> Report:
    first_steps: dict[tuple[int, int], int] = {}
    for interval in stream.schedule.timeline.intervals:
        first_steps.setdefault((interval.batch_size, interval.seq_len), interval.start_step)
    batch_sizes = []
    for (batch_size, seq_len), step in first_steps.items():
        entry: Report = {"global_batch_size": batch_size, "seq_len": seq_len, "start_step": step}
        try:
            count = micro_batches_per_step(batch_size, dp_size, micro_batch_size)
        except RecipeError as error:
            problems.append(f"From step {step:,} on: {error}")
            entry |= {"micro_batch_num": None, "reads": None}
        else:
            owned = {
                mode: [sorted(mpipe_owned_micros(pp_size, count, r, mode)) for r in range(pp_size)]
                for mode in ("full", "min")
            } | {"replicated": [list(range(count))] * pp_size}
            micro_bytes = micro_batch_size * (seq_len + 1) * stream.token_files.width
            reads = {
                mode: [{"micro_batches": own, "bytes": len(own) * micro_bytes} for own in ranks]
                for mode, ranks in owned.items()
            }
            entry |= {"micro_batch_num": count, "reads": reads}
        batch_sizes.append(entry)
    return {
        "dp_size": dp_size,
        "pp_size": pp_size,
        "micro_batch_size": micro_batch_size,
        "divides": all(entry["reads"] for entry in batch_sizes),
        "batch_sizes": batch_sizes,
        **_segments(stream, steps, micro_batch_size),
        "balance": _balance(stream, steps, dp_size, pp_size, micro_batch_size),
    }


def _balance(stream: TokenStream, steps: int, *sizes: int) -> list[Report]:
    """For each `seq_len`, what `balance=True` would gain in a sample of its steps."""
    dp_size, pp_size, micro_batch_size = sizes
    by_length = itertools.groupby(stream.schedule.timeline.intervals, lambda i: i.seq_len)
    firsts, reports = [next(intervals) for _, intervals in by_length], []
    stops = [*(first.start_step for first in firsts[1:]), steps]
    for first, stop in zip(firsts, stops, strict=True) if dp_size * pp_size > 1 else ():
        own_steps, totals, most = range(first.start_step, min(stop, steps)), np.zeros(5), 0
        for step in own_steps[:: -(-len(own_steps) // _BALANCED_STEPS) or 1]:
            num_rows = stream.batch_size(step)
            if num_rows % (dp_size * micro_batch_size) == 0 and num_rows <= _MOST_BALANCED_ROWS:
                with contextlib.suppress(TokenFileError):  # some source has no document ends
                    gain, cheapest = _gain(stream, step, *sizes)
                    totals += gain
                    most = max(most, _most_segments(stream, step, cheapest, micro_batch_size))
        without, balanced, time_without, time_balanced, mean = totals.tolist()
        if mean:
            reports.append(
                {
                    "start_step": first.start_step,
                    "seq_len": first.seq_len,
                    "imbalance": balanced / mean,
                    "imbalance_without_balance": without / mean,
                    "time_saved": 1 - time_balanced / time_without,
                    "max_segments": _room_for(most, micro_batch_size * first.seq_len),
                }
            )
    return reports


def _gain(
    stream: TokenStream, step: int, dp_size: int, pp_size: int, micro_batch_size: int
) -> tuple[list[float], list[int]]:
    """Without and with `balance` the slowest rank's cost, then the step's time. Last the mean.

    It also gives the rows of the cheapest balanced micro-batch, which has the shortest documents.
    """
    costs, seq_len = stream.costs(step, ReadOptions(num_threads=16)), stream.seq_len_at(step)
    dealt = balance.deal(costs, dp_size)
    dealt = np.array([balance.for_pipeline(r, costs, micro_batch_size, pp_size) for r in dealt])
    deals = balance.in_plain_order(len(costs), dp_size, micro_batch_size), dealt
    work = costs * float(cost_unit(seq_len)) + COST_OF_A_TOKEN * seq_len
    micros = (work[rows].reshape(dp_size, -1, micro_batch_size).sum(axis=2) for rows in deals)
    times = [balance.pipeline_time(own, pp_size) for own in micros]
    gain = [*(balance.slowest(costs, rows) for rows in deals), *times, costs.sum() / dp_size]
    dealt = dealt.reshape(-1, micro_batch_size)
    return gain, dealt[costs[dealt].sum(axis=1).argmin()].tolist()


def _segments(stream: TokenStream, steps: int, micro_batch_size: int) -> Report:
    """The most segments in a sample of micro-batches from all over the run, and a safe limit."""
    micro_tokens = micro_batch_size * max(i.seq_len for i in stream.schedule.timeline.intervals)
    sampled = sorted({steps * n // _SAMPLED_STEPS for n in range(_SAMPLED_STEPS)} - {steps})
    micros_per_step = max(1, _SAMPLED_TOKENS // _SAMPLED_STEPS // micro_tokens)
    most = 0
    for step in sampled:
        count = min(micros_per_step, stream.batch_size(step) // micro_batch_size)
        rows = range(count * micro_batch_size)
        most = max(most, _most_segments(stream, step, rows, micro_batch_size))
    return {"most_segments_sampled": most, "max_segments": _room_for(most, micro_tokens)}


def _most_segments(
    stream: TokenStream, step: int, rows: Sequence[int], micro_batch_size: int
) -> int:
    """In any micro-batch of `rows`. 0 if they cannot be read."""
    if micro_batch_size * stream.seq_len_at(step) <= _MOST_MICRO_TOKENS:
        with contextlib.suppress(TokenFileError):  # finding bad files is the work of `check`
            segment_ids = stream.batch(step, rows, fields=["segment_ids"]).segment_ids
            assert segment_ids is not None
            in_rows = segment_ids[:, -1].reshape(-1, micro_batch_size) + 1
            return int(np.max(in_rows.sum(axis=1), initial=0))
    return 0


def _room_for(most_sampled: int, micro_tokens: int) -> int | None:
    """A run has far more micro-batches than the sample, so it gets twice the room, or more."""
    return min(micro_tokens, 2 ** (2 * most_sampled - 1).bit_length()) if most_sampled else None


def layout_lines(layout: Report, ramp: Report | None) -> Iterator[str]:
    entries = layout["batch_sizes"]
    if ramp:
        on_ramp = [entry for entry in entries if entry["start_step"] < ramp["end_step"]]
        entries, failed = entries[len(on_ramp) :], sum(not entry["reads"] for entry in on_ramp)
        verdict = f"does not divide {failed:,}" if failed else "divides all"
        yield ""
        yield f"The layout {verdict} of the ramp's {counted(len(on_ramp), 'smaller batch size')}."
    for entry in entries:
        yield ""
        title = (
            f"{counted(entry['global_batch_size'], 'row')} on DP {layout['dp_size']} x PP "
            f"{layout['pp_size']} with micro_batch_size {layout['micro_batch_size']}"
        )
        if not entry["reads"]:
            yield f"{title}: the layout does not divide."
            continue
        yield f"{title}: the layout divides. Micro-batches that a rank reads in a step:"
        yield from table(
            ["PP rank", *entry["reads"]],
            (
                [rank, *(f"{_listing(r['micro_batches'])} ({r['bytes']:,} bytes)" for r in reads)]
                for rank, reads in enumerate(zip(*entry["reads"].values(), strict=True))
            ),
            left=4,
        )
    for gain in layout["balance"]:
        yield ""
        yield (
            f"At seq_len {gain['seq_len']:,}, the slowest DP rank has "
            f"{gain['imbalance_without_balance']:.2f} times the mean cost of attention, and with "
            f"balance=True {gain['imbalance']:.2f}. That saves an 8B model about "
            f"{gain['time_saved']:.1%} of a step."
        )
    if layout["max_segments"]:
        most = counted(layout["most_segments_sampled"], "segment")
        yield ""
        yield (
            f"Sampled micro-batches have up to {most}. "
            f"For CUDA graphs, try max_segments={layout['max_segments']}."
        )
        balanced = max((gain["max_segments"] or 0 for gain in layout["balance"]), default=0)
        if balanced > layout["max_segments"]:
            yield f"balance=True gathers the rows with short documents, so with it try {balanced}."


def _listing(numbers: list[int]) -> str:
    shown = numbers if len(numbers) <= 5 else [*numbers[:3], "...", numbers[-1]]
    return " ".join(map(str, shown)) or "none"
