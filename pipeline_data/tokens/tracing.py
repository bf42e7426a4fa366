"""From a step to its documents, and from a document to its tokens, its origin and its steps."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _checks
from ..corpus.documents import Documents, open_ends, open_whole_source
from ..corpus.origins import Origin, origins_of
from ..order.cursors import Cursor
from ..rows.plan import Plan

if TYPE_CHECKING:
    from .stream import TokenStream


class DocumentsInRows(NamedTuple):
    """The documents that rows have, as `TokenStream.documents` returns them.

    All five are int64 arrays with an entry for each document, or part of one, among a row's inputs.
    They go by row, and then by column.

    Attributes:
        row: An index into the rows that were asked for.
        source: An index into `recipe.sources`.
        document: Its number in that source.
        column: Where it starts in the row.
        length: How many of the row's inputs it gives.

    Example:
        >>> source = Source("web", "web.npy", shuffle="documents", packing="whole", overlong="drop")
        >>> stream = TokenStream(Recipe([source], seq_len=8, global_batch_size=1, eot_token_id=2))
        >>> [values.tolist() for values in stream.documents(step=0)]
        [[0], [0], [0], [0], [3]]
    """

    row: NDArray[np.int64]
    source: NDArray[np.int64]
    document: NDArray[np.int64]
    column: NDArray[np.int64]
    length: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Document:
    """One document of a source, as `TokenStream.document` returns it.

    Attributes:
        source: The name of its source.
        number: Its number there.
        file: An index into `stream.files`, or -1 if only the other split has its file.
        path: That file, or its URL.
        offset: Where in the file it starts, in tokens.
        length: How many tokens it has.

    Example:
        >>> recipe = Recipe(recipe.sources, seq_len=8, global_batch_size=1, eot_token_id=2)
        >>> document = TokenStream(recipe).document("web", 0)
        >>> document.tokens().tolist(), document.origin
        ([0, 1, 2], None)
    """

    source: str
    number: int
    file: int
    path: Path | str
    offset: int
    length: int
    _documents: Documents = field(repr=False)
    _place: int = field(repr=False)

    def tokens(self) -> NDArray[Any]:
        """As they are in its file."""
        return self._documents.spans[self._place].file.read(self.offset, self.length)

    @cached_property
    def origin(self) -> Origin | None:
        """Its input `file`, `record` and `id`, if `tokenize` or dolma has noted them."""
        return origins_of(self._documents, [self.number]).get(self.number)


class Tracer:
    """A split numbers its own documents. This turns those numbers into the source's, and back."""

    def __init__(self, stream: "TokenStream") -> None:
        self._stream = stream
        self._whole_sources: dict[int, Documents] = {}

    def index_of(self, name: str) -> int:
        names = [source.name for source in self._stream.recipe.sources]
        return names.index(_checks.one_of("source", name, names))

    def whole_source(self, source: int) -> Documents:
        """All its documents, with the numbers that users know."""
        own = self._stream.corpus.documents[source]
        is_whole = not own.source.has_validation and self._stream.split == "train"
        if is_whole or (own.selection and not own.source.validation_paths):
            return own
        if source not in self._whole_sources:
            self._whole_sources[source] = open_whole_source(own.recipe, own.source)
        return self._whole_sources[source]

    def documents_in(self, plan: Plan, seq_len: int) -> DocumentsInRows:
        pieces = plan.inputs(seq_len)
        sources, found = np.take(plan.source, pieces[0]), [np.empty((5, 0), np.int64)]
        drawn = {s: self._stream.corpus.documents[s] for s in np.unique(sources).tolist()}
        open_ends([*drawn.values()], "finding its documents")
        for source, documents in drawn.items():
            row, file, offset, length, column = pieces[:, sources == source].copy()
            piece, number, start, size = documents.around(file, offset, length)
            stop = np.minimum(start + size, offset[piece] + length[piece])
            start = np.maximum(start, offset[piece])
            own = np.full(len(piece), source), number + self._first_number(source)
            columns = column[piece] + start - offset[piece]
            found.append(np.array([row[piece], *own, columns, stop - start]))
        table = np.hstack(found)
        return DocumentsInRows(*table[:, np.lexsort(table[[3, 0]])].copy())

    def document(self, source: int, number: int) -> Document:
        whole, own = self.whole_source(source), self._stream.corpus.documents[source]
        number = self._checked(source, number)
        file, offset, length = whole.locate(number)
        path, place = whole.span_of(file).file.path, file - whole.spans[0].file_index
        if whole is not own:
            file = next((span.file_index for span in own.spans if span.file.path == path), -1)
        return Document(own.source.name, number, file, path, offset, length, whole, place)

    def steps_of(
        self, source: int, documents: Sequence[int], end_step: int
    ) -> dict[int, list[tuple[int, int]]]:
        """For each of `documents`. A pass whose rows are its own is made once for them all."""
        stream, own = self._stream, self._stream.corpus.documents[source]
        found: dict[int, set[tuple[int, int]]] = {
            self._checked(source, n): set() for n in documents
        }
        first = self._first_number(source) if own.spans else 0
        numbers = np.array(sorted(n - first for n in found if 0 <= n - first < own.count), np.int64)
        starts, stops = own.bounds_of(numbers).T
        numbers, starts, stops = (values[starts < stops] for values in (numbers, starts, stops))
        places, end_step = own.places_of(numbers), min(end_step, stream.schedule.end_step)
        if not len(numbers):
            return {number: [] for number in found}
        files, offsets = places + own.spans[0].file_index, starts - own.file_starts[places]
        pieces = np.column_stack([files, offsets, stops - starts])
        wanted = (numbers + first).tolist()
        for cursor, passes in self._passes(source, end_step):
            rows = stream.rows.of(source, cursor.seq_len, cursor.unit)
            for pass_index in passes:
                if rows.varies or pass_index == passes.start:
                    held = rows.rows_of(pass_index, pieces)
                for which, row in held:
                    place = stream.schedule.place_of(source, cursor, pass_index, row)
                    if place and place[0] < end_step:
                        found[wanted[which]].add(place)
        return {number: sorted(steps) for number, steps in found.items()}

    def _passes(self, source: int, end_step: int) -> Iterator[tuple[Cursor, range]]:
        """Those that are begun before `end_step`."""
        num_draws = list(self._stream.schedule.samples_before(end_step).values())[source]
        for cursor, draws in self._stream.schedule.timeline.cursors_of(source):
            if (stop := min(draws.stop, num_draws)) > draws.start:
                last = cursor.position_of(stop - 1) // cursor.num_rows
                yield cursor, range(cursor.first_position // cursor.num_rows, last + 1)

    def _checked(self, source: int, number: int) -> int:
        number = _checks.integer("document", number, None)
        own = self._stream.corpus.documents[source]
        if not (0 <= number < own.count or 0 <= number < self.whole_source(source).count):
            raise IndexError(
                f"Source {own.source.name!r} has the documents 0 to "
                f"{self.whole_source(source).count - 1:,}, so it has no {number:,}."
            )
        return number

    def _first_number(self, source: int) -> int:
        """In the source, of the first document that the split numbers."""
        own = self._stream.corpus.documents[source]
        if self._stream.split == "train" or (whole := self.whole_source(source)) is own:
            return 0
        first = own.spans[0]
        place = [os.fspath(span.file) for span in whole.spans].index(os.fspath(first.file))
        in_file = own.opened_ends()[0].numbers_in(first.first_token, first.stop_token)
        return whole.numbers_in(place).start + in_file.start
