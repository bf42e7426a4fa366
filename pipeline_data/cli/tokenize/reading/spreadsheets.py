"""CSV and TSV with a header, as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator

from ....adapters.text import BadRecordError, read_lines
from ....errors import TextFileError
from .chunks import Entry, InputFile

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\ud800"  # for one column, in which a comma is text; no valid text has this
_MOST_TITLE_LINES = 20


def read_csv(
    file: InputFile, keys: Collection[str], telling_keys: Collection[str], max_line_bytes: int
) -> Iterator[tuple[Entry, int]]:
    """Each row with its size. `keys` are all names with a meaning, and some tell the header."""
    csv.field_size_limit(max_line_bytes)
    lines = _lines(file, max_line_bytes)
    start = list(itertools.islice(lines, _MOST_TITLE_LINES))
    num_titles, delimiter = _find_header(start, telling_keys)
    # In a file that is typed as "id, text", the space belongs to the delimiter.
    names = "".join(start[num_titles : num_titles + 1]).split(delimiter)[1:]
    has_spaces = bool(names) and all(re.fullmatch(r" \S(.*\S)?[\r\n]*", name) for name in names)
    lines = itertools.chain(start[num_titles:], lines)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=has_spaces, strict=True)
    number, first_line = 0, num_titles + 1
    try:
        header = _names(next(rows, []), keys)
        if twice := [name for name in keys if header.count(name) > 1]:
            raise TextFileError(f"{file.path} has two columns named {twice[0]!r}. Rename one.")
        first_line = num_titles + rows.line_num + 1
        for cells in rows:
            number += 1
            if not any(map(str.strip, cells)) or (header[1:] and _names(cells, keys) == header):
                pass  # an empty row, or the header of a file that was appended
            elif any(header[len(cells) :]) or any(cells[len(header) :]):
                error = BadRecordError(
                    f"{file.path}, line {first_line}: the row has {len(cells)} cells, but the "
                    f"header has {len(header)}. Put a cell that holds {delimiter!r} or a line "
                    "break in double quotes, and check that the file is whole."
                )
                yield (number, error), 1
            elif delimiter == "\t" and _are_several_rows(cells):
                raise TextFileError(
                    f"{file.path}, line {first_line}: a cell begins with a double quote, and would "
                    "take in the rows after it. Put such a cell in double quotes and write its own "
                    "twice, or save the file as JSON Lines."
                )
            else:
                yield (number, dict(zip(header, cells, strict=False))), sum(map(len, cells))
            first_line = num_titles + rows.line_num + 1
    except csv.Error as error:
        raise TextFileError(
            f"{file.path}, line {first_line}: the row's quotes do not match ({error}). Put a cell "
            "that holds a double quote in double quotes, and write its own twice. Check that the "
            "file is whole."
        ) from None


def _are_several_rows(cells: list[str]) -> bool:
    """Whether each of its lines is a whole row, as in a TSV whose quotes are only text."""
    if len(cells) < 2 or not any("\n" in cell for cell in cells):
        return False
    lines = "\t".join(cells).split("\n")
    return all(line.count("\t") == len(cells) - 1 and line[:1] != "\t" for line in lines)


def _lines(file: InputFile, max_line_bytes: int) -> Iterator[str]:
    for _, _, line in read_lines(file.path, max_line_bytes=max_line_bytes, open_raw=file.open_raw):
        yield from filter(None, re.split("(?<=\r)", line)) if "\r" in line else [line]


def _find_header(lines: list[str], keys: Collection[str]) -> tuple[int, str]:
    """How many lines come before the header, and its delimiter.

    The header is the first line with a known name. Only lines of one cell, such as a title, may
    come before it.
    """
    fallback = None
    for number, line in enumerate(lines):
        rows = {each: next(csv.reader([line], delimiter=each), []) for each in _DELIMITERS}
        delimiter = max(rows, key=lambda each: (_is_header(rows[each], keys), len(rows[each])))
        found = number, delimiter if rows[delimiter][1:] else _NO_DELIMITER
        if _is_header(rows[delimiter], keys):
            return found
        if line.strip(_DELIMITERS + ' "\r\n'):
            fallback = fallback or found
        if sum(map(bool, map(str.strip, rows[delimiter]))) > 1 and not line.startswith("#"):
            return found
    return fallback or (0, ",")


def _is_header(cells: list[str], keys: Collection[str]) -> bool:
    return any(name in keys for name in _names(cells, keys))


def _names(cells: list[str], keys: Collection[str]) -> list[str]:
    """A known name may be typed with capitals, and with spaces around it."""
    names = [cell.strip() for cell in cells]
    return [name.lower() if name not in keys and name.lower() in keys else name for name in names]
