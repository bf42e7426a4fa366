"""Where documents came from, by the side file of `tokenize` or by dolma's table."""

import contextlib
import csv
import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Collection, Iterator
from posixpath import splitext
from typing import Any, NamedTuple, TextIO

import numpy as np

from ..errors import TokenFileError
from ..formats.manifest import ORIGINS_ENDING
from ..storage.waiting import in_parallel
from .documents import Documents

_SIGNS_OF_DAMAGE = (OSError, EOFError, zlib.error, csv.Error, ValueError, LookupError, TypeError)


class Origin(NamedTuple):
    """A document's input file, the number of its record there, and that record's id or None."""

    file: str
    record: int
    id: Any


def origins_of(documents: Documents, numbers: Collection[int]) -> dict[int, Origin]:
    """Of those that have one. Each side file is read once."""
    wanted = np.unique(np.fromiter(numbers, np.int64))
    places = documents.places_of(wanted)

    def in_file(place: int) -> dict[int, Origin]:
        own = wanted[places == place]
        starts = documents.bounds_of(own)[:, 0] - documents.file_starts[place]
        return _read(documents, place, set(own.tolist()), set(starts.tolist()), None)

    found = in_parallel(in_file, np.unique(places).tolist())
    return {number: origin for own in found for number, origin in own.items()}


def with_ids(documents: Documents, place: int, ids: Collection[str]) -> dict[int, Origin] | None:
    """Those of one file whose id is among `ids`, as text. None if the file has no origins."""
    return _read(documents, place, (), (), ids) if _side_file(documents, place) else None


def _read(
    documents: Documents,
    place: int,
    numbers: Collection[int],
    starts: Collection[int],
    ids: Collection[str] | None,
) -> dict[int, Origin]:
    """A line of `tokenize` is known by its number, and one of dolma by its first token."""
    if not (path := _side_file(documents, place)):
        return {}

    def has_id(origin: Origin) -> bool:
        return ids is None or (origin.id is not None and str(origin.id) in ids)

    with _opened(documents, place, path) as lines:
        if path.endswith(ORIGINS_ENDING):
            return _by_lines(
                lines, documents.numbers_in(place), numbers if ids is None else None, has_id
            )
        rows = (row for row in csv.reader(lines) if row[4:] and int(row[0]) < int(row[1]))
        rows = (row for row in rows if ids is not None or int(row[0]) in starts)
        origins = ((int(row[0]), Origin(row[3], int(row[4]), row[2])) for row in rows)
        by_start = {start: origin for start, origin in origins if has_id(origin)}
    if not by_start:
        return {}
    offsets = np.array(list(by_start))
    files = np.full_like(offsets, documents.spans[place].file_index)
    _, found, _, _ = documents.around(files, offsets, np.ones_like(offsets))
    return dict(zip(found.tolist(), by_start.values(), strict=True))


def _by_lines(
    lines: TextIO, own: range, numbers: Collection[int] | None, has_id: Callable[[Origin], bool]
) -> dict[int, Origin]:
    found = {}
    for number, line in zip(own, lines, strict=True):  # other origins would mislead
        if numbers is None or number in numbers:
            fields = json.loads(line)
            if has_id(origin := Origin(fields["file"], fields["record"], fields.get("id"))):
                found[number] = origin
    return found


def _side_file(documents: Documents, place: int) -> str | None:
    file = documents.spans[place].file
    store, ending = file.array.store, ORIGINS_ENDING if file.format == "megatron" else ".csv.gz"
    names = dict.fromkeys([os.fspath(file), store.real_path(os.fspath(file))])
    paths = (splitext(name)[0] + ending for name in names)
    return next((path for path in paths if store.probe(path, False).kind), None)


@contextlib.contextmanager
def _opened(documents: Documents, place: int, path: str) -> Iterator[TextIO]:
    file = documents.spans[place].file
    try:
        with (
            io.BufferedReader(file.array.store.stream(path)) as compressed,
            gzip.open(compressed, "rt", encoding="utf-8-sig", errors="replace", newline="") as text,
        ):
            yield text
    except TokenFileError:
        raise
    except _SIGNS_OF_DAMAGE as error:
        raise TokenFileError(
            f"{path} must have a line for each document of {file.path}, but is damaged or belongs "
            f"to other tokens ({type(error).__name__}). Copy it again, or move it away."
        ) from None
