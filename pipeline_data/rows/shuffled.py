"""Rows of a source with `shuffle="documents"`, which are new in every pass.

docs/order.md specifies them. Every pass has the same number of rows, so no pass is made to seek.
"""

import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from .._native import kernels
from ..corpus.documents import Documents
from ..order.balance import Costs
from ..order.permutation import hash_key
from ..order.schedule import Draws
from ..storage.ranges import ReadOptions
from .kinds import Finder, PackStats, Rows, coarse
from .packed import GROUP_ROWS, BestFit, Packed, Whole
from .plan import Plan, marks_bytes, plan_of
from .windows import Windows

_FIXED_KEYS = [hash_key(("count", number)) for number in range(4)]
_ATTEMPTS = 8
_ROWS_FOR_A_SPARE = 2000

_MANY_DOCUMENTS = 2**14  # a pass of fewer is made in about the time that starting a thread takes
_KEPT_DOCUMENTS = 2**20  # a step may have rows of many passes of a small source
_KEPT_PASSES = range(3, 257)

_Key = tuple[int, int]  # a source, and the index of a pass


class Shuffled(Rows):
    """What the three packings share: the passes that are made, and the next in the background."""

    shuffle = "documents"
    varies = True

    def __init__(self, documents: Documents, seq_len: int, earlier_unit: int | None) -> None:
        super().__init__(documents, seq_len, earlier_unit)
        self._passes: dict[int, Future[kernels.Pass]] = {}
        self._costs: dict[int, NDArray[np.uint16]] = {}  # of those passes, if they are balanced
        self._process = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "selected"} | {
            "_passes": {},
            "_costs": {},
        }

    def make_pass(self, pass_index: int) -> "kernels.Pass":
        raise NotImplementedError

    @property
    def finder(self) -> type[Finder]:
        return _PassFinder

    @property
    def count(self) -> int:
        return self.documents.selection.count if self.documents.selection else 0

    @cached_property
    def selected(self) -> "kernels.Selection":
        selection, first_file = self.documents.selection, self.documents.spans[0].file_index
        assert selection
        starts = selection.file_starts[:-1]
        return kernels.Selection(selection.bounds, selection.stride, starts, first_file)

    def key_of(self, pass_index: int, attempt: int = 0) -> int:
        return hash_key((self.recipe.seed, self.source.name, "documents", pass_index, attempt))

    def pass_with(self, pass_index: int, number: int) -> "kernels.Pass":
        """If row `number` is drawn in the second half of the pass, the next one is begun."""
        if self._process != os.getpid():  # no thread that makes a pass has survived the fork
            self._passes, self._process = {}, os.getpid()
        made = self._passes.get(pass_index) or self._begin(pass_index, in_background=False)
        if self.has_yet_to_begin(pass_index + 1):
            unit_rows = self.unit // self.seq_len
            key, size = kernels.extend_key(self._key, pass_index), self.num_rows // unit_rows
            if 2 * kernels.index_of(size, key, number // unit_rows) >= size:
                self._begin(pass_index + 1, in_background=True)
        return made.result()

    def has_yet_to_begin(self, pass_index: int) -> bool:
        return self.count >= _MANY_DOCUMENTS and pass_index not in self._passes

    def known_costs(
        self, passes: NDArray[np.int64], numbers: NDArray[np.int64]
    ) -> NDArray[np.uint16] | None:
        costs = np.empty(len(numbers), np.uint16)
        for pass_index in range(passes.min(), passes.max() + 1):
            if len(own := np.flatnonzero(passes == pass_index)):
                made = self.pass_with(pass_index, int(numbers[own[0]]))
                costs[own] = self._costs_of(pass_index, made).take(numbers.take(own))
        return costs

    def _costs_of(self, pass_index: int, made: "kernels.Pass") -> NDArray[np.uint16]:
        if (costs := self._costs.get(pass_index)) is None:
            costs = self._costs[pass_index] = coarse(made.costs(), self.seq_len)
        return costs

    def rows_of(self, pass_index: int, documents: NDArray[np.int64]) -> list[tuple[int, int]]:
        selection, first_file = self.documents.selection, self.documents.spans[0].file_index
        assert selection
        starts = selection.file_starts[documents[:, 0] - first_file] + documents[:, 1]
        indices = selection.indices_of(starts)
        if not len(wanted := np.flatnonzero(indices >= 0)):
            return []
        triples = np.reshape(self.make_pass(pass_index).rows_of(indices[wanted]), (-1, 3))
        return [
            (int(wanted[which]), row)
            for which, first, count in triples.tolist()
            for row in range(first, min(first + count, self.num_rows))
        ]

    @cached_property
    def _key(self) -> int:
        return hash_key((self.recipe.seed, self.source.name))

    def _begin(self, pass_index: int, *, in_background: bool) -> "Future[kernels.Pass]":
        passes, own = self._passes, cast("Future[kernels.Pass]", Future())

        def make() -> None:
            try:
                made = self.make_pass(pass_index)
                if self.cost_table:
                    self._costs_of(pass_index, made)
                own.set_result(made)
            except BaseException as error:  # whoever waits gets it, and a later call tries again
                passes.pop(pass_index, None)
                own.set_exception(error)

        if (made := passes.setdefault(pass_index, own)) is own:
            room = min(max(_KEPT_DOCUMENTS // self.count, _KEPT_PASSES[0]), _KEPT_PASSES[-1])
            for old in list(passes)[:-room]:
                passes.pop(old, None)
                self._costs.pop(old, None)
            if in_background:
                threading.Thread(target=make, name="pipeline_data pass", daemon=True).start()
            else:
                make()
        return made


class ShuffledWindows(Shuffled, Windows):
    packing = "windows"

    @property
    def longest_run(self) -> int:
        return self.documents.num_tokens

    @cached_property
    def num_rows(self) -> int:
        return self.num_rows_in(self.documents.num_tokens)

    @property
    def num_tail_tokens(self) -> int:
        return self.documents.num_tokens - self.num_rows * self.seq_len - bool(self.num_rows)

    def why_empty(self) -> str:
        return (
            f"a window takes {self.unit + 1:,} tokens, and its documents have "
            f"{self.documents.num_tokens:,}. Add or select more, lower seq_len"
        )

    def make_pass(self, pass_index: int) -> "kernels.Pass":
        key, ignores = self.key_of(pass_index), self.recipe.ignore_boundary_targets
        return kernels.WindowPass(self.selected, key, self.seq_len, ignores)

    def stats(self, numbers: NDArray[np.int64], options: ReadOptions) -> PackStats:
        """A document of `n` tokens is cut in `n - 1` of `seq_len` cases."""
        pieces, tokens, documents, overlong, _ = self.selected.stats(self.seq_len, 0)
        cut = (tokens - pieces) / self.seq_len
        return PackStats(self.num_rows, self.num_rows * self.seq_len, documents, overlong, cut)


class _ShuffledPacked(Shuffled, Packed):
    @cached_property
    def totals(self) -> PackStats:
        """With the number of pieces in place of the rows."""
        if not (self.count and self.has_fit_length):
            return PackStats(0, 0)
        return PackStats(*self.selected.stats(self.seq_len, self.kept))

    def packed(self, key: int, num_rows: int, *, may_cut: bool = False) -> "kernels.PackedPass":
        arguments = self.seq_len, self.kept, self.multiple, num_rows, may_cut
        return kernels.PackedPass(self.selected, key, *arguments)


class ShuffledBestFit(_ShuffledPacked, BestFit):
    packing = "best_fit"

    @cached_property
    def num_rows(self) -> int:
        rows = -(-int(self.totals.tokens) * (GROUP_ROWS + 1) // (GROUP_ROWS * self.seq_len))
        return min(rows, int(self.totals.rows))

    def make_pass(self, pass_index: int) -> "kernels.PackedPass":
        return self.packed(self.key_of(pass_index), self.num_rows, may_cut=True)

    def stats(self, numbers: NDArray[np.int64], options: ReadOptions) -> PackStats:
        return PackStats(self.num_rows, *self.make_pass(0).stats[1:])


class ShuffledWhole(_ShuffledPacked, Whole):
    packing = "whole"

    @property
    def num_overlong(self) -> int:
        return int(self.totals.overlong)

    @cached_property
    def num_rows(self) -> int:
        if not self.totals.rows:
            return 0
        most = max(self.packed(key, 0).stats[0] for key in _FIXED_KEYS)
        return min(most + most // _ROWS_FOR_A_SPARE, int(self.totals.rows))

    def make_pass(self, pass_index: int) -> "kernels.Pass":
        for attempt in range(_ATTEMPTS):
            if (made := self.packed(self.key_of(pass_index, attempt), self.num_rows)).num_rows:
                return made
        return self.packed(_FIXED_KEYS[pass_index % len(_FIXED_KEYS)], self.num_rows)

    def stats(self, numbers: NDArray[np.int64], options: ReadOptions) -> PackStats:
        return self.totals._replace(rows=self.num_rows)


class _PassFinder(Finder):
    """`kernels.Steps` gets the passes that were last used here. A row of another comes here."""

    def __init__(self, rows: Mapping[int, Shuffled]) -> None:
        super().__init__(rows)
        self._shuffled = rows
        self._steps: kernels.Steps | None = None
        self._offered: tuple[dict[_Key, kernels.Pass], set[_Key]] = {}, set()

    def offer_to(self, steps: "kernels.Steps") -> None:
        self._steps = steps

    def plan_with_costs(self, draws: Draws, options: ReadOptions) -> tuple[Plan, Costs]:
        source, pass_index, number = (numbers.tolist() for numbers in draws)
        one_row_of = dict(zip(zip(source, pass_index, strict=True), number, strict=True))
        made = {(s, p): self._shuffled[s].pass_with(p, n) for (s, p), n in one_row_of.items()}
        marks = np.empty((len(source), marks_bytes(self.seq_len)), np.uint8)
        found = kernels.PassFinder(made, (), self.seq_len).search(*draws, marks)
        self._offer(made)
        return plan_of(draws, found, marks), np.asarray(found.costs())

    def _offer(self, made: dict[_Key, "kernels.Pass"]) -> None:
        last_begun = {(s, p) for s, p in made if self._shuffled[s].has_yet_to_begin(p + 1)}
        old, old_last = self._offered
        if self._steps and (made.keys() - old.keys() or last_begun != old_last & made.keys()):
            sources = {source for source, _ in made}
            kept = {key: own for key, own in old.items() if key[0] not in sources}
            self._offered = kept | made, last_begun | (old_last & kept.keys())
            kernel = kernels.PassFinder(*self._offered, self.seq_len)
            self._steps.set_finder(tuple(self.rows), kernel)
