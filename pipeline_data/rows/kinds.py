"""What a kind of row is, and how the rows of a step are found in one call for each kind."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._native import kernels
from ..corpus.documents import Documents, Piece
from ..formats.costs_file import CostTable
from ..order.balance import Costs
from ..order.schedule import Draws, Numbers
from ..storage.ranges import DEFAULT_OPTIONS, ReadOptions
from .plan import Plan, merge, plan_of_segments, ranges

if TYPE_CHECKING:
    from ..tokens.source import Source

_ROWS_A_LOOK_UP = 4096

KINDS: dict[tuple[str, str], type["Rows"]] = {}  # by the `packing` and the `shuffle` of a source


class PackStats(NamedTuple):
    """Of some rows. A document counts with its last token. csrc/packing.pxi has the same."""

    rows: float
    tokens: float
    documents: float = 0
    overlong: float = 0  # documents that are longer than a row
    cut: float = 0  # other documents that are not in one piece


class Finder:
    """Finds the rows of some sources that have one `seq_len`, through `Rows.pieces`.

    A subclass does the same in one native call for all its sources. With a call for each source, a
    step over a thousand sources would spend longer calling than reading.
    """

    max_requests = 0  # that the stores of its indexes take at once, if they are remote

    def __init__(self, rows: Mapping[int, "Rows"]) -> None:
        """`rows` are by the source's index."""
        self.rows, self.seq_len = rows, next(iter(rows.values())).seq_len

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.rows,)

    def offer_to(self, steps: "kernels.Steps") -> None:
        """A subclass hands over its kernel, so that whole steps can be made without Python."""

    def plan(self, draws: Draws, options: ReadOptions) -> Plan:
        return self.plan_with_costs(draws, options)[0]

    def plan_with_costs(self, draws: Draws, options: ReadOptions) -> tuple[Plan, Costs]:
        """A row's cost of attention is the sum of its segments' squared lengths."""
        wanted = enumerate(zip(*(numbers.tolist() for numbers in draws), strict=True))
        found = [(row, *piece) for row, (s, *at) in wanted for piece in self.rows[s].pieces(*at)]
        pieces = np.array(found, np.int64).reshape(-1, 4).T.copy()
        return plan_of_segments(draws, *pieces, seq_len=self.seq_len)


class Rows:
    """The rows of one source at one `seq_len`, numbered from 0 in each pass.

    A subclass with a `packing` is a kind of row, which `Source(..., packing=...)` chooses. It needs
    `num_rows`, and either `pieces` or a `finder` of its own.

    Attributes:
        unit: How many consecutive tokens stay together when the source is shuffled. With 8,192 and
            a `seq_len` of 2,048, four rows move as one.
    """

    packing: ClassVar[str]
    shuffle = "rows"
    varies = False  # from pass to pass
    noun = "rows"  # what messages call them
    cost_table: CostTable | None = None  # once a loader balances them: see costs.py

    def __init_subclass__(cls) -> None:
        if "packing" in vars(cls):
            KINDS[cls.packing, cls.shuffle] = cls

    def __init__(self, documents: Documents, seq_len: int, earlier_unit: int | None) -> None:
        """It must be quick, and refuse nothing: the source may never be drawn at this length."""
        self.documents, self.source, self.recipe = documents, documents.source, documents.recipe
        self.seq_len = self.unit = seq_len

    @property
    def num_rows(self) -> int:
        """In each pass, before a `fraction` is taken of them."""
        raise NotImplementedError

    def pieces(self, pass_index: int, number: int) -> Sequence[Piece]:
        """Of one row. Each is a segment, and what they leave of the row is padding."""
        raise NotImplementedError

    def rows_of(self, pass_index: int, documents: NDArray[np.int64]) -> list[tuple[int, int]]:
        """Each row that has an input from one of some documents: (index into them, row number).

        They are [documents, 3], each a `Piece`, sorted and not empty. This one looks at every row.
        """
        numbers = np.arange(self.num_rows)
        plan = self.finder({0: self}).plan(draws_of(0, numbers, pass_index), DEFAULT_OPTIONS)
        row, file, offset, length, _ = plan.inputs(self.seq_len)
        return overlaps(documents, row, file, offset, length)

    def all_costs(self) -> Iterator[Costs]:
        """Of every row, in order, if they do not vary. This one looks each up."""
        finder, numbers = self.finder({0: self}), np.arange(self.num_rows)
        for some in np.split(numbers, numbers[_ROWS_A_LOOK_UP::_ROWS_A_LOOK_UP]):
            yield finder.plan_with_costs(draws_of(0, some), DEFAULT_OPTIONS)[1]

    def known_costs(
        self, passes: NDArray[np.int64], numbers: NDArray[np.int64]
    ) -> NDArray[np.uint16] | None:
        """The `coarse` costs of some rows, or None if they must be looked up."""
        costs = self.cost_table.costs if self.cost_table else None
        return None if costs is None else costs.take(numbers)

    @property
    def finder(self) -> type[Finder]:
        return Finder

    def check(self) -> None:
        """Raises a `RecipeError` if the source cannot be drawn at this length."""

    def why_empty(self) -> str:
        """With a cure, if it has no row."""
        return f"no document of at most {self.seq_len:,} tokens is left. Add files, raise seq_len"

    @property
    def num_tail_tokens(self) -> int:
        """Those that are left over at the ends of files."""
        return 0

    def stats(self, numbers: NDArray[np.int64], options: ReadOptions) -> PackStats:
        """Estimated from these rows, which lie all over the source."""
        plan = self.finder({0: self}).plan(draws_of(0, numbers), options)
        return PackStats(len(numbers), int(np.minimum(plan.length, self.seq_len).sum()))

    def fingerprint(self) -> dict[str, Any]:
        """All that decides the rows, but `seq_len`. A resumed run must have the same."""
        found = options_of(self.source) | self.documents.fingerprint()
        if self.source.is_packed or self.shuffle == "documents":
            found.pop("boundaries", None)  # which has no effect then
        return found if self.unit == self.seq_len else found | {"max_seq_len": self.unit}


def cost_unit(seq_len: int) -> int:
    return -(-(seq_len**2) // (2**16 - 1))


def coarse(costs: Numbers, seq_len: int) -> NDArray[np.uint16]:
    """In the unit that fits any row's cost into two bytes, rounded up."""
    return (-(np.negative(costs) // cost_unit(seq_len))).astype(np.uint16)


def options_of(source: "Source") -> dict[str, Any]:
    """Those that differ from their defaults, unless their field says that states need not know."""
    return {
        field.name: getattr(source, field.name)
        for field in dataclasses.fields(source)
        if field.metadata.get("in_state", True) and getattr(source, field.name) != field.default
    }


def overlaps(
    documents: NDArray[np.int64], row: Numbers, file: Numbers, offset: Numbers, length: Numbers
) -> list[tuple[int, int]]:
    """`Rows.rows_of`, among some pieces."""
    found: list[tuple[int, int]] = []
    for own in np.intersect1d(documents[:, 0], file).tolist():
        (wanted,), (pieces,) = np.nonzero(documents[:, 0] == own), np.nonzero(np.equal(file, own))
        starts, stops = documents[wanted, 1], documents[wanted, 1] + documents[wanted, 2]
        offsets = np.take(offset, pieces)
        firsts = np.searchsorted(stops, offsets, "right")
        which, index = ranges(firsts, np.searchsorted(starts, offsets + np.take(length, pieces)))
        found += zip(wanted[index].tolist(), np.take(row, pieces[which]).tolist(), strict=True)
    return found


def draws_of(source: int, numbers: Numbers, pass_index: int = 0) -> Draws:
    return np.full(len(numbers), source), np.full(len(numbers), pass_index), numbers


def finder_of(rows: Mapping[int, Rows], *, pads: bool) -> Finder:
    """`pads` says that a step may have rows of padding, whose source is -1."""
    finders = {own.finder for own in rows.values()}
    return finders.pop()(rows) if len(finders) == 1 and not pads else _Combined(rows)


class _Combined(Finder):
    """Each row goes to the finder of its source."""

    def __init__(self, rows: Mapping[int, Rows]) -> None:
        super().__init__(rows)
        by_class: dict[type[Finder], dict[int, Rows]] = {}
        for source, own in rows.items():
            by_class.setdefault(own.finder, {})[source] = own
        self._finders = finders = [finder(own) for finder, own in by_class.items()]
        self._finder_of: dict[int, Finder] = {s: f for f in finders for s in f.rows}
        self._finder_of[-1] = _Padding(rows)
        self.max_requests = max(finder.max_requests for finder in finders)

    def offer_to(self, steps: "kernels.Steps") -> None:
        for finder in self._finders:
            finder.offer_to(steps)

    def plan(self, draws: Draws, options: ReadOptions) -> Plan:
        shares = [(rows, finder.plan(own, options)) for finder, rows, own in self._shares(draws)]
        return merge(shares, self.seq_len)

    def plan_with_costs(self, draws: Draws, options: ReadOptions) -> tuple[Plan, Costs]:
        shares, costs = [], np.empty(len(draws[0]), np.int64)
        for finder, rows, own in self._shares(draws):
            plan, costs[rows] = finder.plan_with_costs(own, options)
            shares.append((rows, plan))
        return merge(shares, self.seq_len), costs

    def _shares(self, draws: Draws) -> list[tuple[Finder, list[int], Draws]]:
        rows_of: dict[Finder, list[int]] = {}
        for row, source in enumerate(draws[0].tolist()):
            rows_of.setdefault(self._finder_of[source], []).append(row)
        if len(rows_of) < 2:
            return [(*rows_of.popitem(), draws) if rows_of else (self._finder_of[-1], [], draws)]
        table = np.array(draws)
        return [(finder, rows, tuple(table.take(rows, axis=1))) for finder, rows in rows_of.items()]


class _Padding(Finder):
    """Rows without a piece, which are one segment and have no target."""

    def plan_with_costs(self, draws: Draws, options: ReadOptions) -> tuple[Plan, Costs]:
        return plan_of_segments(draws, *np.empty((4, 0), np.int64), seq_len=self.seq_len)
