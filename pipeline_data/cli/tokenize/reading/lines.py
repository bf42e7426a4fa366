"""JSON Lines and text files, read in blocks of whole lines."""

import dataclasses
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ....adapters.jsonl import parse_record
from ....adapters.text import BadRecordError, DamagedRecordError, decode_line, open_text, read_lines
from ....errors import TextFileError
from ....storage.store import FileStream
from ....storage.urls import is_url
from .chunks import Chunk, Entry, InputFile, Stretch

_BLOCK_BYTES = 2**20
_MARK_AND_ENDING_BYTES = 6  # they do not count towards a line's limit


class _Block(NamedTuple):
    numbers: range
    data: bytes | BadRecordError  # in UTF-8
    offset: int | None = None  # if the file has just these bytes there


def can_be_sought(file: InputFile) -> bool:
    """Whether a line can be found from any byte, which needs UTF-8 that is not compressed."""
    with open_text(file.path, file.open_raw) as (stream, encoding):
        return encoding == "utf-8" and _is_plain(stream)


def count_line_feeds(file: InputFile, start: int, stop: int) -> int:
    with open_text(file.path, file.open_raw) as (stream, _):
        stream.seek(start)
        sizes = (min(_BLOCK_BYTES, stop - at) for at in range(start, stop, _BLOCK_BYTES))
        return sum(_line_feeds(stream.read(size)) for size in sizes)


def json_chunks(stretch: Stretch, chunk_bytes: int, max_line_bytes: int) -> Iterator[Chunk]:
    """The lines that begin in the stretch, which is whole unless the file `can_be_sought`."""
    path = stretch.file.path
    for numbers, data, offset in _blocks(stretch, chunk_bytes, max_line_bytes):
        if isinstance(data, BadRecordError):
            yield Chunk(path, "line", numbers, 1, [(numbers.start, data)])
        else:
            # A worker reads a local file again in less time than it takes to send it the bytes.
            where = data if offset is None or is_url(path) else (offset, len(data))
            lines = _JsonLines(path, numbers.start, where, max_line_bytes)
            yield Chunk(path, "line", numbers, len(data), lines)


def text_blocks(file: InputFile, max_line_bytes: int) -> Iterator[bytes]:
    """The text in UTF-8, with line feeds and without byte-order marks."""
    whole = Stretch(file, 0, file.size_bytes)
    for numbers, data, _ in _blocks(whole, _BLOCK_BYTES, max_line_bytes):
        if isinstance(data, BadRecordError):
            raise data
        if b"\0" in data or len(data) > max_line_bytes or not _is_utf8(data):
            _find_fault(file.path, numbers, data, max_line_bytes)
        if numbers.start == 1 and b"\n" not in data:  # the file is one line: old Mac endings?
            data = data.replace(b"\r", b"\n")
        mark = "\ufeff".encode()
        yield data.removeprefix(mark).replace(b"\n" + mark, b"\n").replace(b"\r\n", b"\n")


@dataclasses.dataclass
class _JsonLines:
    path: str
    first_number: int
    where: bytes | tuple[int, int]  # the lines, or their offset and size
    max_line_bytes: int

    def __iter__(self) -> Iterator[Entry]:
        path, limit = self.path, self.max_line_bytes
        for number, line in enumerate(io.BytesIO(self._read()), self.first_number):
            try:
                if text := decode_line(path, number, line, limit).strip():
                    yield number, parse_record(path, number, text, limit)
            except BadRecordError as error:
                yield number, error

    def _read(self) -> bytes:
        if isinstance(self.where, bytes):
            return self.where
        offset, size = self.where
        with open(self.path, "rb") as file:
            file.seek(offset)
            if len(data := file.read(size)) == size:
                return data
        raise TextFileError(f"{self.path} has changed while it was read. Run the command again.")


def _blocks(stretch: Stretch, block_bytes: int, max_line_bytes: int) -> Iterator[_Block]:
    """Of a line that is too long, a block has only enough to show that."""
    file, number = stretch.file, 1
    with open_text(file.path, file.open_raw, lambda: f"line {number}") as (stream, encoding):
        if encoding != "utf-8":
            yield from _recoded_lines(file, max_line_bytes)
            return
        if stretch.start:
            stream.seek(stretch.start - 1)
            number += stretch.count_line_feeds() + (stream.peek(1)[:1] != b"\n")
            _skip_line(stream)
        stop = 2**63 if stretch.stop == file.size_bytes else stretch.stop
        while (offset := stream.tell()) < stop:
            if not (data := stream.read(min(block_bytes, stop - offset))):
                return
            if not data.endswith(b"\n"):
                data += stream.readline(max_line_bytes + _MARK_AND_ENDING_BYTES)
            if is_open := not data.endswith(b"\n"):
                _skip_line(stream)
            numbers = range(number, number + _line_feeds(data) + is_open)
            yield _Block(numbers, data, offset if _is_plain(stream) else None)
            number = numbers.stop


def _recoded_lines(file: InputFile, max_line_bytes: int) -> Iterator[_Block]:
    faults: list[BadRecordError] = []
    lines = read_lines(
        file.path, max_line_bytes=max_line_bytes, on_bad=faults.append, open_raw=file.open_raw
    )
    number = 0
    while (line := next(lines, None)) or faults:
        found: list[bytes | BadRecordError] = [*faults, line[2].encode()] if line else [*faults]
        for data in found:
            number += 1
            yield _Block(range(number, number + 1), data)
        faults.clear()


def _find_fault(path: str, numbers: range, data: bytes, max_line_bytes: int) -> None:
    for number, line in zip(numbers, io.BytesIO(data), strict=False):
        if "\0" in decode_line(path, number, line, max_line_bytes):
            raise DamagedRecordError(
                f"{path}, line {number}: it holds a zero byte, so the file is binary, or UTF-16 "
                "without a byte-order mark. Save it as UTF-8, or leave it out."
            )


def _is_plain(stream: Any) -> bool:
    return isinstance(getattr(stream, "raw", None), io.FileIO | FileStream)


def _skip_line(stream: Any) -> None:
    while (data := stream.readline(_BLOCK_BYTES)) and not data.endswith(b"\n"):
        pass


def _line_feeds(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
