"""From a recipe, and the rows of its sources, to the schedule of a split."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from ..corpus.documents import Documents
from ..errors import RecipeError
from ..order.schedule import Ending, Schedule
from ..order.timeline import Ramp, Timeline
from ..rows.kinds import KINDS, Finder, Rows, finder_of
from .recipe import Phase, Recipe


class SourceRows:
    """The `Rows` of a split's sources. Each is made once, since counting them may read an index."""

    def __init__(self, documents: Sequence[Documents]) -> None:
        self._documents = documents
        self._made: dict[tuple[int, int, int | None], Rows] = {}

    def of(self, source: int, seq_len: int, earlier_unit: int | None = None) -> Rows:
        if (key := (source, seq_len, earlier_unit)) not in self._made:
            documents = self._documents[source]
            kind = KINDS[documents.source.packing, documents.source.shuffle]
            rows = kind(documents, seq_len, earlier_unit)
            self._made[key] = self._made.setdefault((source, seq_len, rows.unit), rows)
        return self._made[key]

    def to_draw(self, source: int, seq_len: int, earlier_unit: int | None) -> tuple[int, int]:
        """The unit and the number of rows of a source that is to be trained on."""
        rows = self.of(source, seq_len, earlier_unit)
        rows.check()
        if not rows.num_rows:
            raise RecipeError(
                f"Source {rows.source.name!r} has nothing to train on: {rows.why_empty()}, or hold "
                "out fewer tokens."
            )
        return rows.unit, rows.num_rows

    def finders(self, timeline: Timeline, *, pads: bool) -> dict[int, Finder]:
        """By the step from which each serves, which is until `seq_len` changes."""
        finders, changes = {}, [interval for interval, _ in timeline.changes()]
        for seq_len, same in itertools.groupby(changes, lambda interval: interval.seq_len):
            intervals = list(same)
            units = {
                source: cursor.unit
                for interval in intervals
                for source, cursor in zip(interval.sources.tolist(), interval.cursors, strict=True)
            }
            rows = {source: self.of(source, seq_len, unit) for source, unit in units.items()}
            finders[intervals[0].start_step] = finder_of(rows, pads=pads)
        return finders


def training_schedule(recipe: Recipe, rows: SourceRows) -> Schedule:
    # A weight that follows the size must not become 0 in silence, as `to_draw` sees to.
    weights = {
        s.name: rows.to_draw(index, recipe.seq_len, None)[1] if s.weight is None else s.weight
        for index, s in enumerate(recipe.sources)
    }
    ramp, timeline = ramp_of(recipe), Timeline(list(weights))
    phases, first = _phases_with(ramp, recipe.phases), Phase(0)
    if phases and phases[0].start_step == phases[0].skip_steps == 0:
        first = phases.pop(0)  # it takes the place of the recipe's own settings
    sizes = first.global_batch_size or ramp.start, first.seq_len or recipe.seq_len
    timeline.add(0, first.weights or weights, *sizes, 0, rows.to_draw)
    try:
        for p in phases:
            changes = p.weights, p.global_batch_size, p.seq_len
            timeline.add(p.start_step, *changes, p.skip_steps, rows.to_draw)
        return Schedule(timeline, recipe.seed, _ending(recipe, rows, timeline))
    except OverflowError:
        raise RecipeError(
            "A phase would start after sample 2**63. Start it earlier, or skip fewer steps."
        ) from None


def validation_schedule(recipe: Recipe, rows: SourceRows, seq_len: int) -> Schedule:
    """Every row once, with the sources mixed by size. A unit is one row."""
    held_out = [rows.of(index, seq_len, seq_len) for index in range(len(recipe.sources))]
    if not any(own.documents.spans for own in held_out):
        raise RecipeError(
            "The recipe has no validation data. "
            "Give a source validation_tokens, validation_fraction or validation_paths."
        )
    faults = {}
    for own in held_out:
        if own.documents.spans:
            own.check()
        if own.source.has_validation and not own.num_rows:
            faults[own.source.name] = f"{own.why_empty()}, or hold out more tokens."
    sizes = {own.source.name: own.num_rows for own in held_out}
    if not (num_samples := sum(sizes.values())):
        raise RecipeError(f"The validation split is empty: {next(iter(faults.values()))}")
    for name, fault in faults.items():
        warnings.warn(f"Source {name!r} is missing from validation: {fault}", stacklevel=3)
    batch_size, timeline = _first_batch_size_at(recipe, seq_len), Timeline(list(sizes))
    timeline.add(0, sizes, batch_size, seq_len, 0, lambda s, *_: (seq_len, held_out[s].num_rows))
    ending = Ending(-(-num_samples // batch_size), "the validation split is read once", num_samples)
    return Schedule(timeline, recipe.seed, ending)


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


def _ending(recipe: Recipe, rows: SourceRows, timeline: Timeline) -> Ending:
    ends = [
        (step, index)
        for index, source in enumerate(recipe.sources)
        # Read as a decimal, so that 0.3 passes over 10 rows are 3 draws, not 2.999...
        if source.max_passes
        and (step := _first_step_beyond(timeline, index, Fraction(str(source.max_passes))))
        is not None
    ]
    if not ends:
        return Ending(None, "samples are numbered in 63 bits")
    step, index = min(ends)
    cursor = [cursor for cursor, _ in timeline.cursors_of(index) if cursor.start_step <= step][-1]
    own = rows.of(index, cursor.seq_len, cursor.unit)
    return Ending(
        step,
        f"one more would draw source {own.source.name!r} beyond max_passes={own.source.max_passes} "
        f"of its {own.num_rows:,} {own.noun}. To go on, raise max_passes, or add a phase without "
        "that source",
    )


def _first_step_beyond(timeline: Timeline, source: int, passes: Fraction) -> int | None:
    for cursor, draws in timeline.cursors_of(source):
        if (draw := max(cursor.draws_within(passes), draws.start)) < draws.stop:
            return timeline.first_step_from(source, draw)
    return None
