"""The rows of Parquet and Arrow files."""

import contextlib
import os
from collections.abc import Collection, Iterator
from typing import Any

from ...adapters.text import BadRecordError, OnBadRecord
from ...errors import TextFileError
from ...formats import signatures
from ..console import import_extra
from .converter import Record

_BATCH_ROWS = 256
# Arrow has two layouts. `datasets` writes streams, whose messages begin with four bytes of ones.
_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"
_END_OF_STREAM = _ARROW_STREAM + bytes(4)


def format_by_content(path: str) -> str | None:
    head = _head(path)
    if signatures.PARQUET.matches(head):
        return "parquet"
    return "arrow" if head.startswith((_ARROW_FILE, _ARROW_STREAM)) else None


def column_names(path: str, file_format: str) -> list[str]:
    with _opened(path, file_format, ()) as (names, _):
        return names


def read_rows(
    path: str, file_format: str, columns: Collection[str], on_bad: OnBadRecord
) -> Iterator[tuple[int, Record]]:
    """Each row's number, and its values in those of `columns` that the file has."""
    number = 0
    with _opened(path, file_format, columns) as (_, batches):
        for batch in batches:
            try:
                rows = batch.to_pylist()
            except UnicodeDecodeError:
                rows = None  # each row is converted alone, to find those at fault
            for index in range(len(batch)):
                number += 1
                try:
                    yield number, rows[index] if rows else batch.slice(index, 1).to_pylist()[0]
                except UnicodeDecodeError:
                    problem = "a string is not UTF-8. Mend or remove the row."
                    on_bad(BadRecordError(f"{path}, row {number}: {problem}"))


@contextlib.contextmanager
def _opened(
    path: str, file_format: str, columns: Collection[str]
) -> Iterator[tuple[list[str], Iterator[Any]]]:
    """The names of all columns, and small batches of those that are wanted."""
    arrow = import_extra("pyarrow", f"Reading {path}")
    if signatures.LFS.matches(_head(path)):
        raise TextFileError(f"{path} is a Git LFS pointer. Fetch its content with `git lfs pull`.")
    try:
        with arrow.OSFile(os.fsencode(path)) as file:
            if file_format == "parquet":
                parquet = import_extra("pyarrow.parquet", f"Reading {path}")
                # With a buffer, a row group is read page by page.
                table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                names = table.schema_arrow.names
                wanted = [name for name in names if name in columns]
                yield names, table.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False)
            elif _head(path).startswith(_ARROW_FILE):
                table = arrow.ipc.open_file(file)
                batches = map(table.get_batch, range(table.num_record_batches))
                yield table.schema.names, _small_batches(batches, columns)
            else:
                stream = arrow.ipc.open_stream(file)
                # The library takes a stream that is cut between two batches for a whole one.
                if file.read_at(8, max(0, file.size() - 8)) != _END_OF_STREAM:
                    raise EOFError("its end is missing")
                file.seek(0)
                yield stream.schema.names, _small_batches(arrow.ipc.open_stream(file), columns)
    except (arrow.ArrowException, OSError, EOFError, UnicodeDecodeError) as error:
        raise TextFileError(
            f"{path} cannot be read as {file_format.title()} ({error}). Copy it again."
        ) from None


def _small_batches(batches: Iterator[Any], columns: Collection[str]) -> Iterator[Any]:
    for whole in batches:
        batch = whole.select([name for name in whole.schema.names if name in columns])
        batch.validate(full=True)  # or damaged offsets would be followed out of the buffer
        for first in range(0, len(batch), _BATCH_ROWS):
            yield batch.slice(first, _BATCH_ROWS)


def _head(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(64)
