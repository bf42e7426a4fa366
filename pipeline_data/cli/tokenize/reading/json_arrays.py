"""Files that are one JSON array, or indented objects. Only a record at a time is in memory.

`json` parses each record, so the values are those of JSON Lines. `ijson` would not do: its backend
in C turns half of a surrogate pair into "?", and the one in Python keeps the file in memory.
"""

import io
import json
import re
from collections.abc import Iterator
from typing import TextIO

from ....adapters.text import DamagedRecordError, open_text
from ....errors import TextFileError
from ..converter import shown
from .chunks import Entry, InputFile

_BLOCK_CHARACTERS = 2**18
_SPACE = re.compile(r"[\s\ufeff]*")
_decode = json.JSONDecoder().raw_decode


def read_json(file: InputFile, max_record_bytes: int) -> Iterator[tuple[Entry, int]]:
    """Each record with its size."""
    path, number = file.path, 1
    with open_text(path, file.open_raw, lambda: f"record {number}") as (stream, encoding):
        try:
            for value, size in _values(_Text(io.TextIOWrapper(stream, encoding), max_record_bytes)):
                if not isinstance(value, dict):
                    problem = f"it is {shown(value):.60}, not an object. Mend or remove it."
                    value = DamagedRecordError(f"{path}, record {number}: {problem}")
                yield (number, value), size
                number += 1
        except UnicodeError:
            raise TextFileError(
                f"{path}, record {number} or soon after: the text is not {encoding.upper()}. The "
                "file may be in a legacy code page such as Windows-1252. Save it as UTF-8."
            ) from None
        except (ValueError, RecursionError) as error:
            raise TextFileError(
                f"{path}, record {number}: the file is cut off or not JSON ({error}). Copy it "
                "again, or mend it."
            ) from None


class _Text:
    def __init__(self, file: TextIO, max_value_characters: int) -> None:
        self._file, self._limit = file, max_value_characters
        self._held, self._at = "", 0

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._at = next(_SPACE.finditer(self._held, self._at)).end()
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def value(self) -> tuple[object, int]:
        self.peek()
        while True:
            try:
                value, end = _decode(self._held, self._at)
            except json.JSONDecodeError as error:
                near = self._held[max(0, error.pos - 20) : error.pos + 20]
                if len(self._held) - self._at > self._limit:
                    raise ValueError("it does not end within --max-line-bytes") from None
                if not self._read_more():
                    raise ValueError(f"{error.msg.removesuffix(' at')} near {near!r}") from None
            else:
                size, self._at = end - self._at, end
                return value, size

    def _read_more(self) -> bool:
        rest = self._held[self._at :]
        more = self._file.read(max(_BLOCK_CHARACTERS, len(rest)))
        self._held, self._at = rest + more, 0
        return bool(more)


def _values(text: _Text) -> Iterator[tuple[object, int]]:
    """The items of each array, and each value outside one."""
    while text.peek():
        if not text.take("["):
            yield text.value()
            continue
        while not text.take("]"):
            yield text.value()
            if not text.take(",") and text.peek() != "]":
                raise ValueError("',' or ']' is missing before it")
