"""From a source's patterns to its token files in order, each with the name of its loss mask."""

import re
import warnings
from collections.abc import Callable, Sequence
from posixpath import basename, dirname
from typing import NamedTuple

from ..errors import TokenFileError
from ..storage.paths import sort_key
from ..storage.survey import Survey
from ..storage.threads import in_parallel
from . import mask_names
from .discovery import Report, find_mask_files, find_token_files, raise_error

StoreOf = Callable[[str], Survey]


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
    report: Report = raise_error,
) -> list[Listed]:
    """A fault after which the work can go on is passed to `report`, which by default raises it."""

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
            files = _with_masks_beside(store_of, files, ignore_loss_mask)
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
    stems = [mask_names.tokens_of(mask) or mask.removesuffix(".loss") for mask in masks]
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


def _with_masks_beside(store_of: StoreOf, files: list[Listed], ignore: bool) -> list[Listed]:
    paths = {file.path for file in files}
    tokens = [file for file in files if mask_names.tokens_of(file.path) not in paths]
    # GPT-NeoX's labels look like tokens. They are taken for such only if they are named exactly.
    labels = {f for f in tokens if mask_names.is_neox_labels(f.path) and not _is_named(f)}
    if ignore:
        return [file for file in tokens if file not in labels]
    if labels:
        raise mask_names.mask_error(min(labels).path)

    forbidden: list[str] = []

    def with_mask(file: Listed) -> Listed:
        store, partner = store_of(file.path), mask_names.mask_of(file.path)
        if partner in paths:
            return file._replace(mask_path=partner)
        if store.has_file(file.path + ".loss"):
            return file._replace(mask_path=file.path + ".loss")
        # Tokens that are forbidden too get an error when they are opened, which says enough.
        if store.is_forbidden(file.path + ".loss") and store.has_file(file.path):
            forbidden.append(file.path + ".loss")
        if partner and store.kind(partner):
            warnings.warn(
                f"{file.path} has the loss mask {partner} beside it, which is not applied, so "
                "every token is trained on. Name it in loss_mask_paths, or set ignore_loss_mask.",
                stacklevel=1,
            )
        return file

    tokens = in_parallel(with_mask, tokens)
    _refuse_lost_masks(tokens)
    if forbidden:
        warnings.warn(
            f"The server does not say whether there is a loss mask {min(forbidden)}, so every "
            "token is trained on. If there is one, get permission to read it, or sign its URL "
            "too. If there is none, set ignore_loss_mask.",
            stacklevel=1,
        )
    return tokens


def _is_named(file: Listed) -> bool:
    return file.pattern.removesuffix(".bin").removesuffix(".idx") + ".bin" == file.path


def _refuse_lost_masks(files: list[Listed]) -> None:
    masked = {(file.pattern, dirname(file.path)): file for file in files if file.mask_path}
    for file in files:
        if not file.mask_path and (other := masked.get((file.pattern, dirname(file.path)))):
            raise TokenFileError(
                f"{other.path} has a loss mask, but {file.path} has none. If it was lost, copy it "
                "again. Otherwise name the files with and without masks apart, in a list."
            )
