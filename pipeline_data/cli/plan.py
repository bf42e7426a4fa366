"""`plan`: what a run will read. All of it is arithmetic on the timeline; no step is visited."""

import argparse
import bisect
from collections.abc import Iterator

import numpy as np

from .._checks import INT64_MAX
from ..errors import RecipeError
from ..formats.discovery import find_token_files
from ..order.timeline import Stretch
from ..ownership import micro_batches_per_step, mpipe_owned_micros
from ..tokens.recipe import Recipe
from ..tokens.stream import TokenStream
from .console import Report, counted, note, print_report, table
from .plot import plot


def run(arguments: argparse.Namespace) -> int:
    stream = TokenStream(Recipe.from_toml(arguments.recipe))
    asked = arguments.steps or stream.num_steps or _steps_of_one_pass(stream)
    schedule = stream.parts.schedule
    steps = min(asked, schedule.end_step)
    problems = []
    if steps < asked:
        problems.append(f"The run cannot have {asked:,} steps: {schedule.end_in_words()}")
    stretches = schedule.timeline.stretches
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
        "layout": None,
        "problems": problems,
    }
    given = (arguments.dp, arguments.pp, arguments.micro_batch_size)
    if any(given):
        report["layout"] = _layout(stream, *(size or 1 for size in given), problems=problems)
    if arguments.plot and phases:
        plot(report, arguments.plot)
    print_report(report, arguments.json, _lines)
    for problem in problems:
        note(f"error: {problem}")
    return int(bool(problems))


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
    before, after = (stretch.draws_before(step).tolist() for step in (stretch.start_step, end_step))
    total_weight = sum(weights.values())
    return {
        "start_step": stretch.start_step,
        "end_step": end_step,
        "global_batch_size": stretch.batch_size,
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
    num_files = len(spans)
    if source.validation_tokens:  # the stream lacks the files that are held out whole
        num_files = sum(len(find_token_files(pattern)) for pattern in source.paths)
    training_tokens = sum(span.num_tokens for span in spans)
    in_windows = num_windows * seq_len + sum(span.num_windows(seq_len) > 0 for span in spans)
    max_draws = np.full(len(stream.num_windows), INT64_MAX)
    max_draws[index] = num_windows
    schedule = stream.parts.schedule
    repeat = schedule.timeline.first_excess(max_draws)
    return {
        "name": source.name,
        "files": num_files,
        "tokens": training_tokens + source.validation_tokens,
        "validation_tokens": source.validation_tokens,
        "tail_tokens": training_tokens - in_windows,
        "windows": num_windows,
        "tokens_drawn": sum(phase["sources"][index]["tokens_drawn"] for phase in phases),
        "passes": phases[-1]["sources"][index]["passes_after"] if phases else 0.0,
        "first_repeat_step": repeat[0] if repeat and repeat[0] < schedule.end_step else None,
    }


def _layout(
    stream: TokenStream, dp_size: int, pp_size: int, micro_batch_size: int, *, problems: list[str]
) -> Report:
    first_steps: dict[int, int] = {}
    for stretch in stream.parts.schedule.timeline.stretches:
        first_steps.setdefault(stretch.batch_size, stretch.start_step)
    batch_sizes = []
    for batch_size, step in first_steps.items():
        entry: Report = {"global_batch_size": batch_size, "start_step": step}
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
            micro_bytes = micro_batch_size * stream.parts.reader.row_bytes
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
        yield (
            f"Steps {phase['start_step']:,} to {phase['end_step'] - 1:,}, of "
            f"{counted(phase['global_batch_size'], 'row')}{skipped * bool(phase['skip_steps'])}:"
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
        yield from _layout_lines(report["layout"])


def _repeat(source: Report, steps: int) -> str:
    step = source["first_repeat_step"]
    return "never" if step is None else f"step {step:,}" if step < steps else f"(step {step:,})"


def _layout_lines(layout: Report) -> Iterator[str]:
    for entry in layout["batch_sizes"]:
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


def _listing(numbers: list[int]) -> str:
    shown = numbers if len(numbers) <= 5 else [*numbers[:3], "...", numbers[-1]]
    return " ".join(map(str, shown)) or "none"
