"""What a run finds: cases with their figures, and the targets that those are held to."""

import operator
import statistics
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

Form = Literal["percent", "times", "fraction", "plain"]


@dataclass
class Target:
    what: str
    measured: float
    form: Form
    at_least: float | None = None
    at_most: float | None = None

    @property
    def is_met(self) -> bool:
        too_low = self.at_least is not None and self.measured < self.at_least
        too_high = self.at_most is not None and self.measured > self.at_most
        return not (too_low or too_high)


@dataclass
class Case:
    """One quantity: for each contender, its value in every turn."""

    title: str
    unit: str
    turns: dict[str, list[float]]
    targets: list[Target] = field(default_factory=list)

    def median(self, contender: str) -> float:
        return statistics.median(self.turns[contender])

    def compare(self, ours: str, other: str, form: Form, **bound: float) -> Self:
        """If both have run, hold their ratio to a bound.

        It is taken within each turn, because a shared machine changes its speed between turns.
        """
        if ours in self.turns and other in self.turns and all(self.turns[other]):
            ratio = statistics.median(map(operator.truediv, self.turns[ours], self.turns[other]))
            self.targets.append(Target(f"{ours} ÷ {other}", ratio, form, **bound))
        return self

    def hold(self, contender: str, form: Form = "plain", **bound: float) -> Self:
        """Hold one median to a bound."""
        self.targets.append(Target(contender, self.median(contender), form, **bound))
        return self


@dataclass
class Report:
    command: str
    machine: dict[str, str]
    versions: dict[str, str]
    cases: list[Case] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        cases = [
            Case(**case | {"targets": [Target(**target) for target in case["targets"]]})
            for case in stored["cases"]
        ]
        return replace(cls(**stored), cases=cases)
