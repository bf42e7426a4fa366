"""The batch of any step, as a pure function of the recipe and the step number."""

import itertools
import math
from array import array
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _checks
from .._native import kernels
from ..errors import RecipeError, StateError
from ..files.reader import WindowReader
from ..order.permutation import hash_key, integer_array
from ..order.timeline import Timeline
from .batch import Batch, RowRule, checked_fields, empty_batch, mark_padding
from .corpus import SPLITS, Span, open_corpus
from .history import History
from .recipe import Recipe

Rows = slice | range | Sequence[int] | NDArray[Any] | None


class Locations(NamedTuple):
    """Where each row comes from. All four are -1 for a row that pads the validation split."""

    source: NDArray[np.int64]  # an index in `recipe.sources`
    file: NDArray[np.int64]  # an index in `stream.files`
    offset: NDArray[np.int64]  # of the window in its file, in tokens
    pass_index: NDArray[np.int64]


class TokenStream:
    """The steps of one split of a recipe. Making it opens and checks every file.

    It starts no thread and never changes, so threads and forked processes may share it. Loading
    its pickle touches no file.
    """

    def __init__(self, recipe: Recipe, *, split: str = "train") -> None:
        if not isinstance(recipe, Recipe):
            raise TypeError(
                f"recipe must be a Recipe, not {recipe!r}. Recipe.from_toml reads one from a file."
            )
        self.recipe = recipe
        self.split = _checks.one_of("split", split, SPLITS)
        self._spans = open_corpus(recipe)[split]
        self.files = tuple(span.file for spans in self._spans for span in spans)
        self.num_windows = {
            source.name: sum(span.num_windows(recipe.seq_len) for span in spans)
            for source, spans in zip(recipe.sources, self._spans, strict=True)
        }
        self.num_steps: int | None
        if split == "train":
            self._timeline = self._training_timeline()
            self._num_samples = _checks.INT64_MAX
            self.num_steps, self._ending = self._end_of_training()
        else:
            self._timeline = self._validation_timeline()
            self._num_samples = sum(self.num_windows.values())
            self.num_steps = -(-self._num_samples // recipe.global_batch_size)
            self._ending = "the validation split is read once"
        self._stop = self._timeline.max_steps if self.num_steps is None else self.num_steps
        self._order = self._new_order()
        self._reader = WindowReader(self.files, recipe.seq_len, recipe.vocab_size)
        self._rule = RowRule(
            recipe.seq_len,
            -1 if recipe.delimiter is None else recipe.delimiter,
            recipe.bos_token_id is not None,
            recipe.ignore_boundary_targets,
        )
        self._history = History(recipe, split, self._spans, self._timeline)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_order"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._order = self._new_order()

    def __repr__(self) -> str:
        steps = "endless" if self.num_steps is None else f"{self.num_steps:,} steps"
        return f"<TokenStream {self.split}: {len(self.files):,} files, {steps}>"

    def batch_size(self, step: int) -> int:
        """The rows of the step's global batch."""
        return self._timeline.stretch_at(self._checked_step(step)).batch_size

    def samples_before(self, step: int) -> dict[str, int]:
        """Each source's draws before `step`, skipped ones included. `step` may be `num_steps`."""
        step = self._checked_step(step, may_be_end=True)
        stretch = self._timeline.stretch_at(step)
        if stretch.first_sample_of(step) > self._num_samples:
            return dict(self.num_windows)
        return dict(zip(self.num_windows, stretch.draws_before(step).tolist(), strict=True))

    def locate(self, step: int, rows: Rows = None) -> Locations:
        """Where `rows` of the step's global batch come from. It reads no token."""
        places = self._order.locate(step, rows) or self._checked_places(step, rows)
        return Locations(*[np.frombuffer(column, np.int64) for column in places])

    def batch(
        self,
        step: int,
        rows: Rows = None,
        *,
        fields: Iterable[str] | None = None,
        out: Batch | None = None,
    ) -> Batch:
        """`rows` of the step's global batch, in fresh arrays or in those of `out`.

        `fields` defaults to all four, or to those that `out` has.
        """
        _, files, offsets, _ = self._order.locate(step, rows) or self._checked_places(step, rows)
        if out is None:
            out = empty_batch(len(files), self._rule.seq_len, checked_fields(fields))
        elif not isinstance(out, Batch):
            raise TypeError(f"out must be an earlier Batch, not {type(out).__name__}.")
        elif fields is not None and checked_fields(fields) != out.fields:
            raise ValueError(f"out has the fields {out.fields}, but fields is {fields}.")
        self._reader.read_into(self._rule.assembly(out, len(files)), files, offsets)
        if self.split == "validation":
            mark_padding(out, np.less(files, 0))
        return out

    def state_at(self, step: int) -> dict[str, Any]:
        """The state of a run whose next step is `step`, as `PipelineLoader` saves it."""
        return self._history.state_at(self._checked_step(step, may_be_end=True))

    def resume_step(self, state: Mapping[str, Any], *, strict: bool = True) -> int:
        """The step at which `state` goes on, once its past is known to be this stream's.

        A difference is a `StateError`, or with `strict=False` a warning.
        """
        step = self._history.resume_step(state, strict)
        if step > self._stop:
            raise StateError(f"The state is at step {step:,}, but {self._end_in_words()}")
        return step

    def _checked_places(self, step: int, rows: Rows) -> "list[array[int]]":
        """For the arguments that the kernel does not take as they are."""
        step = self._checked_step(step)
        places = self._order.locate(step, _row_numbers(rows, self.batch_size(step), step))
        assert places is not None
        return places

    def _checked_step(self, step: int, *, may_be_end: bool = False) -> int:
        if type(step) is not int:
            step = _checks.integer("step", step, None)
        if step < 0:
            raise IndexError(f"Steps count from 0, so there is no step {step}.")
        if step >= self._stop + may_be_end:
            raise IndexError(f"There is no step {step:,}: {self._end_in_words()}")
        return step

    def _end_in_words(self) -> str:
        return f"the stream has {self._stop:,} steps, because {self._ending}."

    def _training_timeline(self) -> Timeline:
        recipe = self.recipe
        weights = {
            source.name: self.num_windows[source.name] if source.weight is None else source.weight
            for source in recipe.sources
        }
        drawn = {source.name for source in recipe.sources if source.weight != 0}
        drawn |= {n for phase in recipe.phases for n, w in (phase.weights or {}).items() if w}
        for source, spans in zip(recipe.sources, self._spans, strict=True):
            if source.name in drawn and not self.num_windows[source.name]:
                raise RecipeError(
                    f"Source {source.name!r} has nothing to train on: "
                    f"{_too_short(spans, recipe.seq_len)}, or hold out fewer tokens."
                )
        if not any(weights.values()):  # a phase replaces them before the first sample
            weights = dict.fromkeys(weights, 1)
        timeline = Timeline(weights, recipe.global_batch_size)
        for phase in recipe.phases:
            given = phase.weights and {name: phase.weights.get(name, 0) for name in weights}
            try:
                timeline.change(phase.start_step, given, phase.global_batch_size, phase.skip_steps)
            except OverflowError as error:
                raise RecipeError(f"The phase at {error}. Start it earlier.") from None
        return timeline

    def _validation_timeline(self) -> Timeline:
        if not self.files:
            raise RecipeError(
                "The recipe has no validation data. "
                "Give a source validation_tokens or validation_paths."
            )
        if not any(self.num_windows.values()):
            spans = list(itertools.chain(*self._spans))
            raise RecipeError(
                "The validation split is empty: "
                f"{_too_short(spans, self.recipe.seq_len)}, or hold out more tokens."
            )
        return Timeline(self.num_windows, self.recipe.global_batch_size)

    def _end_of_training(self) -> tuple[int | None, str]:
        """`num_steps`, and the reason for it."""
        sources = self.recipe.sources
        max_draws = np.full(len(sources), _checks.INT64_MAX)
        for index, source in enumerate(sources):
            if source.max_passes is not None:
                # Through its decimal digits, so that 0.3 passes over 10 windows are 3 draws.
                draws = Fraction(str(source.max_passes)) * self.num_windows[source.name]
                max_draws[index] = min(math.floor(draws), _checks.INT64_MAX)
        excess = self._timeline.first_excess(max_draws)
        if excess is None:
            return None, "samples are numbered in 63 bits"
        source = sources[excess[1]]
        return excess[0], (
            f"one more would draw source {source.name!r} beyond max_passes={source.max_passes} "
            f"of its {self.num_windows[source.name]:,} windows. To go on, raise max_passes, or add "
            "a phase without that source"
        )

    def _new_order(self) -> "kernels.Order":
        """Windows are numbered through all sources and files."""
        sources, files, first_window = [], [], 0
        for (name, num_windows), spans in zip(self.num_windows.items(), self._spans, strict=True):
            sources.append((hash_key((self.recipe.seed, name)), first_window, num_windows))
            for span in spans:
                files.append((first_window, span.first_token))
                first_window += span.num_windows(self.recipe.seq_len)
        return kernels.Order(
            np.array(sources, np.uint64).view(np.int64),
            np.array(files, np.int64),
            self.recipe.seq_len,
            hash_key((self.recipe.seed, "rows")),
            tuple(
                (s.start_step, s.first_sample, s.batch_size, s.mixture.tree, s.carried)
                for s in self._timeline.stretches
            ),
            self._stop,
            self._num_samples,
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


def _row_numbers(rows: Rows, size: int, step: int) -> list[int]:
    """A slice is not clipped to the batch, as Python would: a short batch must not be silent."""
    if rows is None:
        return list(range(size))
    if isinstance(rows, slice):
        if all(end is None or -size <= end <= size for end in (rows.start, rows.stop)):
            return list(range(size)[rows])
    elif isinstance(rows, range):
        if not rows or (0 <= rows[0] < size and 0 <= rows[-1] < size):
            return list(rows)
    else:
        numbers = integer_array("rows", rows)
        if numbers.ndim != 1:
            raise TypeError(f"rows must be a slice, a range or a flat sequence, not {rows!r}.")
        outside = numbers[numbers.view(np.uint64) >= size]
        if not len(outside):
            return list(numbers.tolist())
        rows = outside.tolist()[0]
    raise IndexError(f"Step {step:,} has the rows 0 to {size - 1}, so {rows} is out of range.")
