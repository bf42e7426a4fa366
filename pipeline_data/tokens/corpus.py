"""A recipe's files, opened and divided into training and validation."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from ..errors import RecipeError
from ..formats.file_sets import (
    open_token_files,
    refuse_narrow_dtype,
    refuse_unused_dtype,
    same_files,
)
from ..formats.token_file import TokenFile
from .recipe import Recipe, Source

SPLITS = ("train", "validation")


class Span(NamedTuple):
    """The tokens of one file that belong to one split."""

    file: TokenFile
    first_token: int
    num_tokens: int
    file_index: int = -1  # among the files of the split, source by source

    def num_windows(self, seq_len: int) -> int:
        return max(0, self.num_tokens - 1) // seq_len


class SourceSize(NamedTuple):
    """Of all that a source's `paths` name, before anything is held out."""

    num_files: int
    num_tokens: int


def open_split(recipe: Recipe, split: str) -> tuple[list[list[Span]], list[SourceSize]]:
    """The spans of each source, and its size."""
    training, validation, sizes = zip(
        *(_open_source(source, recipe.delimiter) for source in recipe.sources), strict=True
    )
    _refuse_overlap(recipe.sources, training, validation)
    indices = itertools.count()
    numbered = [
        [span._replace(file_index=next(indices)) for span in spans]
        for spans in (training if split == "train" else validation)
    ]
    return numbered, list(sizes)


def _tokens_held_out(source: Source, num_tokens: int) -> int:
    """How many of the `num_tokens` in a source's `paths` are for validation."""
    return source.validation_tokens or math.floor(
        Fraction(str(source.validation_fraction)) * num_tokens
    )


def _open_source(
    source: Source, delimiter: int | None
) -> tuple[list[Span], list[Span], SourceSize]:
    files, held_out = (
        open_token_files(patterns, source.dtype, ignore_loss_mask=source.ignore_loss_mask)
        for patterns in (source.paths, source.validation_paths or ())
    )
    refuse_unused_dtype(files + held_out, source.dtype)
    refuse_narrow_dtype(files + held_out, delimiter)
    total = sum(file.num_tokens for file in files)
    if source.validation_tokens > total:
        raise RecipeError(
            f"Source {source.name!r} has {total:,} tokens, fewer than its validation_tokens of "
            f"{source.validation_tokens:,}. Hold out fewer."
        )
    training, validation = [], [Span(file, 0, file.num_tokens) for file in held_out]
    left_to_train = total - _tokens_held_out(source, total)
    for file in files:
        cut = min(file.num_tokens, left_to_train)
        left_to_train -= cut
        if cut > 0 or file.num_tokens == 0:
            training.append(Span(file, 0, cut))
        if cut < file.num_tokens:
            validation.append(Span(file, cut, file.num_tokens - cut))
    return training, validation, SourceSize(len(files), total)


def _refuse_overlap(
    sources: Sequence[Source], training: Sequence[list[Span]], validation: Sequence[list[Span]]
) -> None:
    trained, held_out = (
        [
            (source.name, span)
            for source, spans in zip(sources, split, strict=True)
            for span in spans
        ]
        for split in (training, validation)
    )
    if not held_out:
        return
    for group in same_files([span.file for _, span in trained + held_out]):
        for name, span in (trained[i] for i in group if i < len(trained)):
            for holder, held in (held_out[i - len(trained)] for i in group if i >= len(trained)):
                if held.first_token < span.num_tokens:
                    raise RecipeError(
                        f"Source {name!r} trains on tokens of {span.file.path} that source "
                        f"{holder!r} holds out for validation. Narrow the paths of {name!r}."
                    )
