"""Runs the transforms of a stream's sources on compact rows.

A transform changes what is in a row, never which rows come. Its randomness is keyed by the seed,
the source, the pass and the row's number, so any rank makes the same row at any time.
"""

import bisect
import dataclasses
import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._allow import way_round
from .._native import kernels
from ..corpus.document_lists import numbers_of
from ..corpus.documents import Documents, open_ends, open_whole_source, tag
from ..errors import RecipeError, TransformError
from ..formats.dtypes import ID_LIMIT
from ..order.permutation import hash_key
from ..order.schedule import Draws
from ..rows.plan import Marks, Plan, bit_plane, no_targets, segment_ends
from ..storage.ranges import ReadOptions
from .fill_in_the_middle import CharacterCutter
from .transforms import Exclude, FillInTheMiddle, MaskRepeats, Transform, kind_of


class Editable(NamedTuple):
    """Compact rows with complete marks."""

    tokens: NDArray[Any]  # [rows, seq_len + 1], as ids
    marks: Marks
    kernel: "kernels.RowEditor"


class OwnRows(NamedTuple):
    """Those of a plan that are of one source."""

    step: int
    plan: Plan
    draws: NDArray[np.int64]  # [rows, 3]: the row of the plan, its pass and its number
    options: ReadOptions


Edit = Callable[[Editable], int]  # returns how many tokens it has touched


class Change:
    """A transform of one source, ready to run.

    Attributes:
        largest_id: That it may write.
        claim: What ranks compare, to be sure that they make the same rows.
    """

    largest_id = 0

    def __init__(self, transform: Any, documents: Documents, key: int) -> None:
        self.transform, self.documents, self.key = transform, documents, key
        self.name, self.start_step = kind_of(transform), getattr(transform, "start_step", 0)
        self.claim: list[Any] = [self.name, self.start_step]

    def kernel(self) -> "kernels.Edit | None":
        """None if it needs Python."""
        return None

    def edit_of(self, rows: OwnRows) -> Edit:
        """It looks up what it needs now, since that may be remote."""
        kernel = self.kernel()
        assert kernel
        return lambda editable: editable.kernel.apply(kernel, rows.draws.ravel())


class _Excluding(Change):
    def __init__(self, transform: Exclude, documents: Documents, key: int) -> None:
        super().__init__(transform, documents, key)
        source, name = documents.source, f"Exclude of source {documents.source.name!r}"
        open_ends([documents], "Exclude")
        read = partial(numbers_of, name, transform.documents, options=source.storage_options)
        self._numbers = read(ID_LIMIT**2 if source.has_validation else documents.count)
        if source.has_validation and (self._numbers[-1:] >= documents.count).any():
            read(open_whole_source(documents.recipe, source).count)  # it may list held-out ones
        self.claim.append(hashlib.sha256(self._numbers.data).hexdigest())

    def lists(self, document: int) -> bool:
        return document in self._numbers[np.searchsorted(self._numbers, document) :][:1]

    def kernel(self) -> "kernels.Exclusion":
        return self.documents.exclusion_of(self._numbers)

    def edit_of(self, rows: OwnRows) -> Edit:
        plan, kernel = rows.plan, self.kernel()
        pieces = np.column_stack([plan.row, plan.file, plan.offset, plan.length, plan.columns()])
        own = pieces[np.isin(plan.row, rows.draws[:, 0])].ravel()
        found = self.documents.search.run(partial(kernel.search, own), rows.options)
        return lambda editable: editable.kernel.apply(kernel, rows.draws.ravel(), found)


class _MaskingRepeats(Change):
    def __init__(self, transform: MaskRepeats, documents: Documents, key: int) -> None:
        super().__init__(transform, documents, key)
        self.claim += dataclasses.astuple(transform)

    def kernel(self) -> "kernels.Edit":
        return kernels.RepeatMasker(self.transform.min_count, self.transform.max_period)


class _FillingInTheMiddle(Change):
    def __init__(self, transform: FillInTheMiddle, documents: Documents, key: int) -> None:
        super().__init__(transform, documents, key)
        recipe, of = documents.recipe, f"FillInTheMiddle of source {documents.source.name!r}"
        self._ids = transform.prefix_id, transform.middle_id, transform.suffix_id
        self._delimiters = [-1 if token_id is None else token_id for token_id in recipe.delimiters]
        if max(self._ids) >= (recipe.vocab_size or ID_LIMIT):
            raise RecipeError(
                f"{of} has the id {max(self._ids):,}, but vocab_size is {recipe.vocab_size:,}. If "
                "you have added its tokens to the model, raise vocab_size."
            )
        if shared := set(self._ids) & set(self._delimiters):
            raise RecipeError(f"{of} has the delimiter, {shared.pop():,}. Give it ids of its own.")
        has_chats = documents.source.packing == "whole" and all(s.mask for s in documents.spans)
        is_checked = not has_chats and "wrong_delimiter" not in recipe.allow
        if is_checked and (closing := documents.closing_token()) not in (None, recipe.eot_token_id):
            raise RecipeError(
                f"{of} would cut off the id {closing:,}, with which its documents end, so the "
                "model would not learn to stop. If that is the end-of-text token, give the recipe "
                f"eot_token_id={closing}. {way_round('wrong_delimiter')}"
            )
        self.largest_id, self._cutter = max(self._ids), None
        self.claim += [*self._ids, transform.rate, transform.spm_rate]
        if transform.tokenizer:
            self._cutter = CharacterCutter.of(transform.tokenizer, recipe.vocab_size)
            self.largest_id = max(self.largest_id, self._cutter.largest_id)
            self.claim.append(tag(self._cutter.definition))

    def kernel(self) -> "kernels.Edit | None":
        return None if self._cutter else self._filler()

    def edit_of(self, rows: OwnRows) -> Edit:
        if not (cutter := self._cutter):
            return super().edit_of(rows)

        def edit(editable: Editable) -> int:
            cuts = np.asarray(editable.kernel.choose(self._filler(), rows.draws.ravel()))
            cuts, touched = cutter.rearrange(editable.tokens, cuts, self._ids)
            return touched + editable.kernel.rearrange(cuts, *self._ids)

        return edit

    def _filler(self) -> "kernels.MiddleFiller":
        rates, (eot, bos) = (self.transform.rate, self.transform.spm_rate), self._delimiters
        return kernels.MiddleFiller(self.key, *rates, eot, bos, self._ids)


class Row:
    """What a function among a source's `transforms` is given. It changes the first two in place.

    Attributes:
        tokens: `seq_len + 1` ids. All but the last are inputs, and each is the target of the one
            before it.
        is_target: `seq_len` flags: whether position `i` is trained to predict `tokens[i + 1]`.
        segment_ends: The position after each segment. The last is `seq_len`.
        step: The number of the step.
    """

    segment_ends: NDArray[np.int64]
    step: int
    _key: int

    def __init__(self, editable: Editable, row: int, step: int, key: int) -> None:
        seq_len, marks = editable.tokens.shape[1] - 1, editable.marks[row : row + 1]
        self.tokens = editable.tokens[row].astype(np.int64)
        self.is_target = no_targets(marks, seq_len)[0] == 0
        ends = np.flatnonzero(segment_ends(marks, seq_len)[0, :-1]) + 1
        ends = np.append(ends, seq_len)
        ends.flags.writeable = False
        vars(self).update(segment_ends=ends, step=step, _key=key)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("tokens", "is_target"):
            raise AttributeError(f"Only row.tokens and row.is_target can be set, not row.{name}.")
        super().__setattr__(name, value)

    @cached_property
    def random(self) -> np.random.Generator:
        """It gives the same numbers whenever this row of this pass is made."""
        return np.random.default_rng(self._key)


class _Calling(Change):
    def __init__(self, transform: Callable[[Row], None], documents: Documents, key: int) -> None:
        super().__init__(transform, documents, key)
        self.largest_id = (documents.recipe.vocab_size or ID_LIMIT) - 1

    def edit_of(self, rows: OwnRows) -> Edit:
        return lambda editable: sum(
            self._call(editable, rows.step, *d) for d in rows.draws.tolist()
        )

    def _call(self, editable: Editable, step: int, index: int, pass_index: int, number: int) -> int:
        key = kernels.extend_key(kernels.extend_key(self.key, pass_index), number)
        row, old_tokens = Row(editable, index, step, key), editable.tokens[index]
        was_target = row.is_target.copy()
        where = (
            f"The transform {self.name} of source {self.documents.source.name!r}, at step {step:,},"
        )
        try:
            result: Any = self.transform(row)
        except Exception as error:
            raise TransformError(f"{where} has raised {type(error).__name__}: {error}") from error
        tokens, is_target = np.asarray(row.tokens), np.asarray(row.is_target)
        if result is not None and result is not row:
            raise TransformError(f"{where} has returned something. Change the row in place.")
        if (tokens.shape, is_target.shape) != (old_tokens.shape, was_target.shape):
            raise TransformError(f"{where} has changed the length of a row. Keep it.")
        if tokens.dtype.kind not in "iu" or is_target.dtype != bool:
            raise TransformError(f"{where} must leave integers in tokens, and bools in is_target.")
        if len(wrong := tokens[(tokens < 0) | (tokens > self.largest_id)]):
            raise TransformError(
                f"{where} has written the id {wrong[0]:,}, but ids run from 0 to "
                f"{self.largest_id:,}. To take a target away, set row.is_target."
            )
        touched = (tokens != old_tokens)[:-1] | (is_target != was_target)
        old_tokens[:], plane = tokens, bit_plane(~is_target)
        editable.marks[index, len(plane) : 2 * len(plane)] = plane
        return int(touched.sum())


_CHANGES: dict[type, type[Change]] = {
    Exclude: _Excluding,
    FillInTheMiddle: _FillingInTheMiddle,
    MaskRepeats: _MaskingRepeats,
}


class Running(NamedTuple):
    """The changes of some steps, as `kernels.Steps` takes them."""

    steps: range
    needs_python: bool = False
    kernel: "kernels.Edits | None" = None  # if there are any
    counters: Sequence[str] = ()  # for each of its edits


class Changes:
    """Those of all sources of a training stream."""

    def __init__(self, sources: Sequence[Documents]) -> None:
        self.of_source = {
            index: _changes_of(documents, documents.source.transforms)
            for index, documents in enumerate(sources)
            if documents.source.transforms and documents.spans
        }
        changes = [change for own in self.of_source.values() for change in own]
        self.largest_id = max((change.largest_id for change in changes), default=0)
        self._start_steps = sorted({0, 2**63, *(change.start_step for change in changes)})
        self._running = Running(range(0))
        self.counters = [*dict.fromkeys(map(counter_of, changes))]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": Running(range(0))}

    def running_at(self, step: int) -> Running:
        running = self._running  # which another thread may replace
        if not running.steps.start <= step < running.steps.stop:
            number = bisect.bisect_right(self._start_steps, step)
            start, stop = self._start_steps[number - 1 : number + 1]
            self._running = running = self._running_in(range(start, stop))
        return running

    def _running_in(self, steps: range) -> Running:
        changes, firsts = list[Change](), [0]
        for source in range(max(self.of_source, default=-1) + 1):
            changes += _in_order(self.of_source.get(source, []), steps.start)
            firsts.append(len(changes))
        edits = tuple(filter(None, (change.kernel() for change in changes)))
        if not changes or len(edits) < len(changes):
            return Running(steps, needs_python=bool(changes))
        kernel = kernels.Edits(edits, np.array(firsts, np.int64))
        return Running(steps, False, kernel, [*map(counter_of, changes)])

    def excluded_from(self, source: int, document: int) -> int | None:
        """The first step at which it is blanked."""
        own = (c for c in self.of_source.get(source, ()) if isinstance(c, _Excluding))
        return min((change.start_step for change in own if change.lists(document)), default=None)

    def claims(self) -> str:
        claims = {
            own[0].documents.source.name: [c.claim for c in own] for own in self.of_source.values()
        }
        return tag(claims) if claims else "none"

    def edits(
        self, step: int, draws: Draws, plan: Plan, options: ReadOptions
    ) -> list[tuple[Change, Edit]]:
        """Those that `plan` needs, in order."""
        found: list[tuple[Change, Edit]] = []
        for source in self.of_source.keys() & set(draws[0].tolist()):
            rows = np.flatnonzero(np.equal(draws[0], source))
            table = np.column_stack([rows, np.take(draws[1], rows), np.take(draws[2], rows)])
            own = OwnRows(step, plan, table, options)
            found += [(c, c.edit_of(own)) for c in _in_order(self.of_source[source], step)]
        return found


def counter_of(change: Change) -> str:
    return f"{change.name}/{change.documents.source.name}"


def _changes_of(documents: Documents, transforms: Sequence[Transform]) -> list[Change]:
    """A key counts only transforms of its own kind, so adding another kind does not change it."""
    changes, earlier = [], Counter[str]()
    for transform in transforms:
        kind = _CHANGES.get(type(transform), _Calling)
        word = "function" if kind is _Calling else kind_of(transform)
        key = hash_key((documents.recipe.seed, documents.source.name, word, earlier[word]))
        changes.append(kind(transform, documents, key))
        earlier[word] += 1
    return changes


def _in_order(changes: list[Change], step: int) -> list[Change]:
    """Those that have started. `Exclude` knows where tokens were read, so it precedes any move."""
    started = [change for change in changes if change.start_step <= step]
    kinds = [type(change) for change in started]
    first = kinds.index(_FillingInTheMiddle) if _FillingInTheMiddle in kinds else len(kinds)
    return started[:first] + sorted(started[first:], key=lambda own: type(own) is not _Excluding)
