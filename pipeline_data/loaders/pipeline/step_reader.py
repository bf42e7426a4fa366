"""Takes one rank's share of a step down the whole path: plan, read, exchange and assemble."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._devices import SideStream
from ...batch.assembly import Bytes, CompactRows, assemble
from ...batch.fields import empty_batch
from ...batch.reader import Edits
from ...errors import TokenFileError
from ...order import balance
from ...order.schedule import Numbers
from ...ranks.exchange import Exchange
from ...ranks.settings import Settings
from ...rows.plan import Plan, marks_bytes
from ...storage.ranges import ReadOptions, cancel
from ...tokens.stream import TokenStream
from ..run import Loaded, Steps
from .shares import RowShare, row_share
from .step_batch import BlockPool, StepBatchMaker

_STEPS_AHEAD = range(4, 33)
_MOST_BYTES_AHEAD = 2**28
_PIECE_BYTES, _REQUEST_BYTES = 256, 4096  # what Python takes to keep track of one


class Begun(NamedTuple):
    """A step whose rows are dealt and planned, and whose remote pieces have been asked for."""

    share: RowShare
    plan: Plan  # of the rows that this rank reads
    options: ReadOptions
    counts: Counter[str]
    edits: Edits
    index_bytes: int  # that were fetched to plan it


@dataclass
class StepReader:
    stream: TokenStream
    settings: Settings
    micro_batch_size: int
    maker_for: Callable[[int], StepBatchMaker]  # from `seq_len`
    fields: tuple[str, ...]
    read_threads: int
    balances: bool
    _shares: dict[int, RowShare] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._sample_counters = [f"samples/{name}" for name in self.stream.num_windows]

    @property
    def counters(self) -> list[str]:
        costs = ["cost", "slowest_cost", "slowest_cost_without_balance"] if self.balances else []
        remote = ["requests", "bytes_fetched"] if self.stream.max_requests else []
        changes = self.stream.changes.counters
        return ["bytes_read", "retries", *remote, *costs, *self._sample_counters, *changes]

    def row_share(self, batch_size: int) -> RowShare:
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
        if not (max_requests := self.stream.max_requests):
            return ((step, partial(self._begin, step)) for step in steps)
        return _look_ahead(steps, self._begin, partial(self._steps_ahead, max_requests))

    def _steps_ahead(self, max_requests: int, begun: Begun) -> int:
        """Enough steps like this one to keep twice as many requests waiting as may be in flight."""
        num_requests = max(1, len(begun.options.requests or ()))
        wanted = min(max(2 * max_requests // num_requests + 1, _STEPS_AHEAD[0]), _STEPS_AHEAD[-1])
        held = _PIECE_BYTES * len(begun.plan.row) + _REQUEST_BYTES * num_requests
        held += self.stream.token_files.stored_bytes(begun.plan) + begun.index_bytes
        return min(wanted, max(2, _MOST_BYTES_AHEAD // held))

    def _begin(self, step: int) -> Begun:
        stream, counts = self.stream, Counter[str]()
        share = self.row_share(stream.batch_size(step))
        options = ReadOptions(self.read_threads, counts)
        if self.balances:
            share = self._balanced(share, stream.costs(step, options), counts)
        plan = stream.plan(step, share.own_rows, options)
        index_bytes = counts["bytes_fetched"]
        requests = stream.token_files.request(plan, counts)
        edits = stream.edits(step, share.own_rows, plan, options)
        return Begun(
            share,
            plan,
            ReadOptions(self.read_threads, counts, requests),
            counts,
            edits,
            index_bytes,
        )

    def _balanced(self, share: RowShare, costs: balance.Costs, counts: Counter[str]) -> RowShare:
        topology = self.settings.topology
        rows_by_rank = balance.deal(costs, topology.dp_size)
        plain = balance.in_plain_order(len(costs), topology.dp_size, self.micro_batch_size)
        counts["cost"] = int(costs.sum())
        counts["slowest_cost"] = balance.slowest(costs, rows_by_rank)
        counts["slowest_cost_without_balance"] = balance.slowest(costs, plain)
        rows = rows_by_rank[topology.dp_rank]
        rows = balance.for_pipeline(rows, costs, self.micro_batch_size, topology.pp_size)
        return share.with_rows(rows, topology.pp_rank)

    def _load(
        self,
        step: int,
        begin: Callable[[], Begun],
        side_stream: SideStream,
        exchange: Exchange | None,
        blocks: BlockPool,
    ) -> Loaded:
        schedule, reader = self.stream.schedule, self.stream.reader_at(step)
        seq_len = reader.rule.seq_len
        num_rows = schedule.batch_size(step) // self.settings.topology.dp_size
        batch = empty_batch(num_rows, seq_len, self.fields, blocks.take)
        marks = np.empty((num_rows, marks_bytes(seq_len)), np.uint8)
        if exchange is None:
            with self._naming_this_rank(step):
                share, plan, options, counts, edits, _ = begin()
                reader.read_and_assemble(plan, batch, marks, options, edits)
            sources = plan.source
        else:
            (share, plan, _, counts, *_), received = self._read_and_send(step, begin, exchange)
            compact = [
                (rows, CompactRows.from_bytes(data, len(rows), seq_len, reader.files.width))
                for rows, data in zip(share.owned, received, strict=True)
            ]
            assemble(reader.rule, compact, batch, marks)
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
            compact = self.stream.reader_at(step).read(begun.plan, begun.options, begun.edits)
            own = compact.to_bytes()
        return begun, exchange.send_and_receive(step, [own] * len(begun.share.owned)) or []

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


def _look_ahead(
    steps: Iterable[int],
    begin: Callable[[int], Begun],
    depth_after: Callable[[Begun], int],
) -> Iterator[tuple[int, Callable[[], Begun]]]:
    """Each step, with a function that waits for its `begin`. Several steps run at once.

    Each has a thread, because finding packed rows takes a few requests one after the other.
    The first step runs alone, so that no other's requests come before its own. From then on,
    `depth_after` the latest that has been handed out says how many do.
    """
    waiting: deque[tuple[int, Future[Begun]]] = deque()
    depth = 1
    try:
        for step in steps:
            future = Future[Begun]()
            waiting.append((step, future))
            name = "pipeline_data look-ahead"
            threading.Thread(
                target=_run, args=(begin, step, future), name=name, daemon=True
            ).start()
            while len(waiting) >= depth:
                yield waiting[0][0], waiting[0][1].result
                depth = depth_after(waiting.popleft()[1].result())
        while waiting:
            yield waiting[0][0], waiting[0][1].result
            waiting.popleft()
    finally:
        for _, future in waiting:
            future.add_done_callback(_abandon)


def _abandon(future: Future[Begun]) -> None:
    if not future.exception():
        cancel(future.result().options.requests)


def _run(begin: Callable[[int], Begun], step: int, future: Future[Begun]) -> None:
    try:
        future.set_result(begin(step))
    except BaseException as error:
        future.set_exception(error)
