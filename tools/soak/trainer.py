"""One rank: it takes batches as a trainer would, and compares them with the reference."""

import faulthandler
import itertools
import logging
import signal
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from pipeline_data import (
    ExchangeError,
    PipelineLoader,
    Recipe,
    StepBatch,
    TokenStream,
    Topology,
    shared_stream,
)

from . import faults
from .comparison import Wrong, check
from .rows import Rows
from .scenario import Layout, Setup

State = dict[str, Any]


class Run(NamedTuple):
    recipe: Recipe
    training: Rows
    validation: Rows


@dataclass
class Report:
    """A rank's answer to one call."""

    counts: Counter[str] = field(default_factory=Counter)
    state: State | None = None
    # For each row that it got: the step, the row, the DP rank, and the row's place on that rank.
    deal: set[tuple[int, int, int, int]] = field(default_factory=set)
    error: str = ""  # an `ExchangeError`, which is right if another rank has had a fault
    failure: str = ""  # never right


def serve(pipe: Connection, store: tuple[int, str], rank: int, layout: Layout, run: Run) -> None:
    """Join the job, then run the calls of `Trainer`'s methods that come through `pipe`."""
    faults.die_with_parent()
    faulthandler.register(signal.SIGUSR1)
    logging.disable(logging.WARNING)  # of retries and slow steps
    warnings.filterwarnings("ignore", module="pipeline_data")
    port, prefix = store
    keys = dist.PrefixStore(prefix, dist.TCPStore("127.0.0.1", port))
    dist.init_process_group("gloo", store=keys, rank=rank, world_size=layout.size)
    sizes = {name: size for name, size in layout._asdict().items() if size > 1} or {"dp": 1}
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    trainer = Trainer(run, Topology.from_mesh(mesh))
    while True:
        method, arguments, read_errors = pipe.recv()
        report = trainer.report = Report()
        if read_errors:
            read_errors.arm()
        try:
            getattr(trainer, method)(*arguments)
        except ExchangeError as error:
            report.error = str(error)
        except BaseException:
            report.failure = traceback.format_exc()
        report.counts["read errors"] += faults.take_read_error_count()
        pipe.send(report)


class Trainer:
    def __init__(self, run: Run, topology: Topology) -> None:
        self.report = Report()
        self._run, self._topology = run, topology
        self._loader: PipelineLoader | None = None
        self._step = 0
        self._taken: list[StepBatch] = []
        self._is_interruptible = self._was_interrupted = False
        self._saved: list[tuple[State, int]] = []  # by the handler, with the batches taken by then
        signal.signal(signal.SIGINT, self._interrupt)
        signal.signal(signal.SIGTERM, self._save)

    def open(self, setup: Setup, state: State | None) -> None:
        """Make a new stream and a new loader."""
        self.close()
        self._setup, self._step = setup, 0
        if setup.shares_stream:
            stream = shared_stream(self._run.recipe, balance=setup.options["balance"])
        else:
            stream = TokenStream(self._run.recipe)
        self._loader = loader = PipelineLoader(stream, self._topology, **setup.options)
        if state:
            self.load(state)
        if setup.way == "micro_batches":
            self._micro_batches = loader.micro_batches(per_step=self._per_step)
        elif setup.way == "serve":
            loader.serve()

    def load(self, state: State) -> None:
        assert self._loader
        self._loader.load_state_dict(state)
        self._step, self._taken = state["step"], []

    def close(self) -> None:
        if self._loader:
            self._loader.close()

    def train(self, num_steps: int, fault: faults.Signal | None) -> None:
        """Whatever ends the loop, the batches must be right, and the state must count them."""
        assert self._loader
        self._taken, self._saved, self._was_interrupted = [], [], False
        steps = range(self._step, self._step + num_steps)
        self._due = [] if self._setup.way == "serve" else list(self._parts(steps))
        try:
            self._take(fault)
        except KeyboardInterrupt:
            self.report.counts["interrupts"] += 1
        else:
            if self._was_interrupted:
                raise Wrong("A Ctrl-C was swallowed.")
        finally:
            if fault:
                fault.cancel()
            self._check(steps.stop)

    def validate(self) -> None:
        """One pass, with a second loader, while the first goes on prefetching."""
        reference = self._run.validation
        stream, options = (
            TokenStream(self._run.recipe, split="validation"),
            self._setup.options,
        )
        with PipelineLoader(stream, self._topology, **options) as loader:
            for step, batch in zip(range(reference.num_steps or 0), loader, strict=True):
                micros = range(self._num_micros(reference, step))
                self._compare(batch, reference, step, micros)

    def _take(self, fault: faults.Signal | None) -> None:
        assert self._loader
        batches: Iterator[StepBatch] = iter(())
        if self._due:
            batches = iter(self._loader) if self._setup.way == "steps" else self._micro_batches
        before = int(fault.share * len(self._due)) if fault else 0
        try:
            self._is_interruptible = True
            for batch in itertools.islice(batches, before):
                self._taken.append(batch)
            if fault:
                fault.arm()
            end_time = time.monotonic() + (fault.microseconds / 1e6 + 0.001 if fault else 0)
            for batch in itertools.islice(batches, len(self._due) - before):
                self._taken.append(batch)
            time.sleep(max(0, end_time - time.monotonic()))
        finally:
            self._is_interruptible = False

    def _check(self, end_step: int) -> None:
        assert self._loader
        if self._setup.way == "serve":
            self._step = end_step
            return
        for batch, (step, micros) in zip(self._taken, self._due, strict=False):
            self._compare(batch, self._run.training, step, micros)
        self.report.counts["saves"] += len(self._saved)
        self.report.state = self._loader.state_dict()
        next_steps = [*(step for step, _ in self._due), end_step]
        for state, num_taken in [*self._saved, (self.report.state, len(self._taken))]:
            if state["step"] != next_steps[num_taken]:
                raise Wrong(f"A state says {state['step']}, not {next_steps[num_taken]}.")
        self._step, self._taken = self.report.state["step"], []

    def _compare(self, batch: StepBatch, reference: Rows, step: int, micros: range) -> None:
        check(batch, reference, step, micros, self._topology, self._setup.options)
        self.report.counts["batches"] += 1
        first = micros.start * self._setup.options["micro_batch_size"]
        for index, row in enumerate(batch.rows.tolist(), first):
            self.report.deal.add((step, row, self._topology.dp_rank, index))

    def _parts(self, steps: range) -> Iterator[tuple[int, range]]:
        """The step and the micro-batches of each batch that is due."""
        for step in steps:
            micros = range(self._num_micros(self._run.training, step))
            if self._setup.way == "steps":
                yield step, micros
            else:
                yield from ((step, range(m, m + 1)) for m in micros)

    def _per_step(self) -> int:
        return self._num_micros(self._run.training, self._due[len(self._taken)][0])

    def _num_micros(self, reference: Rows, step: int) -> int:
        rows = reference.batch_size(step) // self._topology.dp_size
        return int(rows // self._setup.options["micro_batch_size"])

    def _interrupt(self, *_: object) -> None:
        if self._is_interruptible:
            self._is_interruptible, self._was_interrupted = False, True
            raise KeyboardInterrupt

    def _save(self, *_: object) -> None:
        assert self._loader
        self._saved.append((self._loader.state_dict(), len(self._taken)))
