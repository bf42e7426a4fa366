"""The texts or ids that `find` is to look for, from the command line or from a file."""

from collections.abc import Iterator

from ...adapters.text import MAX_LINE_BYTES, read_lines
from ...errors import TextFileError
from ...storage.paths import absolute, store_of
from ..console import CommandError
from ..tokenize.reading.chunks import Entry, InputFile, Stretch
from ..tokenize.reading.formats import format_by_name
from ..tokenize.reading.json_arrays import read_json
from ..tokenize.reading.spreadsheets import read_csv
from ..tokenize.reading.tables import table_chunks


def read_queries(one: str | None, path: str | None, key: str) -> list[str]:
    """Each once. There are none only if both are None."""
    if path is None:
        if one is not None and not one.strip():
            raise CommandError("There is nothing to look for: the argument is empty.")
        return [] if one is None else [one]
    store = store_of(path := absolute(path, error=TextFileError))
    with store.open(path) as opened:
        file = InputFile(path, opened.size_bytes, store)
    if file_format := format_by_name(path):
        values = _values(file, file_format, key)
    else:
        lines = read_lines(path, open_raw=file.open_raw)
        values = (value for _, _, line in lines for value in line.split("\r"))
    if not (queries := [*dict.fromkeys(filter(None, map(str.strip, values)))]):
        raise CommandError(f"There is nothing to look for: {path} is empty.")
    return queries


def _values(file: InputFile, file_format: str, key: str) -> Iterator[str]:
    for number, record in _entries(file, file_format, key):
        if isinstance(record, Exception):
            raise record
        assert isinstance(record, dict)
        if not isinstance(record.get(key), str | int):
            raise CommandError(
                f"{file.path}, record {number}: it has no text under {key!r}. Its keys are "
                f"{', '.join(map(repr, record)):.300}. Name one with --key."
            )
        yield str(record[key])


def _entries(file: InputFile, file_format: str, key: str) -> Iterator[Entry]:
    if file_format == "csv":
        return (entry for entry, _ in read_csv(file, [key], [key], MAX_LINE_BYTES))
    if file_format == "jsonl":
        return (entry for entry, _ in read_json(file, MAX_LINE_BYTES))
    chunks = table_chunks(Stretch(file, 0, file.size_bytes), file_format, lambda *_: True)
    return (entry for chunk in chunks for entry in chunk.entries)
