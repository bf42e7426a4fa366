"""Recipes with groups, `passes`, `start_tokens` and a source that is spent, and their plain form.

Such a recipe has one batch size and one `seq_len`, so that the translation can be short.
"""

import math
from dataclasses import replace
from fractions import Fraction
from random import Random
from types import SimpleNamespace
from typing import Any

from pipeline_data import Phase, Recipe, Source

from ..specification import ORDER

GROUP = "text"

_MOST_STEPS = 2500  # no run of the soak gets further


def planned(random: Random, sources: list[Source], settings: dict[str, Any]) -> Recipe:
    """The first of three sources stands alone, and the others are in the group."""
    if random.random() < 0.5:  # so many that the first phase takes over before they are done
        sources = [replace(s, weight=None, passes=random.choice([1000, 1500.5])) for s in sources]
    else:
        sources[0] = replace(sources[0], max_passes=random.choice([1, 2.5]), when_spent="drop")
    step_tokens = settings["global_batch_size"] * settings["seq_len"]
    phases = [
        Phase(
            start_tokens=step * step_tokens - random.randrange(step_tokens),
            weights={sources[0].name: random.randint(1, 9), GROUP: random.randint(1, 9)},
        )
        for step in (random.randint(1, 20), random.randint(21, 100))
    ]
    return Recipe(sources, phases=phases, **settings)


def is_planned(recipe: Recipe) -> bool:
    return any(phase.start_tokens for phase in recipe.phases)


def in_plain_form(recipe: Recipe, sizes: dict[str, int]) -> tuple[dict[str, Any], list[Phase]]:
    """Its first weights and its phases, by "Mixtures" of docs/order.md."""
    alone, *members = recipe.sources
    own = {s.name: sizes[s.name] if s.weight is None else s.weight for s in recipe.sources}
    first = own
    if alone.passes:
        first = {
            s.name: math.floor(Fraction(str(s.passes)) * sizes[s.name]) for s in recipe.sources
        }
    by_step, total = {0: first}, sum(Fraction(own[s.name]) for s in members)
    for phase in recipe.phases:
        assert phase.weights and phase.start_tokens
        shares = {
            s.name: int(phase.weights[GROUP]) * Fraction(own[s.name]) / total for s in members
        }
        step = -(-phase.start_tokens // (recipe.global_batch_size * recipe.seq_len))
        by_step[step] = ORDER.scaled(shares | {alone.name: phase.weights[alone.name]})
    if alone.max_passes:
        limit = Fraction(str(alone.max_passes)) * sizes[alone.name]
        plan = SimpleNamespace(global_batch_size=recipe.global_batch_size, phases=_phases(by_step))
        for step in range(_MOST_STEPS):
            sample, size, tree, carried = ORDER.timeline(plan, first, step)
            if carried[alone.name] + ORDER.counts(tree, sample + size)[alone.name] > limit:
                by_step[step] = by_step[max(at for at in by_step if at <= step)]
                by_step |= {at: w | {alone.name: 0} for at, w in by_step.items() if at >= step}
                break
    return first, _phases(by_step)


def _phases(weights_by_step: dict[int, dict[str, Any]]) -> list[Phase]:
    return [Phase(step, weights=weights) for step, weights in sorted(weights_by_step.items())]
