"""From a recipe, and the number of rows in each of its sources, to the schedule of a split."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from .._checks import INT64_MAX
from ..errors import RecipeError
from ..order.ramp import Ramp
from ..order.schedule import Ending, Schedule
from ..order.timeline import Timeline
from .recipe import Phase, Recipe


def training_schedule(recipe: Recipe, num_rows: Mapping[str, int]) -> Schedule:
    weights = {s.name: num_rows[s.name] if s.weight is None else s.weight for s in recipe.sources}
    if not any(weights.values()):  # a phase replaces them before the first sample
        weights = dict.fromkeys(weights, 1)
    ramp = ramp_of(recipe)
    timeline = Timeline(weights, ramp.start)
    for phase in _phases_with(ramp, recipe.phases):
        given = phase.weights and {name: phase.weights.get(name, 0) for name in weights}
        try:
            timeline.change(phase.start_step, given, phase.global_batch_size, phase.skip_steps)
        except OverflowError as error:
            raise RecipeError(f"The phase at {error}. Start it earlier.") from None
    return Schedule(timeline, num_rows, recipe.seed, _ending(recipe, num_rows, timeline))


def validation_schedule(recipe: Recipe, num_rows: Mapping[str, int]) -> Schedule:
    """Every row once, with the sources mixed by size."""
    num_samples, batch_size = sum(num_rows.values()), recipe.global_batch_size
    ending = Ending(-(-num_samples // batch_size), "the validation split is read once", num_samples)
    return Schedule(Timeline(num_rows, batch_size), num_rows, recipe.seed, ending)


def ramp_of(recipe: Recipe) -> Ramp:
    """Without a `batch_size_ramp`, it is one that starts at its final size."""
    final = recipe.global_batch_size
    return Ramp(
        **recipe.batch_size_ramp or {"start": final, "increment": 1, "samples": 1}, final=final
    )


def _phases_with(ramp: Ramp, phases: Sequence[Phase]) -> list[Phase]:
    """A ramp is nothing but a phase for each size, so a state cannot tell one from the other."""
    by_step, sizes = {phase.start_step: phase for phase in phases}, dict(ramp.changes())
    for phase in phases:
        if phase.global_batch_size and phase.start_step <= max(sizes, default=-1):
            raise RecipeError(
                f"The phase at step {phase.start_step:,} sets global_batch_size, but the "
                f"batch_size_ramp lasts until step {max(sizes):,}. Start the phase after that."
            )
    for step, size in sizes.items():
        by_step[step] = replace(by_step.get(step) or Phase(step), global_batch_size=size)
    return [by_step[step] for step in sorted(by_step)]


def _ending(recipe: Recipe, num_rows: Mapping[str, int], timeline: Timeline) -> Ending:
    max_draws = np.full(len(recipe.sources), INT64_MAX)
    for index, source in enumerate(recipe.sources):
        if source.max_passes is not None:
            # Read as a decimal, so that 0.3 passes over 10 rows are 3 draws, not 2.999...
            draws = Fraction(str(source.max_passes)) * num_rows[source.name]
            max_draws[index] = min(math.floor(draws), INT64_MAX)
    excess = timeline.first_excess(max_draws)
    if excess is None:
        return Ending(None, "samples are numbered in 63 bits")
    step, source = excess[0], recipe.sources[excess[1]]
    return Ending(
        step,
        f"one more would draw source {source.name!r} beyond max_passes={source.max_passes} "
        f"of its {num_rows[source.name]:,} windows. To go on, raise max_passes, or add "
        "a phase without that source",
    )
