"""`ReadOnceDataset` from the page cache, and its start."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.random import default_rng
from numpy.typing import NDArray

from pipeline_data import ReadOnceDataset

from ..baselines import NUMPY, TUNED_NUMPY, Limit, NumPyRows, TunedNumPyRows
from ..checks import Fields, require
from ..contenders import RATE, THREE_FIELDS, Contender, Places, Work, race
from ..corpus import EOT, STEP_ROWS, Corpus
from ..processes import costs
from ..results import Case
from ..setting import Setting
from ..timing import Cost, cost_of

READ_ONCE = "ReadOnceDataset"

_SEED = 1234


def cases(setting: Setting) -> Iterator[Case]:
    with setting.corpus() as corpus:
        work = read_once_work(corpus)
        limit = Limit(work, setting.compiled("limit.c"))
        contenders = [limit, ReadOnceCalls(work), NumPyRows(work), TunedNumPyRows(work)]
        rates = race(contenders, setting.turns, setting.turn_steps)
        case = Case("ReadOnceDataset, warm, 8 rows a call", RATE, rates)
        case.compare(READ_ONCE, NUMPY, "times", at_least=3)
        yield case.compare(READ_ONCE, TUNED_NUMPY, "times")

    num_steps = setting.size(100_000, 10_000)
    with setting.corpus(10, 100 * num_steps, dtype="uint16", seq_len=4) as corpus:
        jobs = {
            READ_ONCE: partial(_our_start, corpus, num_steps),
            NUMPY: partial(_numpy_start, corpus, num_steps),
        }
        title = f"ReadOnceDataset, first batch of {num_steps:,} steps"
        for case in costs(title, jobs, setting.size(3, 1)):
            yield case.compare(READ_ONCE, NUMPY, "fraction", at_most=1 / 3)


class _NumPyOrder:
    """The order of `ReadOnceDataset` for equal weights, in tables for the whole stage."""

    def __init__(self, corpus: Corpus, num_steps: int) -> None:
        self._corpus = corpus
        count, total = len(corpus.paths), num_steps * STEP_ROWS
        shares = np.full(count, 1 / count)
        self._files = default_rng(_SEED).choice(count, total, p=shares).astype(np.int16)
        self._windows = np.empty(total, np.int32)
        for file in range(count):
            order = default_rng(_SEED + 1000 + file).permutation(corpus.file_windows)
            samples = np.flatnonzero(self._files == file)
            self._windows[samples] = np.resize(order, len(samples))

    def places_of(self, step: int) -> Places:
        slots = slice(step * STEP_ROWS, (step + 1) * STEP_ROWS)
        offsets = self._windows[slots].astype(np.int64) * self._corpus.seq_len
        return np.column_stack([self._files[slots], offsets])

    def first_inputs(self) -> NDArray[Any]:
        maps, seq_len = self._corpus.memory_maps(), self._corpus.seq_len
        return np.stack([maps[file][at : at + seq_len] for file, at in self.places_of(0)[:8]])


def read_once_work(corpus: Corpus) -> Work:
    return Work(corpus, _NumPyOrder(corpus, corpus.num_steps).places_of, 8)


class ReadOnceCalls(Contender):
    name = READ_ONCE

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._dataset = _dataset(work.corpus, work.corpus.num_steps)

    def calls(self, steps: range) -> Iterator[Any]:
        get_numpy, size = self._dataset.get_numpy, self.work.call_rows
        micros = range(STEP_ROWS // size)
        return (get_numpy(step, micro, size, 0, 1) for step in steps for micro in micros)

    def fields_of(self, result: Any) -> Fields:
        return dict(zip(THREE_FIELDS, result, strict=True))


def _dataset(corpus: Corpus, num_steps: int) -> ReadOnceDataset:
    weights = [1] * len(corpus.paths)
    return ReadOnceDataset(corpus.paths, corpus.seq_len, weights, 0, num_steps, EOT, _SEED)


def _our_start(corpus: Corpus, num_steps: int) -> Cost:
    cost, (inputs, _, _) = cost_of(lambda: _dataset(corpus, num_steps).get_numpy(0, 0, 8, 0, 1))
    require(np.array_equal(inputs, _NumPyOrder(corpus, 1).first_inputs()), "the orders differ")
    return cost


def _numpy_start(corpus: Corpus, num_steps: int) -> Cost:
    return cost_of(lambda: _NumPyOrder(corpus, num_steps).first_inputs())[0]
