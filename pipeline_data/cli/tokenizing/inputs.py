"""From the inputs of `tokenize` to the files of each source."""

import glob
import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from ...adapters.jsonl import refuse_repeats
from ...errors import TextFileError
from ...formats.discovery import mixed_splits
from ...storage.local import unreadable
from ...storage.paths import LOCAL, absolute, local, sort_key
from ...storage.search import Search
from ...storage.store import Kind
from ..console import CommandError, counted, note
from .records import format_by_name

_LITTER = re.compile(r"thumbs\.db|desktop\.ini|.*\.pyc", re.IGNORECASE)
_CONTAINER = re.compile(r".*\.(mds|pbin)(\.\w+)?|chunk-\d+-\d+(\.\w+)?\.bin")
_COMPANION = re.compile(
    r"(readme|license|_success|dataset_infos?|dataset_dict|state)(\.(md|txt|json))?", re.IGNORECASE
)


def find_sources(names: Sequence[str], out: Path, per_folder: bool) -> dict[str | None, list[str]]:
    """The files in the order given. What a folder or a glob holds is sorted.

    Without `per_folder` there is one source, under the name None.
    """
    search = Search(LOCAL)
    sources: dict[str | None, list[str]] = {}
    for name in names:
        root = search.root(local(name, error=TextFileError))
        files = _inputs_under(search, name, out, root if per_folder else None)
        for file in files:
            sources.setdefault(_sub_folder(root, file) if per_folder else None, []).append(file)
    for file in refuse_repeats([file for files in sources.values() for file in files]):
        if _CONTAINER.fullmatch(os.path.basename(file)):
            raise TextFileError(
                f"{file} is a container of another loader (MDS, litData or Modalities). Convert "
                'it as docs/tokenize.md shows under "Other containers".'
            )
    return sources


def _sub_folder(root: str, file: str) -> str:
    name, slash, _ = os.path.relpath(file, root).partition("/")
    if not slash:
        raise CommandError(
            f"--source-per-folder makes a source of each sub-folder of {root}, but {file} is in "
            "none. Move it into one, or name the folder above."
        )
    if not name.isprintable():
        raise CommandError(f"The name of the folder {name} is not printable. Rename it.")
    return name


def _inputs_under(search: Search, name: str, out: Path, sources_folder: str | None) -> list[str]:
    pattern = absolute(name)
    found = search.files(pattern)
    if found.get(pattern) is Kind.FILE:
        return [pattern]
    if not LOCAL.kind(pattern) and not glob.has_magic(name):
        raise unreadable(pattern, FileNotFoundError())
    own_folder = os.path.join(out.resolve(), "")
    files = {
        path
        for path in found
        if not _LITTER.fullmatch(os.path.basename(path))
        and not os.path.realpath(path).startswith(own_folder)
    }
    _refuse_splits(files, sources_folder)
    files = _without_leftovers(files)
    companions = {path for path in files if _COMPANION.fullmatch(os.path.basename(path))}
    if companions and any(map(format_by_name, files - companions)):
        note(f"Passing over {counted(len(companions), 'companion')}, such as {min(companions)}.")
        files -= companions
    if not files:
        raise TextFileError(f"{name} holds no file to tokenize. Check the path.")
    for path in files:
        if found[path] is not Kind.FILE:
            raise TextFileError(f"{path} is no regular file, or a broken link. Move it away.")
    root = search.root(pattern)
    if mixed := mixed_splits(sorted(os.path.relpath(path, root) for path in files)):
        note(
            f"{name} holds training data ({mixed[0]}) beside held-out data ({mixed[1]}), and all "
            "of it will be trained on. If that is not meant, give each its own --out."
        )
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


def _without_leftovers(files: set[str]) -> set[str]:
    """Of a saved dataset, keep the files that its state names. `map` leaves copies beside them."""
    datasets, listed = _saved_datasets(files), set()
    for folder in sorted(datasets):
        state = Path(folder, "state.json")
        try:
            entries = json.loads(state.read_bytes())["_data_files"]
            listed |= {os.path.join(folder, entry["filename"]) for entry in entries}
        except (ValueError, TypeError, KeyError, RecursionError):
            raise TextFileError(
                f"{state} does not list the files of a dataset. Copy it again, or name the files."
            ) from None
    if missing := listed - files:
        raise TextFileError(f"{min(missing)} is missing from its dataset. Copy the folder again.")
    return listed | {path for path in files if os.path.dirname(path) not in datasets}
