"""Remembers what stores have said while a corpus is opened, so that nothing is asked twice."""

from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from posixpath import split
from typing import TYPE_CHECKING, Any, cast

from .local import LocalStore
from .paths import store_of
from .store import Kind, OpenFile, Store
from .urls import is_url

if TYPE_CHECKING:
    from .remote import RemoteStore


class Survey:
    """A store with a memory. A folder's listing also answers whether each side file exists."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._kinds: dict[str, Kind | None] = {}
        self._listings: dict[str, dict[str, Kind]] = {}
        self._probed: dict[str, OpenFile] = {}  # remote files that finding the kind has opened
        self._forbidden: set[str] = set()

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

    def is_forbidden(self, path: str) -> bool:
        """Whether `path` counts as missing only because a server has refused to tell."""
        return path in self._forbidden

    def _find_kind(self, path: str, may_be_folder: bool) -> Kind | None:
        folder, name = split(path)
        if name and folder in self._listings:
            return self._listings[folder].get(name)
        if not is_url(path):
            return self.store.kind(path)
        store = cast("RemoteStore", self.store)
        kind, file = store.probe(path, may_be_folder, self._forbidden.add)
        if file:
            self._probed[path] = file
        return kind

    def list(self, folder: str) -> dict[str, Kind]:
        key = folder.rstrip("/") or "/"
        if key not in self._listings:
            self._listings[key] = self.store.list(folder)
        return self._listings[key]

    def open(self, path: str) -> AbstractContextManager[OpenFile]:
        if isinstance(self.store, LocalStore):
            return self.store.open(path, was_there=self.kind(path) is Kind.FILE)
        file = self._probed.pop(path, None)
        return nullcontext(file) if file else self.store.open(path)

    def identity(self, path: str) -> Hashable:
        return self.store.identity(path)


class Surveys:
    """A `Survey` for each store that is asked for. `defaults` fill in for `storage_options`."""

    def __init__(self, **defaults: Any) -> None:
        self._defaults = {name: value for name, value in defaults.items() if value is not None}
        self._surveys: dict[Hashable, Survey] = {}

    def of(self, path: str, options: Mapping[str, Any] | None = None) -> Survey:
        options = {**self._defaults, **(options or {})}
        root = "/".join(path.split("/")[:3]) if is_url(path) else ""
        key = root, *options.items()
        return self._surveys.get(key) or self._surveys.setdefault(
            key, Survey(store_of(path, options))
        )

    @property
    def num_local_retries(self) -> int:
        stores = (survey.store for survey in self._surveys.values())
        return sum(store.tally["retries"] for store in stores if isinstance(store, LocalStore))
