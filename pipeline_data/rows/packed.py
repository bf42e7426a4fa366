"""Rows of documents, by "best_fit" and "whole". docs/order.md specifies them.

A file is divided into groups of `GROUP_ROWS * seq_len` tokens, and each group is packed alone. So
to find a row, the kernel looks up the documents of its group, and packs only those.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._checks import INT64_MAX
from .._native import kernels
from ..corpus.documents import Documents, IndexSearch, Span
from ..errors import RecipeError
from ..order.balance import Costs
from ..order.schedule import Draws, Numbers
from ..storage.ranges import ReadOptions
from .kinds import Finder, PackStats, Rows, draws_of, overlaps
from .plan import Marks, Plan, marks_bytes, merge, plan_of

GROUP_ROWS = 256

_MAX_SEQ_LEN = 2**21  # so that a group's tokens can be counted in 31 bits
_COUNTING = ReadOptions(num_threads=16)
_GROUPS_A_CALL = 1024
_GROUPS_LISTED_A_CALL = 32
_MOST_FETCHED_DOCUMENTS = 2**19  # of a remote index, for the rows that are found in one go
_ONE_SOURCE = np.zeros(1, np.int64)

Table = NDArray[np.int64]  # with `Groups` as its rows


class Groups(NamedTuple):
    """Some that follow each other in a file, and are alike. csrc/packed_rows.pxi has the same."""

    num_rows: int  # of them all. In the kernel's table, their first row takes this place.
    place: int  # of the file in the `IndexSearch`, which is set later
    file: int
    first_token: int
    tokens_each: int
    rows_each: int
    is_exact: bool  # the packer must fill exactly `rows_each`, and may cut pieces for that
    kept: int = INT64_MAX  # the most tokens that are kept of a document longer than a row
    multiple: int = 1  # a piece takes a multiple of this many columns


class Packed(Rows):
    @property
    def groups(self) -> Table:
        raise NotImplementedError

    @cached_property
    def num_rows(self) -> int:
        return int(self.groups[:, 0].sum())

    @property
    def finder(self) -> type[Finder]:
        return _GroupFinder

    def rows_of(self, pass_index: int, documents: NDArray[np.int64]) -> list[tuple[int, int]]:
        """It packs each group that has a token of one of them."""
        rows = {row for piece in documents.tolist() for row in self._first_rows_with(*piece)}
        first_rows, found = np.array(sorted(rows), np.int64), []
        for start in range(0, len(first_rows), _GROUPS_A_CALL):
            some = first_rows[start : start + _GROUPS_A_CALL]
            group, file, offset, length, row = self.packer.list_groups(some)
            found += overlaps(documents, some.take(group) + row, file, offset, length)
        return found

    def all_costs(self) -> Iterator[Costs]:
        """Each group is packed once. A file's ends are read whole, which takes few requests."""
        documents, seq_len = self.documents, self.seq_len
        for span, ends in zip(documents.spans, documents.opened_ends(), strict=True):
            first, stop = np.searchsorted(self.groups[:, 2], [span.file_index, span.file_index + 1])
            if not len(groups := self.groups[first:stop]):
                continue
            own = Documents(self.recipe, self.source, [span], [ends.loaded()])
            packer = _Packer([own], groups, seq_len)
            sizes = np.repeat(groups[:, 5], groups[:, 0] // groups[:, 5])
            bounds = np.cumsum([0, *sizes])
            for start in range(0, len(sizes), _GROUPS_LISTED_A_CALL):
                some = bounds[start : start + _GROUPS_LISTED_A_CALL + 1]
                group, _, _, length, row = packer.list_groups(some[:-1])
                rows, count = some.take(group) + row - some[0], some[-1] - some[0]
                size = -(np.negative(length) // self.multiple) * self.multiple
                padding = seq_len - np.bincount(rows, size, count)
                yield (np.bincount(rows, size**2, count) + padding**2).astype(np.int64)

    def _first_rows_with(self, file: int, offset: int, length: int) -> Iterator[int]:
        table = self.packer.table
        first, stop = np.searchsorted(table[:, 2], [file, file + 1])
        before, stop = first + np.searchsorted(table[first:stop, 3], [offset + 1, offset + length])
        for index in range(max(first, before - 1), stop):
            groups, start = Groups(*self.groups[index].tolist()), offset - int(table[index, 3])
            own = range(table[index, 0], table[index, 0] + groups.num_rows, groups.rows_each)
            size = groups.tokens_each
            yield from own[max(0, start) // size : -(-(start + length) // size)]

    @cached_property
    def packer(self) -> "_Packer":
        return _Packer([self.documents], self.groups, self.seq_len)

    @property
    def kept(self) -> int:
        """The most tokens that are kept of a document which is longer than a row."""
        return {"truncate": self.seq_len, "drop": 0}.get(self.source.overlong or "", INT64_MAX)

    @property
    def multiple(self) -> int:
        return math.gcd(self.source.pad_to_multiple, self.seq_len)

    @property
    def has_fit_length(self) -> bool:
        return 1 < self.seq_len <= _MAX_SEQ_LEN

    def check(self) -> None:
        if not self.has_fit_length:
            raise RecipeError(
                f"Source {self.source.name!r} is packed, which needs a seq_len from 2 to "
                f'{_MAX_SEQ_LEN:,}, not {self.seq_len:,}. Change it, or use packing="windows".'
            )

    def division_of(self, span: Span) -> tuple[int, int, int]:
        """How many full groups it has, their size, and that of the last, which takes the rest."""
        size = GROUP_ROWS * self.seq_len
        num_full = max(1, span.num_tokens // size) - 1
        return num_full, size, span.num_tokens - num_full * size


class BestFit(Packed):
    """A group's number of rows follows from its size, so nothing is read to count them."""

    packing = "best_fit"

    @cached_property
    def groups(self) -> Table:
        return _table([own for span in self.documents.spans for own in self._groups_of(span)])

    def stats(self, numbers: NDArray[np.int64], options: ReadOptions) -> PackStats:
        stats = self.packer.stats(numbers, options)
        # A group comes once for each of its rows that is sampled.
        return PackStats(*(stats / stats[:, :1]).sum(axis=0).tolist())

    def _groups_of(self, span: Span) -> Iterator[Groups]:
        num_full, size, rest = self.division_of(span)
        file, first, rows = span.file_index, span.first_token, GROUP_ROWS + 1
        yield Groups(num_full * rows, 0, file, first, size, rows, is_exact=True)
        # A piece may start up to `seq_len - 1` tokens before its group, if there are several.
        rows = -(-(rest + (self.seq_len - 1 if num_full else 0)) // self.seq_len)
        yield Groups(rows, 0, file, first + num_full * size, rest, rows, is_exact=True)


class Whole(Packed):
    """It cuts no document that fits a row. To count its rows, every group is packed once."""

    packing = "whole"

    @property
    def groups(self) -> Table:
        return self._counted[0]

    def stats(self, numbers: NDArray[np.int64], options: ReadOptions) -> PackStats:
        return self._counted[1]

    @property
    def num_overlong(self) -> int:
        return int(self._counted[1].overlong)

    def check(self) -> None:
        super().check()
        source, seq_len = self.source, self.seq_len
        if seq_len % source.pad_to_multiple:
            raise RecipeError(
                f"The pad_to_multiple of source {source.name!r}, {source.pad_to_multiple:,}, must "
                f"divide the seq_len, {seq_len:,}. Change one of them."
            )
        if not source.overlong and (count := self.num_overlong):
            raise RecipeError(
                f"Source {source.name!r} has {count:,} document{'s' * (count > 1)} longer than "
                f'the seq_len, {seq_len:,}. Raise that, or set overlong to "drop", "truncate" or '
                '"split". Do not split chats: their answers would be learnt without the question.'
            )

    @cached_property
    def _counted(self) -> tuple[Table, PackStats]:
        spans = self.documents.spans if self.has_fit_length else []
        table = _table([own for span in spans if span.num_tokens for own in self._groups_of(span)])
        stats = np.zeros((len(table), len(PackStats._fields)), np.int64)
        if len(table):
            packer, numbers = _Packer([self.documents], table, self.seq_len), np.arange(len(table))
            for first in range(0, len(table), _GROUPS_A_CALL):
                some = numbers[first : first + _GROUPS_A_CALL]
                stats[some] = packer.stats(some, _COUNTING)
        for name in ("num_rows", "rows_each"):
            table[:, Groups._fields.index(name)] = stats[:, 0]
        return table[stats[:, 0] > 0], PackStats(*stats.sum(axis=0).tolist())

    def _groups_of(self, span: Span) -> Iterator[Groups]:
        """With one row each, until they are counted."""
        num_full, size, rest = self.division_of(span)
        for number in range(num_full + 1):
            tokens = span.first_token + number * size, size if number < num_full else rest
            yield Groups(1, 0, span.file_index, *tokens, 1, False, self.kept, self.multiple)


class _Packer:
    """Runs the kernel over a table of groups, whose rows are numbered from 0."""

    def __init__(
        self, sources: list[Documents], groups: Table, seq_len: int, first_rows: Table = _ONE_SOURCE
    ) -> None:
        """`first_rows` has the first of each source, by its index."""
        self.search, table = IndexSearch(sources), groups.copy()
        table[:, 0] = np.cumsum(groups[:, 0]) - groups[:, 0]
        table[:, 1] = self.search.places_of(groups[:, 2])
        self.kernel = kernels.GroupFinder(self.search.kernel, first_rows, table, seq_len)
        self._arguments, self.table = (sources, groups, seq_len, first_rows), table

    def __reduce__(self) -> tuple[Any, ...]:
        return _Packer, self._arguments

    def list_groups(self, rows: Numbers) -> tuple[Numbers, ...]:
        """For the group of each of `rows`: its pieces, with their rows in it as the columns."""
        start = partial(self.kernel.groups_of, *draws_of(0, rows))
        return self.search.run(start, _COUNTING, is_long=True).pieces()

    def run(
        self, draws: Draws, marks: Marks | None, options: ReadOptions, *, is_long: bool
    ) -> "kernels.Search":
        return self.search.run(partial(self.kernel.search, *draws, marks), options, is_long=is_long)

    def stats(self, rows: Numbers, options: ReadOptions) -> NDArray[np.int64]:
        """The `PackStats` of each row's group."""
        found = self.run(draws_of(0, rows), None, options, is_long=True)
        return np.reshape(found.stats(), (len(rows), -1))


class _GroupFinder(Finder):
    def __init__(self, rows: Mapping[int, Packed]) -> None:
        super().__init__(rows)
        sizes = [own.num_rows for own in rows.values()]
        first_rows = np.zeros(max(rows) + 1, np.int64)
        first_rows[list(rows)] = np.cumsum(sizes) - sizes
        groups, sources = np.vstack([own.groups for own in rows.values()]), rows.values()
        self._packer = _Packer([own.documents for own in sources], groups, self.seq_len, first_rows)
        self.max_requests = self._packer.search.table.max_requests
        indexes = (ends for own in rows.values() for ends in own.documents.opened_ends())
        remote = [ends for ends in indexes if ends.array and ends.array.store.is_remote]
        density = sum(e.num_ends for e in remote) / max(1, sum(e.num_tokens for e in remote))
        in_a_group = density * GROUP_ROWS * self.seq_len
        self._rows_at_once = (
            math.ceil(_MOST_FETCHED_DOCUMENTS / in_a_group) if density else INT64_MAX
        )

    def offer_to(self, steps: "kernels.Steps") -> None:
        steps.set_finder(tuple(self.rows), self._packer.kernel)

    def plan(self, draws: Draws, options: ReadOptions) -> Plan:
        if len(draws[0]) > self._rows_at_once:
            return self.plan_with_costs(draws, options)[0]
        return self._find(draws, options, is_long=False)[0]

    def plan_with_costs(self, draws: Draws, options: ReadOptions) -> tuple[Plan, Costs]:
        shares, costs, (source, pass_index, number) = [], np.empty(len(draws[0]), np.int64), draws
        for start in range(0, len(costs) or 1, self._rows_at_once):
            some = slice(start, min(start + self._rows_at_once, len(costs)))
            own = source[some], pass_index[some], number[some]
            plan, found = self._find(own, options, is_long=True)
            costs[some] = found.costs()
            shares.append(([*range(some.start, some.stop)], plan))
        return merge(shares, self.seq_len), costs

    def _find(
        self, draws: Draws, options: ReadOptions, *, is_long: bool
    ) -> tuple[Plan, "kernels.Search"]:
        marks = np.empty((len(draws[0]), marks_bytes(self.seq_len)), np.uint8)
        found = self._packer.run(draws, marks, options, is_long=is_long)
        return plan_of(draws, found, marks), found


def _table(groups: list[Groups]) -> Table:
    rows = [own for own in groups if own.num_rows]
    return np.array(rows, np.int64).reshape(-1, len(Groups._fields))
