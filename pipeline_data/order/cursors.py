"""How a source is gone through while `seq_len` changes. docs/order.md specifies it."""

import math
from fractions import Fraction
from typing import NamedTuple


class Cursor(NamedTuple):
    """A source's way through its rows, for as long as it is drawn at one `seq_len`.

    A pass is a shuffle of units, and a unit gives `unit // seq_len` rows one after the other. A
    position counts rows over all passes: row 3 of pass 2 is at `2 * num_rows + 3`.
    """

    start_step: int
    seq_len: int
    unit: int  # how many consecutive tokens stay together in the shuffle
    num_rows: int  # in a pass
    all_rows: int  # more than that, if the source uses only a fraction of them
    first_draw: int = 0  # the source's draws before this cursor
    first_position: int = 0
    earlier_passes: Fraction = Fraction(0)  # all that was drawn before, measured in passes
    repeated_tokens: int = 0  # drawn in the pass that was given up for this cursor

    @property
    def unit_rows(self) -> int:
        return self.unit // self.seq_len

    def position_of(self, draw: int) -> int:
        return self.first_position + draw - self.first_draw

    def draw_at(self, position: int) -> int:
        return self.first_draw + position - self.first_position

    def passes_after(self, draws: int) -> Fraction:
        return self.earlier_passes + Fraction(draws - self.first_draw, self.num_rows)

    def draws_within(self, passes: Fraction) -> int:
        """The reverse of `passes_after`."""
        return self.first_draw + math.floor((passes - self.earlier_passes) * self.num_rows)

    def after(self, old: "Cursor", draws: int) -> "Cursor":
        """This one, moved to where it takes over from `old`, which has had `draws` draws."""
        position, repeated_tokens = old.position_of(draws), 0
        if self.unit == old.unit:  # go on with the next unit
            rows_lost = -position % old.unit_rows
            passes = old.passes_after(draws + rows_lost)
            position = (position + rows_lost) // old.unit_rows * self.unit_rows
        else:  # start a new pass
            whole_passes, rows = divmod(position, old.num_rows)
            passes, repeated_tokens = old.passes_after(draws), rows * old.seq_len
            position = (whole_passes + bool(rows)) * self.num_rows
        return Cursor(*self[:5], draws, position, passes, repeated_tokens)
