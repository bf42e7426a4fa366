"""From the rows of a step to their draws. It uses integers only."""

import math
from array import array
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import _checks
from .._native import kernels
from .cursors import Cursor
from .permutation import hash_key, integer_array
from .timeline import Interval, Timeline

WhichRows = slice | range | Sequence[int] | NDArray[Any] | None

# int64. The kernels return the standard library's arrays, which are quicker to make than NumPy's.
Numbers: TypeAlias = "NDArray[np.int64] | array[int]"
Draws = tuple[Numbers, Numbers, Numbers]  # for some rows: the source, the pass and the row's number

FRACTION = ("fraction",)  # the key of the fixed order whose beginning a `fraction` is
_FRACTION_KEY = hash_key(FRACTION)


class Ending(NamedTuple):
    """Where a schedule ends."""

    num_steps: int | None  # None: it is endless
    reason: str  # completes "the stream has N steps, because ..."
    num_samples: int = _checks.INT64_MAX  # the step that has these is filled up with padding
    spent: tuple[tuple[int, int], ...] = ()  # each source that is used up, and the step at which

    @property
    def pads(self) -> bool:
        return self.num_samples < _checks.INT64_MAX


class Schedule:
    """Says which row of which source each row of a step draws. docs/order.md specifies it."""

    def __init__(self, timeline: Timeline, seed: int, ending: Ending) -> None:
        self.timeline, self.ending = timeline, ending
        # Even an endless schedule has a last step, since samples are numbered in 63 bits.
        self.end_step = timeline.max_steps if ending.num_steps is None else ending.num_steps
        self._seed = seed
        self.spent_steps = {source: step for source, step in ending.spent if step <= self.end_step}
        self._keys = [hash_key((seed, name)) for name in timeline.names]
        self._rows_key, keys = hash_key((seed, "rows")), np.array(self._keys, np.uint64)
        leaves = {id(i.cursors): _leaves(i, keys.view(np.int64)) for i, _ in timeline.changes()}
        intervals = [
            (i.start_step, i.first_sample, i.batch_size, i.mixture.tree, leaves[id(i.cursors)])
            for i in timeline.intervals
        ]
        self.kernel = kernels.Schedule(
            rows_key=self._rows_key,
            intervals=tuple(intervals),
            num_steps=self.end_step,
            num_samples=ending.num_samples,
            fraction_key=_FRACTION_KEY,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule, (self.timeline, self._seed, self.ending)

    def draws(self, step: int, rows: WhichRows) -> Draws:
        """For each of `rows`: its source, its pass, and its number among the source's rows.

        All three are -1 for a row of padding.
        """
        return self.kernel.draws(step, self.row_numbers(step, rows))

    def row_numbers(self, step: int, rows: WhichRows) -> "array[int]":
        """It raises if the step or a row does not exist."""
        numbers = self.kernel.row_numbers(step, rows)
        if numbers is None:  # the arguments are out of range, or not in their plainest form
            numbers = array("q", _row_numbers(rows, self.batch_size(step), step))
        return numbers

    def place_of(
        self, source: int, cursor: Cursor, pass_index: int, number: int
    ) -> tuple[int, int] | None:
        """The reverse of `draws`: the step and row at which `cursor` draws a row, if it does."""
        unit, within = divmod(number, cursor.unit_rows)
        num_units = cursor.num_rows // cursor.unit_rows
        if cursor.num_rows < cursor.all_rows:
            unit = kernels.index_of(cursor.all_rows // cursor.unit_rows, _FRACTION_KEY, unit)
            if unit >= num_units:
                return None
        place = kernels.index_of(
            num_units, kernels.extend_key(self._keys[source], pass_index), unit
        )
        draw = cursor.draw_at(pass_index * cursor.num_rows + place * cursor.unit_rows + within)
        sample = self.timeline.sample_of(source, draw) if draw >= cursor.first_draw else None
        if sample is None or (step := self.timeline.step_of(sample)) is None:
            return None
        interval = self.timeline.interval_at(step)
        first = interval.first_sample_of(step)
        if sample - first >= (size := self.stop_sample_of(step) - first):
            return None
        if interval.cursor_of(source) != cursor:
            return None
        return step, kernels.index_of(
            size, kernels.extend_key(self._rows_key, first), sample - first
        )

    def stop_sample_of(self, step: int) -> int:
        """The sample after its last one that is no padding."""
        interval = self.timeline.interval_at(step)
        first, stop = interval.first_sample_of(step), interval.first_sample_of(step + 1)
        return self.ending.num_samples if first < self.ending.num_samples < stop else stop

    def batch_size(self, step: int) -> int:
        return self.timeline.interval_at(self.checked_step(step)).batch_size

    def samples_before(self, step: int) -> dict[str, int]:
        step = self.checked_step(step, may_be_end=True)
        sample = self.timeline.first_sample_of(step)
        if (
            step == self.end_step
            and self.timeline.first_sample_of(step - 1) < self.ending.num_samples
        ):
            sample = min(sample, self.ending.num_samples)
        draws = self.timeline.draws_before(sample).tolist()
        return dict(zip(self.timeline.names, draws, strict=True))

    def checked_step(self, step: int, *, may_be_end: bool = False) -> int:
        if type(step) is not int:
            step = _checks.integer("step", step, None)
        if step < 0:
            raise IndexError(f"Steps count from 0, so there is no step {step}.")
        if step >= self.end_step + may_be_end:
            raise IndexError(f"There is no step {step:,}: {self.end_in_words()}")
        return step

    def end_in_words(self) -> str:
        return f"the stream has {self.end_step:,} steps, because {self.ending.reason}."


def share_of(count: int, fraction: float) -> int:
    """Rounded up. The fraction is read as a decimal, so that 0.07 of 100 is 7, not 8."""
    return count if fraction == 1 else math.ceil(Fraction(str(fraction)) * count)


def _leaves(interval: Interval, keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """The `Leaf`s of csrc/schedule.pxi."""
    cursors = [(c.num_rows, c.all_rows, c.unit_rows, c.position_of(0)) for c in interval.cursors]
    leaves = np.column_stack(
        [interval.sources, keys[interval.sources], np.array(cursors, np.int64)]
    )
    leaves[:, -1] += interval.carried
    return leaves


def _row_numbers(rows: WhichRows, size: int, step: int) -> list[int]:
    """Unlike in Python, a slice beyond the end is an error: a short batch must not be silent."""
    if rows is None:
        return list(range(size))
    if isinstance(rows, slice):
        if all(end is None or -size <= end <= size for end in (rows.start, rows.stop)):
            return list(range(size)[rows])
    elif isinstance(rows, range):
        if not rows or (0 <= rows[0] < size and 0 <= rows[-1] < size):
            return list(rows)
    else:
        numbers = integer_array("rows", rows)
        if numbers.ndim != 1:
            raise TypeError(f"rows must be a slice, a range or a flat sequence, not {rows!r}.")
        outside = numbers[numbers.view(np.uint64) >= size]
        if not len(outside):
            return list(numbers.tolist())
        rows = outside.tolist()[0]
    raise IndexError(f"Step {step:,} has the rows 0 to {size - 1}, so {rows} is out of range.")
