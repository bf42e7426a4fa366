"""The part of `plan` that tells what each phase draws."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from ..._extras import import_extra
from ...order.timeline import Interval
from ...tokens.recipe import groups_of
from ...tokens.stream import TokenStream
from ..console import CommandError, Report, counted, escape, table

_MOST_ENTRIES = 10**6
_LEGEND_ROWS = 25


def phase_reports(stream: TokenStream, starts: Collection[int], steps: int) -> list[Report]:
    """One for each of `starts` below `steps`. Each lists only the sources that it draws from."""
    shown = [i for i in stream.schedule.timeline.intervals if i.start_step in starts]
    stops = [*(interval.start_step for interval in shown[1:]), steps]
    skips = Counter[int]()  # a source that leaves at a phase's step makes a second interval there
    for interval in shown:
        skips[interval.start_step] += interval.skip_steps
    return [
        _phase(stream, interval._replace(skip_steps=skips[interval.start_step]), min(stop, steps))
        for interval, stop in zip(shown, stops, strict=True)
        if interval.start_step < min(stop, steps)
    ]


def _phase(stream: TokenStream, interval: Interval, end_step: int) -> Report:
    last = stream.schedule.timeline.interval_at(end_step - 1)  # another, on a ramp or in stairs
    before = interval.draws_before(interval.first_sample).tolist()
    after = last.draws_before(stream.schedule.stop_sample_of(end_step - 1)).tolist()
    first_shares, last_shares = _shares(interval), _shares(last)
    return {
        "start_step": interval.start_step,
        "end_step": end_step,
        "global_batch_size": interval.batch_size,
        "last_global_batch_size": last.batch_size,
        "seq_len": interval.seq_len,
        "skip_steps": interval.skip_steps,
        "is_transition": bool(interval.transition),
        "tokens_drawn": (sum(after) - sum(before)) * interval.seq_len,
        "sources": [
            {
                "name": name,
                "weight": first_shares[name],
                "last_weight": last_shares[name],
                "tokens_drawn": (stop - start) * interval.seq_len,
                "repeated_tokens": cursor.repeated_tokens * (start == cursor.first_draw < stop),
                "passes_before": float(cursor.passes_after(start)),
                "passes_after": float(cursor.passes_after(stop)),
            }
            for name, cursor, start, stop in zip(
                last_shares, last.cursors, before, after, strict=True
            )
        ],
    }


def _shares(interval: Interval) -> dict[str, float]:
    total = sum(interval.mixture.weights.values())
    return {name: weight / total for name, weight in interval.mixture.weights.items()}


def group_sums(sources: Sequence[Report], keys: Sequence[str]) -> list[Report]:
    """A row for each group, under a name such as "code/*"."""
    sums: dict[str, Report] = {}
    for source in sources:
        for group in groups_of(source["name"]):
            own = sums.setdefault(group, {"name": f"{group}/*", **dict.fromkeys(keys, 0)})
            own |= {key: own[key] + source[key] for key in keys}
    return list(sums.values())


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
    nothing = {"weight": 0.0, "last_weight": 0.0, "tokens_drawn": 0, "repeated_tokens": 0}
    return {"name": name, **nothing, "passes_before": passes, "passes_after": passes}


def phase_lines(phase: Report, *, says_seq_len: bool) -> Iterator[str]:
    first, last = phase["global_batch_size"], phase["last_global_batch_size"]
    rows = counted(last, "row") if first == last else f"a ramp from {first:,} to {last:,} rows"
    rows += f" of {phase['seq_len']:,} tokens" * says_seq_len
    rows += f", after skipping {counted(phase['skip_steps'], 'step')}" * bool(phase["skip_steps"])
    yield ""
    kind = ", in a transition" if phase["is_transition"] else ""
    yield f"Steps {phase['start_step']:,} to {phase['end_step'] - 1:,}, of {rows}{kind}:"
    groups = group_sums(phase["sources"], ["weight", "last_weight", "tokens_drawn"])
    yield from table(
        ["source", "weight", "tokens drawn", "passes so far"],
        (
            [s["name"], _weight(s), s["tokens_drawn"], s.get("passes_after", "")]
            for s in (*phase["sources"], *groups)
        ),
    )
    for source in phase["sources"]:
        if source["repeated_tokens"]:
            yield (
                f"{source['name']!r} starts a new pass for this seq_len. That pass will repeat the "
                f"{source['repeated_tokens']:,} tokens that were drawn in the unfinished one."
            )


def _weight(source: Report) -> str:
    shares = (f"{100 * source[key]:.4g}%" for key in ("weight", "last_weight"))
    return " to ".join(dict.fromkeys(shares))


def plot(report: Report, path: str) -> None:
    figure = import_extra("matplotlib.figure", "--plot").Figure(figsize=(9, 6))
    formats = figure.canvas.get_supported_filetypes()
    if path.rpartition(".")[2].lower() not in formats:
        raise CommandError(f"--plot needs a name that ends in .png, .svg or .pdf, not {path}.")
    mix, passes = figure.subplots(2, 1, sharex=True)
    phases = with_all_sources(
        report["phases"], [source["name"] for source in report["sources"]], always=True
    )
    names = [escape(source["name"]).replace("$", r"\$") for source in report["sources"]]
    # Within a phase both are drawn as straight lines, so its two ends are all that is needed.
    steps = [float(phase[key]) for phase in phases for key in ("start_step", "end_step")]

    def curves(*keys: str) -> list[list[float]]:
        return [[p["sources"][i][k] for p in phases for k in keys] for i in range(len(names))]

    colors = import_extra("matplotlib", "--plot").colormaps["tab20"].colors
    colors = [*colors[::2], *colors[1::2]] * len(names)
    areas = mix.stackplot(steps, curves("weight", "last_weight"), colors=colors)
    mix.set(ylabel="share of the samples", ylim=(0, 1), xlim=(0, steps[-1]))
    for curve, color in zip(curves("passes_before", "passes_after"), colors, strict=False):
        passes.plot(steps, curve, color=color)
    passes.axhline(1, color="gray", linestyle=":")
    passes.set(xlabel="step", ylabel="passes", ylim=(0, None))
    columns = -(-len(names) // _LEGEND_ROWS)
    mix.legend(areas, names, loc="upper left", bbox_to_anchor=(1.01, 1), ncols=columns)
    figure.savefig(path, dpi=130, bbox_inches="tight")
