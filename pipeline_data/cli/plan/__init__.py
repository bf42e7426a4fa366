"""`plan`: what a run will read. It computes that from the timeline, without visiting the steps."""

import argparse
import itertools
from collections.abc import Iterator

from ...tokens.mixtures import phases_at_steps, ramp_of, start_of
from ...tokens.recipe import Recipe
from ...tokens.stream import TokenStream
from ..console import Report, counted, note, print_report, table
from .job import job_lines, job_report, requests_so_far
from .layout import layout_lines, layout_report
from .phases import group_sums, phase_lines, phase_reports, plot, with_all_sources
from .rows import request_lines, request_report, row_lines, row_reports

_SUMMED = ["files", "tokens", "validation_tokens", "unselected_tokens", "tail_tokens"]
_SUMMED += ["tokens_drawn", "row_share", "target_share"]
_MANY_PASSES = 4


def run(arguments: argparse.Namespace) -> int:
    stream = TokenStream(Recipe.from_toml(arguments.recipe))
    schedule, ramp, opening = stream.schedule, _ramp(stream), requests_so_far(stream)
    asked = arguments.steps or stream.num_steps or steps_of_one_pass(stream)
    if arguments.tokens:
        asked = schedule.timeline.step_at(arguments.tokens, of_tokens=True)
    steps = min(asked, schedule.end_step)
    problems = []
    if steps < asked:
        problems.append(f"The run cannot have {asked:,} steps: {schedule.end_in_words()}")
    # Ramps and transitions make many intervals. Only those that start something are shown.
    intervals = schedule.timeline.intervals
    starts = {0, *map(start_of, phases_at_steps(stream.recipe, with_ramp=False))}
    starts |= {ramp["end_step"]} if ramp else set()
    starts &= {interval.start_step for interval in intervals}
    starts |= {
        new.start_step
        for old, new in itertools.pairwise(intervals)
        if new.transition != old.transition or not (new.transition or new.mixture is old.mixture)
    }
    phases = phase_reports(stream, starts, steps)
    report: Report = {
        "steps": steps,
        "stream_steps": stream.num_steps,
        "seq_len": stream.recipe.seq_len,
        "tokens_drawn": sum(phase["tokens_drawn"] for phase in phases),
        "sources": (sources := _sources(stream, phases, steps)),
        "groups": group_sums(sources, _SUMMED),
        "notes": list(_notes(stream, sources)),
        "phases": phases,
        "later_phases": sorted(start for start in starts if start >= steps),
        "ramp": ramp,
        "requests": request_report(stream, phases),
        "layout": None,
        "job": None,
        "problems": problems,
    }
    given = (arguments.dp, arguments.pp, arguments.micro_batch_size)
    if any(given) or arguments.cp or arguments.tp:
        report["layout"] = layout_report(
            stream, *(size or 1 for size in given), steps=steps, problems=problems
        )
        if report["requests"]:
            copies, seconds = (arguments.cp or 1) * (arguments.tp or 1), arguments.step_ms / 1000
            report["job"] = job_report(stream, report, opening, copies=copies, step_seconds=seconds)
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
    return max(timeline.step_from(sample), timeline.intervals[-1].start_step + 1)


def _sources(stream: TokenStream, phases: list[Report], steps: int) -> list[Report]:
    sources = [_source(stream, n) | rows for n, rows in enumerate(row_reports(stream, steps))]
    by_name = {source["name"]: source for source in sources}
    for phase in phases:
        for drawn in phase["sources"]:
            source = by_name[drawn["name"]]
            source["tokens_drawn"] += drawn["tokens_drawn"]
            source["repeated_tokens"] += drawn["repeated_tokens"]
            source["row_share"] += drawn["tokens_drawn"] / phase["seq_len"]
            source["passes"] = drawn["passes_after"]
    for source in sources:
        source["target_share"] = source["tokens_drawn"] * (source["targets"] or 0)
    for key in ("row_share", "target_share"):
        total = sum(source[key] for source in sources) or 1
        for source in sources:
            source[key] /= total
    return sources


def _notes(stream: TokenStream, reports: list[Report]) -> Iterator[str]:
    drawn = {index for own, _ in stream.schedule.timeline.changes() for index in own.sources}
    for index, (source, report) in enumerate(zip(stream.recipe.sources, reports, strict=True)):
        meant = max(_MANY_PASSES, source.max_passes or 0, source.passes or 0)
        if source.paths and index not in drawn:
            yield f"{source.name!r} is never drawn: no phase gives it a weight above 0."
        elif report["passes"] > meant:
            yield (
                f"{source.name!r} is read {report['passes']:,.1f} times. If that is meant, say so "
                "with its passes or max_passes."
            )


def _source(stream: TokenStream, index: int) -> Report:
    rows, size = stream.rows.of(index, stream.recipe.seq_len), stream.corpus.sizes[index]
    return {
        "name": rows.source.name,
        "files": size.num_files,
        "tokens": size.num_tokens,
        "validation_tokens": size.num_held_out,
        "unselected_tokens": size.num_tokens - size.num_held_out - rows.documents.num_tokens,
        "tail_tokens": rows.num_tail_tokens,
        "windows": stream.num_windows[rows.source.name],
        "fraction": rows.source.fraction,
        "row_share": 0.0,
        "spent_step": stream.schedule.spent_steps.get(index),
        "tokens_drawn": 0,
        "repeated_tokens": 0,
        "passes": 0.0,
        "first_repeat_step": _first_repeat_step(stream, index),
    }


def _first_repeat_step(stream: TokenStream, source: int) -> int | None:
    schedule, timeline = stream.schedule, stream.schedule.timeline
    for cursor, draws in timeline.cursors_of(source):
        if (draw := max(cursor.draw_at(cursor.num_rows), draws.start)) < draws.stop:
            step = timeline.first_step_from(source, draw)
            if step is not None and step < schedule.end_step:
                drawn = timeline.draws_before(schedule.stop_sample_of(step))[source]
                if draw >= drawn:  # padding takes its place
                    later = timeline.draws_before(timeline.first_sample_of(step + 1))[source]
                    step = timeline.first_step_from(source, int(later))
            return step if step is not None and step < schedule.end_step else None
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
        "of the rows": "row_share",
        "of the targets": "target_share",
        "passes": "passes",
    }
    if not any(source["unselected_tokens"] for source in report["sources"]):
        del columns["not selected"]
    rows = [
        [*(_cell(source, key) for key in columns.values()), _repeat(source, report["steps"])]
        for source in report["sources"]
    ]
    rows += [[*(_cell(group, key) for key in columns.values()), ""] for group in report["groups"]]
    yield from table([*columns, "first repeats"], rows)
    for source in report["sources"]:
        if source["spent_step"] is not None:
            yield f"{source['name']!r} is spent at step {source['spent_step']:,}."
    yield from report["notes"]
    yield from row_lines(report["sources"])
    for phase in report["phases"]:
        yield from phase_lines(phase, says_seq_len=len(lengths) > 1)
    if later := report["later_phases"]:
        yield ""
        yield f"The run ends before {counted(len(later), 'more phase')}, from step {later[0]:,} on."
    if report["requests"]:
        yield from request_lines(report["requests"])
    if report["job"]:
        yield from job_lines(report["job"])
    if report["layout"]:
        yield from layout_lines(report["layout"], report["ramp"])


def _cell(row: Report, key: str) -> object:
    return f"{row[key]:.2%}" if key.endswith("_share") else row.get(key, "")


def _repeat(source: Report, steps: int) -> str:
    step = source["first_repeat_step"]
    return "never" if step is None else f"step {step:,}" if step < steps else f"(step {step:,})"
