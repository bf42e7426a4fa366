"""The documents of a source: how many there are, where each lies, and what tells them apart."""

import base64
import bisect
import hashlib
import itertools
import json
import os
import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._native import kernels
from ..formats.document_ends import DocumentEnds
from ..formats.indexes import own_ends
from ..formats.token_file import TokenFile
from ..order.schedule import Numbers
from ..storage.arrays import FileArray
from ..storage.cached import CachedStore
from ..storage.ranges import DEFAULT_OPTIONS, Fetched, FileTable, Miss, ReadOptions, read_ranges
from ..storage.waiting import in_parallel
from .masks import Mask
from .source_files import SourceFiles, stores_for

if TYPE_CHECKING:
    from ..tokens.recipe import Recipe
    from ..tokens.source import Source
    from .selection import Selection

DIGEST_CHARACTERS = 8  # of each file in a fingerprint

_DIGEST_BYTES = 6
_BLOCK_DOCUMENTS = 2**18
_TOKENS_LOOKED_AT = 2**18
_WIDEST_GAP = 2**12  # documents that lie further apart are read apart


class Span(NamedTuple):
    """The tokens of one file that belong to one split."""

    file: TokenFile
    first_token: int
    num_tokens: int
    mask: Mask | None = None
    file_index: int = -1  # among the files of the split, source by source

    @property
    def stop_token(self) -> int:
        return self.first_token + self.num_tokens


class Piece(NamedTuple):
    """Consecutive tokens of one file."""

    file: int  # an index into `stream.files`
    offset: int
    length: int


class Documents:
    """Those of one source in one split, numbered from 0 through its files.

    A document that the splits divide, as only a source of windows allows, is in both.

    Attributes:
        spans: The source's files, and which tokens of each the split has.
        ends: Where the documents of each file end. None until they are needed: see `open_ends`.
        selection: With `shuffle="documents"`, both splits have the whole files, and number all of
            their documents. This then says which of them the split has.
        retry_seconds: The stream's, for the side files that are opened later.
    """

    def __init__(
        self,
        recipe: "Recipe",
        source: "Source",
        spans: list[Span],
        ends: list[DocumentEnds] | None,
        selection: "Selection | None" = None,
        retry_seconds: float | None = None,
    ) -> None:
        self.recipe, self.source, self.spans, self.ends = recipe, source, spans, ends
        self.selection, self.retry_seconds = selection, retry_seconds

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.recipe, self.source, self.spans, self.ends
        return Documents, (*arguments, self.selection, self.retry_seconds)

    @property
    def num_tokens(self) -> int:
        if self.selection:
            return self.selection.num_tokens
        return sum(span.num_tokens for span in self.spans)

    @cached_property
    def file_starts(self) -> NDArray[np.int64]:
        """If tokens count through the whole files: where each starts, and where the last ends."""
        return np.cumsum([0, *(span.file.num_tokens for span in self.spans)], dtype=np.int64)

    @property
    def count(self) -> int:
        return self._first_numbers[-1]

    def span_of(self, file: int) -> Span:
        return self.spans[file - self.spans[0].file_index]

    def locate(self, number: int) -> Piece:
        """The tokens of a document."""
        place = bisect.bisect_right(self._first_numbers, number) - 1
        start, stop = self.opened_ends()[place].bounds(number - self._shifts[place], 1).tolist()
        return Piece(self.spans[place].file_index, start, stop - start)

    def numbers_in(self, place: int) -> range:
        """Of the documents of `spans[place]`."""
        return range(*self._first_numbers[place : place + 2])

    def places_of(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each document, the index of its span."""
        return np.searchsorted(self._first_numbers, numbers, "right") - 1

    def bounds_of(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """[documents, 2]: where some start and stop, as in `file_starts`. They must be sorted."""
        found, done = np.empty((len(numbers), 2), np.int64), 0
        while done < len(numbers):
            first = int(numbers[done])
            place = bisect.bisect_right(self._first_numbers, first) - 1
            stop = min(first + _BLOCK_DOCUMENTS, self._first_numbers[place + 1])
            block = numbers[done : np.searchsorted(numbers, stop)]
            for own in np.split(block, np.flatnonzero(np.diff(block) > _WIDEST_GAP) + 1):
                bounds = self._bounds(place, int(own[0]), int(own[-1] - own[0]) + 1)
                found[done : done + len(own)] = bounds[(own - own[0])[:, None] + [0, 1]]
                done += len(own)
        return found

    def all_bounds(self) -> NDArray[np.int64]:
        """Where each document starts, as in `file_starts`, and where the last one ends."""
        found = np.zeros(self.count + 1, np.int64)

        def read(place: int) -> None:
            own = self.numbers_in(place)
            for first in own[::_BLOCK_DOCUMENTS]:
                count = min(_BLOCK_DOCUMENTS, own.stop - first)
                found[first : first + count + 1] = self._bounds(place, first, count)

        in_parallel(read, range(len(self.spans)))
        return found

    def _bounds(self, place: int, first: int, count: int) -> NDArray[np.int64]:
        bounds = self.opened_ends()[place].bounds(first - self._shifts[place], count)
        return bounds + int(self.file_starts[place])

    def around(
        self,
        file: Numbers,
        offset: Numbers,
        length: Numbers,
        options: ReadOptions = DEFAULT_OPTIONS,
    ) -> tuple[NDArray[np.int64], ...]:
        """The documents that some pieces overlap: for each its piece, number, offset and length."""
        search = self.search
        places = search.places_of(file)
        found = search.run(lambda: search.kernel.around(places, offset, length), options)
        piece, place, start, size, in_file = map(np.asarray, found.pieces())
        return piece, in_file + np.take(self._shifts, place), start, size

    def exclusion_of(self, numbers: NDArray[np.int64]) -> "kernels.Exclusion":
        """What blanks these documents, which must be sorted. `search` runs its searches."""
        shifts = np.array(self._shifts, np.int64)
        return kernels.Exclusion(self.search.kernel, self.spans[0].file_index, shifts, numbers)

    def closing_token(self) -> int | None:
        """The id that ends the first documents, and occurs nowhere else in them."""
        place = max(range(len(self.spans)), key=lambda n: self.spans[n].num_tokens)
        file = self.spans[place].file
        ends = self.ends[place] if self.ends else own_ends(self.store_of(os.fspath(file)), file)
        if not ends:
            return None
        tokens = file.read(0, min(file.num_tokens, _TOKENS_LOOKED_AT))
        stops = np.unique(ends.between(0, len(tokens)))
        if len(stops) < 3:
            return None
        closing = int(tokens[stops[0] - 1])
        places = np.flatnonzero(tokens[: stops[-1]] == closing)
        return closing if np.array_equal(places + 1, stops) else None

    def store_of(self, path: str) -> CachedStore:
        """For a side file that is opened after the source's own files."""
        stores = stores_for(self.recipe.allow, self.retry_seconds)
        return stores.of(path, self.source.storage_options)

    def opened_ends(self) -> list[DocumentEnds]:
        open_ends([self], "finding its documents")
        assert self.ends is not None
        return self.ends

    def fingerprint(self, *, has_tails: bool = True) -> dict[str, Any]:
        """States hold it, so it must not change. It has no path, so that a corpus may move.

        Without `has_tails` it is that of a state before version 3.
        """
        spans = self.spans
        found: dict[str, Any] = {
            "files": len(spans),
            "tokens": self.num_tokens,
            "digests": "".join(_digest(span, has_tails) for span in spans),
        }
        if self.source.needs_ends:
            found["ends"] = tag([ends.digest.hex() for ends in self.opened_ends()])
            if scanned := [ends.delimiters for ends in self.opened_ends() if ends.delimiters]:
                found["delimiters"] = list(scanned[0])
        if any(span.mask for span in spans):
            found["masks"] = tag([span.mask and span.mask.digest.hex() for span in spans])
        return found | (self.selection.fingerprint() if self.selection else {})

    @cached_property
    def _numbers_in_files(self) -> list[range]:
        return [
            ends.numbers_in(span.first_token, span.stop_token)
            for span, ends in zip(self.spans, self.opened_ends(), strict=True)
        ]

    @cached_property
    def _first_numbers(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self._numbers_in_files))]

    @cached_property
    def _shifts(self) -> list[int]:
        """For each span, what turns a document's number in its file into its number here."""
        pairs = zip(self._first_numbers, self._numbers_in_files, strict=False)
        return [first - in_file.start for first, in_file in pairs]

    @cached_property
    def search(self) -> "IndexSearch":
        return IndexSearch([self])


def open_ends(sources: Sequence[Documents], purpose: str) -> None:
    """A source of plain windows opens no index unless it must. `purpose` is for the error."""
    if not (lacking := [own for own in sources if own.ends is None]):
        return
    recipe = lacking[0].recipe
    stores = stores_for(recipe.allow, lacking[0].retry_seconds)

    def open_one(own: Documents) -> None:
        files = SourceFiles(own.source, recipe.delimiters, stores, recipe.allow)
        own.ends = files.document_ends([span.file for span in own.spans], purpose)

    in_parallel(open_one, lacking)


def open_whole_source(recipe: "Recipe", source: "Source") -> Documents:
    """All its documents, whichever split has them. Those of `validation_paths` come last."""
    files = SourceFiles(source, recipe.delimiters, stores_for(recipe.allow), recipe.allow)
    opened = files.without_blanks(in_parallel(files.open, files.training() + files.held_out()))
    spans = [Span(own.file, 0, own.file.num_tokens, own.mask, n) for n, own in enumerate(opened)]
    return Documents(recipe, source, spans, None)


class IndexSearch:
    """The document ends of some sources, as the kernel searches them. Their files have places."""

    def __init__(self, sources: Sequence[Documents]) -> None:
        sources = sorted((own for own in sources if own.spans), key=lambda d: d.spans[0].file_index)
        self._files = np.array([span.file_index for own in sources for span in own.spans])
        self._ends = [ends for own in sources for ends in own.opened_ends()]
        arrays, table = list[FileArray](), []
        for ends in self._ends:
            where = len(arrays) if ends.array else -1, ends.first_byte
            layout = ends.shift, ends.offsets_byte, ends.num_sequences
            table.append((*where, ends.num_ends, ends.num_tokens, *layout))
            if ends.array:
                arrays.append(ends.array)
        self.table = FileTable(arrays)
        memories = tuple(ends.memory for ends in self._ends if not ends.array)
        self.kernel = kernels.Indexes(self.table.kernel, np.array(table, np.int64), memories)

    def places_of(self, files: "Numbers | Sequence[int]") -> NDArray[np.int64]:
        return np.searchsorted(self._files, files)

    def run(
        self, start: Callable[[], "kernels.Search"], options: ReadOptions, *, is_long: bool = False
    ) -> "kernels.Search":
        """The search that `start` makes, finished. One that `is_long` is always worth threads."""
        searches = []

        def attempt(fetched: Fetched, restarts: bool) -> Sequence[Miss]:
            if restarts:
                searches.append(start())
            misses = searches[-1].run(fetched, options.num_threads, not is_long)
            for _, cause, place in misses:
                if cause == "index":
                    raise self._ends[place].damage_error()
            return misses

        read_ranges(self.table, attempt, options)
        return searches[-1]


def tag(value: Any) -> str:
    text = json.dumps(value, sort_keys=True)
    return f"#{hashlib.blake2b(text.encode(), digest_size=_DIGEST_BYTES).hexdigest()}"


def _digest(span: Span, has_tail: bool) -> str:
    """It covers ids, not bytes, so that a corpus may be converted to another format or dtype."""
    data = struct.pack("<qq", span.first_token, span.num_tokens) + span.file.digest
    if has_tail:
        data += span.file.tail_digest
    return base64.b64encode(hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest()).decode()
