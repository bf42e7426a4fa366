"""One source of a recipe. No token file is touched."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import _checks
from ..batch.transforms import Transform, checked_transforms
from ..corpus.document_lists import DocumentList, GivenList, checked_list
from ..errors import RecipeError
from ..formats.dtypes import token_dtype
from ..rows.kinds import KINDS
from ..storage.paths import PathLike, absolute
from ..storage.urls import check_options

Paths = PathLike | Iterable[PathLike]

# For a field that may change at a resume, or of which the state holds the effect instead. Every
# other field is in the state, so that a resume refuses a change of a new one.
_NOT_IN_STATE = {"in_state": False}


@dataclass(frozen=True, init=False)
class Source:
    """Token files that are shuffled together and drawn from with one weight.

    Args:
        name: Part of the order, so a renamed source is a new one.
        paths: A file, a Megatron prefix, a folder or a glob, or a list of these. Each may be a URL.
        weight: Its share of the samples, or of its group's. By default shares follow the sizes.
        dtype: The type of the ids in files without a header, such as "uint16".
        passes: In place of weights: how often each of its rows comes. The stream then ends.
        fraction: Use only this share of its rows, or of its shuffled documents, in every pass.
        max_passes: It is never read more often than this.
        when_spent: What happens then: the stream will "end", or "drop" the source and go on.
        validation_tokens: Hold out this many tokens from its end, or from its shuffled documents.
        validation_fraction: Or hold out this share of its tokens.
        validation_paths: Or hold out these files. With no `paths`, the source is only validated on.
        packing: How its rows are made: "windows" of the file, or whole documents by "best_fit"
            (which cuts a few, and needs no time to start) or "whole" (which cuts none that fits).
        boundaries: What divides a window into segments: the "delimiter", or the file's "index".
        overlong: What "whole" does with a document that is longer than a row: "split", "truncate"
            or "drop". By default that is an error.
        pad_to_multiple: "whole" pads each document to a multiple of this many tokens.
        shuffle: What gets a new order in every pass: its "rows", or its "documents", which then
            make new rows.
        select: With `shuffle="documents"`, the only documents to use: their numbers, or the path of
            a `.npy` or a text file that has them.
        transforms: What changes its rows in training, in this order: `Exclude`, `FillInTheMiddle`,
            `MaskRepeats`, and functions of a row.
        loss_mask_paths: A mask for each file of `paths`, in their order.
        validation_loss_mask_paths: The same for `validation_paths`.
        ignore_loss_mask: Do not apply masks that are found beside the tokens.
        index_dir: Where the `index` command puts document ends. By default beside the tokens.
        storage_options: For URLs: "endpoint", "region" and so on, but no secrets.

    Example:
        >>> Source("web", "web/*.bin", weight=3, dtype="uint16", validation_tokens=10**6).weight
        3
    """

    name: str = field(metadata=_NOT_IN_STATE)
    paths: tuple[str, ...] = field(metadata=_NOT_IN_STATE)
    weight: float | None = field(metadata=_NOT_IN_STATE)
    dtype: np.dtype[Any] | None = field(metadata=_NOT_IN_STATE)
    max_passes: float | None = field(metadata=_NOT_IN_STATE)
    validation_tokens: int = field(metadata=_NOT_IN_STATE)
    validation_paths: tuple[str, ...] | None = field(metadata=_NOT_IN_STATE)
    ignore_loss_mask: bool = field(metadata=_NOT_IN_STATE)
    # These defaults are what a pickled recipe or a state means by a missing key, so they stay.
    validation_fraction: float = field(default=0, metadata=_NOT_IN_STATE)
    packing: str = "windows"
    boundaries: str = "delimiter"
    overlong: str | None = None
    pad_to_multiple: int = 1
    loss_mask_paths: tuple[str, ...] | None = field(default=None, metadata=_NOT_IN_STATE)
    validation_loss_mask_paths: tuple[str, ...] | None = field(default=None, metadata=_NOT_IN_STATE)
    index_dir: str | None = field(default=None, metadata=_NOT_IN_STATE)
    storage_options: dict[str, Any] | None = field(default=None, hash=False, metadata=_NOT_IN_STATE)
    shuffle: str = "rows"
    select: str | DocumentList | None = field(default=None, metadata=_NOT_IN_STATE)
    transforms: tuple[Transform, ...] = field(default=(), metadata=_NOT_IN_STATE)
    passes: float | None = field(default=None, metadata=_NOT_IN_STATE)
    fraction: float = 1
    when_spent: str = field(default="end", metadata=_NOT_IN_STATE)

    def __init__(
        self,
        name: str,
        paths: Paths | None = None,
        *,
        weight: float | None = None,
        dtype: DTypeLike | None = None,
        passes: float | None = None,
        fraction: float = 1,
        max_passes: float | None = None,
        when_spent: str = "end",
        validation_tokens: int = 0,
        validation_fraction: float = 0,
        validation_paths: Paths | None = None,
        packing: str = "windows",
        boundaries: str = "delimiter",
        overlong: str | None = None,
        pad_to_multiple: int = 1,
        shuffle: str = "rows",
        select: GivenList | None = None,
        transforms: Iterable[Transform] = (),
        loss_mask_paths: Paths | None = None,
        validation_loss_mask_paths: Paths | None = None,
        ignore_loss_mask: bool = False,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise RecipeError(
                f"The name of a source must be a string that is not empty, not "
                f"{_checks.shown(name)}."
            )
        if "://" in name:
            raise RecipeError("The name of a source is a URL. Write Source(name, paths).")
        of = f"of source {name!r}"
        validation_paths = _optional_patterns(f"validation_paths {of}", validation_paths)
        if overlong is not None:
            overlong = _one_of(f"overlong {of}", overlong, "split", "truncate", "drop")
        if paths is None and validation_paths is None:
            raise RecipeError(f"Source {name!r} lacks the key 'paths'. Add it.")
        if validation_paths and (paths is None or paths == ()):
            if weight or passes:
                raise RecipeError(f"Source {name!r} has a weight, but no paths to train on.")
            paths, weight = (), 0
        else:
            paths = _patterns(f"paths {of}", paths)
        if isinstance(validation_tokens, float) and 0 < validation_tokens < 1:
            raise TypeError(
                f"validation_tokens {of} counts tokens, so it cannot be {validation_tokens}. "
                "For a share, use validation_fraction."
            )
        vars(self).update(
            name=name,
            paths=paths,
            weight=None if weight is None else _amount(f"weight {of}", weight),
            dtype=None if dtype is None else token_dtype(dtype),
            max_passes=None if max_passes is None else _amount(f"max_passes {of}", max_passes),
            validation_tokens=_integer(f"validation_tokens {of}", validation_tokens, 0),
            validation_fraction=_amount(f"validation_fraction {of}", validation_fraction),
            validation_paths=validation_paths,
            ignore_loss_mask=_checks.flag(f"ignore_loss_mask {of}", ignore_loss_mask),
            packing=_one_of(f"packing {of}", packing, *dict.fromkeys(p for p, _ in KINDS)),
            shuffle=_one_of(f"shuffle {of}", shuffle, *(s for p, s in KINDS if p == packing)),
            select=None if select is None else checked_list(f"select {of}", select),
            boundaries=_one_of(f"boundaries {of}", boundaries, "delimiter", "index"),
            transforms=checked_transforms(f"transforms {of}", transforms),
            passes=None if passes is None else _amount(f"passes {of}", passes),
            fraction=_amount(f"fraction {of}", fraction),
            when_spent=_one_of(f"when_spent {of}", when_spent, "end", "drop"),
            overlong=overlong,
            pad_to_multiple=_integer(f"pad_to_multiple {of}", pad_to_multiple, 1),
            loss_mask_paths=_optional_patterns(f"loss_mask_paths {of}", loss_mask_paths),
            validation_loss_mask_paths=_optional_patterns(
                f"validation_loss_mask_paths {of}", validation_loss_mask_paths
            ),
            index_dir=None if index_dir is None else absolute(index_dir, error=RecipeError),
            storage_options=check_options(storage_options) or None,
        )
        self._check_options_fit()
        self._check_amounts()
        if max_passes == 0:
            raise RecipeError(f"max_passes {of} must be above 0. To draw nothing, use weight=0.")
        if validation_fraction >= 1:
            raise RecipeError(
                f"validation_fraction {of} must be below 1, not {validation_fraction}. "
                "For 3%, write 0.03."
            )
        ways = ("validation_tokens", "validation_fraction", "validation_paths")
        if len(given := [way for way in ways if getattr(self, way)]) > 1:
            raise RecipeError(f"Source {name!r} has both {given[0]} and {given[1]}. Keep one.")

    @property
    def has_validation(self) -> bool:
        """Whether it holds any tokens out."""
        return bool(self.validation_tokens or self.validation_fraction or self.validation_paths)

    @property
    def is_packed(self) -> bool:
        """Whether its rows are made of documents, and not windows."""
        return self.packing != "windows"

    @property
    def needs_ends(self) -> bool:
        """Whether its rows depend on where its files say that documents end."""
        return self.is_packed or self.boundaries == "index" or self.shuffle == "documents"

    def _check_amounts(self) -> None:
        name = self.name
        if not 0 < self.fraction <= 1:
            raise RecipeError(
                f"fraction of source {name!r} must be above 0 and at most 1, not {self.fraction}. "
                "For 3%, write 0.03. To repeat a source, use passes."
            )
        if self.when_spent == "drop" and not self.max_passes:
            raise RecipeError(f'Source {name!r} has when_spent="drop", but no max_passes. Add it.')
        if self.passes and self.max_passes and self.passes > self.max_passes:
            raise RecipeError(f"Source {name!r} has passes above its max_passes. Leave those out.")

    def _check_options_fit(self) -> None:
        if self.packing != "whole" and (self.overlong or self.pad_to_multiple > 1):
            key = "overlong" if self.overlong else "pad_to_multiple"
            raise RecipeError(
                f'Source {self.name!r} has {key}, which only packing="whole" takes. Set that '
                f"packing, or leave {key} out."
            )
        if self.select is not None and self.shuffle != "documents":
            raise RecipeError(f'Source {self.name!r} has select, which needs shuffle="documents".')
        for files, masks in (
            ("paths", "loss_mask_paths"),
            ("validation_paths", "validation_loss_mask_paths"),
        ):
            if getattr(self, masks) and not getattr(self, files):
                raise RecipeError(f"Source {self.name!r} has {masks}, but no {files}. Add them.")


def _patterns(name: str, paths: Any) -> tuple[str, ...]:
    is_list = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | Mapping)
    patterns = list(paths) if is_list else [paths]
    if not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        shown = _checks.shown(paths)
        raise TypeError(f"{name} must be a path or a list of paths, not {shown}.")
    if not patterns or "" in patterns:
        raise RecipeError(f"{name} is empty. Name a file, a Megatron prefix, a folder or a glob.")
    return tuple(absolute(pattern, error=RecipeError) for pattern in patterns)


def _optional_patterns(name: str, paths: Any) -> tuple[str, ...] | None:
    return None if paths is None else _patterns(name, paths)


def _integer(name: str, value: Any, minimum: int) -> int:
    return _checks.integer(name, value, minimum, _checks.INT64_MAX, error=RecipeError)


def _amount(name: str, value: Any) -> float:
    return _checks.amount(name, value, error=RecipeError)


def _one_of(name: str, value: Any, *choices: str) -> str:
    return _checks.one_of(name, value, choices, error=RecipeError)
