"""How many rows each source has at a `seq_len`, and the row space that finds them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import RecipeError
from .corpus import Corpus, Span
from .document_rows import DocumentRows, Facts, Indexes, Part, Table
from .reader import Reading
from .recipe import Recipe
from .row_spaces import Combined, Padding, RowSpace, Windows
from .source import Source

# These three are in csrc/packing.pxi too.
GROUP_ROWS = 256
_MAX_PACKED_SEQ_LEN = 2**21
_WINDOWS, _BEST_FIT, _WHOLE = 0, 1, {None: 2, "split": 2, "truncate": 3, "drop": 4}

_COUNTING = Reading(num_threads=16)
_GROUPS_A_CALL = 1024


class Counted(NamedTuple):
    """A source of whole documents, at one `seq_len`."""

    parts: Table
    totals: Facts  # of all its groups


class Cutting:
    """Cuts the sources of one split into rows."""

    def __init__(self, recipe: Recipe, corpus: Corpus) -> None:
        self._recipe, self._spans = recipe, corpus.spans
        self.indexes = Indexes([span.ends for span in corpus.all_spans])
        self._num_rows: dict[tuple[int, int, int], int] = {}
        self._counted: dict[tuple[int, int], Counted] = {}

    def first_unit(self, source: int, seq_len: int) -> int:
        """The unit of a source that is first drawn at `seq_len`."""
        recipe = self._recipe
        if recipe.sources[source].is_packed:
            return seq_len
        if recipe.max_seq_len:
            return recipe.max_seq_len
        fits = recipe.seq_len % seq_len == 0 and self.num_rows(source, seq_len, recipe.seq_len)
        return recipe.seq_len if fits else seq_len

    def num_rows(self, source: int, seq_len: int, unit: int) -> int:
        """In one pass. It checks nothing, since the source may not be drawn at this length."""
        key = source, seq_len, unit
        if key not in self._num_rows:
            if self._recipe.sources[source].is_packed:
                self._num_rows[key] = int(self.parts(*key)[:, 0].sum())
            else:
                self._num_rows[key] = sum(s.num_windows(seq_len, unit) for s in self._spans[source])
        return self._num_rows[key]

    def check(self, index: int, seq_len: int) -> None:
        """For a source that is drawn at this length."""
        source = self._recipe.sources[index]
        if source.is_packed and not 1 < seq_len <= _MAX_PACKED_SEQ_LEN:
            raise RecipeError(
                f"Source {source.name!r} is packed, which needs a seq_len from 2 to "
                f'{_MAX_PACKED_SEQ_LEN:,}, not {seq_len:,}. Change it, or use packing="windows".'
            )
        if seq_len % source.pad_to_multiple:
            raise RecipeError(
                f"The pad_to_multiple of source {source.name!r}, {source.pad_to_multiple:,}, must "
                f"divide the seq_len, {seq_len:,}. Change one of them."
            )
        is_strict = source.packing == "whole" and not source.overlong
        if is_strict and (count := self.counted(index, seq_len).totals.overlong):
            raise RecipeError(
                f"Source {source.name!r} has {count:,} document{'s' * (count > 1)} longer than "
                f'the seq_len, {seq_len:,}. Raise that, or set overlong to "drop", "truncate" or '
                '"split". Do not split chats: their answers would be learnt without the question.'
            )

    def row_space(self, seq_len: int, units: Mapping[int, int], *, pads: bool) -> RowSpace:
        """`units` has the unit of each source to serve."""
        plain = {s: unit for s, unit in units.items() if not self._recipe.sources[s].needs_ends}
        others = {s: unit for s, unit in units.items() if s not in plain}
        spaces: list[RowSpace] = [Windows(self._spans, seq_len, plain)] if plain else []
        spaces += [self.document_rows(self.indexes, seq_len, others)] if others else []
        spaces += [Padding(seq_len)] if pads else []
        return spaces[0] if len(spaces) == 1 else Combined(spaces, seq_len)

    def document_rows(
        self, indexes: Indexes, seq_len: int, units: Mapping[int, int]
    ) -> DocumentRows:
        parts = {source: self.parts(source, seq_len, unit) for source, unit in units.items()}
        return DocumentRows(indexes, parts, seq_len, self._recipe.ignore_boundary_targets)

    def parts(self, index: int, seq_len: int, unit: int) -> Table:
        source, spans = self._recipe.sources[index], self._spans[index]
        if source.packing == "whole":
            return self.counted(index, seq_len).parts
        if source.packing == "best_fit":
            parts = [_part(_best_fit_rows(s.num_tokens, seq_len), s, _BEST_FIT) for s in spans]
        else:
            parts = [_part(s.num_windows(seq_len, unit), s, _WINDOWS) for s in spans]
        return _table([part for part in parts if part.num_rows])

    def counted(self, index: int, seq_len: int) -> Counted:
        if (index, seq_len) not in self._counted:
            source, spans = self._recipe.sources[index], self._spans[index]
            self._counted[index, seq_len] = _count_whole(source, spans, seq_len, self.indexes)
        return self._counted[index, seq_len]


def _best_fit_rows(num_tokens: int, seq_len: int) -> int:
    """It must agree with `group_of` in csrc/document_rows.pxi."""
    earlier_groups = _num_groups(num_tokens, seq_len) - 1
    rest = num_tokens - earlier_groups * GROUP_ROWS * seq_len
    # A piece may start up to `seq_len - 1` tokens before its group, unless that is the only one.
    most_tokens = rest + (seq_len - 1 if earlier_groups else 0)
    return earlier_groups * (GROUP_ROWS + 1) + -(-most_tokens // seq_len)


def _num_groups(num_tokens: int, seq_len: int) -> int:
    return max(1, num_tokens // (GROUP_ROWS * seq_len))


def _count_whole(source: Source, spans: Sequence[Span], seq_len: int, indexes: Indexes) -> Counted:
    """Asks for the first row of each group, which packs it and so tells how many it has."""
    packing, multiple = _WHOLE[source.overlong], math.gcd(source.pad_to_multiple, seq_len)
    parts = _table(
        [
            _part(1, span, packing)._replace(multiple=multiple, group=group)
            for span in spans
            if span.num_tokens and 1 < seq_len <= _MAX_PACKED_SEQ_LEN
            for group in range(_num_groups(span.num_tokens, seq_len))
        ]
    )
    totals = np.zeros(len(Facts._fields), np.int64)
    if len(parts):
        groups = DocumentRows(indexes, {0: parts}, seq_len)
        for first in range(0, len(parts), _GROUPS_A_CALL):
            numbers = np.arange(first, min(first + _GROUPS_A_CALL, len(parts)))
            facts = groups.facts(np.zeros_like(numbers), numbers, _COUNTING)
            parts[numbers, 0] = facts.rows
            totals += np.sum(facts, axis=1)
    return Counted(parts[parts[:, 0] > 0], Facts(*totals.tolist()))


def _part(num_rows: int, span: Span, packing: int) -> Part:
    return Part(num_rows, span.file_index, span.first_token, span.num_tokens, packing)


def _table(parts: Sequence[Part]) -> Table:
    return np.array(parts, np.int64).reshape(-1, len(Part._fields))
