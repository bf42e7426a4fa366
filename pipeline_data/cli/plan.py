"""`plan`: what a run will read. It computes that from the timeline, without visiting the steps."""

import argparse
import bisect
from collections.abc import Iterator

from ..tokens.recipe import Recipe
from ..tokens.schedules import ramp_of
from ..tokens.stream import TokenStream
from .console import Report, counted, note, print_report, table
from .plan_layout import layout_lines, layout_report
from .plan_phases import phase_lines, phase_reports, with_all_sources
from .plan_requests import request_lines, request_report
from .plan_rows import row_lines, row_reports
from .plot import plot


def run(arguments: argparse.Namespace) -> int:
    stream = TokenStream(Recipe.from_toml(arguments.recipe))
    schedule, ramp = stream.parts.schedule, _ramp(stream)
    asked = arguments.steps or stream.num_steps or _steps_of_one_pass(stream)
    if arguments.tokens:
        asked = schedule.timeline.step_at(arguments.tokens, of_tokens=True)
    steps = min(asked, schedule.end_step)
    problems = []
    if steps < asked:
        problems.append(f"The run cannot have {asked:,} steps: {schedule.end_in_words()}")
    # A ramp makes a stretch for each size. Only those that start a phase of the recipe are shown.
    starts = {0, *(phase.start_step for phase in stream.recipe.phases)}
    starts |= {ramp["end_step"]} if ramp else set()
    starts &= {stretch.start_step for stretch in schedule.timeline.stretches}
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


def _steps_of_one_pass(stream: TokenStream) -> int:
    """Until as many tokens are drawn as the sources have in rows, and the last phase has begun."""
    schedule = stream.parts.schedule
    sizes: dict[int, int] = {}
    for leg, courses in schedule.legs:
        for source, course in zip(leg.mix.sources.tolist(), courses, strict=True):
            sizes.setdefault(source, course.num_rows * course.seq_len)
    tokens_left = sum(sizes.values())
    for leg, _ in schedule.legs:
        sample = leg.stretches[0].first_sample + -(-tokens_left // leg.seq_len)
        if sample <= leg.stop_sample:
            break
        tokens_left -= (leg.stop_sample - leg.stretches[0].first_sample) * leg.seq_len
    timeline = schedule.timeline
    steps = bisect.bisect_left(
        range(timeline.max_steps),
        sample,
        key=lambda step: timeline.stretch_at(step).first_sample_of(step),
    )
    return max(steps, timeline.stretches[-1].start_step + 1)


def _sources(stream: TokenStream, phases: list[Report]) -> list[Report]:
    sources = [_source(stream, index) | rows for index, rows in enumerate(row_reports(stream))]
    by_name = {source["name"]: source for source in sources}
    for drawn in (drawn for phase in phases for drawn in phase["sources"]):
        source = by_name[drawn["name"]]
        source["tokens_drawn"] += drawn["tokens_drawn"]
        source["repeated_tokens"] += drawn["repeated_tokens"]
        source["passes"] = drawn["passes_after"]
    schedule = stream.parts.schedule
    for leg, courses in schedule.legs:
        for leaf, (index, course) in enumerate(zip(leg.mix.sources.tolist(), courses, strict=True)):
            if sources[index]["first_repeat_step"] is None:
                step = leg.first_step_beyond(leaf, course.draws_before_repeats())
                if step is not None and step < schedule.end_step:
                    sources[index]["first_repeat_step"] = step
    return sources


def _source(stream: TokenStream, index: int) -> Report:
    source, spans = stream.recipe.sources[index], stream.parts.corpus.spans[index]
    seq_len, num_windows = stream.recipe.seq_len, stream.num_windows[source.name]
    num_files, num_tokens = stream.parts.corpus.sizes[index]
    training_tokens = sum(span.num_tokens for span in spans)
    unit = stream.parts.cutting.first_unit(index, seq_len)
    in_windows = num_windows * seq_len + sum(span.num_windows(seq_len, unit) > 0 for span in spans)
    return {
        "name": source.name,
        "files": num_files,
        "tokens": num_tokens,
        "validation_tokens": num_tokens - training_tokens,
        "tail_tokens": 0 if source.is_packed else training_tokens - in_windows,
        "windows": num_windows,
        "tokens_drawn": 0,
        "repeated_tokens": 0,
        "passes": 0.0,
        "first_repeat_step": None,
    }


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
