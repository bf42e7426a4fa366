"""The rows of any step, by the program in docs/order.md and from the scenario's memory.

Nothing here runs the package's code or reads a file of tokens.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline_data import Phase, Recipe, Source

from ..specification import ORDER
from .mixtures import in_plain_form, is_planned
from .scenario import File, Scenario
from .transforms import transformed

NO_TARGET = -100


class Row(NamedTuple):
    input_ids: NDArray[np.int64]
    targets: NDArray[np.int64]
    opens: NDArray[np.bool_]  # a segment starts at this position
    # For transforms, of its `seq_len + 1` tokens: their places in the source, or -1 for padding.
    places: NDArray[np.int64] | None = None


class Rows:
    """Those of one split. Ranks are forked after it is made, so they need not cut sources again."""

    def __init__(self, scenario: Scenario, split: str) -> None:
        self._recipe = recipe = scenario.recipe
        self._sources = {source.name: source for source in recipe.sources}
        self._files, self._is_training = scenario.files[split], split == "train"
        self._cut = functools.cache(self._cut_anew)
        self._joined = functools.cache(lambda name: _joined(self._files[name]))
        self._step = functools.lru_cache(32)(self._step_anew)
        sizes = {
            n: len(self._cut(n, recipe.seq_len, self._first_unit(n, recipe.seq_len)))
            for n in self._sources
        }
        self._weights: dict[str, Any] = sizes
        self._plan = SimpleNamespace(global_batch_size=recipe.global_batch_size, phases=[])
        self.num_steps: int | None = None
        if self._is_training:
            sizes = {
                n: self._num_rows(n, recipe.seq_len, self._first_unit(n, recipe.seq_len))
                for n in sizes
            }
            self._weights = {
                n: sizes[n] if s.weight is None else s.weight for n, s in self._sources.items()
            }
            if is_planned(recipe):
                self._weights, self._plan.phases = in_plain_form(recipe, sizes)
            else:
                self._plan.phases = [*_ramp(recipe), *_with_stairs(recipe, self._weights)]
            if recipe.batch_size_ramp:
                self._plan.global_batch_size = recipe.batch_size_ramp["start"]
            for name, seq_len in itertools.product(self._sources, recipe.seq_lens):
                self._cut(name, seq_len, self._first_unit(name, seq_len))
        else:
            last_step, rest = divmod(sum(sizes.values()) - 1, recipe.global_batch_size)
            self._plan.phases, self.num_steps = [_resize(last_step, rest + 1)], last_step + 1

    def batch_size(self, step: int) -> int:
        return self._timeline(step)[1] if self._is_training else self._recipe.global_batch_size

    def row(self, step: int, number: int) -> tuple[int, Row]:
        """The index of the row's source, and the row."""
        return self._step(step)(number)

    def _step_anew(self, step: int) -> Callable[[int], tuple[int, Row]]:
        first, size, tree, carried = self._timeline(step)
        seq_len = self._eras(step)[-1][1]

        def row(number: int) -> tuple[int, Row]:
            if number >= size:
                zeros = np.zeros(seq_len, np.int64)
                return -1, Row(zeros, zeros + NO_TARGET, np.arange(seq_len) == 0)
            sample = first + ORDER.permuted(size, (self._recipe.seed, "rows", first), number)
            before, after = ORDER.counts(tree, sample), ORDER.counts(tree, sample + 1)
            (name,) = (name for name in before if after[name] > before[name])
            shift, unit = course(name)
            rows, unit_rows = self._cut(name, seq_len, unit), unit // seq_len
            position = carried[name] + before[name] + shift
            num_rows = self._num_rows(name, seq_len, unit)
            if self._sources[name].shuffle == "documents":
                rows = self._cut(name, seq_len, unit, position // num_rows)
            found = ORDER.row_at(self._recipe, name, position, num_rows // unit_rows, unit_rows)
            if num_rows < len(rows):
                chosen = ORDER.permuted(len(rows) // unit_rows, ("fraction",), found // unit_rows)
                found = chosen * unit_rows + found % unit_rows
            own, source = rows[found], self._sources[name]
            if self._is_training and source.transforms:
                draw = step, position // num_rows, found
                own = Row(*transformed(self._recipe, source, self._joined(name), own, *draw))
            return list(self._sources).index(name), own

        course = functools.cache(functools.partial(self._course, step))
        return row

    def _num_rows(self, name: str, seq_len: int, unit: int) -> int:
        """In a pass."""
        source, count, unit_rows = (
            self._sources[name],
            len(self._cut(name, seq_len, unit)),
            unit // seq_len,
        )
        if source.shuffle == "documents" or not self._is_training:
            return count
        return _share(count // unit_rows, source.fraction) * unit_rows

    def _timeline(self, step: int) -> tuple[int, int, Any, dict[str, int]]:
        return tuple(ORDER.timeline(self._plan, self._weights, step))

    def _eras(self, step: int) -> list[tuple[int, int]]:
        """Up to `step`: each step at which `seq_len` is set, and its value."""
        changes = [(p.start_step, p.seq_len) for p in self._plan.phases if p.seq_len]
        return [(0, self._recipe.seq_len), *(change for change in changes if change[0] <= step)]

    def _course(self, step: int, name: str) -> tuple[int, int]:
        """For a source that `step` draws: its position less its draws, and its unit."""

        def num_units_of(length: int) -> int:
            return self._num_rows(name, length, length)

        starts, lengths = zip(*self._eras(step), strict=True)
        draws = [
            carried[name] + ORDER.counts(tree, first).get(name, 0)
            for first, _, tree, carried in map(self._timeline, starts)
        ]
        shift, length, unit = 0, 0, 0
        for before, after, seq_len in itertools.zip_longest(draws, draws[1:], lengths):
            if before == after or seq_len == length:
                continue
            if length:
                arguments = (length, unit), seq_len, num_units_of, self._is_packed(name)
                position, unit = ORDER.change_course(before + shift, *arguments)
                shift = position - before
            length, unit = seq_len, unit or self._first_unit(name, seq_len)
        return shift, unit

    def _is_packed(self, name: str) -> bool:
        return self._sources[name].packing != "windows"

    def _first_unit(self, name: str, seq_len: int) -> int:
        if self._is_packed(name) or not self._is_training:
            return seq_len
        unit = self._recipe.max_seq_len or self._recipe.seq_len
        return seq_len if unit % seq_len else unit

    def _cut_anew(self, name: str, seq_len: int, unit: int, pass_index: int = 0) -> list[Row]:
        source, files = self._sources[name], self._files[name]
        if source.shuffle == "documents":
            select: Any = source.select if self._is_training else None
            if self._is_training and source.fraction < 1:
                count = len(self._joined(name).ends)
                places = range(_share(count, source.fraction))
                select = sorted(ORDER.permuted(count, ("fraction",), place) for place in places)
            return _shuffled(
                self._recipe, source, _joined(files), select, pass_index, seq_len, unit
            )
        if self._is_packed(name):
            starts = np.cumsum([0, *(len(file.tokens) for file in files)]).tolist()
            pieces = [
                [(start + offset, length) for offset, length in row]
                for start, file in zip(starts, files, strict=False)
                for row in _packed(source, file, seq_len)
            ]
            return _of_pieces(pieces, self._joined(name), seq_len, source.pad_to_multiple)
        return [
            row for file in files for row in _windows(self._recipe, source, file, seq_len, unit)
        ]


def _targets_of(file: File) -> NDArray[np.int64]:
    return file.tokens if file.mask is None else np.where(file.mask, file.tokens, NO_TARGET)


def _windows(recipe: Recipe, source: Source, file: File, seq_len: int, unit: int) -> list[Row]:
    inputs, targets = file.tokens[:-1], _targets_of(file)[1:]
    ends = np.zeros(len(inputs), bool)  # the next token is another document's
    if source.boundaries == "index" or (recipe.eot_token_id, recipe.bos_token_id) != (None, None):
        ends[np.array(file.ends[:-1]) - 1] = True
    targets = np.where(ends & recipe.ignore_boundary_targets, NO_TARGET, targets)
    opens = np.roll(ends, 1) | (np.arange(len(inputs)) % seq_len == 0)
    size = len(inputs) // unit * unit
    return list(
        map(Row, *(array[:size].reshape(-1, seq_len) for array in (inputs, targets, opens)))
    )


def _packed(source: Source, file: File, seq_len: int) -> list[Any]:
    documents = list(itertools.pairwise([0, *file.ends]))
    options = source.packing, source.overlong, source.pad_to_multiple
    return list(ORDER.packed_rows(documents, len(file.tokens), seq_len, *options))


def _joined(files: list[File]) -> File:
    starts = np.cumsum([0, *(len(file.tokens) for file in files)]).tolist()
    ends = [start + end for start, file in zip(starts, files, strict=False) for end in file.ends]
    masks = [file.mask for file in files if file.mask is not None]
    return File(
        np.hstack([file.tokens for file in files]), ends, np.hstack(masks) if masks else None
    )


def _shuffled(
    recipe: Recipe,
    source: Source,
    file: File,
    select: Any,
    pass_index: int,
    seq_len: int,
    unit: int,
) -> list[Row]:
    documents = list(itertools.pairwise([0, *file.ends]))
    documents = documents if select is None else [documents[number] for number in select]
    arguments = documents, recipe.seed, source.name, pass_index, seq_len
    if source.packing != "windows":
        options = source.packing, source.overlong, source.pad_to_multiple
        return _of_pieces(ORDER.shuffled_rows(*arguments, *options), file, seq_len, options[2])
    rows, all_targets = [], _targets_of(file)
    for places in np.array(ORDER.shuffled_windows(*arguments, unit)):
        ends = np.isin(places[:-1] + 1, file.ends)
        targets = np.where(
            ends & recipe.ignore_boundary_targets, NO_TARGET, all_targets[places[1:]]
        )
        rows.append(Row(file.tokens[places[:-1]], targets, np.append(True, ends[:-1]), places))
    return rows


def _of_pieces(all_pieces: list[Any], file: File, seq_len: int, multiple: int) -> list[Row]:
    rows, ends, targets = [], set(file.ends), _targets_of(file)
    for pieces in all_pieces:
        row = Row(np.zeros(seq_len, np.int64), np.full(seq_len, NO_TARGET), np.zeros(seq_len, bool))
        column, places = 0, np.full(seq_len + 1, -1)
        for offset, length in pieces:
            count = length if length == seq_len and offset + length not in ends else length - 1
            row.input_ids[column : column + length] = file.tokens[offset : offset + length]
            row.targets[column : column + count] = targets[offset + 1 : offset + 1 + count]
            places[column : column + count + 1] = range(offset, offset + count + 1)
            row.opens[column] = True
            column += length + -length % multiple
        row.opens[column : column + 1] = True  # the padding, if there is any
        rows.append(row._replace(places=places))
    return rows


def _share(count: int, fraction: float) -> int:
    return math.ceil(round(count * fraction, 6))


def _with_stairs(recipe: Recipe, weights: dict[str, Any]) -> list[Any]:
    """Its phases, with one more for each stair of a transition that is reached."""
    phases, stairs = [], list[tuple[int, Any]]()
    for phase in [*recipe.phases, Phase(2**62)]:
        step = phase.start_step or 0
        while stairs and stairs[0][0] < step:
            start, weights = stairs.pop(0)
            phases.append(Phase(start, weights=weights))
        if phase.weights:
            stairs = ORDER.stairs(weights, phase.weights, step, phase.transition_steps)
        if stairs and stairs[0][0] == step:
            weights = stairs.pop(0)[1]
        phases.append(replace(phase, weights=weights, transition_steps=0))
    return phases[:-1]


def _ramp(recipe: Recipe) -> list[Any]:
    """Megatron's rule, step by step."""
    if not (ramp := recipe.batch_size_ramp):
        return []
    phases, step, trained, size, final = [], 0, 0, ramp["start"], recipe.global_batch_size
    while size < final:
        step, trained = step + 1, trained + size
        done = int(trained / (ramp["samples"] / ((final - ramp["start"]) // ramp["increment"])))
        if (grown := min(final, ramp["start"] + done * ramp["increment"])) != size:
            phases.append(_resize(step, size := grown))
    return phases


def _resize(step: int, size: int) -> SimpleNamespace:
    return SimpleNamespace(
        start_step=step, global_batch_size=size, skip_steps=0, weights=None, seq_len=None
    )
