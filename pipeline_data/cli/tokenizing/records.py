"""Reads the inputs of `tokenize`: text files, JSON Lines, Parquet and Arrow."""

import contextlib
import itertools
import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence

from ...adapters.jsonl import parse_record, read_records
from ...adapters.text import BadRecordError, OnBadRecord, bad_line, read_lines
from ...errors import TextFileError
from ..console import note
from . import tables
from .converter import Converter, Part, Record, RecordError
from .messages import holds_chat
from .skipped import SkippedRecords

_PART_CHARACTERS = 2**20
_RECORDS_TO_TELL_THE_KIND = 100
_NAMES = {
    "jsonl": re.compile(r"\.(jsonl?|ndjson|jsonlines)(\.(gz|zst|zstd))?$", re.IGNORECASE),
    "parquet": re.compile(r"\.parquet$", re.IGNORECASE),
    "arrow": re.compile(r"\.(arrows?|feather)$", re.IGNORECASE),
}


def format_by_name(path: str) -> str | None:
    return next((name for name, ending in _NAMES.items() if ending.search(path)), None)


def kinds_of(keys: Collection[str]) -> list[str]:
    """What a record with these keys can be read as, the default first."""
    kinds = {"text": "text" in keys, "ids": "input_ids" in keys, "chat": holds_chat(keys)}
    return [kind for kind, fits in kinds.items() if fits]


def _ignore(_: BadRecordError) -> None:
    """For a first look at a file. The reading that follows reports its faults."""


class RecordReader:
    def __init__(self, file_format: str | None, text_key: str | None, max_line_bytes: int) -> None:
        self._format, self._text_key, self._max_line_bytes = file_format, text_key, max_line_bytes

    def first_keys(self, files: Sequence[str]) -> Collection[str]:
        """The keys of the first record that is of a known kind. A text file counts as text."""
        for path in filter(os.path.getsize, files):
            file_format = self._format_of(path)
            if file_format == "text":
                break
            if file_format != "jsonl":
                return tables.column_names(path, file_format)
            records = list(itertools.islice(self._first_keys_of(path), _RECORDS_TO_TELL_THE_KIND))
            if records:
                return next(filter(kinds_of, records), [])
        return []

    def parts(
        self,
        files: Sequence[str],
        converter: Converter,
        skipped: SkippedRecords,
        advance: Callable[[int], object],
    ) -> Iterator[Part]:
        """All documents that are not empty. `advance` is told of the files' bytes, roughly."""
        for path in files:
            size = bytes_left = os.path.getsize(path)
            file_format, skipped_before, part = self._format_of(path), skipped.count, None
            if file_format != "text":
                parts = self._record_parts(path, file_format, converter, skipped.add)
            elif converter.kind == "text" or not size:
                parts = self._text_file_parts(path, skipped)
            else:
                raise TextFileError(
                    f"{path} is plain text, but the input is read as {converter.kind}. Leave it "
                    "out, or tokenize it into another --out."
                )
            for part in parts:
                if bytes_left > len(part.data):
                    bytes_left -= len(part.data)
                    advance(len(part.data))
                yield part
            advance(bytes_left)
            if part is None and skipped.count > skipped_before + 1:
                note(f"Every record of a file was skipped. The last: {skipped.last}")

    def _format_of(self, path: str) -> str:
        """Also look at the content, so that records under another name are not taken for text."""
        if known := self._format or format_by_name(path) or tables.format_by_content(path):
            return known
        lines = read_lines(path, max_line_bytes=self._max_line_bytes, on_bad=_ignore)
        records = (self._as_record(text) for _, _, text in lines if text.strip())
        first = next(records, None)
        is_jsonl = first and (self._text_key in first or kinds_of(first) or next(records, None))
        return "jsonl" if is_jsonl else "text"

    def _as_record(self, line: str) -> Record | None:
        with contextlib.suppress(BadRecordError):
            if line.lstrip().startswith("{"):
                return parse_record("", 0, line.strip().partition("\r")[0], self._max_line_bytes)
        return None

    def _first_keys_of(self, path: str) -> Iterator[list[str]]:
        for _, record in read_records(path, max_line_bytes=self._max_line_bytes, on_bad=_ignore):
            yield list(record)
            if kinds_of(record):
                return

    def _record_parts(
        self, path: str, file_format: str, converter: Converter, on_bad: OnBadRecord
    ) -> Iterator[Part]:
        if file_format == "jsonl":
            unit = "line"
            records = read_records(path, max_line_bytes=self._max_line_bytes, on_bad=on_bad)
        else:
            unit = "row"
            try:
                converter.check_keys(tables.column_names(path, file_format))
            except RecordError as error:
                raise TextFileError(f"{path}: {error}") from None
            records = tables.read_rows(path, file_format, converter.keys, on_bad)
        for number, record in records:
            try:
                if part := converter.part(record):
                    yield part
            except RecordError as error:
                on_bad(BadRecordError(f"{path}, {unit} {number}: {error}"))

    def _text_file_parts(self, path: str, skipped: SkippedRecords) -> Iterator[Part]:
        """The file is the record."""
        try:
            if skipped.may_skip:  # a fault must be found before the first part is handed on
                deque(self._read_text(path), maxlen=0)
        except BadRecordError as error:
            skipped.add(error)
            return
        try:
            yield from self._read_text(path)
        except BadRecordError as error:
            raise TextFileError(
                f"{error} To go on without the file, give --skip-bad-records."
            ) from None

    def _read_text(self, path: str) -> Iterator[Part]:
        lines: list[str] = []
        size = 0
        for number, _offset, line in read_lines(path, max_line_bytes=self._max_line_bytes):
            if "\0" in line:
                raise bad_line(
                    path,
                    number,
                    "it holds a zero byte, so the file is binary, or UTF-16 without a byte-order "
                    "mark. Save it as UTF-8, or leave it out.",
                )
            if number == 1 and not line.endswith("\n"):  # the file is one line: old Mac endings?
                line = line.replace("\r", "\n")
            if size >= _PART_CHARACTERS:
                yield Part("".join(lines).encode(), ends_document=False)
                lines, size = [], 0
            lines.append(line)
            size += len(line)
        if lines and (size or number > 1):
            yield Part("".join(lines).encode())
