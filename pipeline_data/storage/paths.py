"""Paths as users write them, and the store that each belongs to."""

import os
import re
from collections.abc import Mapping
from typing import Any

from .. import _checks
from ..errors import TokenFileError
from .local import RETRY_SECONDS, LocalStore
from .store import STORES, Store
from .urls import SCHEMES, is_url, set_secrets_aside

PathLike = str | os.PathLike[str]

LOCAL = LocalStore()

_COLLAPSED_URL = re.compile(rf"({'|'.join(SCHEMES)}):/[^/]")  # what `Path` makes of a URL


def store_of(
    path: str, options: Mapping[str, Any] | None = None, *, accepts_touched: bool = True
) -> Store:
    if not is_url(path):
        return LocalStore((options or {}).get("retry_seconds", RETRY_SECONDS), accepts_touched)
    if store := STORES.get(path.partition(":")[0]):
        return store.of(path, options)
    from .remote import remote_store  # only now, since it needs an optional package

    return remote_store(path, options)


def absolute(path: PathLike, *, error: type[Exception] = TokenFileError) -> str:
    """`path` made absolute, with `~` expanded. A URL stays as it is, but loses its secrets.

    Links are not resolved, because files are sorted by the names that the user sees. The
    exception is a link before a `..`, which means the parent of the link's target.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"A path must be a string or a Path, not {_checks.shown(path)}.")
    path = os.fsdecode(path)
    if _COLLAPSED_URL.match(path) and not os.path.lexists(path.partition("/")[0]):
        path = path.replace(":/", "://", 1)
    path = set_secrets_aside(path)
    if not _can_be_a_name(path):
        raise error(f"No file can have the name {path!r}. Remove the character that is escaped.")
    if is_url(path):
        return path
    parts = os.path.expanduser(path).split(os.sep)
    if os.pardir in parts:
        rest = len(parts) - parts[::-1].index(os.pardir)
        parts[:rest] = [os.path.realpath(os.sep.join(parts[:rest])).rstrip(os.sep), ""]
    return os.path.abspath(os.sep.join(parts))


def local(path: PathLike, *, error: type[Exception]) -> str:
    """`absolute(path)`, for what cannot be in object storage."""
    if is_url(found := absolute(path, error=error)):
        raise error(
            f"{found} is a URL, but this must be a local path. Object storage is only for reading "
            "token files and inputs of `tokenize`: work on a disk, and copy the files."
        )
    return found


def read_whole(store: Store, path: str, most_bytes: int = 2**63) -> bytes:
    with store.open(path) as file:
        return file.read(0, min(file.size_bytes, most_bytes))


def _can_be_a_name(path: str) -> bool:
    try:
        return b"\0" not in (path.encode() if is_url(path) else os.fsencode(path))
    except UnicodeEncodeError:
        return False


def sort_key(path: str) -> list[bytes]:
    """Sorts paths alike in every locale, and alike after the folder of a corpus is renamed."""
    return os.fsencode(path).split(b"/")
