"""Reads, exchanges and assembles one rank's share of a step."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._devices import SideStream
from .._native import kernels
from ..errors import TokenFileError
from ..ownership import micro_batches_per_step
from ..tokens.batch import empty_batch, mark_padding
from ..tokens.stream import TokenStream
from .exchange import Bytes, Exchange
from .loader import Loaded, Ownership, Steps
from .recycling import BlockPool
from .step_batch import MicroFacts, StepBatch
from .topology import Topology


class _Plan(NamedTuple):
    rows: list[int]  # of the global batch
    owned: list[NDArray[np.int64]]  # for each PP rank, the indices into `rows` that it reads


@dataclass
class StepReader:
    stream: TokenStream
    topology: Topology
    owners: Ownership
    micro_batch_size: int
    fields: tuple[str, ...]
    columns: list[slice]  # of each row, which this CP rank keeps
    read_threads: int
    side_stream: SideStream
    _plans: dict[int, _Plan] = field(default_factory=dict)

    def __post_init__(self) -> None:
        seq_len = self.stream.recipe.seq_len
        item_bytes = [file.dtype.itemsize for file in self.stream.files]
        self._window_bytes = (seq_len + 1) * np.array([*item_bytes, 0])  # file -1 is padding
        self._sample_keys = [f"samples/{source.name}" for source in self.stream.recipe.sources]
        self._is_ignored = np.zeros(seq_len, np.uint8)  # where a boundary costs this rank a target
        for columns in self.columns:
            self._is_ignored[columns] = self.stream.recipe.ignore_boundary_targets

    def steps(self, steps: range, exchange: Exchange | None) -> Steps:
        blocks = BlockPool()
        for step in steps:
            yield self._load(step, exchange, blocks)

    def plan(self, batch_size: int) -> _Plan:
        """Micro-batch `m` of DP rank `r` is micro-batch `m * dp_size + r` of the global batch."""
        if batch_size not in self._plans:
            dp_size, size = self.topology.dp_size, self.micro_batch_size
            num_micros = micro_batches_per_step(batch_size, dp_size, size)
            by_rank = np.arange(batch_size).reshape(num_micros, dp_size, size)
            rows = by_rank[:, self.topology.dp_rank]
            indices = np.arange(rows.size).reshape(rows.shape)
            owned = [
                indices[self.owners.micros_of(pp_rank, num_micros)].ravel()
                for pp_rank in range(self.owners.pp_size)
            ]
            self._plans[batch_size] = _Plan(rows.ravel().tolist(), owned)
        return self._plans[batch_size]

    def _load(self, step: int, exchange: Exchange | None, blocks: BlockPool) -> Loaded:
        reader, rule = self.stream._reader, self.stream._rule
        rows, owned = self.plan(self.stream.batch_size(step))
        sources, files, offsets, _ = self.stream.locate(step, rows)
        batch = empty_batch(len(rows), rule.seq_len, self.fields, blocks.take)
        segment_ends = np.empty((len(rows), -(-rule.seq_len // 8)), np.uint8)
        assembly = rule.assembly(batch, len(rows), segment_ends)
        own = owned[self.owners.pp_rank]
        counts = {"bytes_read": int(self._window_bytes[files[own]].sum())}

        def read_own_windows() -> list[Bytes]:
            with self._blaming(step):
                windows = reader.read(files[own], offsets[own], self.read_threads)
            return [windows.reshape(-1)] * len(owned)

        if exchange is None:
            with self._blaming(step):
                reader.read_into(assembly, files, offsets, self.read_threads)
        else:
            parts = exchange.share(step, read_own_windows, TokenFileError) or []
            for part, indices in zip(parts, owned, strict=True):
                assembly.fill(part.reshape(len(indices), reader.window_bytes), indices)
            counts |= self.owners.traffic([parts[self.owners.pp_rank]] * len(owned), parts)

        samples = Counter(sources.tolist())
        padding = [0] * (len(rows) // self.micro_batch_size)  # its rows in each micro-batch
        if samples.pop(-1, 0):
            is_padding = sources < 0
            mark_padding(batch, is_padding)
            segment_ends[is_padding] = 0
            padding = is_padding.reshape(len(padding), -1).sum(axis=1).tolist()
        counts |= {self._sample_keys[source]: count for source, count in samples.items()}
        cu_seqlens, facts = self._segments(segment_ends, padding)
        arrays = {name: self._cut(getattr(batch, name)) for name in self.fields}
        arrays |= {"source_ids": sources, "cu_seqlens": cu_seqlens}
        tensors = [self.side_stream.move(array) for array in arrays.values()]
        self.side_stream.wait()
        step_batch = StepBatch(step=step, **dict(zip(arrays, tensors, strict=True)), _facts=facts)
        return Loaded(step_batch, tensors, counts)

    def _cut(self, array: NDArray[Any]) -> NDArray[Any]:
        if self.topology.cp_size == 1:
            return array
        return np.concatenate([array[:, columns] for columns in self.columns], axis=1)

    def _segments(
        self, segment_ends: Bytes, padding: list[int]
    ) -> tuple[NDArray[np.int32], tuple[MicroFacts, ...]]:
        """`cu_seqlens` and the facts of each micro-batch, from a bit for each position."""
        size, row_targets = self.micro_batch_size, len(self._is_ignored) // self.topology.cp_size
        tallies = kernels.segment_bounds(segment_ends, self._is_ignored, size, None)
        cu_seqlens = np.empty((len(tallies), 1 + max(tallies)[0]), np.int32)
        kernels.segment_bounds(segment_ends, self._is_ignored, size, cu_seqlens)
        facts = [
            MicroFacts((size - rows) * row_targets - ignored, num_segments, longest)
            for rows, (num_segments, longest, ignored) in zip(padding, tallies, strict=True)
        ]
        return cu_seqlens, tuple(facts)

    @contextmanager
    def _blaming(self, step: int) -> Iterator[None]:
        try:
            yield
        except TokenFileError as error:
            reader = f"PP rank {self.topology.pp_rank} of DP rank {self.topology.dp_rank}"
            raise TokenFileError(f"{reader} could not read step {step:,}. {error}") from None
