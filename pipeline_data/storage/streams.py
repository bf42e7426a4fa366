"""A file of a store as a Python file, for libraries that read it mostly from start to end."""

import io
from typing import Any

from .store import OpenFile

_FIRST_BYTES, _MOST_BYTES = 2**16, 2**25


class FileStream(io.RawIOBase):
    """It fetches more at a time the longer it is read in order, since each request is slow."""

    def __init__(self, file: OpenFile) -> None:
        self._file, self._position = file, 0
        self._held, self._held_from = memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size_bytes)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position - self._held_from
        if not 0 <= start < len(self._held):
            ahead = 4 * len(self._held) if start == len(self._held) else 0
            num_bytes = min(max(ahead, len(buffer), _FIRST_BYTES), _MOST_BYTES)
            self._held = memoryview(self._file.read(self._position, num_bytes))
            self._held_from, start = self._position, 0
        data = self._held[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
