"""Several tasks that write one folder, each from its share of the input, without a message.

The input is the files end to end. The first task to start cuts it into shares, and notes the cuts
in the folder's manifest. Each task has a manifest of its own under .tasks/, and leaves a mark when
it is done. Whichever finds all marks joins their manifests, and writes the recipe.
"""

import argparse
import bisect
import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from ...formats.manifest import SKIPPED_NAME, TASKS_NAME, Manifest, done_name
from ...storage.atomic import write_text
from ...storage.paths import LOCAL
from ..console import CommandError
from .folder import difference
from .launchers import Task
from .reading.chunks import InputFile, Stretch
from .reading.inputs import Sources
from .reading.lines import count_line_feeds

_SMALLEST_CUT_FILE = 4  # a file is cut only if it is larger than a share divided by this
_READING_OPTIONS = ("format", "text_key", "id_key", "prompt_key", "completion_key")


class Share:
    """One task's part of the work. Making it begins the folder, or joins those that have."""

    def __init__(
        self,
        task: Task,
        out: Path,
        sources: Sources,
        arguments: argparse.Namespace,
        wanted: Manifest,
    ) -> None:
        self._task, self._out = task, out
        self._files = [file for files in sources.values() for file in files]
        self._numbers = {file.path: number for number, file in enumerate(self._files)}
        self.infix = f"-{task.number:05}"
        self.folder = self._folder_of(task.number)
        names = [[name, os.path.basename(f.path)] for name in sources for f in sources[name]]
        reading = {
            f"--{name.replace('_', '-')}": getattr(arguments, name) for name in _READING_OPTIONS
        }
        reading["list of inputs"] = hashlib.sha256(json.dumps(names).encode()).hexdigest()
        tasks = {"count": task.total, "first": task.number, "reading": reading}
        wanted = dataclasses.replace(wanted, tasks=tasks | {"cuts": _cuts(self._files, task.total)})
        if not Manifest.read(out):
            wanted.write(out)
        found = Manifest.read(out)
        assert found
        # A file that one task has to itself may be mended, so the cuts are the folder's.
        wanted.tasks |= {key: found.tasks[key] for key in ("first", "cuts") if found.tasks}
        if option := difference(found, wanted):
            raise self._other_settings(found, option)
        self.manifest = wanted
        self._cuts: list[list[int]] = wanted.tasks["cuts"]
        for number, offset, size_bytes in self._cuts[task.number : task.number + 2]:
            if offset and self._files[number].size_bytes != size_bytes:
                file = self._files[number]
                raise CommandError(
                    f"{file.path} had {size_bytes:,} bytes when the tasks began, and now has "
                    f"{file.size_bytes:,}. Task {task.number} shares it with another, so records "
                    "could be lost. Restore it, or give all tasks another --out."
                )

    def stretches(self, files: Sequence[InputFile]) -> Iterator[Stretch]:
        own = self._task.number
        (first, start, _), (last, stop, _) = self._cuts[own : own + 2]
        for file in files:
            if first <= (number := self._numbers[file.path]) <= last:
                bounds = start * (number == first), stop if number == last else file.size_bytes
                if bounds[0] < bounds[1]:
                    yield Stretch(file, *bounds, partial(self._line_feeds_before, number))

    def mark_done(self) -> list[int]:
        """Returns the tasks that are still missing."""
        write_text(self._out / TASKS_NAME / done_name(self._task.number), "", replace=True)
        return self.manifest.missing_tasks(LOCAL, str(self._out))

    def joined(self) -> Manifest:
        """The manifest of the whole folder, once no task is missing. It also joins their lists."""
        whole, skipped = dataclasses.replace(self.manifest, shards=[]), []
        for number in range(self._task.total):
            own = Manifest.read(folder := self._folder_of(number))
            option = difference(own, whole) if own else None
            if option or not own or not own.finished:
                fault = f"was run with another {option}" if option else "has lost its manifest"
                raise CommandError(
                    f"Task {number} {fault}. Remove {folder} and {self._out}/*-{number:05}-*, and "
                    "run it again as the others were run."
                )
            whole.shards += own.shards
            with contextlib.suppress(FileNotFoundError):
                skipped.append((folder / SKIPPED_NAME).read_text("utf-8"))
        if skipped:
            write_text(self._out / SKIPPED_NAME, "".join(skipped), replace=True, is_shared=True)
        return whole

    def _folder_of(self, task: int) -> Path:
        return self._out / TASKS_NAME / f"{task:05}"

    def _line_feeds_before(self, number: int) -> int:
        """Each task counts those of its own stretch, and notes them for the tasks after it.

        It counts those of an earlier one only if that has not yet, so that none waits, and a huge
        file is not read once for each task.
        """
        total = 0
        for task in range(self._task.number, -1, -1):
            (first, start, _), (last, stop, _) = self._cuts[task : task + 2]
            if last != number:
                if last < number:
                    break
                continue
            note = self._out / TASKS_NAME / f"{task:05}.lines"
            if not note.exists():
                count = count_line_feeds(self._files[number], start * (first == number), stop)
                write_text(note, str(count), replace=True, is_shared=True)
            total += int(note.read_text()) * (task < self._task.number)
        return total

    def _other_settings(self, found: Manifest, option: str) -> CommandError:
        own = f"Task {self._task.number} of {self._task.total}"
        if not found.tasks:
            return CommandError(f"{own}: {self._out} was begun without --task. Give another --out.")
        return CommandError(
            f"{own} has another {option} than task {found.tasks['first']} of "
            f"{found.tasks['count']}, which began {self._out}. Give every task the same command, "
            "or give all another --out."
        )


def _cuts(files: Sequence[InputFile], num_tasks: int) -> list[list[int]]:
    """Where each share begins, and the last one ends: a file, a byte, and the size if it is cut."""
    starts = [0, *itertools.accumulate(file.size_bytes for file in files)]
    cuts = [[0, 0, 0]]
    for task in range(1, num_tasks):
        place = starts[-1] * task // num_tasks
        number = min(bisect.bisect_right(starts, place), len(files)) - 1
        offset, size = place - starts[number], files[number].size_bytes
        if offset and size * _SMALLEST_CUT_FILE * num_tasks > starts[-1]:
            cuts.append([number, offset, size])
        else:
            cuts.append([number + (2 * offset > size), 0, 0])
    return [*cuts, [len(files), 0, 0]]
