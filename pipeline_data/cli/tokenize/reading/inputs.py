"""From the inputs of `tokenize` to the files of each source."""

import argparse
import glob
import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from ....adapters.jsonl import refuse_repeats
from ....corpus.discovery import mixed_splits
from ....errors import TextFileError
from ....storage.cached import CachedStore
from ....storage.local import unreadable
from ....storage.paths import absolute, read_whole, sort_key, store_of
from ....storage.search import Search
from ....storage.store import Kind, Store
from ....storage.urls import is_url
from ....storage.waiting import in_parallel
from ...console import CommandError, counted, note
from ..converter import way_round
from .chunks import InputFile
from .formats import format_by_name

Sources = dict[str | None, list[InputFile]]

_PACKED = re.compile(r"\.(gz|zst|zstd)$", re.IGNORECASE)
_PLAIN_TEXT = re.compile(r"[^.]*|.*\.(txt|text|raw|tokens|train|valid|val|test)", re.IGNORECASE)
_LITTER = re.compile(r"thumbs\.db|desktop\.ini|.*\.pyc", re.IGNORECASE)
_CONTAINER = re.compile(r".*\.(mds|pbin)(\.\w+)?|chunk-\d+-\d+(\.\w+)?\.bin")
_COMPANION = re.compile(
    r"(readme|license|_success|dataset_infos?|dataset_dict|state)(\.(md|txt|json))?", re.IGNORECASE
)


def find_sources(arguments: argparse.Namespace, out: Path) -> Sources:
    """The files in the order given. What a folder or a glob holds is sorted.

    Without --source-per-folder there is one source, under the name None.
    """
    sources: Sources = {}
    for name in arguments.inputs:
        pattern = absolute(name, error=TextFileError)
        store = store_of(pattern, dict(arguments.storage_option) if is_url(pattern) else None)
        cached = CachedStore(store)
        if not cached.kind(pattern) and not glob.has_magic(pattern):
            if is_url(pattern):
                _sizes(store, [pattern])  # the store says whether it is missing or forbidden
            raise unreadable(pattern, FileNotFoundError())
        root = Search(cached).root(pattern) if arguments.source_per_folder else None
        paths = _inputs_under(cached, pattern, out, root)
        for path, size in zip(paths, _sizes(cached, paths), strict=True):
            source = None if root is None else _sub_folder(root, path)
            sources.setdefault(source, []).append(InputFile(path, size, store))
    paths = refuse_repeats([file.path for files in sources.values() for file in files])
    for path in paths:
        if _CONTAINER.fullmatch(os.path.basename(path)):
            raise TextFileError(
                f"{path} is a container of another loader (MDS, litData or Modalities). Convert "
                'it as docs/reference/files.md shows under "Other containers".'
            )
    if "copies" not in arguments.allow:
        _refuse_copies(paths)
    if "mixed_splits" not in arguments.allow:
        _refuse_mixed_splits(paths)
    return sources


def _sizes(store: Store, paths: Sequence[str]) -> list[int]:
    def remote_size(path: str) -> int:
        with store.open(path) as file:
            return file.size_bytes

    return in_parallel(remote_size, paths) if is_url(paths[0]) else [*map(os.path.getsize, paths)]


def _refuse_copies(paths: Sequence[str]) -> None:
    """Such as 0.jsonl beside 0.jsonl.gz, or beside 0.parquet."""
    first_of: dict[str, str] = {}
    for path in paths:
        stem = _PACKED.sub("", path)
        stem = f"{os.path.splitext(stem)[0]}/records" if format_by_name(stem) else stem
        if (other := first_of.setdefault(stem, path)) != path:
            raise CommandError(
                f"{other} and {path} look like two copies of one file, which would be trained on "
                f"twice. Name one kind, with a glob such as '*{os.path.splitext(path)[1]}'. "
                f"{way_round('copies', 'If they differ')}"
            )


def _refuse_mixed_splits(paths: Sequence[str]) -> None:
    """Names such as train.py and test.py say nothing about the data, and do not count."""
    paths = [
        path
        for path in paths
        if format_by_name(path) or _PLAIN_TEXT.fullmatch(_PACKED.sub("", os.path.basename(path)))
    ]
    paths = [os.path.normpath(f"/{path.lstrip('/')}") for path in paths]  # URLs too
    shared = len(os.path.commonpath(paths)) if paths else 0
    if paths and (mixed := mixed_splits([path[shared:].lstrip("/") for path in paths])):
        raise CommandError(
            f"The input holds training data ({mixed[0]}) beside held-out data ({mixed[1]}), and "
            "all of it would be trained on. Give each its own --out, with a glob such as "
            f"'*train*'. {way_round('mixed_splits', 'To train on both')}"
        )


def _sub_folder(root: str, file: str) -> str:
    name, slash, _ = file.removeprefix(root).lstrip("/").partition("/")
    if not slash:
        raise CommandError(
            f"--source-per-folder makes a source of each sub-folder of {root}, but {file} is in "
            "none. Move it into one, or name the folder above."
        )
    if not name.isprintable():
        raise CommandError(f"The name of the folder {name} is not printable. Rename it.")
    return name


def _inputs_under(
    store: CachedStore, pattern: str, out: Path, sources_folder: str | None
) -> list[str]:
    if store.kind(pattern) is Kind.FILE:
        return [pattern]
    found = Search(store).files(pattern)
    own_folder = os.path.join(out.resolve(), "")
    files = {
        path
        for path in found
        if not _LITTER.fullmatch(os.path.basename(path))
        and not os.path.realpath(path).startswith(own_folder)
    }
    _refuse_splits(files, sources_folder)
    files = _without_leftovers(store, files)
    companions = {path for path in files if _COMPANION.fullmatch(os.path.basename(path))}
    if companions and any(map(format_by_name, files - companions)):
        note(f"Passing over {counted(len(companions), 'companion')}, such as {min(companions)}.")
        files -= companions
    if not files:
        raise TextFileError(f"{pattern} holds no file to tokenize. Check the path.")
    for path in files:
        if found[path] is not Kind.FILE:
            raise TextFileError(f"{path} is no regular file, or a broken link. Move it away.")
    return sorted(files, key=sort_key)


def _saved_datasets(files: Collection[str]) -> set[str]:
    """The folders that `save_to_disk` of the `datasets` library has written."""
    states = {os.path.dirname(path) for path in files if path.endswith("/state.json")}
    return {folder for folder in states if f"{folder}/dataset_info.json" in files}


def _refuse_splits(files: Collection[str], sources_folder: str | None) -> None:
    """Refuse a saved dataset of several splits, unless `sources_folder` makes each a source."""
    datasets = _saved_datasets(files)
    for parent in sorted({*map(os.path.dirname, datasets)} - {sources_folder}):
        splits = sorted(folder for folder in datasets if os.path.dirname(folder) == parent)
        if len(splits) > 1 and f"{parent}/dataset_dict.json" in files:
            raise CommandError(
                f"{parent} holds the splits {', '.join(map(os.path.basename, splits))}, which "
                f"would be mixed. Name the folder of each that you want, such as {splits[-1]}"
            )


def _without_leftovers(store: Store, files: set[str]) -> set[str]:
    """Of a saved dataset, keep the files that its state names. `map` leaves copies beside them."""
    datasets, listed = _saved_datasets(files), set()
    for folder in sorted(datasets):
        state = f"{folder}/state.json"
        try:
            entries = json.loads(read_whole(store, state))["_data_files"]
            listed |= {os.path.join(folder, entry["filename"]) for entry in entries}
        except (ValueError, TypeError, KeyError, RecursionError):
            raise TextFileError(
                f"{state} does not list the files of a dataset. Copy it again, or name the files."
            ) from None
    if missing := listed - files:
        raise TextFileError(f"{min(missing)} is missing from its dataset. Copy the folder again.")
    return listed | {path for path in files if os.path.dirname(path) not in datasets}
