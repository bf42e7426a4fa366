"""Turns, and the cost in time and memory of one piece of work."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

Who = TypeVar("Who")
Value = TypeVar("Value")


def in_turns(
    contenders: Mapping[str, Who], turns: int, measure: Callable[[Who, int], Value]
) -> dict[str, list[Value]]:
    """Each turn starts with another contender, so that a drift of the machine hits all alike."""
    values: dict[str, list[Value]] = {name: [] for name in contenders}
    names = list(contenders)
    for turn in range(turns):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            values[name].append(measure(contenders[name], turn))
    return values


class Cost(NamedTuple):
    milliseconds: float
    megabytes: float  # by which the peak resident size exceeds that at the start


def cost_of(work: Callable[[], Value]) -> tuple[Cost, Value]:
    """Call it in a fresh process: an old one has freed memory to reuse."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_megabytes()
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    return Cost(seconds * 1e3, peak_megabytes() - before), result


def peak_megabytes() -> float:
    return _proc_number("status", "VmHWM") * 1024 / 1e6


def bytes_from_disk() -> int:
    return _proc_number("io", "read_bytes")


def bytes_from_read_calls() -> int:
    return _proc_number("io", "rchar")


def _proc_number(file: str, key: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))
