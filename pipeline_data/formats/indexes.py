"""Where a file's document ends come from: an index that is searched where it lies, or a scan."""

import csv
import gzip
import io
import itertools
import os
import zlib
from collections.abc import Callable, Iterator
from posixpath import splitext
from typing import NamedTuple

import numpy as np

from .._allow import Report, doubt
from ..errors import TokenFileError
from ..storage.arrays import FileArray, Layout, read_sample, sample_ranges
from ..storage.cached import CachedStore
from . import megatron
from .candidate import Candidate, open_candidate
from .document_ends import Delimiters, DocumentEnds, Ends, damage_error
from .token_file import TokenFile

_SAMPLE_NUMBERS = 512


def own_ends(store: CachedStore, file: TokenFile) -> DocumentEnds | None:
    """None if the file has no index that can be searched."""
    path = os.fspath(file)
    if file.format == "megatron":
        index_path, parse = megatron.index_path_of(path), _megatron_ends
    elif file.format == "datatrove" and store.kind(path + ".index"):
        index_path, parse = path + ".index", _datatrove_ends
    else:
        return None
    with open_candidate(store, index_path) as index:
        ends = parse(index, file)
        return ends and ends._replace(array=index_array(index)).with_digest(index.read)


def index_array(index: Candidate) -> FileArray:
    return index.array(Layout("index", np.dtype("<i8"), 0, index.file.size_bytes // 8))


def _megatron_ends(candidate: Candidate, file: TokenFile) -> DocumentEnds | None:
    index = megatron.parse_index(candidate)
    if not index or megatron.bytes_by_last_offset(candidate, index) != file.array.size_bytes:
        return None  # its offsets have wrapped
    count, shift = index.num_sequences, index.dtype.itemsize.bit_length() - 1
    ends = DocumentEnds(candidate.path, file.num_tokens, max(0, count - 1), shift=shift)
    if is_one_sequence_each(candidate, index, file):
        return ends._replace(first_byte=index.offsets_byte + 8 * bool(count))
    assert index.num_documents
    return ends._replace(
        num_ends=index.num_documents - 1,
        first_byte=index.documents_byte + 8,
        offsets_byte=index.offsets_byte,
        num_sequences=count,
    )


def is_one_sequence_each(candidate: Candidate, index: megatron.Index, file: TokenFile) -> bool:
    """Whether every document is one sequence. Then a search needs to read only the offsets."""
    if index.num_documents is None or not index.num_sequences:
        return True
    layout = Layout("index", np.dtype("<i8"), index.documents_byte, index.num_documents + 1)
    firsts = read_sample(candidate.read, layout, _SAMPLE_NUMBERS)
    if len(firsts) < 2 or firsts[0] != 0 or firsts[-1] > index.num_sequences:
        raise damage_error(candidate.path, file.num_tokens)
    places = [np.arange(r.start, r.stop) for r in sample_ranges(layout.num_tokens, _SAMPLE_NUMBERS)]
    return index.num_documents == index.num_sequences and np.array_equal(firsts, np.hstack(places))


def _datatrove_ends(candidate: Candidate, file: TokenFile) -> DocumentEnds | None:
    count, rest = divmod(candidate.file.size_bytes, 8)
    last = candidate.integer_at(8 * count - 8, 8) if count else 0
    # Its tokens are counted by its `.metadata`, so an index that ends early has been cut short.
    if rest or last != file.num_tokens:
        raise damage_error(candidate.path, file.num_tokens)
    return DocumentEnds(candidate.path, file.num_tokens, max(0, count - 1))


_BLOCK_TOKENS = 2**23
_BLOCK_LINES = 2**16


class Scan(NamedTuple):
    """How a file without a searchable index gives its document ends."""

    store: CachedStore
    file: TokenFile
    origin: str  # the file that is read
    delimiters: Delimiters | None  # if that is the token file itself
    report: Report

    @property
    def num_bytes(self) -> int:
        """A measure of the work. An index is quick to read, whatever its tokens' size."""
        return self.file.array.size_bytes // (1 if self.delimiters else 8)

    def blocks(self, advance: Callable[[int], object] = lambda tokens: None) -> Iterator[Ends]:
        """The end of each document but the last, checked. `advance` is told of the tokens done."""
        last = 0
        if self.delimiters:
            found = _by_delimiters(self.file, self.delimiters)
        elif self.file.format == "megatron":
            found = _by_lengths(self.store, self.file, self.origin)
        else:
            found = _by_table(self.store, self.file, self.origin)
        for ends in filter(len, found):
            if ends[-1] > self.file.num_tokens or (np.diff(ends, prepend=last) < 0).any():
                raise damage_error(self.origin, self.file.num_tokens)
            yield ends[(np.diff(ends, prepend=last) > 0) & (ends < self.file.num_tokens)]
            advance(int(ends[-1]) - last)
            last = int(ends[-1])
        if not self.delimiters and last < self.file.num_tokens:
            short = f"{self.origin} covers {last:,} of the {self.file.num_tokens:,} tokens"
            if not last:
                raise TokenFileError(
                    f"{short} of {self.file.path}. Copy it again, or move it away."
                )
            effect = "so the rest would be taken for one document. Copy it again, or move it away."
            self.report(doubt("short_table", f"{short} of {self.file.path}, {effect}"))
        advance(self.file.num_tokens - last)

    def run(self) -> DocumentEnds:
        ends = np.concatenate([np.empty(0, np.int64), *self.blocks()])
        return DocumentEnds.in_memory(self.origin, self.file.num_tokens, ends, self.delimiters)


def scan_of(
    store: CachedStore, file: TokenFile, delimiters: Delimiters, report: Report
) -> Scan | None:
    """For a file for which `own_ends` has none. None if nothing tells its documents apart."""
    path = os.fspath(file)
    if file.format == "megatron":
        return Scan(store, file, megatron.index_path_of(path), None, report)
    if table := table_of(store, file):
        return Scan(store, file, table, None, report)
    return Scan(store, file, path, delimiters, report) if delimiters.ids else None


def has_empty_table(store: CachedStore, file: TokenFile) -> bool:
    table = table_of(store, file)
    return bool(table) and next(_by_table(store, file, str(table)), None) is None


def table_of(store: CachedStore, file: TokenFile) -> str | None:
    table = splitext(file)[0] + ".csv.gz"
    return table if store.has_side_file(table) else None


def _by_delimiters(file: TokenFile, delimiters: Delimiters) -> Iterator[Ends]:
    for start in range(0, file.num_tokens, _BLOCK_TOKENS):
        count = min(_BLOCK_TOKENS + 1, file.num_tokens - start)
        yield start + delimiters.ends_in(file.read(start, count))


def _by_lengths(store: CachedStore, file: TokenFile, index_path: str) -> Iterator[Ends]:
    with open_candidate(store, index_path) as candidate:
        if not (index := megatron.parse_index(candidate)):
            raise damage_error(index_path, file.num_tokens)
        bounds = np.cumsum(np.concatenate([[0], *megatron.lengths(candidate, index)]))
        if not is_one_sequence_each(candidate, index, file):
            data = candidate.read(index.documents_byte, 8 * ((index.num_documents or 0) + 1))
            firsts = np.frombuffer(data, "<u8")
            if firsts.max() >= len(bounds):
                raise damage_error(index_path, file.num_tokens)
            bounds = bounds[firsts]
    yield bounds


def _by_table(store: CachedStore, file: TokenFile, path: str) -> Iterator[Ends]:
    """OLMo's table has a line `start,end,...` for each document."""
    with open_candidate(store, path) as table:
        compressed = io.BytesIO(table.read(0, table.file.size_bytes))
    try:
        with gzip.open(
            compressed, "rt", encoding="utf-8-sig", errors="replace", newline=""
        ) as text:
            lines = filter(None, csv.reader(text))
            while block := list(itertools.islice(lines, _BLOCK_LINES)):
                yield np.array([(int(line[0]), int(line[1])) for line in block], np.int64).ravel()
    except (OSError, EOFError, zlib.error, csv.Error, ValueError, IndexError, OverflowError) as e:
        raise TokenFileError(
            f"{path} must be a table with the start and end of each document of {file.path}, "
            f"but cannot be read as one ({e}). Copy it again, or move it away."
        ) from None
