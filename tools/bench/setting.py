"""What every group of cases is given: the size of the run, and room for its files."""

import contextlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .corpus import Corpus, write_corpus
from .processes import Value, in_a_fork, in_a_process


@dataclass
class Setting:
    folder: Path
    quick: bool
    peers: bool
    tokenizer: Path | None = None
    skipped: list[str] = field(default_factory=list)

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    @property
    def turns(self) -> int:
        return self.size(25, 3)

    @property
    def turn_steps(self) -> int:
        """In a full run, more bytes than a processor's cache keeps for the next contender."""
        return self.size(32, 8)

    def apart(self, job: Callable[[], Value]) -> Value:
        """The result of a job that needs torch, from a process of its own."""
        return in_a_fork(job) if self.quick else in_a_process(job)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.folder) as name:
            yield Path(name)

    @contextlib.contextmanager
    def corpus(self, num_files: int = 4, num_windows: int = 0, **options: Any) -> Iterator[Corpus]:
        """Files in the page cache. By default they hold 1 GiB, or an eighth in a quick run."""
        num_windows = num_windows or self.size(2**16, 2**13)
        with self.scratch() as folder:
            corpus = write_corpus(folder, num_files, num_windows // num_files, **options)
            corpus.flush()
            yield corpus

    def compiled(self, source: str, *flags: str) -> Path:
        """A shared library from one of this package's C files."""
        library = (self.folder / source).with_suffix(".so")
        if not library.exists():
            compiler = shlex.split(os.environ.get("CC") or "cc")
            files = [str(Path(__file__).with_name(source)), "-o", str(library)]
            subprocess.run([*compiler, "-O2", "-shared", "-fPIC", *flags, *files], check=True)
        return library
