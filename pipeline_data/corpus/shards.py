"""What `tokenize.json` says of the files that a source names."""

import fnmatch
import glob
import re
from collections.abc import Collection, Iterator
from posixpath import basename, dirname, join
from typing import Any, NamedTuple

from .. import _checks
from .._allow import doubt
from ..errors import TokenFileError
from ..formats.manifest import MANIFEST_NAME, Manifest, ManifestError
from ..storage.cached import CachedStore
from ..storage.search import Search
from ..storage.store import Kind

_OF_TOKENIZE = re.compile(r"(-\d{6}\.(bin|idx)|/tokenize\.json)$")


class Shard(NamedTuple):
    """A file that `tokenize` wrote."""

    folder: str
    manifest: Manifest
    entry: dict[str, Any]

    @property
    def has_mask(self) -> bool:
        return "targets" in self.entry


def manifest_in(store: CachedStore, folder: str) -> Manifest | None:
    def fetch() -> Manifest | None:
        is_there = store.has_side_file(join(folder, MANIFEST_NAME))
        return Manifest.fetch(store, folder) if is_there else None

    return store.remember((MANIFEST_NAME, folder), fetch)


def shard_of(store: CachedStore, path: str, num_tokens: int | None = None) -> Shard | None:
    """It follows links. With `num_tokens` it also knows a shard that has been renamed."""
    for name in store.names_of(path) if path.endswith(".bin") else ():
        if manifest := manifest_in(store, folder := dirname(name)):
            entry = manifest.by_name.get(basename(name))
            if not entry and (same := manifest.by_size.get(num_tokens)):
                is_gone = not store.has_side_file(join(folder, f"{same['name']}.bin"))
                entry = same if is_gone else None
            if entry:
                return Shard(folder, manifest, entry)
    return None


def incomplete_folders(
    store: CachedStore, pattern: str, candidates: Collection[str]
) -> Iterator[TokenFileError]:
    """For a folder or a glob, which has found `candidates`."""
    for folder in sorted({dirname(path) for path in candidates if _OF_TOKENIZE.search(path)}):
        try:
            manifest = manifest_in(store, folder)
        except ManifestError as error:
            yield error
            continue
        if manifest and not manifest.finished:
            yield ManifestError(
                f"{manifest.why_unfinished(store, folder)} To train on what is there, move "
                f"{join(folder, MANIFEST_NAME)} away."
            )
        elif manifest:
            absent = (path for path in manifest.shard_paths(folder) if path not in candidates)
            if lost := [p for p in absent if _would_match(store, pattern, p) and not store.kind(p)]:
                yield doubt(
                    "missing_files",
                    f"{folder} has lost {len(lost):,} of its {len(manifest.shards):,} shards: "
                    f"{_checks.listed([*map(basename, lost)], ', ')}. Copy them again.",
                )


def _would_match(store: CachedStore, pattern: str, path: str) -> bool:
    if store.kind(pattern) is Kind.FOLDER:
        return True
    root = Search(store).root(pattern)
    pattern = glob.escape(root) + pattern.removeprefix(root).rstrip("/").replace("**/", "*")
    return any(fnmatch.fnmatchcase(path, pattern + end) for end in ("", ".bin", "/*"))
