"""The faults that a rank brings on itself, through the preloaded library of faults.c."""

import ctypes
import errno
import os
import signal
import subprocess
from pathlib import Path
from random import Random
from typing import NamedTuple, Self

_PR_SET_PDEATHSIG = 1
_END_OF_FILE = 0
_TRANSIENT_ERRORS = (errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT, _END_OF_FILE)

_library = ctypes.CDLL(None)  # all that the process has loaded


def is_preloaded() -> bool:
    return hasattr(_library, "fail_reads")


def die_with_parent() -> None:
    """So that no process is left, however the soak ends."""
    _library.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def build(folder: Path) -> Path:
    source, library = Path(__file__).with_suffix(".c"), folder / "faults.so"
    compiler = os.environ.get("CC", "cc").split()
    subprocess.run(
        [*compiler, "-O2", "-shared", "-fPIC", source, "-o", library, "-lrt"], check=True
    )
    return library


class ReadErrors(NamedTuple):
    """Every `every`th read fails, `times` times. Then storage is well again."""

    every: int
    times: int
    code: int

    @classmethod
    def random(cls, random: Random) -> Self:
        return cls(random.randint(1, 20), random.randint(1, 3), random.choice(_TRANSIENT_ERRORS))

    def arm(self) -> None:
        _library.fail_reads(*self)


def take_read_error_count() -> int:
    """The reads that have failed since the last call."""
    return int(_library.take_failure_count())


class Signal(NamedTuple):
    """It arrives `microseconds` after the trainer has taken `share` of its batches."""

    number: signal.Signals
    share: float
    microseconds: int

    @classmethod
    def random(cls, random: Random, number: signal.Signals) -> Self:
        share = random.choice([0, random.random(), random.random()])  # at 0, a loop is starting
        return cls(number, share, round(10 ** random.uniform(1, 4)))

    def arm(self) -> None:
        _library.signal_after(self.number, self.microseconds)

    def cancel(self) -> None:
        _library.signal_after(self.number, 0)
