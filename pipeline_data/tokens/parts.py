"""Puts together the stations of a step for one split of a recipe."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .._native import kernels
from ..errors import RecipeError
from ..formats.token_file import TokenFile
from ..order.schedule import Rows, Schedule
from .assembly import RowRule
from .corpus import SourceSize, Span, open_split
from .history import History
from .plan import Plan
from .reader import RowReader
from .recipe import Recipe
from .row_spaces import Combined, Padding, RowSpace, Windows
from .schedules import training_schedule, validation_schedule


@dataclass(frozen=True)
class StreamParts:
    """What a `TokenStream` is a front for. The loader and the commands use these directly."""

    spans: list[list[Span]]  # of each source
    source_sizes: list[SourceSize]
    files: tuple[TokenFile, ...]  # of those spans, source by source
    schedule: Schedule
    row_space: RowSpace
    reader: RowReader
    history: History

    def plan(self, step: int, rows: Rows) -> Plan:
        return self.row_space.plan(*self.schedule.draws(step, rows))

    @cached_property
    def shortcut(self) -> "kernels.Shortcut | None":
        """`plan` and `read_and_assemble` in one call, if all rows are windows of local files."""
        space, reader = self.row_space, self.reader
        if not (isinstance(space, Windows) and reader.is_local):
            return None
        return kernels.Shortcut(self.schedule.kernel, space.kernel, reader.kernel, reader.rule)

    def __getstate__(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name != "shortcut"}


def open_parts(recipe: Recipe, split: str) -> StreamParts:
    spans, sizes = open_split(recipe, split)
    files = tuple(span.file for own in spans for span in own)
    row_space = _row_space(recipe, split, spans)
    num_rows = {source.name: row_space.num_rows[i] for i, source in enumerate(recipe.sources)}
    if split == "train":
        _refuse_empty_sources(recipe, spans, num_rows)
        schedule = training_schedule(recipe, num_rows)
    else:
        _refuse_empty_validation(recipe, spans, num_rows)
        schedule = validation_schedule(recipe, num_rows)
    rule = RowRule(
        recipe.seq_len,
        delimiter=-1 if recipe.delimiter is None else recipe.delimiter,
        delimiter_opens=recipe.bos_token_id is not None,
        ignore_boundary_targets=recipe.ignore_boundary_targets,
    )
    reader = RowReader(files, rule, recipe.vocab_size)
    history = History(recipe, split, spans, schedule.timeline)
    return StreamParts(spans, sizes, files, schedule, row_space, reader, history)


def _row_space(recipe: Recipe, split: str, spans: list[list[Span]]) -> RowSpace:
    spaces: list[RowSpace] = [Windows(dict(enumerate(spans)), recipe.seq_len)]
    if split == "validation":
        spaces.append(Padding(recipe.seq_len))
    return spaces[0] if len(spaces) == 1 else Combined(spaces, recipe.seq_len)


def _refuse_empty_sources(
    recipe: Recipe, spans: list[list[Span]], num_rows: Mapping[str, int]
) -> None:
    drawn = {source.name for source in recipe.sources if source.weight != 0}
    drawn |= {name for phase in recipe.phases for name, w in (phase.weights or {}).items() if w}
    for source, own in zip(recipe.sources, spans, strict=True):
        if source.name in drawn and not num_rows[source.name]:
            raise RecipeError(
                f"Source {source.name!r} has nothing to train on: "
                f"{_too_short(own, recipe.seq_len)}, or hold out fewer tokens."
            )


def _refuse_empty_validation(
    recipe: Recipe, spans: list[list[Span]], num_rows: Mapping[str, int]
) -> None:
    if not any(spans):
        raise RecipeError(
            "The recipe has no validation data. "
            "Give a source validation_tokens, validation_fraction or validation_paths."
        )
    if not any(num_rows.values()):
        raise RecipeError(
            "The validation split is empty: "
            f"{_too_short([*itertools.chain(*spans)], recipe.seq_len)}, or hold out more tokens."
        )
    for source, own in zip(recipe.sources, spans, strict=True):
        if source.has_validation and not num_rows[source.name]:
            warnings.warn(
                f"Source {source.name!r} is missing from validation: "
                f"{_too_short(own, recipe.seq_len)}, or hold out more tokens.",
                stacklevel=4,
            )


def _too_short(spans: Sequence[Span], seq_len: int) -> str:
    needs = f"a window takes seq_len + 1 = {seq_len + 1:,} tokens"
    if not spans:
        return f"{needs}, and none is left. Add files"
    longest = max(spans, key=lambda span: span.num_tokens)
    return (
        f"{needs}, and its longest file, {longest.file.path}, gives {longest.num_tokens:,}. "
        "Join the files, lower seq_len"
    )
