"""Takes one rank's share of the steps down the whole path: plan, read, exchange and assemble.

It works in rounds. A round of local rows is one native call for several steps, because each time
that this thread takes the GIL, the trainer's stands still. The kernel stops before a step that it
cannot make. That step, and any with remote files or a transform that needs Python, is a round of
its own, which Python takes from one kernel to the next. So an error comes at its own step.
"""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._devices import SideStream
from ..._native import kernels
from ...batch.assembly import Bytes, CompactRows
from ...errors import TokenFileError
from ...order import balance
from ...ranks.exchange import Exchange
from ...ranks.settings import Settings
from ...storage.ranges import ReadOptions
from ...tokens.stream import TokenStream
from ..run import Loaded, Steps
from .look_ahead import Begun, look_ahead
from .shares import RowShare, StepShape, row_share
from .slots import Slot, Slots

_TOKENS_AHEAD = 2**22  # in all prefetched rounds, unless each is only one step: 117 MB of fields
_MOST_STEPS_A_ROUND = 16
# Rounds grow by one step for every so many, so that a slow disk keeps up while they do.
_STEPS_TO_GROW = 4
_SLOW_SECONDS = 1  # after such a round they start small again, since timeouts are meant for steps
_NOTHING = np.empty(0, np.uint8)


@dataclass(slots=True)
class Round:
    steps: range  # whoever makes it cuts off those that it has not made
    wait_until_begun: Callable[[], Begun] | None = None  # with remote files
    was_slow: bool = False


class Reading(NamedTuple):
    """What this rank has read of a round."""

    share: RowShare
    sources: NDArray[np.int64]  # [steps, rows]
    counts: list[dict[str, int]]  # for each step that it has read
    compact: Bytes  # empty if it has read into slots


@dataclass
class StepReader:
    stream: TokenStream
    settings: Settings
    micro_batch_size: int
    shape_of: Callable[[int, int], StepShape]  # from this rank's number of rows and `seq_len`
    read_threads: int
    balances: bool
    _shares: dict[int, RowShare] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._sample_counters = tuple(f"samples/{name}" for name in self.stream.num_windows)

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
        self, ranges: Iterable[range], side_stream: SideStream, exchange: Exchange | None
    ) -> Steps:
        timeline, alike, pool = self.stream.schedule.timeline, range(0), None
        for round_ in self._rounds(ranges):
            if (first := round_.steps.start) not in alike or not pool:
                alike, pool = timeline.steps_like(first), self._pool_for(first, side_stream, pool)
            slots = pool.take(len(round_.steps))
            if exchange is None:
                share, sources, counts, _ = self._read(round_, slots)
            else:
                share, sources, counts = self._exchange(round_, exchange, slots)
            last, names = round_.steps[-1], self._sample_counters
            for step, slot, drawn, own in zip(round_.steps, slots, sources, counts, strict=False):
                made = slot.batch(step, share.rows, drawn)
                yield Loaded(*made, own | kernels.count_sources(drawn, names), None, step == last)
                del made  # so that its slot is free once the trainer drops it

    def served_steps(
        self, ranges: Iterable[range], _: SideStream, exchange: Exchange | None
    ) -> Steps:
        """Only read and send. Without an exchange no one needs this rank."""
        if exchange is None:
            return
        for round_ in self._rounds(ranges):
            self._read_and_send(round_, exchange)
            yield Loaded(None, [], {})

    def _rounds(self, ranges: Iterable[range]) -> Iterator[Round]:
        if self.stream.max_requests:
            steps = itertools.chain.from_iterable(ranges)
            for step, wait in look_ahead(steps, self._begin, self.stream):
                yield Round(range(step, step + 1), wait)
            return
        streak = 0  # the steps since a round was last slow, or cut short
        for left in ranges:
            while left:
                stop, most = self._alike(left)
                while left.start < stop:
                    size = min(1 + streak // _STEPS_TO_GROW, most, stop - left.start)
                    yield (round_ := Round(left[:size]))
                    streak = (
                        streak + size if len(round_.steps) == size and not round_.was_slow else 0
                    )
                    left = range(round_.steps.stop, left.stop)

    def _alike(self, steps: range) -> tuple[int, int]:
        """Where those end that can share a round with the first, and how many a round may have."""
        stream, first = self.stream, steps.start
        running = stream.changes.running_at(first)
        interval = stream.schedule.timeline.steps_like(first)
        stop = min(steps.stop, running.steps.stop, interval.stop)
        # With less than a round in stock, the trainer would wait while the next is read.
        if self.balances or running.needs_python or self.settings.prefetch < 2:
            return stop, 1
        return stop, self._most_steps(first)

    def _most_steps(self, step: int) -> int:
        rows = self.stream.batch_size(step) // self.settings.topology.dp_size
        tokens = max(1, self.settings.prefetch) * rows * self.stream.seq_len_at(step)
        return min(max(1, _TOKENS_AHEAD // tokens), _MOST_STEPS_A_ROUND)

    def _pool_for(self, step: int, side_stream: SideStream, old: Slots | None) -> Slots:
        rule = self.stream.reader_at(step).rule
        shape = self.shape_of(len(self.row_share(self.stream.batch_size(step)).rows), rule.seq_len)
        size = (self.settings.prefetch + 1) * self._most_steps(step) + 3
        return old if old and old.shape == shape else Slots(shape, rule, side_stream, size)

    def _exchange(
        self, round_: Round, exchange: Exchange, slots: list[Slot]
    ) -> tuple[RowShare, NDArray[np.int64], list[dict[str, int]]]:
        (share, _, counts, _), received = self._read_and_send(round_, exchange)
        steps = round_.steps
        reader, kernel = self.stream.reader_at(steps.start), self.stream.kernel_at(steps.start)
        layout = reader.rule.seq_len, reader.files.width
        parts = [
            (rows, *CompactRows.from_bytes(data, num_steps * len(rows), *layout))
            for rows, data, num_steps in zip(share.owned, received, exchange.num_steps, strict=True)
        ]
        sources = np.empty((len(steps), len(share.rows)), np.int64)
        outputs = tuple([slot.outputs for slot in slots[: len(steps)]])
        kernel.assemble(steps.start, share.rows, sources, outputs, parts)
        return share, sources, [own | exchange.traffic for own in counts]

    def _read_and_send(self, round_: Round, exchange: Exchange) -> tuple[Reading, list[Bytes]]:
        """It also returns the compact rows of every PP rank."""
        step = round_.steps.start
        with exchange.reporting_errors(step, of_token_files=True):
            reading = self._read(round_, None)
        parts = [reading.compact] * len(reading.share.owned)
        received = exchange.send_and_receive(step, parts, len(round_.steps)) or []
        round_.steps = round_.steps[: min(exchange.num_steps)]
        return reading, received

    def _read(self, round_: Round, slots: list[Slot] | None) -> Reading:
        """Into `slots`, or without them into compact rows."""
        step, start_time = round_.steps.start, time.monotonic()
        try:
            if round_.wait_until_begun:
                reading = self._read_in_python(step, round_.wait_until_begun(), slots)
            else:
                dealt = self._deal(step)
                reading = self._read_natively(round_.steps, *dealt, slots) or self._read_in_python(
                    step, self._begin(step, dealt), slots
                )
        except TokenFileError as error:
            topology = self.settings.topology
            reader = f"PP rank {topology.pp_rank} of DP rank {topology.dp_rank}"
            raise TokenFileError(f"{reader} could not read step {step:,}. {error}") from None
        round_.steps = round_.steps[: len(reading.counts)]
        round_.was_slow = time.monotonic() - start_time > _SLOW_SECONDS
        return reading

    def _read_natively(
        self, steps: range, share: RowShare, counts: dict[str, int], slots: list[Slot] | None
    ) -> Reading | None:
        _, needs_python, edits, counters = self.stream.changes.running_at(steps.start)
        if needs_python:
            return None
        kernel, rows = self.stream.kernel_at(steps.start), share.own_rows
        sources = np.empty((len(steps), len(rows)), np.int64)
        read = partial(kernel.read, steps.start, rows, edits, sources, self.read_threads)
        if slots:
            made, data = read(tuple([slot.outputs for slot in slots]), None, None), _NOTHING
        else:
            reader = self.stream.reader_at(steps.start)
            layout = sources.size, reader.rule.seq_len, reader.files.width
            data = CompactRows.room(*layout, kernel.needs_marks or bool(edits))
            compact = CompactRows.from_bytes(data, *layout)
            if len(made := read(None, *compact)) < len(steps):
                data = compact.first(len(made) * len(rows)).to_bytes()
        totals = [counts | {"bytes_read": size} for size, _ in made]
        for total, (_, touched) in zip(totals, made, strict=True):
            for edit, count in touched:
                total[counters[edit]] = total.get(counters[edit], 0) + count
        return Reading(share, sources, totals, data) if made else None

    def _read_in_python(self, step: int, begun: Begun, slots: list[Slot] | None) -> Reading:
        share, plan, options, counts, edits, _ = begun
        reader, data = self.stream.reader_at(step), _NOTHING
        if slots:
            reader.read_and_assemble(plan, slots[0].outputs.assembly, options, edits)
            slots[0].outputs.count()
        else:
            data = reader.read(plan, options, edits).to_bytes()
        totals = {**counts, "bytes_read": reader.files.stored_bytes(plan)}
        return Reading(share, np.array([plan.source], np.int64), [totals], data)

    def _begin(self, step: int, dealt: tuple[RowShare, dict[str, int]] | None = None) -> Begun:
        stream, (share, dealing_counts) = self.stream, dealt or self._deal(step)
        counts, rows = Counter(dealing_counts), share.own_rows.tolist()
        options = ReadOptions(self.read_threads, counts)
        plan = stream.plan(step, rows, options)
        index_bytes = counts["bytes_fetched"]
        requests = stream.token_files.request(plan, counts)
        edits = stream.edits(step, rows, plan, options)
        return Begun(share, plan, options._replace(requests=requests), counts, edits, index_bytes)

    def _deal(self, step: int) -> tuple[RowShare, dict[str, int]]:
        """This rank's rows, and what finding them adds to the statistics."""
        share = self.row_share(self.stream.batch_size(step))
        if not self.balances:
            return share, {}
        topology, counts = self.settings.topology, Counter[str]()
        costs = self.stream.costs(step, ReadOptions(self.read_threads, counts))
        rows_by_rank = balance.deal(costs, topology.dp_size)
        plain = balance.in_plain_order(len(costs), topology.dp_size, self.micro_batch_size)
        counts["cost"] = int(costs.sum())
        counts["slowest_cost"] = balance.slowest(costs, rows_by_rank)
        counts["slowest_cost_without_balance"] = balance.slowest(costs, plain)
        rows = rows_by_rank[topology.dp_rank]
        rows = balance.for_pipeline(rows, costs, self.micro_batch_size, topology.pp_size)
        return share.with_rows(rows, topology.pp_rank), dict(counts)
