"""Renews the figures and the chart of docs/benchmark.md from a stored report."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .baselines import LIMIT
from .contenders import LOADER, STREAM
from .groups import cold, loader, remote, start
from .results import Case, Report
from .tables import as_markdown, number

_MARKER = "<!-- What follows is written by `tools/dev bench --render`. -->"
_OURS, _LIMITS = (STREAM, LOADER), (LIMIT, remote.BARE)
_CHARTED = (
    loader.HEADLINE,
    cold.HEADLINE,
    loader.BEST_FIT,
    remote.HEADLINE,
    f"{start.HEADLINE}: time",
)


def renew(page: Path, report: Report) -> None:
    cases = [case for case in report.cases if case.title in _CHARTED]
    if "--only" in report.command:
        raise SystemExit("The page shows a whole run. Run the benchmark again without --only.")
    _draw(cases, page.with_suffix(".svg"))
    prose = page.read_text().partition(_MARKER)[0]
    page.write_text(f"{prose}{_MARKER}\n\n{as_markdown(report, with_targets=False)}\n")


def _draw(cases: list[Case], path: Path) -> None:
    heights = [len(case.turns) + 0.5 for case in cases]
    figure = Figure(figsize=(8, 0.42 * sum(heights)), layout="constrained")
    for axes, case in zip(figure.subplots(len(cases), height_ratios=heights), cases, strict=True):
        _draw_bars(axes, case)
    # Text stays text, and the same report gives the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "benchmark"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _draw_bars(axes: Axes, case: Case) -> None:
    is_time = case.unit == "ms"
    names = sorted(case.turns, key=case.median, reverse=is_time)
    for place, name in enumerate(names):
        gray = "#dddddd" if name.startswith(_LIMITS) else "#999999"
        color = "#1f6fb4" if name.startswith(_OURS) else gray
        least, most = min(case.turns[name]), max(case.turns[name])
        axes.barh(place, case.median(name), color=color)
        axes.plot([least, most], [place, place], color="black", linewidth=0.8)
        axes.text(most, place, f"  {number(case.median(name))}", va="center")
    better = "less" if is_time else "more"
    axes.set_title(f"{case.title} ({case.unit}; {better} is better)", loc="left", fontsize=10)
    axes.set_yticks(range(len(names)), names)
    axes.set_xticks([])
    axes.margins(x=0.12)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
