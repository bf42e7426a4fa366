"""Paths as users write them, and the store that each belongs to."""

import os

from .local import LocalStore
from .store import Store

PathLike = str | os.PathLike[str]

LOCAL = LocalStore()

# The other stores, by the scheme with which their paths begin: the "x" of "x://folder/file".
STORES: dict[str, Store] = {}


def store_of(path: str) -> Store:
    return STORES.get(path.partition("://")[0], LOCAL)


def absolute(path: PathLike) -> str:
    """`path` made absolute, with `~` expanded.

    Links are not resolved, because files are sorted by the names that the user sees. The
    exception is a link before a `..`, which means the parent of the link's target.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"A path must be a string or a Path, not {path!r}.")
    path = os.fsdecode(path)
    if store_of(path) is not LOCAL:
        return path
    parts = os.path.expanduser(path).split(os.sep)
    if os.pardir in parts:
        rest = len(parts) - parts[::-1].index(os.pardir)
        parts[:rest] = [os.path.realpath(os.sep.join(parts[:rest])).rstrip(os.sep), ""]
    return os.path.abspath(os.sep.join(parts))


def sort_key(path: str) -> list[bytes]:
    """Sorts paths alike in every locale, and alike after the folder of a corpus is renamed."""
    return os.fsencode(path).split(b"/")
