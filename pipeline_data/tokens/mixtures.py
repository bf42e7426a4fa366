"""Turns a mixture as users write it into phases at steps, with a weight for each source.

docs/order.md specifies it. Only what a spent source does needs the draws, and is in schedules.py.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

from ..corpus.documents import tag
from ..errors import RecipeError
from ..order.timeline import Ramp
from .recipe import Phase, Recipe, members_of

MOST_STAIRS = 256

_SCALE = 2**50  # of shares as whole numbers. A stair's weights then still sum to under 2**63.

Weights = Mapping[str, float]  # by the source's name
SizeOf = Callable[[int, int], int]  # from a source's index and a `seq_len` to its rows in a pass


class Change(NamedTuple):
    """A phase as the timeline takes it. What is None stays as it was."""

    start_step: int
    weights: Weights | None = None
    batch_size: int | None = None
    seq_len: int | None = None
    skip_steps: int = 0
    transition: dict[str, Any] | None = None  # if the weights are one of its stairs


def changes_of(recipe: Recipe, size_of: SizeOf) -> list[Change]:
    """By rising step. The first has everything, and the second may be at step 0 too, to skip."""
    first = Change(0, first_weights(recipe, size_of), ramp_of(recipe).start, recipe.seq_len)
    weights, stairs, changes = first.weights or {}, dict[int, Change](), dict[int, Change]()
    seq_len = recipe.seq_len
    for phase in phases_at_steps(recipe):
        step, seq_len = start_of(phase), phase.seq_len or seq_len
        if phase.weights:
            reached = [stair for at, stair in stairs.items() if at < step]
            changes = {stair.start_step: stair for stair in reached} | changes
            weights = (reached[-1].weights or {}) if reached else weights
            target = weights_of(recipe, phase.weights, size_of, seq_len)
            stairs = {
                s.start_step: s for s in _stairs(weights, target, step, phase.transition_steps)
            }
        stair, sizes = stairs.get(step, Change(step)), (phase.global_batch_size, phase.seq_len)
        changes[step] = Change(step, stair.weights, *sizes, phase.skip_steps, stair.transition)
    found = [change for _, change in sorted((stairs | changes).items())]
    if found and found[0].start_step == found[0].skip_steps == 0:  # it replaces the recipe's own
        first = Change._make(new or old for new, old in zip(found.pop(0), first, strict=True))
    return [first, *found]


def first_weights(recipe: Recipe, size_of: SizeOf) -> Weights:
    if recipe.weights:
        return weights_of(recipe, recipe.weights, size_of, recipe.seq_len)
    weights: dict[str, float] = {}
    for index, source in enumerate(recipe.sources):
        size = partial(size_of, index, recipe.seq_len)
        if source.passes is None:
            weights[source.name] = size() if source.weight is None else source.weight
        elif draws := source.passes and math.floor(Fraction(str(source.passes)) * size()):
            weights[source.name] = draws
        elif source.passes:
            raise RecipeError(
                f"passes={source.passes} of the {size():,} rows of source {source.name!r} "
                "is less than one row. Raise it, or make it 0."
            )
    return weights


def passes_in_proportion(
    earlier: Mapping[str, int], wanted: Weights, sizes: Mapping[str, int]
) -> dict[str, float]:
    """The `wanted` ones, or the next above whose rows are a multiple of the `earlier` weights.

    Scaling all passes alike may not be, because each source's rows are rounded down.
    """
    largest = max(earlier, key=earlier.__getitem__)
    exact = wanted[largest] * sizes[largest] / earlier[largest]
    factor = round(exact) if math.isclose(exact, round(exact), rel_tol=0.05) else math.ceil(exact)
    found = {}
    for name, weight in earlier.items():
        scale = 10 ** len(str(sizes[name]))  # so many decimals tell one row from the next
        found[name] = -(-factor * weight * scale // sizes[name]) / scale
    return found


def weights_of(recipe: Recipe, given: Weights, size_of: SizeOf, seq_len: int) -> Weights:
    """A group's share is divided among its members, by their own weights or else by size."""
    names = {source.name for source in recipe.sources}
    if names.issuperset(given):
        return given
    shares: dict[str, Fraction] = {}
    for key, weight in given.items():
        if key in names:
            shares[key] = Fraction(weight)
        elif weight:
            own = {
                s.name: Fraction(size_of(index, seq_len) if s.weight is None else s.weight)
                for index, s in members_of(recipe, key)
            }
            total = sum(own.values())
            shares |= {name: Fraction(weight) * part / total for name, part in own.items()}
    return _scaled(shares)


def ramp_of(recipe: Recipe) -> Ramp:
    """Without a `batch_size_ramp`, it is one that starts at its final size."""
    final = recipe.global_batch_size
    return Ramp(
        **recipe.batch_size_ramp or {"start": final, "increment": 1, "samples": 1}, final=final
    )


def start_of(phase: Phase) -> int:
    assert phase.start_step is not None
    return phase.start_step


def phases_at_steps(recipe: Recipe, *, with_ramp: bool = True) -> list[Phase]:
    """Sorted. A ramp is nothing but a phase for each size, so a state cannot tell them apart."""
    sizes = dict(ramp_of(recipe).changes())
    by_step = {start_of(phase): phase for phase in _with_steps(recipe, sizes)}
    for step, phase in by_step.items():
        if phase.global_batch_size and step <= max(sizes, default=-1):
            raise RecipeError(
                f"The phase at step {step:,} sets global_batch_size, but the batch_size_ramp sets "
                f"it last at step {max(sizes):,}. Start the phase at step {max(sizes) + 1:,} or "
                "later."
            )
    for step, size in sizes.items() if with_ramp else ():
        by_step[step] = replace(by_step.get(step) or Phase(step), global_batch_size=size)
    return [by_step[step] for step in sorted(by_step)]


def _with_steps(recipe: Recipe, ramp_sizes: Mapping[int, int]) -> list[Phase]:
    """It goes through the run's sizes, and gives each phase with `start_tokens` its step."""
    phases = {p.start_step: p for p in recipe.phases if p.start_step is not None}
    waiting = [phase for phase in reversed(recipe.phases) if phase.start_step is None]
    stops = sorted({*phases, *ramp_sizes}, reverse=True)
    step, tokens, batch_size, seq_len = 0, 0, ramp_of(recipe).start, recipe.seq_len
    while waiting:
        wanted = waiting[-1].start_tokens or 0
        start = step + max(0, -((tokens - wanted) // (batch_size * seq_len)))
        if stops and stops[-1] <= start:
            start = stops.pop()
        elif start in phases:
            raise RecipeError(
                f"The phase at {wanted:,} tokens starts at step {start:,}, as another does. Merge "
                "them."
            )
        else:
            phases[start] = replace(waiting.pop(), start_step=start, start_tokens=None)
        step, tokens = start, tokens + (start - step) * batch_size * seq_len
        phase = phases.get(step) or Phase(step)
        batch_size = ramp_sizes.get(step) or phase.global_batch_size or batch_size
        seq_len = phase.seq_len or seq_len
    return list(phases.values())


def _stairs(old: Weights, new: Weights, start_step: int, num_steps: int) -> Iterator[Change]:
    """Each has the weights of its middle. The last change is `new` itself."""
    count = min(num_steps, MOST_STAIRS)
    if count and (before := _scaled(old)) != (after := _scaled(new)):
        written = {"start_step": start_step, "steps": num_steps, "from": tag(before), "to": after}
        names = [*dict.fromkeys(itertools.chain(before, after))]
        for stair in range(count):
            done, left = 2 * stair + 1, 2 * (count - stair) - 1
            weights = {n: left * before.get(n, 0) + done * after.get(n, 0) for n in names}
            yield Change(start_step + stair * num_steps // count, weights, transition=written)
        start_step += num_steps
    yield Change(start_step, new)


def _scaled(weights: Mapping[str, float] | Mapping[str, Fraction]) -> dict[str, int]:
    exact = {name: Fraction(weight) for name, weight in weights.items() if weight}
    total = sum(exact.values())
    return {name: max(1, weight * _SCALE // total) for name, weight in exact.items()}
