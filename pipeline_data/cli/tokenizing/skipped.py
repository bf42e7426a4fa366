"""What becomes of bad records: an error or, with --skip-bad-records, a line in a list."""

from pathlib import Path
from typing import Self

from ...adapters.text import BadRecordError
from ...errors import TextFileError
from ...storage import atomic
from ..console import escape

SKIPPED_NAME = "skipped.txt"


class SkippedRecords:
    """A resumed run reads all of its input again, so each run writes the whole list."""

    def __init__(self, out: Path, may_skip: bool) -> None:
        self.may_skip, self.count, self.last = may_skip, 0, ""
        self._path = out / SKIPPED_NAME

    def __enter__(self) -> Self:
        self._file = open(atomic.hidden(self._path), "wb")
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        atomic.hidden(self._path).unlink(missing_ok=True)

    def add(self, error: BadRecordError) -> None:
        if not self.may_skip:
            raise TextFileError(f"{error} To go on without it, give --skip-bad-records.") from None
        self.count += 1
        self.last = str(error)
        self._file.write(f"{escape(self.last)}\n".encode())

    def publish(self) -> None:
        if self.count:
            atomic.sync(self._file)
            atomic.publish(self._path, replace=True)
        else:
            self._path.unlink(missing_ok=True)
