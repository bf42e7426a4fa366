"""The steps of a token stream, for one rank of a parallel trainer."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from .. import _checks
from ..errors import RecipeError
from ..tokens.batch import checked_fields
from ..tokens.stream import TokenStream
from .exchange import Exchange
from .loader import Loader, Steps
from .step_batch import StepBatch
from .step_reader import StepReader
from .topology import Topology


class PipelineLoader(Loader[StepBatch]):
    """Yields this DP rank's share of each step. The PP ranks share the reading.

    Making it and starting a loop are collective: every rank of the topology's groups takes part.
    docs/pipeline.md explains each argument.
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
        super().__init__(topology, ownership, device, prefetch, timeout)
        self.stream = stream
        seq_len = stream.recipe.seq_len
        most_rows = (2**31 - 1) // seq_len  # cu_seqlens is int32
        self.micro_batch_size = _checks.integer("micro_batch_size", micro_batch_size, 1, most_rows)
        self.start_step = self._step = _checks.integer("start_step", start_step)
        if end_step is not None:
            end_step = _checks.integer("end_step", end_step, self.start_step)
        self.end_step = end_step
        self._is_resumed = False
        self._reader = StepReader(
            stream,
            self.topology,
            self._owners,
            self.micro_batch_size,
            checked_fields(fields),
            _columns(context_layout, seq_len, self.topology),
            _checks.integer("read_threads", read_threads, 1),
            self._side_stream,
        )
        self._totals.update(bytes_read=0)
        self._totals.update({f"samples/{source.name}": 0 for source in stream.recipe.sources})
        # Before any check that rests on the files: a rank that failed it would leave the meeting.
        self._introduce(
            self._claims() | {"context_layout": context_layout},
            {"the width of a token": f"{stream._reader.width} bytes"},
        )
        # A run that resumes on more ranks may have small batches in its past, which do no harm.
        if batch_sizes := self._batch_sizes(self._steps_left()):
            self._reader.plan(batch_sizes[-1])

    def __iter__(self) -> Iterator[StepBatch]:
        """Training goes on at the next unconsumed step. Validation starts again."""
        self._check_open()
        if self.stream.split == "validation" and not self._is_resumed:
            self._stop()
            self._step = self.start_step
        return self._batches()

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank. Inside step `s`, its `step` is `s + 1`."""
        return self.stream.state_at(self._step)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Go on from `state`, on any layout, also in the middle of an iteration."""
        step = self.stream.resume_step(state, strict=strict)
        self._stop()
        self._step = step
        # A validation pass that was saved after its end is not one to go on with.
        self._is_resumed = bool(self._steps_left())

    def _batches(self) -> Iterator[StepBatch]:
        batch = self._next(opens_loop=True)
        while batch is not None:
            self._is_resumed = False
            yield batch
            batch = self._next(opens_loop=False)

    def _start(self) -> Callable[[Exchange | None], Steps]:
        steps = self._steps_left()
        for batch_size in self._batch_sizes(steps):
            self._reader.plan(batch_size)
        return partial(self._reader.steps, steps)

    def _steps_left(self) -> range:
        stop = self.stream._stop
        self.stream._checked_step(self._step, may_be_end=True)
        if self.end_step is not None and self.end_step > stop and self.stream.split == "train":
            raise IndexError(f"end_step is {self.end_step:,}, but {self.stream._end_in_words()}")
        return range(self._step, stop if self.end_step is None else min(stop, self.end_step))

    def _batch_sizes(self, steps: range) -> list[int]:
        changes = [phase.start_step for phase in self.stream.recipe.phases]
        return [self.stream.batch_size(step) for step in (steps.start, *changes) if step in steps]

    def _claims(self) -> dict[str, Any]:
        recipe = self.stream.recipe
        names = ("eot_token_id", "bos_token_id", "ignore_boundary_targets")
        return {
            **self.stream._history.claims(),
            **{name: getattr(recipe, name) for name in names},
            "num_steps": self.stream.num_steps,
            "micro_batch_size": self.micro_batch_size,
            "end_step": self.end_step,
        }


def _columns(layout: str, seq_len: int, topology: Topology) -> list[slice]:
    """Zigzag pairs an early chunk with a late one, which evens out causal attention."""
    _checks.one_of("context_layout", layout, ("zigzag", "contiguous"))
    rank, size = topology.cp_rank, topology.cp_size
    chunks = [rank, 2 * size - 1 - rank] if layout == "zigzag" and size > 1 else [rank]
    length, rest = divmod(seq_len, len(chunks) * size)
    if rest:
        raise RecipeError(
            f"With cp_size {size} the {layout} layout cuts a row into {len(chunks) * size} chunks, "
            f"but seq_len {seq_len} is not a multiple of that. Change cp_size or seq_len."
        )
    return [slice(chunk * length, (chunk + 1) * length) for chunk in chunks]
