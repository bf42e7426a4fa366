"""The steps of a token stream, for one rank of a parallel trainer."""

import inspect
import itertools
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch

from ... import _accelerate, _checks
from ...batch.fields import checked_fields
from ...errors import RecipeError, StateError
from ...ranks.settings import Settings
from ...ranks.topology import Topology
from ...tokens.stream import TokenStream
from ..loop import Loader, Loop, Stage
from ..run import Loaded
from .shares import StepShape, checked_layout, column_share
from .step_batch import StepBatch
from .step_reader import StepReader

log = logging.getLogger(__name__)

PerStep = int | Callable[[], int] | None

_MOST_READ_THREADS = 2**16
_COSTS = "the document ends or .costs files to balance by"
_ABSENCE_CURE = (
    "If your stages ask for their first batch at different times, as under Megatron's schedules, "
    "use micro_batches(), and serve() on stages that never ask. Under transformers' Trainer, use "
    "integrations.transformers."
)


class Mode(Enum):
    STEPS = auto()  # iter(loader)
    MICRO_BATCHES = auto()
    SERVING = auto()


@dataclass
class Iteration:
    """One call of `iter`, `micro_batches` or `serve`."""

    mode: Mode
    per_step: PerStep = None
    repeats: bool = False
    has_been_asked: bool = False  # for a micro-batch
    iterator: "weakref.ref[Any] | None" = None

    @property
    def is_abandoned(self) -> bool:
        """Whether the trainer has dropped or closed the iterator, as `break` does."""
        if self.iterator is None:
            return False
        iterator = self.iterator()
        if inspect.isgenerator(iterator):
            return inspect.getgeneratorstate(iterator) == inspect.GEN_CLOSED
        return iterator is None


class PipelineLoader(Loader):
    """Yields this DP rank's share of each step as a `StepBatch`. The PP ranks share the reading.

    Making it and starting a loop over it are collective: every rank of the topology's groups must
    do so, in the same order. A loop is started by `iter`, `micro_batches` or `serve`.

    Args:
        stream: The steps to load.
        topology: This rank's place in the parallel layout. Only a single process may leave it out.
        micro_batch_size: The rows of a micro-batch. Times `dp_size`, it must divide the global
            batch.
        ownership: Which PP rank reads which micro-batch. "full" deals them out evenly, "min" gives
            later stages one each, and with "replicated" every rank reads all.
        device: Where the tensors go.
        fields: The fields that this rank wants. By default all four.
        context_layout: How CP ranks divide a row: "zigzag" or "contiguous", or "whole" if your
            trainer cuts the rows itself. With CP it must be given.
        max_segments: For CUDA graphs: the most segments of a micro-batch. `cu_seqlens` then always
            has one more entry than that, and `max_seqlen` is always `seq_len`.
        balance: Deal each step's rows to the DP ranks by their cost of attention, so that no rank
            keeps the others waiting. The step has the same rows either way.
        prefetch: The rounds made ahead in a background thread. A round is one step, or up to 16 if
            all rounds then have at most 4 Mi tokens. With 0 there is no thread.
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
        context_layout: str | None = None,
        max_segments: int | None = None,
        balance: bool = False,
        prefetch: int = 2,
        read_threads: int = 4,
        start_step: int = 0,
        end_step: int | None = None,
        timeout: float = 600,
    ) -> None:
        if not isinstance(stream, TokenStream):
            raise TypeError(f"stream must be a TokenStream(recipe), not a {type(stream).__name__}.")
        if getattr(stream.batch, "__func__", None) is not TokenStream.batch:
            raise TypeError(
                "This stream has a `batch` of its own, which the loader would not call. To change "
                "rows, give their source a function: Source(..., transforms=[function])."
            )
        settings = Settings.checked(topology, ownership, device, prefetch, timeout)
        self.stream = stream
        self.micro_batch_size = _checks.integer("micro_batch_size", micro_batch_size, 1)
        self.balance = _checks.flag("balance", balance)
        if max_segments is not None:
            max_segments = _checks.integer(
                "max_segments", max_segments, self.micro_batch_size, 2**24
            )
        self.max_segments = max_segments
        self.start_step = _checks.integer("start_step", start_step)
        if end_step is not None:
            end_step = _checks.integer("end_step", end_step, self.start_step)
        self.end_step = end_step
        context_layout = checked_layout(context_layout, settings.topology.cp_size)
        self._shape_of = partial(
            _shape,
            settings.topology,
            context_layout,
            checked_fields(fields),
            self.micro_batch_size,
            max_segments,
        )
        self._reader = StepReader(
            stream,
            settings,
            self.micro_batch_size,
            self._shape_of,
            _checks.integer("read_threads", read_threads, 1, _MOST_READ_THREADS),
            self.balance,
        )
        # Only the last step's sizes are checked now. A state that is loaded later may skip earlier
        # ones, which are then free not to fit this layout.
        last_step = max(0, min(self.end_step or _checks.INT64_MAX, stream.schedule.end_step) - 1)
        self._shape_of(0, stream.finder_at(last_step).seq_len)
        dealt_by = stream.prepare_costs(last_step) if self.balance else None
        self._iteration = Iteration(Mode.STEPS)  # the only one that may take steps
        # The ranks meet before any check that depends on the files. A rank that failed such a
        # check first would never come, and the others would wait for it.
        self._loop = Loop(
            settings,
            self._claims() | {"context_layout": context_layout, _COSTS: dealt_by},
            {"the width of a token": f"{stream.token_files.width} bytes"},
            step=self.start_step,
            counters=self._reader.counters,
            absence_cure=_ABSENCE_CURE,
        )
        super().__init__(self._loop)
        if self._steps_from(self.start_step):
            self._reader.row_share(stream.batch_size(last_step))

    @property
    def stats(self) -> dict[str, float]:
        """This rank's totals over the steps that the trainer has taken from this loader."""
        stats = super().stats
        stats["retries"] += self.stream.corpus.num_retries
        if self.balance:
            mean_cost = stats.pop("cost") / self.topology.dp_size
            for suffix in ("", "_without_balance"):
                slowest_cost = stats.pop(f"slowest_cost{suffix}")
                stats[f"imbalance{suffix}"] = slowest_cost / mean_cost if mean_cost else 1.0
        return stats

    def __iter__(self) -> Iterator[StepBatch]:
        """Training goes on at the next unconsumed step. Validation starts again.

        The first `next` waits until all other ranks have come to theirs. Earlier iterators of this
        loader raise from now on.
        """
        iteration = self._take_over(Iteration(Mode.STEPS))
        batches = self._batches(iteration)
        iteration.iterator = weakref.ref(batches)
        return batches

    def micro_batches(
        self, *, per_step: PerStep = None, repeat: bool = False
    ) -> Iterator[StepBatch]:
        """An iterator of one micro-batch at a time, step after step, for trainers that pull them.

        It starts the loop at once, without waiting for other ranks. So stages may call `next` at
        different times. Once another loop is started on this loader, this iterator raises.

        Args:
            per_step: How many micro-batches your trainer takes for an optimizer step, or a
                function that says so. A step that has another number is an error.
            repeat: After the last step, go on with `start_step` again, for ever.
        """
        if not (per_step is None or callable(per_step)):
            per_step = _checks.integer("per_step", per_step, 1)
        iteration = self._take_over(
            Iteration(Mode.MICRO_BATCHES, per_step, _checks.flag("repeat", repeat))
        )
        micro_batches = _Calls(self._next_micro_batch, itertools.repeat(iteration))
        iteration.iterator = weakref.ref(micro_batches)
        self._start()
        return micro_batches

    def serve(self, *, repeat: bool = False) -> None:
        """Start a loop on a stage that wants no data. It returns at once.

        In the background, this rank reads its share of each step for the other PP ranks, at their
        pace. Pass the `repeat` that they pass to `micro_batches`.
        """
        self._take_over(Iteration(Mode.SERVING, repeats=_checks.flag("repeat", repeat)))
        self._start()

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank. Once the trainer has all of step `s`, its `step` is `s + 1`."""
        iteration, (_, step, _, _, micro) = self._iteration, self._loop.state
        if iteration.mode is Mode.SERVING:
            raise StateError(
                "A serving loader does not know the trainer's step. Save "
                "loader.stream.state_at(step) with the number of steps that are done."
            )
        if self.stream.split == "validation" and iteration.is_abandoned and self._steps_from(step):
            step = self.start_step  # as the next loop of this loader would
        elif micro and iteration.per_step is None:
            raise StateError(
                f"The trainer has taken {micro} micro-batches of step {step:,}, but not all, so "
                "its steps may not be the recipe's. Save between steps, or pass per_step to "
                "micro_batches(), which checks that."
            )
        return self.stream.state_at(step)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Go on from `state`, on any layout, also in the middle of an iteration.

        If the state's past is not this stream's, that is a `StateError`, or with `strict=False` a
        warning.
        """
        step = self.stream.resume_step(state, strict=strict)
        self._loop.move(Stage.LOADED, step)
        log.info("Resuming the %s split at step %d.", self.stream.split, step)
        if self._iteration.is_abandoned:
            self._iteration = Iteration(Mode.STEPS)
        elif self._iteration.mode is not Mode.STEPS and self._loop.state.stage is Stage.LOADED:
            self._start()  # now, because other ranks may ask for a batch before this one does

    def _take_over(self, iteration: Iteration) -> Iteration:
        loop = self._loop
        loop.check_usable()
        stage, step = loop.state[:2]
        if self.stream.split == "validation":
            resumes = stage is Stage.LOADED and self._steps_from(step)
            if not resumes:
                loop.move(Stage.IDLE, self.start_step)
        elif {iteration.mode, self._iteration.mode} != {Mode.STEPS}:
            if loop.state.micro:
                raise StateError(
                    f"A new loop would start step {step:,} again, of which the trainer has taken "
                    f"{loop.state.micro} micro-batches already. Make one iterator and keep it. To "
                    f"repeat the step on purpose, first load loader.stream.state_at({step})."
                )
            loop.move(Stage.IDLE, step)
        self._iteration = iteration
        return iteration

    def _check_is_latest(self, iteration: Iteration) -> None:
        if iteration is not self._iteration:
            raise StateError(
                "Another loop has started on this loader, so this iterator is over: the two would "
                "each get only some of the steps. Make one iterator and keep it. To look at a "
                "step, use loader.stream.batch(step). For virtual pipeline stages, "
                "integrations.megatron makes copies of an iterator."
            )

    def _batches(self, iteration: Iteration) -> Iterator[StepBatch]:
        self._check_is_latest(iteration)
        _accelerate.refuse_loader()
        self._loop.rejoin()
        while loaded := self._fetch():
            self._loop.advance(loaded, loaded.value.step + 1)
            yield loaded.value
            self._check_is_latest(iteration)

    def _next_micro_batch(self, iteration: Iteration) -> StepBatch:
        self._check_is_latest(iteration)
        if not iteration.has_been_asked:
            _accelerate.refuse_loader()
            iteration.has_been_asked = True
        if self._loop.state.stage is Stage.IDLE or not (loaded := self._fetch()):
            raise StopIteration
        batch: StepBatch = loaded.value
        number = self._loop.state.micro
        if number == 0 and callable(iteration.per_step):
            self._check_per_step(batch.step, iteration.per_step())
        micro = batch.micro(number)
        if number + 1 < batch.micro_batch_num:
            self._loop.advance_micro()
        elif iteration.repeats and not self._steps_from(batch.step + 1):
            self._loop.advance(loaded, self.start_step)
        else:
            self._loop.advance(loaded, batch.step + 1)
        return micro

    def _fetch(self) -> Loaded | None:
        if not self._loop.is_running:  # at first, and after an error or a loaded state
            self._start()
        return self._loop.fetch()

    def _start(self) -> None:
        iteration = self._iteration
        left = self._steps_from(self._loop.state.step)
        again = self._steps_from(self.start_step) if iteration.repeats else range(0)
        claims: dict[str, str] = {}
        for step in self._changes(left) + self._changes(again):
            self._reader.row_share(self.stream.batch_size(step))
            self._shape_of(0, self.stream.seq_len_at(step))
            if self.balance:
                digest = self.stream.prepare_costs(step)
                if digest not in claims.values():
                    claims[f"from step {step:,} on, {_COSTS}"] = digest
            if isinstance(iteration.per_step, int):
                self._check_per_step(step, iteration.per_step)
        steps: Iterable[range] = [left]
        if again:
            if not left:
                self._loop.move(Stage.IDLE, self.start_step)
            steps = itertools.chain([left], itertools.repeat(again))
        serves = iteration.mode is Mode.SERVING
        load = self._reader.served_steps if serves else self._reader.steps
        run = partial(load, steps, self._loop.side_stream)
        self._loop.start(run, {"repeat": iteration.repeats}, claims=claims, serves=serves)

    def _check_per_step(self, step: int, per_step: int) -> None:
        rows = self.stream.batch_size(step)
        dp_size, size = self.topology.dp_size, self.micro_batch_size
        if per_step * dp_size * size != rows:
            raise RecipeError(
                f"At step {step:,} the recipe's global_batch_size is {rows:,}, but the trainer "
                f"takes {per_step * dp_size * size:,} rows: {per_step} micro-batches of {size} on "
                f"each of {dp_size} DP ranks. Give both the same batch size."
            )

    def _steps_from(self, step: int) -> range:
        schedule = self.stream.schedule
        schedule.checked_step(step, may_be_end=True)
        if self.end_step is None:
            return range(step, schedule.end_step)
        if self.end_step > schedule.end_step and self.stream.split == "train":
            raise IndexError(f"end_step is {self.end_step:,}, but {schedule.end_in_words()}")
        return range(step, min(schedule.end_step, self.end_step))

    def _changes(self, steps: range) -> list[int]:
        """The first of `steps`, and each at which the sizes or the sources may change."""
        changes = [s.start_step for s in self.stream.schedule.timeline.intervals]
        return [step for step in (steps.start, *changes) if step in steps]

    def _claims(self) -> dict[str, Any]:
        recipe = self.stream.recipe
        names = ("eot_token_id", "bos_token_id", "ignore_boundary_targets")
        return {
            "the loader": type(self).__name__,
            **self.stream.history.claims(),
            **{name: getattr(recipe, name) for name in names},
            "the transforms": self.stream.changes.claims(),
            "num_steps": self.stream.num_steps,
            "micro_batch_size": self.micro_batch_size,
            "end_step": self.end_step,
            "balance": self.balance,
        }


def _shape(
    topology: Topology,
    layout: str,
    fields: tuple[str, ...],
    micro_batch_size: int,
    max_segments: int | None,
    num_rows: int,
    seq_len: int,
) -> StepShape:
    """It raises if rows of this length do not suit the loader's arguments."""
    _checks.integer("micro_batch_size", micro_batch_size, 1, (2**31 - 1) // seq_len)  # cu_seqlens
    columns = column_share(layout, seq_len, topology)
    return StepShape(num_rows, seq_len, columns, fields, micro_batch_size, max_segments)


class _Calls(map):  # type: ignore[type-arg]
    """An iterator that calls a function for each item. Unlike a generator, it survives an error.

    `map` is C code, so Ctrl-C cannot strike between counting a micro-batch and returning it.
    The subclass allows weak references.
    """
