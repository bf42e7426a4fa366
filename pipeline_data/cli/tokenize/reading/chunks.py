"""What the readers of all formats take and give."""

import io
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from ....adapters.text import BadRecordError
from ....storage.store import Store
from ..converter import Part, Record

Item = TypeVar("Item")

# A record's number, from 1, with the record or what is wrong with it. A text file has parts.
Entry = tuple[int, Record | Part | BadRecordError]


class InputFile(NamedTuple):
    path: str
    size_bytes: int
    store: Store

    def open_raw(self, _: object = None) -> io.RawIOBase:
        return self.store.stream(self.path)


class Stretch(NamedTuple):
    """The part of a file that one task reads, in bytes. Stretches that adjoin share no record."""

    file: InputFile
    start: int
    stop: int
    count_line_feeds: Callable[[], int] = lambda: 0  # before `start`

    @property
    def is_whole(self) -> bool:
        return (self.start, self.stop) == (0, self.file.size_bytes)

    def share_of(self, count: int) -> range:
        """Which of the file's `count` records are its own, for formats that cannot be sought."""
        size = self.file.size_bytes
        return range(1 + count * self.start // size, 1 + count * self.stop // size)


class Chunk(NamedTuple):
    """Consecutive records of a file. It is sent to a worker, and parsed there if that can be."""

    path: str
    unit: str  # what errors call a record: "line", "row" or "record"
    numbers: range  # entries with other numbers are another task's
    num_bytes: int
    entries: Iterable[Entry]


def grouped(items: Iterable[Item], size: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Lists that end when their sizes reach `limit`. An error comes after the items before it."""
    group: list[Item] = []
    total = 0
    try:
        for item in items:
            group.append(item)
            if (total := total + size(item)) >= limit:
                yield group
                group, total = [], 0
    except Exception:
        if group:
            yield group
        raise
    if group:
        yield group


def chunks_of(
    path: str, unit: str, sized: Iterable[tuple[Entry, int]], chunk_bytes: int
) -> Iterator[Chunk]:
    """For entries that are parsed already, each with its size."""
    for group in grouped(sized, lambda each: each[1], chunk_bytes):
        entries, sizes = zip(*group, strict=True)
        yield Chunk(path, unit, range(entries[0][0], entries[-1][0] + 1), sum(sizes), entries)
