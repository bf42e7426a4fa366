"""`PipelineLoader` as a contender."""

import itertools
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from pipeline_data import PipelineLoader, TokenStream, Topology

from .checks import require
from .contenders import LOADER, Contender, Work
from .corpus import STEP_ROWS

_PAUSE_SECONDS = 0.01


class LoaderSteps(Contender):
    """One loop that goes on from turn to turn, as in a run. It is DP rank 0."""

    def __init__(self, work: Work, stream: TokenStream, name: str = LOADER, **options: Any) -> None:
        super().__init__(work)
        self.name, self.stream = name, stream
        topology = Topology(dp_size=STEP_ROWS // work.step_rows)
        self._make = partial(
            PipelineLoader, stream, topology, micro_batch_size=8, fields=work.fields, **options
        )
        self.loader = self._make()
        self._loop = iter(self.loader)

    def calls(self, steps: range) -> Iterator[Any]:
        """For the check."""
        return iter(self._make(start_step=steps.start, end_step=steps.stop))

    def rate(self, steps: range) -> float:
        """It ends as it began, with all made that the loader makes ahead."""
        start, batch = self.work.clock(), None
        for batch in itertools.islice(self._loop, len(steps)):  # noqa: B007
            pass
        if self.work.clock is time.process_time:
            _wait_for_other_threads()
        assert batch
        seq_len = self.stream.recipe.seq_len
        return len(steps) * len(batch.rows) * seq_len / (self.work.clock() - start) / 1e6


def _wait_for_other_threads() -> None:
    before = -1.0
    while (now := time.process_time()) - before > _PAUSE_SECONDS / 20:
        before = now
        time.sleep(_PAUSE_SECONDS)


class PackedSteps(LoaderSteps):
    """Its rows must be their pieces, end to end."""

    def check(self, steps: range) -> None:
        maps, (batch,) = self.work.corpus.memory_maps(), self.calls(steps[:1])
        inputs, filled = np.zeros(batch.input_ids.shape, np.int64), [0] * len(batch.rows)
        for row, file, offset, length in zip(
            *self.stream.pieces(steps[0], batch.rows), strict=True
        ):
            inputs[row, filled[row] :][:length] = maps[file][offset : offset + length]
            filled[row] += length
        require(np.array_equal(batch.input_ids, inputs) and min(filled), "its input_ids are wrong")
