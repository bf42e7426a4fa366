"""Loss masks: one value for each token of a file, which says whether it may be a target."""

import os
from functools import partial
from posixpath import basename, dirname, join
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._allow import Report, doubt
from ..errors import TokenFileError
from ..formats import mask_names, megatron, npy
from ..formats.candidate import Candidate, open_candidate
from ..formats.token_file import TokenFile
from ..storage.arrays import FileArray, Layout, digest_of, read_sample, sample_ranges
from ..storage.cached import CachedStore
from ..storage.store import Kind
from .shards import Shard

_SAMPLE_TOKENS = 4096


class Mask(NamedTuple):
    """Its values are bytes, 1 to train, or GPT-NeoX's labels, of which negative ones are masked."""

    array: FileArray
    digest: bytes  # of a sample, whatever its layout: states hold it

    def read(self, start: int, count: int) -> NDArray[np.bool_]:
        return _is_trained(self.array.path, self.array.read(start, count))


def open_mask(store: CachedStore, path: str, tokens: TokenFile) -> Mask:
    with open_candidate(store, path) as candidate:
        layout = _layout_of(candidate, tokens)
        array = candidate.array(layout)
        sample = read_sample(candidate.read, layout, _SAMPLE_TOKENS)
    mask = Mask(array, digest_of(_is_trained(path, sample).data))
    if layout.dtype.itemsize > 1:
        first = sample_ranges(layout.num_tokens, _SAMPLE_TOKENS)[0]
        check_labels(mask, tokens, 0, sample[: len(first)], tokens.read(0, len(first)))
    return mask


def report_lost_mask(
    store: CachedStore, tokens: TokenFile, shard: Shard | None, report: Report
) -> None:
    """For a file without a mask: whether it once had one."""
    path = os.fspath(tokens)
    if shard and shard.has_mask:
        fault = f"`tokenize` wrote one, {shard.entry['name']}.bin.loss"
    elif mask_names.is_open_instructs(path):
        fault = f"open-instruct wrote one, {basename(mask_names.masks_of(path)[1])}"
    elif orphan := _orphan_of(store, path, tokens.num_tokens):
        fault = f"{orphan} has its size, and no tokens of its own"
    else:
        return
    message = f"{path} has no loss mask, so its prompts would be trained on. But {fault}."
    report(doubt("missing_masks", f"{message} Copy that to {path}.loss."))


def _orphan_of(store: CachedStore, path: str, num_tokens: int) -> str | None:
    def orphans(folder: str) -> dict[int, str]:
        names, found = store.names_in(folder) or (), {}
        for name in names:
            is_orphan = mask_names.is_mask(name) and mask_names.stem_of(name) not in names
            if is_orphan and store.kind(mask := join(folder, name)) is Kind.FILE:
                with store.open(mask) as file:
                    found[file.size_bytes] = mask
        return found

    for folder in map(dirname, store.names_of(path)):
        if found := store.remember(("orphans", folder), partial(orphans, folder)).get(num_tokens):
            return found
    return None


def check_labels(
    mask: Mask, tokens: TokenFile, start: int, labels: NDArray[Any], ids: NDArray[Any]
) -> None:
    if len(wrong := np.flatnonzero((labels >= 0) & (labels != ids))):
        raise TokenFileError(
            f"{mask.array.path} has the label {labels[wrong[0]]:,} at offset "
            f"{start + wrong[0]:,}, where {tokens.path} has the id {ids[wrong[0]]:,}. A label is "
            "its own token's id, or negative. Check that the two belong together, and that the "
            "labels are not shifted."
        )


def bad_value_error(path: str, value: int) -> TokenFileError:
    return TokenFileError(
        f"{path} has the value {value}, but a loss mask has only 0 and 1. It is damaged, or it is "
        "no mask: copy it again, or check loss_mask_paths."
    )


def _layout_of(candidate: Candidate, tokens: TokenFile) -> Layout:
    size_bytes, path = candidate.file.size_bytes, candidate.path
    layout = megatron.parse(candidate) or npy.parse(candidate, may_be_bool=True)
    layout = layout or Layout("raw", np.dtype(np.uint8), 0, size_bytes)
    has_labels = layout.format == "megatron" and layout.dtype.kind == "i"
    if layout.dtype.itemsize > 1 and not has_labels:
        raise TokenFileError(
            f"{path} holds {layout.dtype.name}, but a loss mask holds bools or bytes, or signed "
            "labels in a Megatron pair. Save it again, with .astype(bool)."
        )
    if layout.num_tokens != tokens.num_tokens:
        raise TokenFileError(
            f"The loss mask {path} has {layout.num_tokens:,} values, but {tokens.path} has "
            f"{tokens.num_tokens:,} tokens. Copy both again, or check that they belong together "
            "and that the dtype is right. A mask has one value a token, and is not shifted."
        )
    return layout


def _is_trained(path: str, values: NDArray[Any]) -> NDArray[np.bool_]:
    if values.itemsize > 1:
        return values >= 0
    if (largest := int(values.view(np.uint8).max(initial=0))) > 1:
        raise bad_value_error(path, largest)
    return values.astype(bool)
