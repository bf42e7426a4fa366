"""Takes one rank's share of a step through all stations: plan, read, exchange and assemble."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from .._devices import SideStream
from ..errors import TokenFileError
from ..order import balance
from ..order.schedule import Numbers
from ..tokens.assembly import assemble
from ..tokens.batch import empty_batch
from ..tokens.compact import Bytes, CompactRows
from ..tokens.costs import StepCosts
from ..tokens.marks import marks_bytes
from ..tokens.parts import StreamParts
from ..tokens.plan import Plan
from ..tokens.reader import Reading, cancel
from .exchange import Exchange
from .look_ahead import look_ahead
from .recycling import BlockPool
from .run import Loaded, Steps
from .settings import Settings
from .shares import RowShare, row_share
from .step_batch import StepBatchMaker

_STEPS_AHEAD = range(4, 33)
_MOST_BYTES_AHEAD = 2**28


class Begun(NamedTuple):
    """A step whose rows are dealt and planned, and whose remote pieces have been asked for."""

    share: RowShare
    plan: Plan  # of the rows that this rank reads
    how: Reading
    counts: Counter[str]


@dataclass
class StepReader:
    parts: StreamParts
    settings: Settings
    micro_batch_size: int
    maker_for: Callable[[int], StepBatchMaker]  # from `seq_len`
    fields: tuple[str, ...]
    read_threads: int
    costs: StepCosts | None  # with `balance`
    _shares: dict[int, RowShare] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._sample_counters = [f"samples/{name}" for name in self.parts.num_rows]

    @property
    def counters(self) -> list[str]:
        costs = ["cost", "slowest_cost", "slowest_cost_without_balance"] if self.costs else []
        remote = ["requests", "bytes_fetched"] if self.parts.is_remote else []
        return ["bytes_read", "retries", *remote, *costs, *self._sample_counters]

    def share(self, batch_size: int) -> RowShare:
        """Without `balance`. It raises a `RecipeError` if the layout does not divide the batch."""
        if batch_size not in self._shares:
            self._shares[batch_size] = row_share(self.settings, batch_size, self.micro_batch_size)
        return self._shares[batch_size]

    def steps(
        self, steps: Iterable[int], side_stream: SideStream, exchange: Exchange | None
    ) -> Steps:
        blocks = BlockPool(self.settings.prefetch + 4, side_stream.host_memory)
        for step, begin in self._beginnings(steps):
            yield self._load(step, begin, side_stream, exchange, blocks)

    def served_steps(self, steps: Iterable[int], _: SideStream, exchange: Exchange | None) -> Steps:
        """Only read and send. Without an exchange no one needs this rank."""
        if exchange is None:
            return
        for step, begin in self._beginnings(steps):
            self._read_and_send(step, begin, exchange)
            yield Loaded(None, [], {})

    def _beginnings(self, steps: Iterable[int]) -> Iterator[tuple[int, Callable[[], Begun]]]:
        if not self.parts.is_remote:
            return ((step, partial(self._begin, step)) for step in steps)
        stores = {row.stored.store for row in self.parts.files.table.rows if row.stored.is_remote}
        depth_at = partial(self._steps_ahead, sum(store.options.max_requests for store in stores))
        return look_ahead(steps, self._begin, lambda b: cancel(b.how.requests or []), depth_at)

    def _steps_ahead(self, max_requests: int, step: int) -> int:
        """Enough to keep twice as many requests waiting as may be in flight, if memory allows."""
        num_rows = max(1, len(self.share(self.parts.schedule.batch_size(step)).own_rows))
        wanted = min(max(2 * max_requests // num_rows + 1, _STEPS_AHEAD[0]), _STEPS_AHEAD[-1])
        step_bytes = num_rows * self.parts.era_at(step).reader.row_bytes
        return min(wanted, max(2, _MOST_BYTES_AHEAD // step_bytes))

    def _begin(self, step: int) -> Begun:
        parts, counts = self.parts, Counter[str]()
        how, share = Reading(self.read_threads, counts), self.share(parts.schedule.batch_size(step))
        if self.costs:
            share = self._balanced(share, self.costs.of(step, how), counts)
        plan = parts.plan(step, share.own_rows, how)
        if parts.files.table.has_remote_files:
            how = how._replace(requests=parts.files.request(plan, counts))
        return Begun(share, plan, how, counts)

    def _balanced(self, share: RowShare, costs: balance.Costs, counts: Counter[str]) -> RowShare:
        topology = self.settings.topology
        rows_by_rank = balance.deal(costs, topology.dp_size)
        plain = balance.in_plain_order(len(costs), topology.dp_size, self.micro_batch_size)
        counts["cost"] = int(costs.sum())
        counts["slowest_cost"] = balance.slowest(costs, rows_by_rank)
        counts["slowest_cost_without_balance"] = balance.slowest(costs, plain)
        return share.with_rows(rows_by_rank[topology.dp_rank], topology.pp_rank)

    def _load(
        self,
        step: int,
        begin: Callable[[], Begun],
        side_stream: SideStream,
        exchange: Exchange | None,
        blocks: BlockPool,
    ) -> Loaded:
        schedule, (_, seq_len, _, reader) = self.parts.schedule, self.parts.era_at(step)
        num_rows = schedule.batch_size(step) // self.settings.topology.dp_size
        batch = empty_batch(num_rows, seq_len, self.fields, blocks.take)
        marks = np.empty((num_rows, marks_bytes(seq_len)), np.uint8)
        if exchange is None:
            with self._naming_this_rank(step):
                share, plan, how, counts = begin()
                reader.read_and_assemble(plan, batch, marks, how)
            sources = plan.source
        else:
            (share, plan, _, counts), received = self._read_and_send(step, begin, exchange)
            parts = [
                (rows, CompactRows.from_bytes(data, len(rows), seq_len, reader.files.width))
                for rows, data in zip(share.owned, received, strict=True)
            ]
            assemble(reader.rule, parts, batch, marks)
            sources, _, _ = schedule.draws(step, share.rows.tolist())
            counts.update(exchange.traffic)
        totals = {**counts, "bytes_read": reader.files.stored_bytes(plan), **self._samples(sources)}
        maker = self.maker_for(seq_len)
        return Loaded(*maker.make(step, share.rows, batch, marks, sources, side_stream), totals)

    def _read_and_send(
        self, step: int, begin: Callable[[], Begun], exchange: Exchange
    ) -> tuple[Begun, list[Bytes]]:
        """It also returns the compact rows of every PP rank."""
        with exchange.reporting_errors(step, of_token_files=True), self._naming_this_rank(step):
            begun = begin()
            own = self.parts.era_at(step).reader.read(begun.plan, begun.how).to_bytes()
        return begun, exchange.share(step, [own] * len(begun.share.owned)) or []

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
