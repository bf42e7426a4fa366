"""The batch of any step, as a pure function of the recipe and the step number."""

import bisect
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _checks
from .._native import kernels
from ..batch.assembly import RowRule
from ..batch.changes import Changes
from ..batch.fields import Batch, checked_fields, empty_batch
from ..batch.reader import Edits, RowReader, TokenFiles
from ..corpus.splits import SPLITS, open_corpus
from ..errors import RecipeError, StateError
from ..order.balance import Costs
from ..order.schedule import WhichRows
from ..rows.costs import costs_of, prepare_costs
from ..rows.kinds import Finder
from ..rows.plan import Plan
from ..storage.ranges import DEFAULT_OPTIONS, ReadOptions
from .recipe import Recipe
from .schedules import SourceRows, training_schedule, validation_schedule
from .state import History
from .tracing import Document, DocumentsInRows, Tracer


class Locations(NamedTuple):
    """Where each row comes from, as `TokenStream.locate` returns it.

    All four are int64 arrays with an entry for each row, which is -1 for a row of padding.

    Attributes:
        source: An index into `recipe.sources`.
        file: An index into `stream.files`.
        offset: Where in that file the row's first piece starts, in tokens.
        pass_index: How often the source had been read through before.

    Example:
        >>> source, file, offset, pass_index = TokenStream(recipe).locate(step=0, rows=[0, 1])
        >>> source.tolist(), pass_index.tolist()
        ([0, 0], [0, 0])
    """

    source: NDArray[np.int64]
    file: NDArray[np.int64]
    offset: NDArray[np.int64]
    pass_index: NDArray[np.int64]


class Pieces(NamedTuple):
    """The parts of files that rows are made of, as `TokenStream.pieces` returns them.

    All four are int64 arrays with an entry for each piece, in the order in which the rows have
    them. A window is one piece, and a row of padding has none.

    Attributes:
        row: An index into the rows that were asked for.
        file: An index into `stream.files`.
        offset: Where in that file the piece starts, in tokens.
        length: How many of the row's inputs it gives.

    Example:
        >>> row, file, offset, length = TokenStream(recipe).pieces(step=0, rows=[2, 3])
        >>> row.tolist(), length.tolist()
        ([0, 1], [8, 8])
    """

    row: NDArray[np.int64]
    file: NDArray[np.int64]
    offset: NDArray[np.int64]
    length: NDArray[np.int64]


class TokenStream:
    """The steps of one split of a recipe, as NumPy arrays. It needs no torch.

    Making it opens and checks every file. It never changes, so threads and forked processes may
    share it. Loading its pickle touches no file.

    Args:
        recipe: What to read.
        split: "train", or "validation" for one pass over the held-out tokens.
        seq_len: For validation, which of the recipe's lengths. By default the first.
        retry_seconds: How long to try again when storage fails in a way that may pass. By default
            60 for local files. A source's `storage_options` may give it a time of its own.

    Attributes:
        files: The split's `TokenFile`s, source by source.
        num_windows: The rows in one pass over each source at the first `seq_len`, by name.
        num_steps: How many steps it has, or None if it is endless.
        corpus, rows, schedule, finders, token_files, history, tracer, changes: For the package's
            own use. They may change in any release.

    Example:
        >>> stream = TokenStream(Recipe([Source("web", "web.npy")], seq_len=8, global_batch_size=4))
        >>> stream.batch(step=1000, rows=range(2)).input_ids.shape
        (2, 8)
    """

    def __init__(
        self,
        recipe: Recipe,
        *,
        split: str = "train",
        seq_len: int | None = None,
        retry_seconds: float | None = None,
    ) -> None:
        if not isinstance(recipe, Recipe):
            raise TypeError(
                f"recipe must be a Recipe, not {_checks.shown(recipe)}. "
                "Recipe.from_toml reads one from a file."
            )
        self.recipe = recipe
        self.split = _checks.one_of("split", split, SPLITS)
        if retry_seconds is not None:
            retry_seconds = _checks.amount("retry_seconds", retry_seconds)
        seq_len = _first_seq_len(recipe, split, seq_len)
        self.corpus = open_corpus(recipe, split, retry_seconds)
        self.rows = SourceRows(self.corpus.documents)
        if split == "train":
            self.schedule, unit = training_schedule(recipe, self.rows), None
        else:
            self.schedule, unit = validation_schedule(recipe, self.rows, seq_len), seq_len
        self.history = History(recipe, split, seq_len, self.rows, self.schedule.timeline)
        self.tracer = Tracer(self)
        self.files = tuple(span.file for span in self.corpus.spans)
        rows = (self.rows.of(index, seq_len, unit) for index in range(len(recipe.sources)))
        self.num_windows = {
            own.source.name: self.rows.in_a_pass(own) if split == "train" else own.num_rows
            for own in rows
        }
        self.num_steps = self.schedule.ending.num_steps
        masks = [span.mask for span in self.corpus.spans]
        self.changes = Changes(self.corpus.documents if split == "train" else [])
        self.token_files = TokenFiles(self.files, masks, recipe.vocab_size, self.changes.largest_id)
        finders = self.rows.finders(self.schedule.timeline, pads=self.schedule.ending.pads)
        self._start_steps, self.finders = list(finders), list(finders.values())
        eot, bos = (-1 if token_id is None else token_id for token_id in recipe.delimiters)
        rules = (RowRule(f.seq_len, eot, bos, recipe.ignore_boundary_targets) for f in self.finders)
        self._readers = [RowReader(self.token_files, rule) for rule in rules]
        self._make_kernels()

    def _make_kernels(self) -> None:
        self._kernels = [
            kernels.Steps(self.schedule.kernel, own.kernel, own.rule.outputs(Batch(), 0))
            for own in self._readers
        ]
        if not self.max_requests:
            for finder, kernel in zip(self.finders, self._kernels, strict=True):
                finder.offer_to(kernel)

    def __copy__(self) -> "TokenStream":
        """It shares the kernels too, since a finder serves only one."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kernels": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_kernels()

    def __repr__(self) -> str:
        steps = "endless" if self.num_steps is None else f"{self.num_steps:,} steps"
        return f"<TokenStream {self.split}: {len(self.files):,} files, {steps}>"

    def batch_size(self, step: int) -> int:
        """The rows of the step's global batch."""
        return self.schedule.batch_size(step)

    def seq_len_at(self, step: int) -> int:
        """The tokens of the step's rows."""
        return self.finder_at(self.schedule.checked_step(step)).seq_len

    def samples_before(self, step: int) -> dict[str, int]:
        """Each source's draws before `step`, skipped ones included. `step` may be `num_steps`."""
        return self.schedule.samples_before(step)

    def step_at(self, *, samples: float | None = None, tokens: float | None = None) -> int:
        """The first step before which that many rows, or tokens, have been trained on.

        That is the `end_step` of a run of this length. Skipped steps do not count.
        """
        if (samples is None) == (tokens is None):
            raise TypeError("step_at takes either samples or tokens.")
        name, amount = ("samples", samples) if tokens is None else ("tokens", tokens)
        schedule, amount = self.schedule, math.ceil(_checks.amount(name, amount))
        step = schedule.timeline.step_at(amount, of_tokens=tokens is not None)
        return schedule.checked_step(step, may_be_end=True)

    def locate(self, step: int, rows: WhichRows = None) -> Locations:
        """Where `rows` of the step's global batch come from. It reads no token."""
        plan = self.plan(step, rows)
        return Locations(np.asarray(plan.source), *plan.first_pieces(), np.asarray(plan.pass_index))

    def pieces(self, step: int, rows: WhichRows = None) -> Pieces:
        """All the pieces of `rows` of the step's global batch. It reads no token."""
        return Pieces(*self.plan(step, rows).inputs(self.seq_len_at(step))[:4].copy())

    def documents(self, step: int, rows: WhichRows = None) -> DocumentsInRows:
        """The documents in `rows` of the step's global batch. It reads their ends, and no token."""
        return self.tracer.documents_in(self.plan(step, rows), self.seq_len_at(step))

    def document(self, source: str, number: int) -> Document:
        """A document of the source with that name, whichever split has it."""
        return self.tracer.document(self.tracer.index_of(source), number)

    def steps_of(self, source: str, document: int, *, end_step: int) -> list[tuple[int, int]]:
        """Every (step, row) before `end_step` whose inputs have a part of a document, in order.

        It runs the order backwards, and visits no step.
        """
        index, end_step = self.tracer.index_of(source), _checks.integer("end_step", end_step)
        return self.tracer.steps_of(index, [document], end_step).popitem()[1]

    def batch(
        self,
        step: int,
        rows: WhichRows = None,
        *,
        fields: Iterable[str] | None = None,
        out: Batch | None = None,
    ) -> Batch:
        """`rows` of the step's global batch, in fresh arrays or in those of `out`.

        `rows` is a slice, a range or a sequence, and by default the whole batch. `fields` defaults
        to all four, or to those that `out` has.
        """
        if out is not None:
            if not isinstance(out, Batch):
                raise TypeError(f"out must be an earlier Batch, not {type(out).__name__}.")
            if fields is not None and checked_fields(fields) != out.fields:
                raise ValueError(f"out has the fields {out.fields}, but fields is {fields}.")
        numbers = self.schedule.row_numbers(step, rows)
        index = bisect.bisect_right(self._start_steps, step) - 1
        reader, num_rows = self._readers[index], len(numbers)
        if out is None:
            out = empty_batch(num_rows, reader.rule.seq_len, checked_fields(fields))
        outputs = reader.rule.outputs(out, num_rows)
        _, needs_python, edits, _ = self.changes.running_at(step)
        if needs_python or not self._kernels[index].fill(step, numbers, edits, outputs):
            plan = self.plan(step, rows)
            reader.read_and_assemble(plan, outputs, DEFAULT_OPTIONS, self.edits(step, rows, plan))
        return out

    def state_at(self, step: int) -> dict[str, Any]:
        """The state of a run whose next step is `step`, as `PipelineLoader` saves it."""
        return self.history.state_at(self.schedule.checked_step(step, may_be_end=True))

    def resume_step(self, state: Mapping[str, Any], *, strict: bool = True) -> int:
        """The step at which `state` goes on, after checking that its past is this stream's.

        A difference is a `StateError`, or with `strict=False` a warning.
        """
        step, schedule = self.history.resume_step(state, strict), self.schedule
        if step > schedule.end_step:
            raise StateError(f"The state is at step {step:,}, but {schedule.end_in_words()}")
        return step

    def plan(self, step: int, rows: WhichRows, options: ReadOptions = DEFAULT_OPTIONS) -> Plan:
        """For the package's own use: the pieces and marks of `rows` of the step."""
        draws = self.schedule.draws(step, rows)
        return self.finder_at(step).plan(draws, options)

    def prepare_costs(self, step: int) -> str:
        """For the package's own use: before `costs`. It returns what ranks must agree on."""
        sources = self.schedule.timeline.interval_at(step).sources
        return prepare_costs(self.finder_at(step), sources.tolist())

    def costs(self, step: int, options: ReadOptions = DEFAULT_OPTIONS) -> Costs:
        """For the package's own use: the cost of attention of each of the step's rows."""
        return costs_of(self.finder_at(step), self.schedule.draws(step, None), options)

    def edits(
        self, step: int, rows: WhichRows, plan: Plan, options: ReadOptions = DEFAULT_OPTIONS
    ) -> Edits:
        """For the package's own use: what transforms will do to the `plan` of those rows."""
        if not self.changes.of_source:
            return ()
        return self.changes.edits(step, self.schedule.draws(step, rows), plan, options)

    def finder_at(self, step: int) -> Finder:
        """For the package's own use: what finds the step's rows."""
        return self.finders[bisect.bisect_right(self._start_steps, step) - 1]

    def reader_at(self, step: int) -> RowReader:
        """For the package's own use: what reads the step's plans."""
        return self._readers[bisect.bisect_right(self._start_steps, step) - 1]

    def kernel_at(self, step: int) -> "kernels.Steps":
        """For the package's own use: what makes whole steps, if all goes well."""
        return self._kernels[bisect.bisect_right(self._start_steps, step) - 1]

    @property
    def max_requests(self) -> int:
        """For the package's own use: how many its stores take at once. 0 if all files are local."""
        return max(self.token_files.table.max_requests, *(f.max_requests for f in self.finders))


def _first_seq_len(recipe: Recipe, split: str, seq_len: int | None) -> int:
    if seq_len is None:
        return recipe.seq_len
    if split == "train":
        raise RecipeError('seq_len is for split="validation". To train at another, add a phase.')
    if (seq_len := _checks.integer("seq_len", seq_len)) not in recipe.seq_lens:
        known = " or ".join(f"{length:,}" for length in recipe.seq_lens)
        raise RecipeError(f"seq_len must be one of the recipe's, {known}, not {seq_len:,}.")
    return seq_len
