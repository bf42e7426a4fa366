"""What the commands share: output for people and for programs, progress, and the extras."""

import contextlib
import json
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, TextIO, TypeVar

from .._extras import import_extra
from ..errors import PipelineDataError

Report = dict[str, Any]
Advance = Callable[[int], object]  # a progress bar, by so many units
Job = TypeVar("Job")
Result = TypeVar("Result")

_THREADS = 8  # shared storage answers several requests in about the time of one
_NOT_PLAIN_ASCII = re.compile(r"[^ -~]")


class CommandError(PipelineDataError):
    """A command cannot do what its arguments ask."""


def escape(text: str) -> str:
    """`text` with nothing that a terminal would obey or hide."""
    return _NOT_PLAIN_ASCII.sub(lambda m: m[0] if m[0].isprintable() else ascii(m[0])[1:-1], text)


def say(*lines: str, file: TextIO | None = None) -> None:
    """Print lines that may quote any data, in any locale."""
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    for line in lines:
        print(escape(line).encode(encoding, "backslashreplace").decode(encoding), file=file)


def note(line: str) -> None:
    say(line, file=sys.stderr)


def print_report(report: Report, as_json: bool, lines: Callable[[Report], Iterable[str]]) -> None:
    if as_json:
        print(json.dumps(report))
    else:
        say(*lines(report))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1) -> list[str]:
    """Aligned lines. The first `left` columns hold words, and the others numbers."""
    cells = [header, *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column < left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2g}" if 0 < value < 0.01 else f"{value:,.3f}"
    return f"{value:,}" if isinstance(value, int) else escape(str(value))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def origin_in_words(origin: Report | None) -> str:
    """To follow a document's number."""
    if not origin:
        return ""
    words = f", from record {origin['record']:,} of {origin['file']}"
    return words if origin["id"] is None else f"{words}, with the id {origin['id']}"


@contextlib.contextmanager
def progress(total: int, unit: str, *, delay_seconds: float = 1) -> Iterator[Advance]:
    """Gives a function that advances a progress bar. Without a terminal or tqdm, none is shown."""
    if sys.stderr.isatty():
        try:
            tqdm = import_extra("tqdm", "A progress bar").tqdm
        except PipelineDataError as error:
            if total > 10**8:
                note(str(error))
        else:
            options = {"unit_scale": total > 9999, "delay": delay_seconds, "leave": False}
            with tqdm(total=total, unit=unit, **options) as bar:
                yield bar.update
            return
    yield lambda _: None


def run_jobs(
    work: Callable[[Job, Advance], Result], jobs: Sequence[Job], bar: Advance
) -> list[Result]:
    lock, is_over = threading.Lock(), threading.Event()

    def advance(amount: int) -> None:
        if is_over.is_set():  # else Ctrl-C would wait for the end of a large file
            raise CancelledError
        with lock:
            bar(amount)

    with ThreadPoolExecutor(_THREADS) as threads:
        try:
            return list(threads.map(lambda job: work(job, advance), jobs))
        finally:
            is_over.set()
