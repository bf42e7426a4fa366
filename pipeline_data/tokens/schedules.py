"""From a recipe, and the number of rows in each of its sources, to the schedule of a split."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from ..errors import RecipeError
from ..order.courses import CountRows, FirstUnit, courses_of
from ..order.ramp import Ramp
from ..order.schedule import Ending, Legs, Schedule
from ..order.timeline import Timeline
from .recipe import Phase, Recipe


def training_schedule(
    recipe: Recipe, num_rows: Mapping[str, int], count_rows: CountRows, first_unit: FirstUnit
) -> Schedule:
    """`num_rows` is at the first `seq_len`. `count_rows` is asked only where a source is drawn."""
    weights = {s.name: num_rows[s.name] if s.weight is None else s.weight for s in recipe.sources}
    if not any(weights.values()):  # a phase replaces them before the first sample
        weights = dict.fromkeys(weights, 1)
    ramp = ramp_of(recipe)
    timeline = Timeline(weights, ramp.start, recipe.seq_len)
    try:
        for p in _phases_with(ramp, recipe.phases):
            timeline.change(p.start_step, p.weights, p.global_batch_size, p.seq_len, p.skip_steps)
        legs = [
            *courses_of(timeline, count_rows, first_unit, lambda s: recipe.sources[s].is_packed)
        ]
        return Schedule(timeline, legs, recipe.seed, _ending(recipe, legs))
    except OverflowError:
        raise RecipeError(
            "A phase would start after sample 2**63. Start it earlier, or skip fewer steps."
        ) from None


def validation_schedule(recipe: Recipe, num_rows: Mapping[str, int], seq_len: int) -> Schedule:
    """Every row once, with the sources mixed by size."""
    num_samples, batch_size = sum(num_rows.values()), _first_batch_size_at(recipe, seq_len)
    ending = Ending(-(-num_samples // batch_size), "the validation split is read once", num_samples)
    timeline, counts = Timeline(num_rows, batch_size, seq_len), list(num_rows.values())
    legs = courses_of(timeline, lambda s, *_: counts[s], lambda *_: seq_len, lambda _: False)
    return Schedule(timeline, list(legs), recipe.seed, ending)


def _first_batch_size_at(recipe: Recipe, seq_len: int) -> int:
    batch_size = recipe.global_batch_size
    for phase in recipe.phases if seq_len != recipe.seq_len else ():
        batch_size = phase.global_batch_size or batch_size
        if phase.seq_len == seq_len:
            break
    return batch_size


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
                f"batch_size_ramp sets it last at step {max(sizes):,}. Start the phase at step "
                f"{max(sizes) + 1:,} or later."
            )
    for step, size in sizes.items():
        by_step[step] = replace(by_step.get(step) or Phase(step), global_batch_size=size)
    return [by_step[step] for step in sorted(by_step)]


def _ending(recipe: Recipe, legs: Legs) -> Ending:
    # Read as a decimal, so that 0.3 passes over 10 rows are 3 draws, not 2.999...
    limits = {i: Fraction(str(s.max_passes)) for i, s in enumerate(recipe.sources) if s.max_passes}
    for leg, courses in legs if limits else ():
        excesses = [
            (step, index, course.num_rows)
            for leaf, (index, course) in enumerate(
                zip(leg.mix.sources.tolist(), courses, strict=True)
            )
            if index in limits
            and (step := leg.first_step_beyond(leaf, course.draws_within(limits[index])))
            is not None
        ]
        if excesses:
            step, index, num_rows = min(excesses)
            source = recipe.sources[index]
            return Ending(
                step,
                f"one more would draw source {source.name!r} beyond max_passes={source.max_passes} "
                f"of its {num_rows:,} {'rows' if source.is_packed else 'windows'}. To go on, raise "
                "max_passes, or add a phase without that source",
            )
    return Ending(None, "samples are numbered in 63 bits")
