"""From a recipe, and the number of rows in each of its sources, to the schedule of a split."""

import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from .._checks import INT64_MAX
from ..errors import RecipeError
from ..order.schedule import Ending, Schedule
from ..order.timeline import Timeline
from .recipe import Recipe


def training_schedule(recipe: Recipe, num_rows: Mapping[str, int]) -> Schedule:
    weights = {s.name: num_rows[s.name] if s.weight is None else s.weight for s in recipe.sources}
    if not any(weights.values()):  # a phase replaces them before the first sample
        weights = dict.fromkeys(weights, 1)
    timeline = Timeline(weights, recipe.global_batch_size)
    for phase in recipe.phases:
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
