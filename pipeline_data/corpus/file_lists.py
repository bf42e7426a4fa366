"""From a source's patterns to its token files in order, each with the name of its loss mask."""

import re
from collections.abc import Callable, Sequence
from posixpath import basename
from typing import NamedTuple

from .._allow import Report, doubt
from ..errors import TokenFileError
from ..formats import mask_names
from ..storage.cached import CachedStore
from ..storage.paths import sort_key
from ..storage.waiting import in_parallel
from .discovery import find_mask_files, find_token_files
from .shards import shard_of

StoreOf = Callable[[str], CachedStore]


class Listed(NamedTuple):
    path: str
    pattern: str  # that has found it
    mask_path: str | None = None


def list_files(
    store_of: StoreOf,
    patterns: Sequence[str],
    mask_patterns: Sequence[str] | None,
    *,
    ignore_loss_mask: bool,
    report: Report,
) -> list[Listed]:
    """A fault after which the work can go on is passed to `report`."""

    def find(pattern: str) -> list[Listed]:
        try:
            paths = find_token_files(store_of(pattern), pattern, report)
        except TokenFileError as error:
            report(error)
            return []
        return [Listed(path, pattern) for path in paths]

    files = [file for found in in_parallel(find, patterns) for file in found]
    try:
        if mask_patterns:
            found = in_parallel(lambda own: find_mask_files(store_of(own), own), mask_patterns)
            files = _with_named_masks(files, [path for paths in found for path in paths])
        else:
            files = _with_masks_beside(store_of, files, ignore_loss_mask, report)
    except TokenFileError as error:
        report(error)
        files = [file for file in files if not mask_names.is_mask(file.path)]
    return sorted(files, key=lambda file: sort_key(file.path))


def _with_named_masks(files: list[Listed], masks: list[str]) -> list[Listed]:
    named = set(masks)
    files = [file for file in files if file.path not in named]  # a folder may hold both
    if len(files) != len(masks):
        raise TokenFileError(
            f"There are {len(files):,} token files but {len(masks):,} loss masks, such as "
            f"{masks[0]}. Name one mask for each file in loss_mask_paths, in the order of paths."
        )
    _refuse_other_order([file.path for file in files], masks)
    return [file._replace(mask_path=mask) for file, mask in zip(files, masks, strict=True)]


def _refuse_other_order(paths: list[str], masks: list[str]) -> None:
    """Shards of equal size would take each other's masks in silence, so compare their names."""
    stems = [mask_names.stem_of(mask) for mask in masks]
    keys: list[Callable[[str], str]] = [str, basename, _numbers_in]
    for key in keys:
        own, of_masks = list(map(key, paths)), list(map(key, stems))
        named = dict(zip(own, paths, strict=True))
        if own == of_masks and len(named) == len(own):
            return
        if key is _numbers_in and sorted(own) != sorted(of_masks):
            return  # the masks are numbered in a way of their own
        for path, mask, own_key, mask_key in zip(paths, masks, own, of_masks, strict=True):
            if mask_key != own_key and mask_key in named:
                raise TokenFileError(
                    f"{mask} is the mask of {named[mask_key]}, but stands in the place of "
                    f"{path}'s. Give loss_mask_paths the order of paths. If sorting gives them "
                    "different orders, name each file in a list."
                )


def _numbers_in(path: str) -> str:
    return " ".join(re.findall(r"\d+", basename(path)))


def _with_masks_beside(
    store_of: StoreOf, files: list[Listed], ignore: bool, report: Report
) -> list[Listed]:
    paths = {file.path for file in files}
    tokens = [file for file in files if mask_names.tokens_of(file.path) not in paths]
    # GPT-NeoX's labels look like tokens. They are taken for such only if they are named exactly.
    labels = {f for f in tokens if mask_names.is_neox_labels(f.path) and not _is_named(f)}
    if ignore:
        return [file for file in tokens if file not in labels]
    if labels:
        raise mask_names.mask_error(min(labels).path)
    masks = in_parallel(lambda file: mask_beside(store_of(file.path), file.path, report), tokens)
    tokens = [file._replace(mask_path=mask) for file, mask in zip(tokens, masks, strict=True)]
    _report_lost_masks(tokens, report)
    return tokens


def mask_beside(store: CachedStore, path: str, report: Report) -> str | None:
    """The mask beside a token file, or beside what it is a link to."""
    names = [mask for name in store.names_of(path) for mask in mask_names.masks_of(name)]
    if found := next(filter(store.has_side_file, names), None):
        return found
    # Tokens that are forbidden too get an error when they are opened, which says enough.
    forbidden = next(filter(store.is_forbidden, names), None)
    if forbidden and store.has_file(path) and not shard_of(store, path):
        report(
            doubt(
                "missing_masks",
                f"The server does not say whether there is a loss mask {forbidden}. If there is "
                "one, get permission to read it, or name its signed URL in loss_mask_paths. If "
                "there is none, set ignore_loss_mask.",
            )
        )
    return None


def _is_named(file: Listed) -> bool:
    return file.pattern.removesuffix(".bin").removesuffix(".idx") + ".bin" == file.path


def _report_lost_masks(files: list[Listed], report: Report) -> None:
    masked = {file.pattern: file for file in files if file.mask_path}
    for file in files:
        if not file.mask_path and (other := masked.get(file.pattern)):
            message = (
                f"{other.path} has a loss mask, but {file.path} has none. If it was lost, copy it "
                "again. Otherwise name the files with and without masks apart, in a list."
            )
            return report(doubt("missing_masks", message))
    return None
