"""Writes local files so that each appears whole or not at all.

A file is written under a hidden name, synced to the disk, and then published by renaming it.
"""

import contextlib
import filecmp
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import TokenFileError

LOCK_SECONDS = 60


@contextlib.contextmanager
def alone(path: Path) -> Iterator[None]:
    """One process at a time. The lock is a folder, since cluster file systems may lack `flock`."""
    lock, deadline = path.with_name(f".{path.name}.lock"), time.monotonic() + LOCK_SECONDS
    while True:
        with contextlib.suppress(FileExistsError):
            lock.mkdir()
            break
        if time.monotonic() > deadline:
            raise TokenFileError(
                f"Another writer is publishing {path}. Give each writer a prefix of its own. If "
                f"none is running, remove the folder {lock}."
            )
        time.sleep(0.02)
    try:
        yield
    finally:
        lock.rmdir()


@contextlib.contextmanager
def writing(path: Path, *, replace: bool = False, is_shared: bool = False) -> Iterator[BinaryIO]:
    """`is_shared` says that other processes may be writing the same file."""
    tag = random_tag() if is_shared else ""
    try:
        with open(hidden(path, tag), "wb") as file:
            yield file
            sync(file)
        publish(path, tag, replace=replace)
    finally:
        hidden(path, tag).unlink(missing_ok=True)


def write_text(path: Path, text: str, *, replace: bool = False, is_shared: bool = False) -> None:
    with writing(path, replace=replace, is_shared=is_shared) as file:
        file.write(text.encode())


def hidden(path: Path, tag: str = "") -> Path:
    """The name to write under. Folders and globs of token files pass over it.

    Writers that hold no lock each pass a `random_tag`, so that they cannot write into one file.
    """
    return path.with_name(f".{path.name}{tag}.partial")


def random_tag() -> str:
    return "." + os.urandom(4).hex()


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def publish(path: Path, tag: str = "", *, replace: bool = False) -> None:
    """Give the hidden file its name. Without `replace`, a file of that name must be equal to it."""
    if replace or not os.path.lexists(path):
        os.replace(hidden(path, tag), path)
    else:
        refuse_other_content(path, tag)


def refuse_other_content(path: Path, tag: str = "") -> None:
    written = hidden(path, tag)
    if not (path.is_file() and written.exists() and filecmp.cmp(written, path, shallow=False)):
        raise TokenFileError(
            f"{path} exists with other content, and is not overwritten. Move it away."
        )
