"""The documents in the inputs of `tokenize`: text files, JSON Lines and Parquet."""

import contextlib
import glob
import itertools
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .. import _checks
from ..adapters.jsonl import read_records, refuse_repeats
from ..adapters.text import line_error, read_lines
from ..errors import TextFileError
from ..formats import signatures
from ..storage.local import unreadable
from ..storage.paths import LOCAL, absolute, sort_key
from ..storage.search import Search
from ..storage.store import Kind
from .console import counted, import_extra, note

# UTF-8, and whether it ends its document: a long text file comes in several parts.
Part = tuple[bytes, bool]

_PART_CHARACTERS = 2**20
_PARQUET_BATCH_ROWS = 256
_JSONL_NAME = re.compile(r"\.(jsonl?|ndjson|jsonlines)(\.(gz|zst|zstd))?$", re.IGNORECASE)
_LITTER = re.compile(r"thumbs\.db|desktop\.ini|.*\.pyc", re.IGNORECASE)
_COMPANION = re.compile(
    r"(readme|license|_success|dataset_infos?|dataset_dict|state)(\.(md|txt|json))?", re.IGNORECASE
)


def find_inputs(names: Sequence[str], out: Path) -> list[str]:
    """The files in the order given. What a folder or a glob holds is sorted."""
    search = Search(LOCAL)
    return refuse_repeats([file for name in names for file in _inputs_under(search, name, out)])


def _inputs_under(search: Search, name: str, out: Path) -> list[str]:
    pattern = absolute(name)
    found = search.files(pattern)
    if found.get(pattern) is Kind.FILE:
        return [pattern]
    if not LOCAL.kind(pattern) and not glob.has_magic(name):
        raise unreadable(pattern, FileNotFoundError())
    own_folder = os.path.join(out.resolve(), "")
    files = {
        path
        for path in found
        if not _LITTER.fullmatch(os.path.basename(path))
        and not os.path.realpath(path).startswith(own_folder)
    }
    companions = {path for path in files if _COMPANION.fullmatch(os.path.basename(path))}
    if companions and any(map(_format_by_name, files - companions)):
        note(f"Passing over {counted(len(companions), 'companion')}, such as {min(companions)}.")
        files -= companions
    if not files:
        raise TextFileError(f"{name} holds no file to tokenize. Check the path.")
    for path in files:
        if found[path] is not Kind.FILE:
            raise TextFileError(f"{path} is no regular file, or a broken link. Move it away.")
    return sorted(files, key=sort_key)


def read_parts(
    files: Sequence[str], text_key: str, file_format: str | None, advance: Callable[[int], object]
) -> Iterator[Part]:
    """All documents that are not empty. `advance` is told of the files' bytes, roughly."""
    for path in files:
        bytes_left = os.path.getsize(path)
        for part in _READERS[file_format or _format_of(path, text_key)](path, text_key):
            if bytes_left > len(part[0]):
                bytes_left -= len(part[0])
                advance(len(part[0]))
            yield part
        advance(bytes_left)


def _format_by_name(path: str) -> str | None:
    if path.lower().endswith(".parquet"):
        return "parquet"
    return "jsonl" if _JSONL_NAME.search(path) else None


def _format_of(path: str, text_key: str) -> str:
    """Also look at the content, so that records under another name are not taken for text."""
    if named := _format_by_name(path):
        return named
    with open(path, "rb") as file:
        if signatures.PARQUET.matches(file.read(8)):
            return "parquet"
    lines = (text for _, _, text in read_lines(path) if text.strip())
    first = _as_record(next(lines, ""))
    return "jsonl" if first and (text_key in first or _as_record(next(lines, ""))) else "text"


def _as_record(line: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        if line.lstrip().startswith("{"):
            return json.loads(line.partition("\r")[0])
    return None


def _text_parts(path: str, _: str) -> Iterator[Part]:
    lines: list[str] = []
    size = 0
    for number, _offset, line in read_lines(path):
        if "\0" in line:
            raise line_error(
                path,
                number,
                "it holds a zero byte, so the file is binary, or UTF-16 without a byte-order "
                "mark. Save it as UTF-8, or leave it out.",
            )
        if number == 1 and not line.endswith("\n"):  # the whole file is one line: old Mac endings?
            line = line.replace("\r", "\n")
        if size >= _PART_CHARACTERS:
            yield "".join(lines).encode(), False
            lines, size = [], 0
        lines.append(line)
        size += len(line)
    if lines and (size or number > 1):
        yield "".join(lines).encode(), True


def _jsonl_parts(path: str, text_key: str) -> Iterator[Part]:
    for number, record in read_records(path):
        text = record.get(text_key)
        if text_key not in record:
            raise line_error(path, number, f"the record has no key {_lacking(text_key, record)}")
        if not isinstance(text, str):
            raise line_error(path, number, _not_text(text_key, json.dumps(text)))
        try:
            if text:
                yield text.encode(), True
        except UnicodeEncodeError as error:
            raise line_error(
                path,
                number,
                f"the text holds {text[error.start]!a}, half of a surrogate pair, which is no "
                "character. Mend or remove the line.",
            ) from None


def _parquet_parts(path: str, text_key: str) -> Iterator[Part]:
    for row, text in enumerate(itertools.chain.from_iterable(_column(path, text_key)), 1):
        if not isinstance(text, str):
            shown = "null" if text is None else repr(text)
            raise TextFileError(f"{path}, row {row}: {_not_text(text_key, shown)}")
        if text:
            yield text.encode(), True


def _column(path: str, name: str) -> Iterator[Iterable[Any]]:
    arrow, parquet = (import_extra(m, f"Reading {path}") for m in ("pyarrow", "pyarrow.parquet"))
    try:
        # With a buffer, a row group is read page by page.
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            if name not in (names := file.schema_arrow.names):
                raise TextFileError(f"{path} has no column {_lacking(name, names)}")
            for batch in file.iter_batches(_PARQUET_BATCH_ROWS, columns=[name], use_threads=False):
                yield batch.column(0).to_pylist()
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise TextFileError(f"{path} cannot be read as Parquet ({error}). Copy it again.") from None


def _lacking(key: str, keys: Collection[str]) -> str:
    has = ", ".join(map(repr, keys)) or "none"
    return f"{key!r}. It has {has}. Name the text's with --text-key.{_checks.nearest(key, keys)}"


def _not_text(key: str, shown: str) -> str:
    return f"{key!r} is {shown:.60}, not a string. Mend or remove it, or give another --text-key."


_READERS = {"text": _text_parts, "jsonl": _jsonl_parts, "parquet": _parquet_parts}
