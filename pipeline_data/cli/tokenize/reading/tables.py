"""The rows of Parquet and Arrow files."""

import contextlib
import dataclasses
import io
import itertools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from ...._extras import import_extra
from ....adapters.text import DamagedRecordError
from ....errors import TextFileError
from ....formats import signatures
from ....storage.urls import is_url
from ..converter import Record
from .chunks import Chunk, Entry, InputFile, Stretch

Wants = Callable[[str, bool], bool]  # of a column's name, and whether it holds lists

_BATCH_ROWS = 256
# Arrow has two layouts. `datasets` writes streams, whose messages begin with four bytes of ones.
_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"
_END_OF_STREAM = _ARROW_STREAM + bytes(4)


def format_by_content(file: InputFile) -> str | None:
    head = _head(file)
    if signatures.PARQUET.matches(head):
        return "parquet"
    return "arrow" if head.startswith((_ARROW_FILE, _ARROW_STREAM)) else None


def column_names(file: InputFile, file_format: str) -> list[str]:
    with _opened(file, file_format) as table:
        return list(table.schema_arrow.names if file_format == "parquet" else table.schema.names)


def table_chunks(stretch: Stretch, file_format: str, wants: Wants) -> Iterator[Chunk]:
    """Parquet is entered at the stretch. For Arrow, the stretch is whole."""
    path = stretch.file.path
    with _opened(stretch.file, file_format) as table:
        if file_format == "parquet":
            own = stretch.share_of(table.metadata.num_rows)
            first, batches = _parquet_batches(table, own, _wanted(table.schema_arrow, wants))
        else:
            own, first = range(1, 2**63), 1
            batches = _arrow_batches(table, _wanted(table.schema, wants))
        for batch in batches:
            numbers = range(max(first, own.start), min(first + len(batch), own.stop))
            if numbers:
                # Unlike a pickle, this has only the rows of a slice.
                rows = _Rows(path, first, _serialized(batch))
                yield Chunk(path, "row", numbers, len(rows.data), rows)
            if (first := first + len(batch)) >= own.stop:
                return


@dataclasses.dataclass
class _Rows:
    path: str
    first_number: int
    data: bytes

    def __iter__(self) -> Iterator[Entry]:
        batch = _arrow(self.path).ipc.open_stream(self.data).read_next_batch()
        try:
            records = _records(batch)
        except ValueError:
            records = None  # each row is converted alone, to find those at fault
        for index, number in enumerate(range(self.first_number, self.first_number + len(batch))):
            try:
                yield number, records[index] if records else _records(batch.slice(index, 1))[0]
            except ValueError as error:
                is_text = isinstance(error, UnicodeDecodeError)
                problem = "a string is not UTF-8" if is_text else f"a value is broken ({error})"
                problem += ". Mend or remove the row."
                yield number, DamagedRecordError(f"{self.path}, row {number}: {problem}")


def _records(batch: Any) -> list[Record]:
    records: list[Record] = batch.to_pylist()
    for field in batch.schema:
        if (restore := _restorer(field.type)) is not _same:
            for record in records:
                record[field.name] = restore(record[field.name])
    return records


def _restorer(kind: Any) -> Callable[[Any], Any]:
    """A function that turns a value of this type back into what its writer had.

    A struct has the keys of all records, with null where one lacked it. JSON is held as a string.
    """
    types = _arrow("").types
    restore: Callable[[Any], Any]
    if getattr(kind, "extension_name", None) == "arrow.json":
        restore = json.loads
    elif types.is_struct(kind):
        inner = {field.name: _restorer(field.type) for field in kind}
        restore = lambda v: {k: inner[k](x) for k, x in v.items() if x is not None}  # noqa: E731
    elif types.is_map(kind):
        item = _restorer(kind.item_type)
        restore = lambda pairs: {key: item(value) for key, value in pairs}  # noqa: E731
    elif _is_list(kind) and (each := _restorer(kind.value_type)) is not _same:
        restore = lambda values: list(map(each, values))  # noqa: E731
    else:
        return _same
    return lambda value: None if value is None else restore(value)


def _same(value: Any) -> Any:
    return value


def _is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field")


def _wanted(schema: Any, wants: Wants) -> list[str]:
    return [field.name for field in schema if wants(field.name, _is_list(field.type))]


def _serialized(batch: Any) -> bytes:
    sink = io.BytesIO()
    with _arrow("").ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _parquet_batches(table: Any, own: range, columns: list[str]) -> tuple[int, Iterator[Any]]:
    """The batches from the row group in which `own` begins, and the number of their first row."""
    sizes = [table.metadata.row_group(n).num_rows for n in range(table.num_row_groups)]
    num_before = sum(end < own.start for end in itertools.accumulate(sizes))
    groups = list(range(num_before, len(sizes)))
    batches = table.iter_batches(_BATCH_ROWS, groups, columns, use_threads=False) if groups else []
    return 1 + sum(sizes[:num_before]), iter(batches)


def _arrow_batches(table: Any, columns: list[str]) -> Iterator[Any]:
    is_stream = not hasattr(table, "get_batch")
    for whole in table if is_stream else map(table.get_batch, range(table.num_record_batches)):
        batch = whole.select(columns)
        batch.validate(full=True)  # or damaged offsets would be followed out of the buffer
        for first in range(0, len(batch), _BATCH_ROWS):
            yield batch.slice(first, _BATCH_ROWS)


@contextlib.contextmanager
def _opened(file: InputFile, file_format: str) -> Iterator[Any]:
    path, arrow, head = file.path, _arrow(file.path), _head(file)
    if signatures.LFS.matches(head):
        raise TextFileError(f"{path} is a Git LFS pointer. Fetch its content with `git lfs pull`.")
    try:
        remote = is_url(path)
        with io.BufferedReader(file.open_raw()) if remote else arrow.OSFile(os.fsencode(path)) as f:
            if file_format == "parquet":
                parquet = import_extra("pyarrow.parquet", f"Reading {path}")
                # With a buffer, a row group is read page by page.
                yield parquet.ParquetFile(
                    f, buffer_size=2**23 if remote else 2**20, pre_buffer=False
                )
            elif head.startswith(_ARROW_FILE):
                yield arrow.ipc.open_file(f)
            else:
                # The library takes a stream that is cut between two batches for a whole one.
                f.seek(max(0, file.size_bytes - len(_END_OF_STREAM)))
                if f.read() != _END_OF_STREAM:
                    raise EOFError("its end is missing")
                f.seek(0)
                yield arrow.ipc.open_stream(f)
    except (arrow.ArrowException, OSError, EOFError, UnicodeDecodeError) as error:
        raise TextFileError(
            f"{path} cannot be read as {file_format.title()} ({error}). Copy it again."
        ) from None


def _arrow(path: str) -> Any:
    return import_extra("pyarrow", f"Reading {path}")


def _head(file: InputFile) -> bytes:
    with file.open_raw() as raw:
        return raw.read(64) or b""
