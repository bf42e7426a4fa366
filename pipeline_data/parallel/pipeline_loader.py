"""The steps of a token stream, for one rank of a parallel trainer."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from .. import _checks
from ..tokens.batch import checked_fields
from ..tokens.stream import TokenStream
from .loader import Loader
from .loop import Loop, Stage
from .settings import Settings
from .shares import column_share
from .step_batch import StepBatch, StepBatchMaker
from .step_reader import StepReader
from .topology import Topology


class PipelineLoader(Loader):
    """Yields this DP rank's share of each step as a `StepBatch`. The PP ranks share the reading.

    Making it and starting a loop over it are collective: every rank of the topology's groups must
    do so, in the same order.

    Args:
        stream: The steps to load.
        topology: This rank's place in the parallel layout. Only a single process may leave it out.
        micro_batch_size: The rows of a micro-batch. Times `dp_size`, it must divide the global
            batch.
        ownership: Which PP rank reads which micro-batch. "full" deals them out evenly, "min" gives
            later stages one each, and with "replicated" every rank reads all.
        device: Where the tensors go.
        fields: The fields that this rank wants. By default all four.
        context_layout: How CP ranks divide a row: "zigzag" or "contiguous".
        prefetch: The steps made ahead in a background thread. With 0 there is no thread.
        read_threads: The reads in flight at once.
        start_step, end_step: The steps, as in `range`. By default all of the stream's.
        timeout: The seconds to wait for a batch or for other ranks, before an `ExchangeError`.

    Example:
        >>> with PipelineLoader(TokenStream(recipe), micro_batch_size=2, end_step=3) as loader:
        ...     steps = [batch.step for batch in loader]
        >>> steps, loader.state_dict()["step"]
        ([0, 1, 2], 3)
    """

    def __init__(
        self,
        stream: TokenStream,
        topology: Topology | None = None,
        *,
        micro_batch_size: int,
        ownership: str = "full",
        device: str | int | torch.device = "cpu",
        fields: Iterable[str] | None = None,
        context_layout: str = "zigzag",
        prefetch: int = 2,
        read_threads: int = 4,
        start_step: int = 0,
        end_step: int | None = None,
        timeout: float = 600,
    ) -> None:
        if not isinstance(stream, TokenStream):
            raise TypeError(f"stream must be a TokenStream(recipe), not a {type(stream).__name__}.")
        settings = Settings.checked(topology, ownership, device, prefetch, timeout)
        self.stream = stream
        seq_len = stream.recipe.seq_len
        most_rows = (2**31 - 1) // seq_len  # cu_seqlens is int32
        self.micro_batch_size = _checks.integer("micro_batch_size", micro_batch_size, 1, most_rows)
        self.start_step = _checks.integer("start_step", start_step)
        if end_step is not None:
            end_step = _checks.integer("end_step", end_step, self.start_step)
        self.end_step = end_step
        columns = column_share(context_layout, seq_len, settings.topology)
        self._reader = StepReader(
            stream.parts,
            settings,
            StepBatchMaker(seq_len, self.micro_batch_size, columns),
            checked_fields(fields),
            _checks.integer("read_threads", read_threads, 1),
        )
        # The ranks meet before any check that depends on the files. A rank that failed such a
        # check first would never come, and the others would wait for it.
        self._loop = Loop(
            settings,
            self._claims() | {"context_layout": context_layout},
            {"the width of a token": f"{stream.parts.reader.width} bytes"},
            step=self.start_step,
            counters=self._reader.counters,
        )
        super().__init__(self._loop)
        # Only the last batch size is checked now. A state that is loaded later may skip earlier
        # ones, which are then free not to divide.
        if batch_sizes := self._batch_sizes(self._steps_left()):
            self._reader.share(batch_sizes[-1])

    def __iter__(self) -> Iterator[StepBatch]:
        """Training goes on at the next unconsumed step. Validation starts again."""
        self._loop.check_open()
        resumes = self._loop.state.stage is Stage.LOADED and self._steps_left()
        if self.stream.split == "validation" and not resumes:
            self._loop.move(Stage.IDLE, self.start_step)
        return self._batches()

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank. Inside step `s`, its `step` is `s + 1`."""
        return self.stream.state_at(self._loop.state.step)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Go on from `state`, on any layout, also in the middle of an iteration.

        If the state's past is not this stream's, that is a `StateError`, or with `strict=False` a
        warning.
        """
        self._loop.move(Stage.LOADED, self.stream.resume_step(state, strict=strict))

    def _batches(self) -> Iterator[StepBatch]:
        self._loop.rejoin()
        while True:
            if not self._loop.is_running:  # at first, and after a state was loaded in mid-loop
                self._start()
            if (loaded := self._loop.take()) is None:
                return
            yield loaded.value

    def _start(self) -> None:
        steps = self._steps_left()
        for batch_size in self._batch_sizes(steps):
            self._reader.share(batch_size)
        self._loop.start(partial(self._reader.steps, steps, self._loop.side_stream))

    def _steps_left(self) -> range:
        schedule = self.stream.parts.schedule
        step = schedule.checked_step(self._loop.state.step, may_be_end=True)
        if self.end_step is None:
            return range(step, schedule.end_step)
        if self.end_step > schedule.end_step and self.stream.split == "train":
            raise IndexError(f"end_step is {self.end_step:,}, but {schedule.end_in_words()}")
        return range(step, min(schedule.end_step, self.end_step))

    def _batch_sizes(self, steps: range) -> list[int]:
        changes = [phase.start_step for phase in self.stream.recipe.phases]
        return [self.stream.batch_size(step) for step in (steps.start, *changes) if step in steps]

    def _claims(self) -> dict[str, Any]:
        recipe = self.stream.recipe
        names = ("eot_token_id", "bos_token_id", "ignore_boundary_targets")
        return {
            "the loader": type(self).__name__,
            **self.stream.parts.history.claims(),
            **{name: getattr(recipe, name) for name in names},
            "num_steps": self.stream.num_steps,
            "micro_batch_size": self.micro_batch_size,
            "end_step": self.end_step,
        }
