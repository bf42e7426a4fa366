"""The part of `plan` that tells what each phase draws."""

from collections.abc import Collection, Iterator, Sequence

from ..order.courses import Course
from ..order.timeline import Stretch
from ..tokens.stream import TokenStream
from .console import Report, counted, table

_MOST_ENTRIES = 10**6


def phase_reports(stream: TokenStream, starts: Collection[int], steps: int) -> list[Report]:
    """One for each of `starts` below `steps`. Each lists only the sources that it draws from."""
    phases = []
    for leg, courses in stream.parts.schedule.legs:
        shown = [stretch for stretch in leg.stretches if stretch.start_step in starts]
        stops = [*(stretch.start_step for stretch in shown[1:]), leg.stop_step]
        phases += [
            _phase(stream, stretch, min(stop, steps), courses)
            for stretch, stop in zip(shown, stops, strict=False)
            if stretch.start_step < min(stop, steps)
        ]
    return phases


def _phase(
    stream: TokenStream, stretch: Stretch, end_step: int, courses: Sequence[Course]
) -> Report:
    last = stream.parts.schedule.timeline.stretch_at(end_step - 1)  # another one, on a ramp
    weights = stretch.mix.mixture.weights
    before = stretch.mix.draws_before(stretch.first_sample).tolist()
    after = stretch.mix.draws_before(last.first_sample_of(end_step)).tolist()
    total_weight = sum(weights.values())
    return {
        "start_step": stretch.start_step,
        "end_step": end_step,
        "global_batch_size": stretch.batch_size,
        "last_global_batch_size": last.batch_size,
        "seq_len": stretch.seq_len,
        "skip_steps": stretch.skip_steps,
        "tokens_drawn": (sum(after) - sum(before)) * stretch.seq_len,
        "sources": [
            {
                "name": name,
                "weight": weights[name] / total_weight,
                "tokens_drawn": (stop - start) * stretch.seq_len,
                "repeated_tokens": course.repeated_tokens * (start == course.first_draw < stop),
                "passes_before": float(course.passes_after(start)),
                "passes_after": float(course.passes_after(stop)),
            }
            for name, course, start, stop in zip(weights, courses, before, after, strict=True)
        ],
    }


def with_all_sources(
    phases: list[Report], names: Sequence[str], *, always: bool = False
) -> list[Report]:
    """List every source in every phase, in the recipe's order, unless that makes too many."""
    if len(phases) * len(names) > _MOST_ENTRIES and not always:
        return phases
    entries, full = {name: _idle(name, 0.0) for name in names}, []
    for phase in phases:
        drawn = {source["name"]: source for source in phase["sources"]}
        full.append(phase | {"sources": list((entries | drawn).values())})
        entries |= {name: _idle(name, source["passes_after"]) for name, source in drawn.items()}
    return full


def _idle(name: str, passes: float) -> Report:
    nothing = {"weight": 0.0, "tokens_drawn": 0, "repeated_tokens": 0}
    return {"name": name, **nothing, "passes_before": passes, "passes_after": passes}


def phase_lines(phase: Report, *, says_seq_len: bool) -> Iterator[str]:
    first, last = phase["global_batch_size"], phase["last_global_batch_size"]
    rows = counted(last, "row") if first == last else f"a ramp from {first:,} to {last:,} rows"
    rows += f" of {phase['seq_len']:,} tokens" * says_seq_len
    rows += f", after skipping {counted(phase['skip_steps'], 'step')}" * bool(phase["skip_steps"])
    yield ""
    yield f"Steps {phase['start_step']:,} to {phase['end_step'] - 1:,}, of {rows}:"
    yield from table(
        ["source", "weight", "tokens drawn", "passes so far"],
        (
            [s["name"], f"{100 * s['weight']:.4g}%", s["tokens_drawn"], s["passes_after"]]
            for s in phase["sources"]
        ),
    )
    for source in phase["sources"]:
        if source["repeated_tokens"]:
            yield (
                f"{source['name']!r} starts a new pass for this seq_len. That pass will repeat the "
                f"{source['repeated_tokens']:,} tokens that were drawn in the unfinished one."
            )
