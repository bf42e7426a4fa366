"""Reads inputs of any format as chunks."""

import argparse
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from ....adapters.text import MAX_LINE_BYTES, BadRecordError
from ....errors import TextFileError
from ..converter import Converter, Record, RecordError
from ..kinds import FIRST_RECORD_KEYS, KEYS, TELLING_KEYS, kinds_of
from ..text import TextConverter
from . import lines, tables
from .chunks import Chunk, InputFile, Stretch, chunks_of
from .formats import format_by_name, format_of
from .json_arrays import read_json
from .spreadsheets import read_csv

_RECORDS_TO_TELL_THE_KIND = 100
_FIRST_LOOK_BYTES = 2**12
_TABLES = ("parquet", "arrow")


class Reader:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._format = {"tsv": "csv"}.get(arguments.format, arguments.format)
        self._reads_csv: bool = arguments.reads_csv
        self._max_line_bytes: int = arguments.max_line_bytes or MAX_LINE_BYTES
        self._may_skip: bool = arguments.skip_bad_records
        self._id_key: str = arguments.id_key or "id"
        given = [arguments.text_key, *arguments.prompt_key, arguments.completion_key]
        self._telling_keys = {*TELLING_KEYS, *filter(None, given)}
        self._keys = {*KEYS, *self._telling_keys, self._id_key}

    def first_record(self, files: Sequence[InputFile]) -> Record | None:
        """The first that is of a known kind, or else the very first. A text file has none."""
        for file in (file for file in files if file.size_bytes):
            file_format, whole = self._format_of(file), Stretch(file, 0, file.size_bytes)
            if file_format == "text":
                break
            names = tables.column_names(file, file_format) if file_format in _TABLES else []
            chunks = self._records(
                whole, file_format, lambda name, _: name in FIRST_RECORD_KEYS, _FIRST_LOOK_BYTES
            )
            entries = (entry for chunk in chunks for _, entry in chunk.entries)
            records = (dict.fromkeys(names) | e for e in entries if isinstance(e, dict))
            first = None
            for record in itertools.islice(records, _RECORDS_TO_TELL_THE_KIND):
                if kinds_of(record):
                    return record
                first = first or record
            if first:
                return first
        return None

    def chunks(self, stretch: Stretch, converter: Converter) -> Iterator[Chunk]:
        file = stretch.file
        if not file.size_bytes:
            return iter(())
        file_format = self._format_of(file)
        if file_format == "text":
            return iter(()) if stretch.start else self._text(file, converter)
        if file_format in _TABLES:
            try:
                converter.check_keys(tables.column_names(file, file_format))
            except RecordError as error:
                raise TextFileError(f"{file.path}: {error}") from None

        def wants(name: str, is_list: bool) -> bool:
            return name == self._id_key or converter.wants(name, is_list)

        def read(own: Stretch) -> Iterator[Chunk]:
            return self._records(own, file_format, wants, converter.chunk_bytes)

        can_be_entered = (
            file_format == "jsonl" and not stretch.is_whole and lines.can_be_sought(file)
        )
        if stretch.is_whole or file_format == "parquet" or can_be_entered:
            return read(stretch)
        # Where a record lies in such a file is not known, so its records are counted and shared.
        whole = Stretch(file, 0, file.size_bytes)
        count = max((chunk.numbers.stop - 1 for chunk in read(whole)), default=0)
        return _within(read(whole), stretch.share_of(count))

    def _format_of(self, file: InputFile) -> str:
        named = format_by_name(file.path)
        named = None if named == "csv" and not self._reads_csv else named
        return format_of(file, self._format or named, self._telling_keys)

    def _records(
        self, stretch: Stretch, file_format: str, wants: tables.Wants, chunk_bytes: int
    ) -> Iterator[Chunk]:
        file = stretch.file
        if file_format in _TABLES:
            return tables.table_chunks(stretch, file_format, wants)
        if file_format == "jsonl":
            return lines.json_chunks(stretch, chunk_bytes, self._max_line_bytes)
        if file_format == "csv":
            rows = read_csv(file, self._keys, self._telling_keys, self._max_line_bytes)
            return chunks_of(file.path, "row", rows, chunk_bytes)
        return chunks_of(file.path, "record", read_json(file, self._max_line_bytes), chunk_bytes)

    def _text(self, file: InputFile, converter: Converter) -> Iterator[Chunk]:
        """The file is the one record."""
        if not isinstance(converter, TextConverter):
            raise TextFileError(
                f"{file.path} is plain text, but the input is read as {converter.kind}. Leave it "
                "out, or tokenize it into another --out."
            )
        try:
            if self._may_skip:  # a fault must be found before the first part is handed on
                deque(lines.text_blocks(file, self._max_line_bytes), maxlen=0)
            for part in converter.split(lines.text_blocks(file, self._max_line_bytes)):
                yield Chunk(file.path, "record", range(1, 2), len(part.data), [(1, part)])
        except BadRecordError as error:
            yield Chunk(file.path, "record", range(1, 2), 1, [(1, error)])


def _within(chunks: Iterable[Chunk], own: range) -> Iterator[Chunk]:
    for chunk in itertools.takewhile(lambda chunk: chunk.numbers.start < own.stop, chunks):
        numbers = range(max(chunk.numbers.start, own.start), min(chunk.numbers.stop, own.stop))
        if numbers:
            yield chunk._replace(numbers=numbers)
