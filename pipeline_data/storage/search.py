"""From a file, a folder or a glob to the files that it names, in any store."""

import fnmatch
import glob
import os
from functools import partial
from posixpath import dirname, join

from ..errors import TokenFileError
from .cached import CachedStore
from .store import Kind, Store
from .urls import is_url
from .waiting import in_parallel

Entries = dict[str, Kind]

_Ancestors = frozenset[str]


class Search:
    """Finds files in one store. It lists each folder once, however many patterns reach it."""

    def __init__(self, store: Store) -> None:
        self._store = store if isinstance(store, CachedStore) else CachedStore(store)

    def files(self, pattern: str) -> Entries:
        """What `matches` gives, with each folder replaced by all that is in it and not hidden."""
        found = self._with_contents(self.matches(pattern))
        return {path: kind for path, kind in found.items() if kind is not Kind.FOLDER}

    def matches(self, pattern: str) -> Entries:
        """The files and folders that an absolute `pattern` names, by the rules of `glob`.

        Unlike there, a path that exists is taken literally, even if it is named like `run[2]`,
        and a folder that cannot be listed is an error.
        """
        if kind := self._store.kind(pattern):
            return {pattern: kind}
        root = self.root(pattern)
        found = {root: Kind.FOLDER} if root else {}
        for part in filter(None, pattern.removeprefix(root).split("/")):
            for path in (path for path, kind in found.items() if kind is Kind.OTHER):
                if os.path.islink(path) and not os.path.exists(path):
                    raise TokenFileError(
                        f"{pattern} leads through {path}, which is a broken link. Check that its "
                        "folder is mounted. Otherwise remove it, or narrow the pattern."
                    )
            found = {path: kind for path, kind in found.items() if kind is Kind.FOLDER}
            if part == "**":
                found = self._with_contents(found)
            else:
                in_each = in_parallel(partial(self._matches_in, part=part), list(found))
                found = {path: kind for own in in_each for path, kind in own.items()}
        return found

    def root(self, pattern: str) -> str:
        """The longest start of `pattern` that is a folder."""
        while pattern and self._store.kind(pattern) is not Kind.FOLDER:
            pattern = dirname(pattern)
        return pattern

    def _matches_in(self, folder: str, part: str) -> Entries:
        if not glob.has_magic(part):
            if kind := self._store.kind(join(folder, part)):
                return {join(folder, part): kind}
            # If the folder is away, listing waits for it. If it is forbidden, listing says so.
            if not is_url(folder) and self._store.store.kind(folder):
                return {}
        listing = self._store.list(folder)
        return {
            join(folder, name): listing[name]
            for name in fnmatch.filter(listing, part)
            if name == part or part[0] == "." or not _is_hidden(name)
        }

    def _with_contents(self, entries: Entries) -> Entries:
        """`entries` and all below them that is not hidden, found one depth at a time."""
        found: Entries = {}
        level: list[tuple[str, Kind, _Ancestors]] = [(*e, frozenset()) for e in entries.items()]
        while level:
            found |= {path: kind for path, kind, _ in level if kind is not Kind.FOLDER}
            folders = [(path, above) for path, kind, above in level if kind is Kind.FOLDER]
            level = []
            for (path, _), inner in zip(folders, in_parallel(self._enter, folders), strict=True):
                if inner is not None:
                    found[path] = Kind.FOLDER
                    level += inner
        return found

    def _enter(self, folder: tuple[str, _Ancestors]) -> list[tuple[str, Kind, _Ancestors]] | None:
        path, ancestors = folder
        if (real_path := self._store.real_path(path)) in ancestors:  # links can form a circle
            return None
        ancestors |= {real_path}
        return [
            (join(path, name), kind, ancestors)
            for name, kind in self._store.list(path).items()
            if not _is_hidden(name)
        ]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "lost+found"  # which only root may list
