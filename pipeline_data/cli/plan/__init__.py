"""`plan`: what a run will read. It computes that from the timeline, without visiting the steps."""

import argparse
import bisect
from collections.abc import Iterator

from ...tokens.recipe import Recipe
from ...tokens.schedules import ramp_of
from ...tokens.stream import TokenStream
from ..console import Report, counted, note, print_report, table
from .layout import layout_lines, layout_report
from .phases import phase_lines, phase_reports, plot, with_all_sources
from .rows import request_lines, request_report, row_lines, row_reports


def run(arguments: argparse.Namespace) -> int:
    stream = TokenStream(Recipe.from_toml(arguments.recipe))
    schedule, ramp = stream.schedule, _ramp(stream)
    asked = arguments.steps or stream.num_steps or steps_of_one_pass(stream)
    if arguments.tokens:
        asked = schedule.timeline.step_at(arguments.tokens, of_tokens=True)
    steps = min(asked, schedule.end_step)
    problems = []
    if steps < asked:
        problems.append(f"The run cannot have {asked:,} steps: {schedule.end_in_words()}")
    # A ramp makes an interval for each size. Only those that start a phase of the recipe are shown.
    starts = {0, *(phase.start_step for phase in stream.recipe.phases)}
    starts |= {ramp["end_step"]} if ramp else set()
    starts &= {interval.start_step for interval in schedule.timeline.intervals}
    phases = phase_reports(stream, starts, steps)
    report: Report = {
        "steps": steps,
        "stream_steps": stream.num_steps,
        "seq_len": stream.recipe.seq_len,
        "tokens_drawn": sum(phase["tokens_drawn"] for phase in phases),
        "sources": _sources(stream, phases),
        "phases": phases,
        "later_phases": sorted(start for start in starts if start >= steps),
        "ramp": ramp,
        "requests": request_report(stream, phases),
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
    if arguments.json:
        report["phases"] = with_all_sources(phases, list(stream.num_windows))
    print_report(report, arguments.json, _lines)
    for problem in problems:
        note(f"error: {problem}")
    return int(bool(problems))


def _ramp(stream: TokenStream) -> Report | None:
    ramp = ramp_of(stream.recipe)
    changes = dict(ramp.changes())
    return {**ramp._asdict(), "end_step": max(changes)} if changes else None


def steps_of_one_pass(stream: TokenStream) -> int:
    """Until as many tokens are drawn as the sources have in rows, and the last phase has begun."""
    timeline = stream.schedule.timeline
    cursors = (timeline.cursors_of(source) for source in range(len(timeline.names)))
    tokens_left = sum(first.num_rows * first.seq_len for own in cursors for first, _ in own[:1])
    for interval, stop_sample in timeline.changes():
        sample = interval.first_sample + -(-tokens_left // interval.seq_len)
        if sample <= stop_sample:
            break
        tokens_left -= (stop_sample - interval.first_sample) * interval.seq_len
    steps = bisect.bisect_left(range(timeline.max_steps), sample, key=timeline.first_sample_of)
    return max(steps, timeline.intervals[-1].start_step + 1)


def _sources(stream: TokenStream, phases: list[Report]) -> list[Report]:
    sources = [_source(stream, index) | rows for index, rows in enumerate(row_reports(stream))]
    by_name = {source["name"]: source for source in sources}
    for drawn in (drawn for phase in phases for drawn in phase["sources"]):
        source = by_name[drawn["name"]]
        source["tokens_drawn"] += drawn["tokens_drawn"]
        source["repeated_tokens"] += drawn["repeated_tokens"]
        source["passes"] = drawn["passes_after"]
    return sources


def _source(stream: TokenStream, index: int) -> Report:
    rows, size = stream.rows.of(index, stream.recipe.seq_len), stream.corpus.sizes[index]
    return {
        "name": rows.source.name,
        "files": size.num_files,
        "tokens": size.num_tokens,
        "validation_tokens": size.num_held_out,
        "unselected_tokens": size.num_tokens - size.num_held_out - rows.documents.num_tokens,
        "tail_tokens": rows.num_tail_tokens,
        "windows": rows.num_rows,
        "tokens_drawn": 0,
        "repeated_tokens": 0,
        "passes": 0.0,
        "first_repeat_step": _first_repeat_step(stream, index),
    }


def _first_repeat_step(stream: TokenStream, source: int) -> int | None:
    timeline = stream.schedule.timeline
    for cursor, draws in timeline.cursors_of(source):
        if (draw := max(cursor.draw_at(cursor.num_rows), draws.start)) < draws.stop:
            step = timeline.first_step_from(source, draw)
            return step if step is not None and step < stream.schedule.end_step else None
    return None


def _lines(report: Report) -> Iterator[str]:
    end = report["stream_steps"]
    lengths = dict.fromkeys(f"{phase['seq_len']:,}" for phase in report["phases"])
    yield (
        f"{counted(report['steps'], 'step')}, {report['tokens_drawn']:,} tokens in rows of "
        f"{' and '.join(lengths) or report['seq_len']}. The stream "
        + ("is endless." if end is None else f"ends after {counted(end, 'step')}.")
    )
    yield ""
    columns = {
        "source": "name",
        "files": "files",
        "tokens": "tokens",
        "validation": "validation_tokens",
        "not selected": "unselected_tokens",
        "file tails": "tail_tokens",
        "tokens drawn": "tokens_drawn",
        "passes": "passes",
    }
    if not any(source["unselected_tokens"] for source in report["sources"]):
        del columns["not selected"]
    yield from table(
        [*columns, "first repeats"],
        (
            [*(source[key] for key in columns.values()), _repeat(source, report["steps"])]
            for source in report["sources"]
        ),
    )
    yield from row_lines(report["sources"])
    for phase in report["phases"]:
        yield from phase_lines(phase, says_seq_len=len(lengths) > 1)
    if later := report["later_phases"]:
        yield ""
        yield f"The run ends before {counted(len(later), 'more phase')}, from step {later[0]:,} on."
    if report["requests"]:
        yield from request_lines(report["requests"])
    if report["layout"]:
        yield from layout_lines(report["layout"], report["ramp"])


def _repeat(source: Report, steps: int) -> str:
    step = source["first_repeat_step"]
    return "never" if step is None else f"step {step:,}" if step < steps else f"(step {step:,})"
