"""`plan`: what a run will read. It computes that from the timeline, without visiting the steps."""

import argparse
import bisect
from collections.abc import Iterator

import numpy as np

from .._checks import INT64_MAX
from ..order.timeline import Stretch
from ..tokens.recipe import Recipe
from ..tokens.schedules import ramp_of
from ..tokens.stream import TokenStream
from .console import Report, counted, note, print_report, table
from .plan_layout import layout_lines, layout_report
from .plot import plot


def run(arguments: argparse.Namespace) -> int:
    stream = TokenStream(Recipe.from_toml(arguments.recipe))
    schedule, ramp = stream.parts.schedule, _ramp(stream)
    asked = arguments.steps or stream.num_steps or _steps_of_one_pass(stream)
    if arguments.tokens:
        asked = schedule.timeline.step_at(-(-arguments.tokens // stream.recipe.seq_len))
    steps = min(asked, schedule.end_step)
    problems = []
    if steps < asked:
        problems.append(f"The run cannot have {asked:,} steps: {schedule.end_in_words()}")
    # A ramp makes a stretch for each size. Only those that start a phase of the recipe are shown.
    starts = {0, *(phase.start_step for phase in stream.recipe.phases)}
    starts |= {ramp["end_step"]} if ramp else set()
    stretches = [s for s in schedule.timeline.stretches if s.start_step in starts]
    stops = [*(stretch.start_step for stretch in stretches[1:]), steps]
    phases = [
        _phase(stream, stretch, min(stop, steps))
        for stretch, stop in zip(stretches, stops, strict=True)
        if stretch.start_step < steps
    ]
    report: Report = {
        "steps": steps,
        "stream_steps": stream.num_steps,
        "seq_len": stream.recipe.seq_len,
        "tokens_drawn": sum(phase["tokens_drawn"] for phase in phases),
        "sources": [_source(stream, index, phases) for index in range(len(stream.num_windows))],
        "phases": phases,
        "later_phases": [stretch.start_step for stretch in stretches[len(phases) :]],
        "ramp": ramp,
        "layout": None,
        "problems": problems,
    }
    given = (arguments.dp, arguments.pp, arguments.micro_batch_size)
    if any(given):
        report["layout"] = layout_report(
            stream, *(size or 1 for size in given), steps=steps, problems=problems
        )
    if arguments.plot and phases:
        plot(report, arguments.plot)
    print_report(report, arguments.json, _lines)
    for problem in problems:
        note(f"error: {problem}")
    return int(bool(problems))


def _ramp(stream: TokenStream) -> Report | None:
    ramp = ramp_of(stream.recipe)
    changes = dict(ramp.changes())
    return {**ramp._asdict(), "end_step": max(changes)} if changes else None


def _steps_of_one_pass(stream: TokenStream) -> int:
    """Until as many samples are drawn as there are windows, and the last phase has begun."""
    timeline = stream.parts.schedule.timeline
    drawn = {name for s in timeline.stretches for name, w in s.mixture.weights.items() if w}
    steps = bisect.bisect_left(
        range(timeline.max_steps),
        sum(stream.num_windows[name] for name in drawn),
        key=lambda step: timeline.stretch_at(step).first_sample_of(step),
    )
    return max(steps, timeline.stretches[-1].start_step + 1)


def _phase(stream: TokenStream, stretch: Stretch, end_step: int) -> Report:
    seq_len, weights = stream.recipe.seq_len, stretch.mixture.weights
    last = stream.parts.schedule.timeline.stretch_at(end_step - 1)  # another one, on a ramp
    before, after = (
        stretch.draws_before(stretch.start_step).tolist(),
        last.draws_before(end_step).tolist(),
    )
    total_weight = sum(weights.values())
    return {
        "start_step": stretch.start_step,
        "end_step": end_step,
        "global_batch_size": stretch.batch_size,
        "last_global_batch_size": last.batch_size,
        "skip_steps": stretch.skip_steps,
        "tokens_drawn": (sum(after) - sum(before)) * seq_len,
        "sources": [
            {
                "name": name,
                "weight": weights[name] / total_weight,
                "tokens_drawn": (after[index] - before[index]) * seq_len,
                "passes_before": before[index] / max(1, num_windows),
                "passes_after": after[index] / max(1, num_windows),
            }
            for index, (name, num_windows) in enumerate(stream.num_windows.items())
        ],
    }


def _source(stream: TokenStream, index: int, phases: list[Report]) -> Report:
    source, spans = stream.recipe.sources[index], stream.parts.spans[index]
    seq_len, num_windows = stream.recipe.seq_len, stream.num_windows[source.name]
    num_files, num_tokens = stream.parts.source_sizes[index]
    training_tokens = sum(span.num_tokens for span in spans)
    in_windows = num_windows * seq_len + sum(span.num_windows(seq_len) > 0 for span in spans)
    max_draws = np.full(len(stream.num_windows), INT64_MAX)
    max_draws[index] = num_windows
    schedule = stream.parts.schedule
    repeat = schedule.timeline.first_excess(max_draws)
    return {
        "name": source.name,
        "files": num_files,
        "tokens": num_tokens,
        "validation_tokens": num_tokens - training_tokens,
        "tail_tokens": training_tokens - in_windows,
        "windows": num_windows,
        "tokens_drawn": sum(phase["sources"][index]["tokens_drawn"] for phase in phases),
        "passes": phases[-1]["sources"][index]["passes_after"] if phases else 0.0,
        "first_repeat_step": repeat[0] if repeat and repeat[0] < schedule.end_step else None,
    }


def _lines(report: Report) -> Iterator[str]:
    end = report["stream_steps"]
    yield (
        f"{counted(report['steps'], 'step')}, {report['tokens_drawn']:,} tokens in rows of "
        f"{report['seq_len']:,}. The stream "
        + ("is endless." if end is None else f"ends after {counted(end, 'step')}.")
    )
    yield ""
    columns = {
        "source": "name",
        "files": "files",
        "tokens": "tokens",
        "validation": "validation_tokens",
        "file tails": "tail_tokens",
        "tokens drawn": "tokens_drawn",
        "passes": "passes",
    }
    yield from table(
        [*columns, "first repeats"],
        (
            [*(source[key] for key in columns.values()), _repeat(source, report["steps"])]
            for source in report["sources"]
        ),
    )
    for phase in report["phases"]:
        yield ""
        skipped = f", after skipping {counted(phase['skip_steps'], 'step')}"
        first, last = phase["global_batch_size"], phase["last_global_batch_size"]
        rows = counted(last, "row") if first == last else f"a ramp from {first:,} to {last:,} rows"
        yield (
            f"Steps {phase['start_step']:,} to {phase['end_step'] - 1:,}, of "
            f"{rows}{skipped * bool(phase['skip_steps'])}:"
        )
        yield from table(
            ["source", "weight", "tokens drawn", "passes so far"],
            (
                [s["name"], f"{100 * s['weight']:.4g}%", s["tokens_drawn"], s["passes_after"]]
                for s in phase["sources"]
            ),
        )
    if later := report["later_phases"]:
        yield ""
        yield f"The run ends before {counted(len(later), 'more phase')}, from step {later[0]:,} on."
    if report["layout"]:
        yield from layout_lines(report["layout"], report["ramp"])


def _repeat(source: Report, steps: int) -> str:
    step = source["first_repeat_step"]
    return "never" if step is None else f"step {step:,}" if step < steps else f"(step {step:,})"
