"""Takes one rank's share of a step through all stations: plan, read, exchange and assemble."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from .._devices import SideStream
from ..errors import TokenFileError
from ..order.schedule import Numbers
from ..tokens.assembly import assemble
from ..tokens.batch import empty_batch
from ..tokens.compact import Bytes, CompactRows
from ..tokens.marks import marks_bytes
from ..tokens.parts import StreamParts
from ..tokens.plan import Plan
from .exchange import Exchange
from .recycling import BlockPool
from .run import Loaded, Steps
from .settings import Settings
from .shares import RowShare, row_share
from .step_batch import StepBatchMaker


@dataclass
class StepReader:
    parts: StreamParts
    settings: Settings
    maker: StepBatchMaker
    fields: tuple[str, ...]
    read_threads: int
    _shares: dict[int, RowShare] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._sample_counters = [f"samples/{name}" for name in self.parts.schedule.num_rows]

    @property
    def counters(self) -> list[str]:
        return ["bytes_read", *self._sample_counters]

    def share(self, batch_size: int) -> RowShare:
        """It raises a `RecipeError` if the layout does not divide `batch_size`."""
        if batch_size not in self._shares:
            self._shares[batch_size] = row_share(
                self.settings, batch_size, self.maker.micro_batch_size
            )
        return self._shares[batch_size]

    def steps(
        self, steps: Iterable[int], side_stream: SideStream, exchange: Exchange | None
    ) -> Steps:
        blocks = BlockPool(self.settings.prefetch + 4, side_stream.host_memory)
        for step in steps:
            yield self._load(step, side_stream, exchange, blocks)

    def served_steps(self, steps: Iterable[int], _: SideStream, exchange: Exchange | None) -> Steps:
        """Only read and send. Without an exchange no one needs this rank."""
        if exchange is None:
            return
        for step in steps:
            self._read_and_send(step, self.share(self.parts.schedule.batch_size(step)), exchange)
            yield Loaded(None, [], {})

    def _load(
        self, step: int, side_stream: SideStream, exchange: Exchange | None, blocks: BlockPool
    ) -> Loaded:
        schedule, reader = self.parts.schedule, self.parts.reader
        share = self.share(schedule.batch_size(step))
        batch = empty_batch(len(share.rows), reader.rule.seq_len, self.fields, blocks.take)
        marks = np.empty((len(share.rows), marks_bytes(reader.rule.seq_len)), np.uint8)
        counts: dict[str, int] = {}
        if exchange is None:
            with self._naming_this_rank(step):
                plan = self.parts.plan(step, share.rows)
                reader.read_and_assemble(plan, batch, marks, self.read_threads)
            sources = plan.source
        else:
            plan, received = self._read_and_send(step, share, exchange)
            parts = [
                (rows, CompactRows.from_bytes(data, len(rows), reader.rule.seq_len, reader.width))
                for rows, data in zip(share.owned, received, strict=True)
            ]
            assemble(reader.rule, parts, batch, marks)
            sources, _, _ = schedule.draws(step, share.rows)
            counts |= exchange.traffic
        counts |= {"bytes_read": reader.stored_bytes(plan), **self._samples(sources)}
        step_batch, tensors = self.maker.make(step, batch, marks, sources, side_stream)
        return Loaded(step_batch, tensors, counts)

    def _read_and_send(
        self, step: int, share: RowShare, exchange: Exchange
    ) -> tuple[Plan, list[Bytes]]:
        """The plan of this rank's own rows, and the compact rows of every PP rank."""
        with exchange.reporting_errors(step, of_token_files=True), self._naming_this_rank(step):
            plan = self.parts.plan(step, share.own_rows)
            own = self.parts.reader.read(plan, self.read_threads).to_bytes()
        return plan, exchange.share(step, [own] * len(share.owned)) or []

    def _samples(self, sources: Numbers) -> dict[str, int]:
        drawn = Counter(sources.tolist())
        return {self._sample_counters[source]: n for source, n in drawn.items() if source >= 0}

    @contextmanager
    def _naming_this_rank(self, step: int) -> Iterator[None]:
        try:
            yield
        except TokenFileError as error:
            topology = self.settings.topology
            reader = f"PP rank {topology.pp_rank} of DP rank {topology.dp_rank}"
            raise TokenFileError(f"{reader} could not read step {step:,}. {error}") from None
