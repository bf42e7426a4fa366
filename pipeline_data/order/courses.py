"""How each source is gone through while `seq_len` changes. docs/order.md specifies it."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

from .timeline import Leg, Timeline

# From a source's index, `seq_len` and the unit: the rows in a pass.
CountRows = Callable[[int, int, int], int]
# From a source's index and `seq_len`: the unit in which it is first shuffled.
FirstUnit = Callable[[int, int], int]


class Course(NamedTuple):
    """A source's way through its rows of one `seq_len`.

    A pass is a shuffle of units, and a unit gives `unit // seq_len` rows one after the other. A
    position counts rows over all passes: row 3 of pass 2 is at `2 * num_rows + 3`.
    """

    seq_len: int
    unit: int
    num_rows: int
    first_draw: int = 0  # the source's draws before this course
    first_position: int = 0
    earlier_passes: Fraction = Fraction(0)  # all that was drawn before, measured in passes
    repeated_tokens: int = 0  # drawn in the pass that was given up for this course

    @property
    def unit_rows(self) -> int:
        return self.unit // self.seq_len

    def passes_after(self, draws: int) -> Fraction:
        return self.earlier_passes + Fraction(draws - self.first_draw, self.num_rows)

    def draws_within(self, passes: Fraction) -> int:
        """The reverse of `passes_after`."""
        return self.first_draw + math.floor((passes - self.earlier_passes) * self.num_rows)

    def draws_before_repeats(self) -> int:
        return self.first_draw + self.num_rows - self.first_position


def courses_of(
    timeline: Timeline,
    count_rows: CountRows,
    first_unit: FirstUnit,
    is_packed: Callable[[int], bool],
) -> Iterator[tuple[Leg, list[Course]]]:
    """For each leg, the course of each source in its mix.

    A source changes course only when it is drawn. So at a `seq_len` at which it is never drawn, it
    loses none of its tokens.
    """
    latest: dict[int, Course] = {}
    for leg in timeline.legs():
        before = leg.mix.draws_before(leg.stretches[0].first_sample).tolist()
        after = leg.mix.draws_before(leg.stop_sample).tolist()
        courses, seq_len = [], leg.seq_len
        for source, draws, final_draws in zip(leg.mix.sources.tolist(), before, after, strict=True):
            course = latest.get(source)
            if course is None:
                unit = first_unit(source, seq_len)
                course = Course(seq_len, unit, count_rows(source, seq_len, unit))
            elif course.seq_len != seq_len:
                if course.unit % seq_len or is_packed(source):
                    course = _new_pass(course, draws, seq_len, count_rows(source, seq_len, seq_len))
                else:
                    course = _next_unit(course, draws, seq_len)
            if final_draws != draws:
                latest[source] = course
            courses.append(course)
        yield leg, courses


def _next_unit(old: Course, draws: int, seq_len: int) -> Course:
    position = _position(old, draws)
    rows_lost = -position % old.unit_rows  # the rest of the unit that has been begun
    units_begun = (position + rows_lost) // old.unit_rows
    unit_rows = old.unit // seq_len
    num_rows = old.num_rows // old.unit_rows * unit_rows
    passes = old.passes_after(draws + rows_lost)
    return Course(seq_len, old.unit, num_rows, draws, units_begun * unit_rows, passes)


def _new_pass(old: Course, draws: int, seq_len: int, num_rows: int) -> Course:
    whole_passes, rows = divmod(_position(old, draws), old.num_rows)
    position = (whole_passes + bool(rows)) * num_rows
    passes = old.passes_after(draws)
    return Course(seq_len, seq_len, num_rows, draws, position, passes, rows * old.seq_len)


def _position(course: Course, draws: int) -> int:
    return course.first_position + draws - course.first_draw
