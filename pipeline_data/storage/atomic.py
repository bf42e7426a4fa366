"""Writes local files so that each appears whole or not at all.

A file is written under a hidden name, synced to the disk, and then published by renaming it.
"""

import filecmp
import os
from pathlib import Path
from typing import BinaryIO

from ..errors import TokenFileError


def write_text(path: Path, text: str, *, replace: bool = False) -> None:
    try:
        with open(hidden(path), "wb") as file:
            file.write(text.encode())
            sync(file)
        publish(path, replace=replace)
    finally:
        hidden(path).unlink(missing_ok=True)


def hidden(path: Path) -> Path:
    """The name to write under. Folders and globs of token files pass over it."""
    return path.with_name(f".{path.name}.partial")


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def publish(path: Path, *, replace: bool = False) -> None:
    """Give the hidden file its name. Without `replace`, a file of that name must be equal to it."""
    if replace or not os.path.lexists(path):
        os.replace(hidden(path), path)
    elif not (path.is_file() and filecmp.cmp(hidden(path), path, shallow=False)):
        raise TokenFileError(
            f"{path} exists with other content, and is not overwritten. Move it away."
        )
