"""A report as Markdown, which also reads well on a terminal."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from .results import Case, Form, Report, Target


def number(value: float) -> str:
    """Three significant digits, and no exponent."""
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}"


def as_markdown(report: Report, *, with_targets: bool = True) -> str:
    facts = [
        "; ".join(f"{name}: {value}" for name, value in report.machine.items()),
        ", ".join(f"{name} {version}" for name, version in report.versions.items()),
    ]
    parts = [
        f"- Command: `{report.command}`\n- Machine: {facts[0]}\n- Versions: {facts[1]}"
        + "".join(f"\n- Skipped: {reason}" for reason in report.skipped),
        *(_targets(report.cases) if with_targets else _ratios(report.cases)),
        "### Figures",
        _table(("case", "contender", "median", "least to most"), _figure_rows(report.cases)),
    ]
    return "\n\n".join(parts)


def _targets(cases: Iterable[Case]) -> tuple[str, str]:
    return "### Targets", _table(("case", "what", "measured", "target", "met"), _target_rows(cases))


def _ratios(cases: Iterable[Case]) -> tuple[str, str]:
    """The other targets are single figures, which the next table has."""
    ratios = [replace(c, targets=[t for t in c.targets if t.form != "plain"]) for c in cases]
    return "### Ratios", _table(("case", "what", "ratio"), (r[:3] for r in _target_rows(ratios)))


def _figure_rows(cases: Iterable[Case]) -> Iterable[Sequence[str]]:
    for case in cases:
        for line, (name, turns) in enumerate(case.turns.items()):
            spread = f"{number(min(turns))} to {number(max(turns))}" * (len(turns) > 1)
            yield (
                case.title * (line == 0),
                name,
                _with_unit(number(case.median(name)), case.unit),
                spread,
            )


def _target_rows(cases: Iterable[Case]) -> Iterable[Sequence[str]]:
    for case in cases:
        for line, target in enumerate(case.targets):
            measured = _shown(target.measured, target.form, case.unit)
            bound = _bound(target, case.unit)
            verdict = ("yes" if target.is_met else "**no**") if bound else ""
            yield case.title * (line == 0), target.what, measured, bound, verdict


def _bound(target: Target, unit: str) -> str:
    bounds = {"at least": target.at_least, "at most": target.at_most}
    return ", ".join(
        f"{words} {_shown(bound, target.form, unit)}" for words, bound in bounds.items() if bound
    )


def _shown(value: float, form: Form, unit: str) -> str:
    def short(value: float) -> str:
        text = number(value)
        return text.rstrip("0").rstrip(".") if "." in text else text

    if form == "plain":
        return _with_unit(short(value), unit)
    if form == "percent":
        return f"{100 * value:.0f}%"
    if form == "fraction" and 0 < value < 1:
        return f"1/{short(1 / value)}"
    return f"{short(value)}\N{MULTIPLICATION SIGN}"


def _with_unit(value: str, unit: str) -> str:
    return value + unit if unit.startswith("%") else f"{value} {unit}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = list(rows)
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
