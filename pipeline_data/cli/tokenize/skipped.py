"""The records that gave no document: those left out are counted, and those skipped are listed."""

from collections import Counter
from pathlib import Path
from typing import Self

from ...formats.manifest import SKIPPED_NAME
from ...storage import atomic
from ..console import escape, note
from .batches import Batch


class SkippedRecords:
    """A resumed run reads all of its input again, so each run writes the whole list."""

    def __init__(self, folder: Path) -> None:
        self.num_left_out, self.last = 0, ""
        self._path = folder / SKIPPED_NAME
        self._counts: Counter[str] = Counter()
        self._last_of: dict[str, str] = {}
        self._good_files: set[str] = set()

    def __enter__(self) -> Self:
        self._file = open(atomic.hidden(self._path), "wb")
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        atomic.hidden(self._path).unlink(missing_ok=True)

    @property
    def count(self) -> int:
        return self._counts.total()

    def add(self, batch: Batch) -> None:
        self.num_left_out += batch.num_left_out
        self._good_files |= batch.good_files
        for path, cause in batch.skipped:
            self._counts[path] += 1
            self._last_of[path] = self.last = cause
            self._file.write(f"{escape(cause)}\n".encode())

    def note_lost_files(self) -> None:
        for path, cause in self._last_of.items():
            if self._counts[path] > 1 and path not in self._good_files:
                note(f"Every record of a file was skipped. The last: {cause}")

    def publish(self) -> None:
        if self.count:
            atomic.sync(self._file)
            atomic.publish(self._path, replace=True)
        else:
            self._path.unlink(missing_ok=True)
