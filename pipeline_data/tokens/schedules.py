"""From a recipe, and the rows of its sources, to the schedule of a split."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from fractions import Fraction

from .._checks import INT64_MAX
from ..corpus.documents import Documents
from ..errors import RecipeError
from ..order.schedule import Ending, Schedule, share_of
from ..order.timeline import Interval, Timeline
from ..rows.kinds import KINDS, Finder, Rows, finder_of
from .mixtures import Change, changes_of, first_weights, phases_at_steps, start_of
from .recipe import Recipe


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

    def in_a_pass(self, rows: Rows) -> int:
        """In training. Of shuffled documents, the fraction has been taken already."""
        if rows.shuffle == "documents":
            return rows.num_rows
        unit_rows = rows.unit // rows.seq_len
        return share_of(rows.num_rows // unit_rows, rows.source.fraction) * unit_rows

    def to_draw(self, source: int, seq_len: int, earlier_unit: int | None) -> tuple[int, int, int]:
        """The sizes of the cursor of a source that is to be trained on."""
        rows = self.of(source, seq_len, earlier_unit)
        rows.check()
        if not rows.num_rows:
            raise RecipeError(
                f"Source {rows.source.name!r} has nothing to train on: {rows.why_empty()}, or hold "
                "out fewer tokens."
            )
        return rows.unit, self.in_a_pass(rows), rows.num_rows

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
    def size_of(source: int, seq_len: int) -> int:
        return rows.to_draw(source, seq_len, None)[1]

    changes = changes_of(recipe, size_of)
    try:
        free_step = _first_step_without_passes(recipe)
        timeline, dropped = _timeline_of(recipe, rows, changes, free_step)
        ending = _ending(recipe, rows, timeline, free_step)
        if free_step:
            ending = _after_passes(
                sum(first_weights(recipe, size_of).values()), timeline, ending, free_step
            )
    except OverflowError:
        raise RecipeError(
            "A phase would start after sample 2**63. Start it earlier, or skip fewer steps."
        ) from None
    if ending.num_steps == 0:
        raise RecipeError(
            f"The stream has no step, because {ending.reason}. To train on every row once, in a "
            "step that is filled up with padding, give its sources passes=1 in place of max_passes."
        )
    return Schedule(timeline, recipe.seed, ending._replace(spent=(*ending.spent, *dropped)))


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
    measures = [(seq_len, own.num_rows, own.num_rows) for own in held_out]
    timeline.add(0, sizes, batch_size, seq_len, 0, lambda source, *_: measures[source])
    ending = Ending(-(-num_samples // batch_size), "the validation split is read once", num_samples)
    return Schedule(timeline, recipe.seed, ending)


def _first_batch_size_at(recipe: Recipe, seq_len: int) -> int:
    batch_size = recipe.global_batch_size
    for phase in phases_at_steps(recipe, with_ramp=False) if seq_len != recipe.seq_len else ():
        batch_size = phase.global_batch_size or batch_size
        if phase.seq_len == seq_len:
            break
    return batch_size


def _first_step_without_passes(recipe: Recipe) -> int:
    """That of the first phase with weights, which take over from `passes`. 0 if there are none."""
    if all(source.passes is None for source in recipe.sources):
        return 0
    for phase in phases_at_steps(recipe, with_ramp=False):
        if phase.weights:
            return start_of(phase)
        if phase.seq_len not in (None, recipe.seq_len):
            raise RecipeError(
                f"passes counts rows of one length, but the phase at step {phase.start_step:,} "
                "changes seq_len. Give that phase weights, which then take over."
            )
    return INT64_MAX


def _after_passes(num_samples: float, timeline: Timeline, later: Ending, free_step: int) -> Ending:
    if num_samples > INT64_MAX // 2:
        raise RecipeError("The passes come to more than 2**62 rows. Lower them.")
    num_steps = timeline.step_from(int(num_samples))
    if num_steps < free_step < INT64_MAX:
        raise RecipeError(
            f"The passes are done after {num_steps:,} steps, so the phase with weights at step "
            f"{free_step:,} would never come. Start it at step {num_steps:,}, or raise the passes."
        )
    if free_step > num_steps:
        reason = (
            "its sources' passes are done. To go on, raise them all alike, or add a phase with "
            f"weights at step {num_steps:,}"
        )
        spent = tuple((source, num_steps) for source in timeline.intervals[0].sources.tolist())
        return Ending(num_steps, reason, int(num_samples), spent)
    return later._replace(num_samples=int(num_samples)) if free_step == num_steps else later


def _limits(recipe: Recipe, *when_spent: str) -> dict[int, Fraction]:
    """Read as decimals, so that 0.3 passes over 10 rows are 3 draws, not 2.999..."""
    return {
        index: Fraction(str(source.max_passes))
        for index, source in enumerate(recipe.sources)
        if source.max_passes and source.when_spent in when_spent
    }


def _timeline_of(
    recipe: Recipe, rows: SourceRows, changes: list[Change], free_step: int
) -> tuple[Timeline, list[tuple[int, int]]]:
    """A source that is spent leaves at the first step that would draw it too often.

    The last one stays, and so ends the stream. It also returns each that has left, and its step.
    """
    timeline, limits = Timeline([source.name for source in recipe.sources]), _limits(recipe, "drop")
    spent: dict[str, tuple[int, int]] = {}

    def add(change: Change) -> None:
        step, weights, batch_size, seq_len, skip_steps, transition = change
        if weights and spent:
            weights = {n: w for n, w in weights.items() if w and n not in spent} or weights
            transition = transition and transition | {"without": sorted(spent)}
        timeline.add(step, weights, batch_size, seq_len, skip_steps, rows.to_draw, transition)

    for change, stop in zip(
        changes, [*(c.start_step for c in changes[1:]), INT64_MAX], strict=True
    ):
        add(change)
        if change.weights:
            weighted = change
        while limits and change.start_step >= free_step and len(timeline.intervals[-1].sources) > 1:
            step, source = _first_spent(timeline.intervals[-1], limits)
            # One that is spent is here only if all of these weights' sources are.
            if step >= min(stop, timeline.max_steps) or timeline.names[source] in spent:
                break
            spent[timeline.names[source]] = source, step
            add(Change(step, weighted.weights, transition=weighted.transition))
            if not timeline.draws_before(timeline.first_sample_of(step))[source]:
                raise RecipeError(
                    f"Source {timeline.names[source]!r} would never be trained on: its share of "
                    f"step {step:,} alone is beyond its max_passes, so it would be dropped before. "
                    "Lower its weight, or raise max_passes."
                )
    return timeline, list(spent.values())


def _first_spent(interval: Interval, limits: Mapping[int, Fraction]) -> tuple[int, int]:
    """The first step from this interval on that would draw a source too often, and that source."""
    found, drawn = [(INT64_MAX, -1)], interval.draws_before(interval.first_sample).tolist()
    for leaf, source in enumerate(interval.sources.tolist()):
        if source in limits:
            draw = max(interval.cursors[leaf].draws_within(limits[source]), drawn[leaf])
            found.append(
                (interval.mixture.sample_of(leaf, draw - int(interval.carried[leaf])), source)
            )
    sample, source = min(found)
    if source < 0:
        return INT64_MAX, source
    return interval.start_step + (sample - interval.first_sample) // interval.batch_size, source


def _ending(recipe: Recipe, rows: SourceRows, timeline: Timeline, free_step: int) -> Ending:
    """By `max_passes`. Before `free_step` the `passes` keep to it, and padding is no draw."""
    free_sample = timeline.first_sample_of(min(free_step, timeline.max_steps))
    drawn = timeline.draws_before(free_sample).tolist()
    ends = [
        (step, index)
        for index, limit in _limits(recipe, "end", "drop").items()
        if (step := _first_step_beyond(timeline, index, limit, drawn[index])) is not None
    ]
    if not ends:
        return Ending(None, "samples are numbered in 63 bits")
    step, index = min(ends)
    cursor = [cursor for cursor, _ in timeline.cursors_of(index) if cursor.start_step <= step][-1]
    own = rows.of(index, cursor.seq_len, cursor.unit)
    return Ending(
        step,
        f"one more would draw source {own.source.name!r} beyond max_passes={own.source.max_passes} "
        f"of its {cursor.num_rows:,} {own.noun}. To go on, raise max_passes, or add a phase "
        "without that source",
        spent=((index, step),),
    )


def _first_step_beyond(
    timeline: Timeline, source: int, passes: Fraction, first_draw: int
) -> int | None:
    for cursor, draws in timeline.cursors_of(source):
        if (draw := max(cursor.draws_within(passes), draws.start, first_draw)) < draws.stop:
            return timeline.first_step_from(source, draw)
    return None
