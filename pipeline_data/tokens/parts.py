"""Puts together the stations of a step for one split of a recipe."""

import bisect
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from .._native import kernels
from ..errors import RecipeError
from ..order.schedule import Rows, Schedule
from .assembly import RowRule
from .corpus import Corpus, Span, open_corpus
from .cutting import Cutting
from .history import History
from .plan import Plan
from .reader import DEFAULT_READING, Reading, RowReader, TokenFiles
from .recipe import Recipe
from .row_spaces import RowSpace, Windows
from .schedules import training_schedule, validation_schedule
from .source import Source


class Era(NamedTuple):
    """The stations for the steps from `start_step` until `seq_len` changes."""

    start_step: int
    seq_len: int
    row_space: RowSpace
    reader: RowReader


@dataclass(frozen=True)
class StreamParts:
    """What a `TokenStream` is a front for. The loader and the commands use these directly."""

    corpus: Corpus
    cutting: Cutting
    num_rows: dict[str, int]  # in a pass over each source, at the first `seq_len`
    schedule: Schedule
    files: TokenFiles
    eras: list[Era]
    history: History

    def era_at(self, step: int) -> Era:
        if len(self.eras) == 1:
            return self.eras[0]
        return self.eras[bisect.bisect_right(self.eras, step, key=lambda era: era.start_step) - 1]

    def plan(self, step: int, rows: Rows, how: Reading = DEFAULT_READING) -> Plan:
        source, pass_index, number = self.schedule.draws(step, rows)
        return self.era_at(step).row_space.plan(source, pass_index, number, how)

    @property
    def is_remote(self) -> bool:
        return self.files.table.has_remote_files or self.cutting.indexes.files.has_remote_files

    @cached_property
    def shortcut(self) -> "kernels.Shortcut | None":
        """`plan` and `read_and_assemble` in one call, if all rows are local windows."""
        _, _, space, reader = self.eras[0]
        if len(self.eras) > 1 or not isinstance(space, Windows) or self.is_remote:
            return None
        return kernels.Shortcut(self.schedule.kernel, space.kernel, reader.kernel, reader.rule)

    def __getstate__(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name != "shortcut"}


def open_parts(
    recipe: Recipe, split: str, seq_len: int, retry_seconds: float | None
) -> StreamParts:
    """`seq_len` is the first, or for validation the only one."""
    corpus = open_corpus(recipe, split, retry_seconds)
    cutting = Cutting(recipe, corpus)
    make = _training if split == "train" else _validation
    num_rows, schedule = make(recipe, corpus, cutting, seq_len)
    spans = corpus.all_spans
    files = TokenFiles([s.file for s in spans], [s.mask for s in spans], recipe.vocab_size)
    eras = list(_eras(recipe, schedule, cutting, files, pads=split == "validation"))
    history = History(recipe, split, seq_len, corpus.spans, schedule)
    return StreamParts(corpus, cutting, num_rows, schedule, files, eras, history)


def _training(
    recipe: Recipe, corpus: Corpus, cutting: Cutting, seq_len: int
) -> tuple[dict[str, int], Schedule]:
    count_rows, num_rows = partial(_rows_to_draw, recipe, corpus, cutting), {}
    for index, source in enumerate(recipe.sources):
        # A weight that follows the size must not become 0 in silence.
        count = count_rows if source.weight is None else cutting.num_rows
        num_rows[source.name] = count(index, seq_len, cutting.first_unit(index, seq_len))
    return num_rows, training_schedule(recipe, num_rows, count_rows, cutting.first_unit)


def _rows_to_draw(
    recipe: Recipe, corpus: Corpus, cutting: Cutting, index: int, seq_len: int, unit: int
) -> int:
    cutting.check(index, seq_len)
    if num_rows := cutting.num_rows(index, seq_len, unit):
        return num_rows
    source, name = recipe.sources[index], "seq_len" if unit == seq_len else "max_seq_len"
    raise RecipeError(
        f"Source {source.name!r} has nothing to train on: "
        f"{_too_short(source, corpus.spans[index], unit, name)}, or hold out fewer tokens."
    )


def _validation(
    recipe: Recipe, corpus: Corpus, cutting: Cutting, seq_len: int
) -> tuple[dict[str, int], Schedule]:
    if not any(corpus.spans):
        raise RecipeError(
            "The recipe has no validation data. "
            "Give a source validation_tokens, validation_fraction or validation_paths."
        )
    num_rows, faults = {}, {}
    for index, (source, spans) in enumerate(zip(recipe.sources, corpus.spans, strict=True)):
        if spans:
            cutting.check(index, seq_len)
        num_rows[source.name] = cutting.num_rows(index, seq_len, seq_len)
        if source.has_validation and not num_rows[source.name]:
            faults[source.name] = f"{_too_short(source, spans, seq_len)}, or hold out more tokens."
    if not any(num_rows.values()):
        raise RecipeError(f"The validation split is empty: {next(iter(faults.values()))}")
    for name, fault in faults.items():
        warnings.warn(f"Source {name!r} is missing from validation: {fault}", stacklevel=4)
    return num_rows, validation_schedule(recipe, num_rows, seq_len)


def _eras(
    recipe: Recipe, schedule: Schedule, cutting: Cutting, files: TokenFiles, *, pads: bool
) -> Iterator[Era]:
    eot, bos = (-1 if token_id is None else token_id for token_id in recipe.delimiters)
    for seq_len, same in itertools.groupby(schedule.legs, lambda pair: pair[0].seq_len):
        legs = list(same)
        units = {
            source: course.unit
            for leg, courses in legs
            for source, course in zip(leg.mix.sources.tolist(), courses, strict=True)
        }
        reader = RowReader(files, RowRule(seq_len, eot, bos, recipe.ignore_boundary_targets))
        start_step = legs[0][0].stretches[0].start_step
        yield Era(start_step, seq_len, cutting.row_space(seq_len, units, pads=pads), reader)


def _too_short(source: Source, spans: Sequence[Span], length: int, name: str = "seq_len") -> str:
    if source.is_packed:
        return f"no document of at most {length:,} tokens is left. Add files, raise seq_len"
    needs = f"a window takes {name} + 1 = {length + 1:,} tokens"
    if not spans:
        return f"{needs}, and none is left. Add files"
    longest = max(spans, key=lambda span: span.num_tokens)
    return (
        f"{needs}, and its longest file, {longest.file.path}, gives {longest.num_tokens:,}. "
        f"Join the files, lower {name}"
    )
