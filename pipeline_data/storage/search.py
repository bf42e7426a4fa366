"""From a file, a folder or a glob to the files that it names, in any store."""

import fnmatch
import glob
from collections.abc import Hashable, Iterator
from posixpath import dirname, join

from .store import Kind, Store

Entry = tuple[str, Kind]


class Search:
    """Finds files in one store. It lists each folder once, however many patterns reach it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._listings: dict[str, dict[str, Kind]] = {}

    def files(self, pattern: str) -> dict[str, Kind]:
        """What `matches` gives, with each folder replaced by all that is in it and not hidden."""
        return {
            path: kind
            for match in self.matches(pattern).items()
            for path, kind in self._walk(*match)
            if kind is not Kind.FOLDER
        }

    def matches(self, pattern: str) -> dict[str, Kind]:
        """The files and folders that an absolute `pattern` names, by the rules of `glob`.

        Unlike there, a path that exists is taken literally, even if it is named like `run[2]`,
        and a folder that cannot be listed is an error.
        """
        if kind := self._store.kind(pattern):
            return {pattern: kind}
        root = self.root(pattern)
        found = {root: Kind.FOLDER}
        for part in filter(None, pattern.removeprefix(root).split("/")):
            folders = [path for path, kind in found.items() if kind is Kind.FOLDER]
            found = dict(match for folder in folders for match in self._matches_in(folder, part))
        return found

    def root(self, pattern: str) -> str:
        """The longest start of `pattern` that is a folder."""
        while self._store.kind(pattern) is not Kind.FOLDER:
            pattern = dirname(pattern)
        return pattern

    def _matches_in(self, folder: str, part: str) -> Iterator[Entry]:
        if part == "**":
            yield from self._walk(folder, Kind.FOLDER)
        elif glob.has_magic(part):
            listing = self._list(folder)
            for name in fnmatch.filter(listing, part):
                if part.startswith(".") or not name.startswith("."):
                    yield join(folder, name), listing[name]
        elif kind := self._store.kind(join(folder, part)):
            yield join(folder, part), kind

    def _walk(
        self, path: str, kind: Kind, ancestors: frozenset[Hashable] = frozenset()
    ) -> Iterator[Entry]:
        """`path` itself and, if it is a folder, all below it that is not hidden."""
        if kind is not Kind.FOLDER:
            yield path, kind
        elif (identity := self._store.identity(path)) not in ancestors:  # links can form a circle
            yield path, kind
            ancestors |= {identity}
            for name, inner_kind in self._list(path).items():
                if not name.startswith("."):
                    yield from self._walk(join(path, name), inner_kind, ancestors)

    def _list(self, folder: str) -> dict[str, Kind]:
        if folder not in self._listings:
            self._listings[folder] = self._store.list(folder)
        return self._listings[folder]
