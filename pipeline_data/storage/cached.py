"""Remembers what stores have said while a corpus is opened, so that nothing is asked twice."""

import os
import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from posixpath import join, split
from typing import Any, TypeVar, cast

from .local import LocalStore
from .paths import store_of
from .store import Kind, OpenFile, Store
from .urls import root_of

Value = TypeVar("Value")

_MOST_LINKS = 40  # in a row, as for Linux


class CachedStore(Store):
    """A store with a memory. A folder's listing also answers whether each side file exists."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._kinds: dict[str, Kind | None] = {}
        self._listings: dict[str, dict[str, Kind]] = {}
        self._probed: dict[str, OpenFile] = {}  # remote files that finding the kind has opened
        self._forbidden: set[str] = set()
        self._links: set[str] = set()
        self._memory: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def remember(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """What `make` returns. It runs once for a key, however many threads ask."""
        if key not in self._memory:
            with self._locks.setdefault(key, threading.Lock()):
                if key not in self._memory:
                    self._memory[key] = make()
        return cast("Value", self._memory[key])

    def kind(self, path: str) -> Kind | None:
        if path not in self._kinds:
            self._kinds[path] = self._find_kind(path, may_be_folder=True)
        return self._kinds[path]

    def has_file(self, path: str) -> bool:
        """True for a broken link too. Unlike `kind`, it does not ask a bucket about a folder."""
        kind = (
            self._kinds[path] if path in self._kinds else self._find_kind(path, may_be_folder=False)
        )
        if kind:
            self._kinds[path] = kind
        return kind in (Kind.FILE, Kind.OTHER)

    def has_side_file(self, path: str) -> bool:
        """`has_file`, for one whose absence would pass in silence. A server is asked twice."""
        folder, _, name = path.rpartition("/")
        if (names := self.names_in(folder or "/")) is not None:
            return name in names and self.has_file(path)
        return self.remember(("side file", path), partial(self._ask_twice, path))

    def _ask_twice(self, path: str) -> bool:
        if self._kinds.get(path, Kind.FILE) is None:
            del self._kinds[path]
        if self.has_file(path):
            return True
        self._forbidden.discard(path)
        return self.has_file(path)

    def names_in(self, folder: str) -> Collection[str] | None:
        """None if they are not known. A bucket is not listed for this, since that can take long."""

        def names() -> set[str] | None:
            with suppress(OSError):
                return set(os.listdir(folder))
            return None

        if folder in self._listings:
            return self._listings[folder]
        return (
            self.remember(("names", folder), names) if isinstance(self.store, LocalStore) else None
        )

    def names_of(self, path: str) -> Sequence[str]:
        """`path`, which has been found here, and if it is a link, each name that it leads to."""
        names, store = [path], cast("LocalStore", self.store)
        while path in self._links and self.kind(path) is Kind.FILE and len(names) < _MOST_LINKS:
            target = store.with_retries(path, partial(os.readlink, path))
            folder, name = split(join(split(path)[0], target))
            path = join(self.remember(("real", folder), partial(os.path.realpath, folder)), name)
            names.append(path)
            self.kind(path)  # which notes whether it is a link too
        return names

    def is_forbidden(self, path: str) -> bool:
        """Whether `path` counts as missing only because a server has refused to tell."""
        return path in self._forbidden

    def _find_kind(self, path: str, may_be_folder: bool) -> Kind | None:
        folder, name = split(path)
        if name and folder in self._listings:
            return self._listings[folder].get(name)
        if isinstance(self.store, LocalStore):
            return self.store.kind(path, self._links.add)
        kind, file, is_forbidden = self.store.probe(path, may_be_folder)
        if file:
            self._probed[path] = file
        if is_forbidden:
            self._forbidden.add(path)
        return kind

    def list(self, folder: str) -> dict[str, Kind]:
        key = folder.rstrip("/") or "/"
        if key not in self._listings:
            if isinstance(self.store, LocalStore):
                self._listings[key] = self.store.list(folder, self._links.add)
            else:
                self._listings[key] = self.store.list(folder)
        return self._listings[key]

    def open(self, path: str) -> AbstractContextManager[OpenFile]:
        if isinstance(self.store, LocalStore):
            return self.store.open(path, was_there=self.kind(path) is Kind.FILE)
        file = self._probed.pop(path, None)
        return nullcontext(file) if file else self.store.open(path)

    def real_path(self, path: str) -> str:
        return self.store.real_path(path)


class CachedStores:
    """A `CachedStore` for each store that is asked for. `defaults` fill in `storage_options`."""

    def __init__(self, *, accepts_touched: bool = True, **defaults: Any) -> None:
        self._accepts_touched = accepts_touched
        self._defaults = {name: value for name, value in defaults.items() if value is not None}
        self._cached: dict[Hashable, CachedStore] = {}

    def of(self, path: str, options: Mapping[str, Any] | None = None) -> CachedStore:
        options = {**self._defaults, **(options or {})}
        key = root_of(path), *options.items()
        return self._cached.get(key) or self._cached.setdefault(
            key, CachedStore(store_of(path, options, accepts_touched=self._accepts_touched))
        )

    @property
    def are_slow(self) -> bool:
        """Whether one of those so far is known to take long for each answer."""
        return any(cached.store.is_remote for cached in self._cached.values())

    @property
    def num_local_retries(self) -> int:
        stores = (cached.store for cached in self._cached.values())
        return sum(store.tally["retries"] for store in stores if isinstance(store, LocalStore))
