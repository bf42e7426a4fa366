"""Which task this is and how many cores it has, by what Slurm and `torchrun` say."""

import os
from typing import NamedTuple

from ..console import CommandError


class Task(NamedTuple):
    number: int
    total: int


def task_of_launcher() -> Task:
    """Each element of an array may start several tasks, with `srun` or `torchrun`."""
    # Not SLURM_NTASKS, which a script has too. Without srun it would do one share and no more.
    inner = _pair("RANK", "WORLD_SIZE") or _pair("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    outer = _array_element()
    if not inner and not outer:
        raise CommandError(
            "--task auto finds no Slurm array, srun or torchrun around this command. Start it "
            "with one of them, or give --task I/N."
        )
    inner, outer = inner or Task(0, 1), outer or Task(0, 1)
    task = Task(outer.number * inner.total + inner.number, outer.total * inner.total)
    if not 0 <= task.number < task.total:
        raise CommandError(f"The launcher says that this is task {task.number} of {task.total}.")
    return task


def own_cores(shares_machine: bool) -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    cores = min(cores, _number("SLURM_CPUS_PER_TASK") or cores)
    neighbours = _number("LOCAL_WORLD_SIZE") if shares_machine else None
    return max(1, cores // (neighbours or 1))


def _array_element() -> Task | None:
    names = ("ID", "COUNT", "MIN", "MAX", "STEP")
    own, count, first, last, step = (_number(f"SLURM_ARRAY_TASK_{name}") for name in names)
    if own is None or not count:
        return None
    first, step = first or 0, step or 1
    if last is not None and last - first != (count - 1) * step:
        raise CommandError(
            f"The Slurm array has gaps: {count} elements from {first} to {last}. Submit it whole, "
            "since a task that has finished only compares its input. Or give --task I/N."
        )
    return Task((own - first) // step, count)


def _pair(number_name: str, count_name: str) -> Task | None:
    number, count = _number(number_name), _number(count_name)
    return None if number is None or count is None else Task(number, count)


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
