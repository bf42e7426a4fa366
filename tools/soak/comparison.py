"""Compares a rank's batch with the rows that it must hold."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline_data import StepBatch, Topology

from .rows import NO_TARGET, Rows


class Wrong(Exception):
    """A batch or a state is not what it must be."""


def check(
    batch: StepBatch,
    rows: Rows,
    step: int,
    micros: range,
    topology: Topology,
    options: dict[str, Any],
) -> None:
    """`batch` must be these micro-batches of the step, for a loader with these `options`.

    With `balance` it may hold any of the step's rows. That no two ranks hold the same is checked
    where their reports meet.
    """
    size = options["micro_batch_size"]
    firsts = [(m * topology.dp_size + topology.dp_rank) * size for m in micros]
    numbers = [first + i for first in firsts for i in range(size)]
    if options["balance"]:
        numbers = (batch.rows[: len(numbers)] % rows.batch_size(step)).tolist()
    sources, found_rows = zip(*(rows.row(step, number) for number in numbers), strict=True)
    input_ids, targets, opens = map(np.array, zip(*(r[:3] for r in found_rows), strict=True))
    positions = np.arange(seq_len := opens.shape[1])
    fields = {
        "input_ids": input_ids,
        "targets": targets,
        "segment_ids": opens.cumsum(axis=1) - 1,
        "position_ids": positions - np.maximum.accumulate(opens * positions, axis=1),
    }
    kept = _columns(positions, options["context_layout"], topology)
    bounds = [[*m.nonzero()[0].tolist(), size * seq_len] for m in opens.reshape(len(micros), -1)]
    width = options["max_segments"] + 1 if options["max_segments"] else max(map(len, bounds))
    cu_seqlens = np.full((len(micros), width), size * seq_len)
    for padded, own in zip(cu_seqlens, bounds, strict=True):
        padded[: len(own)] = own
    expected = {
        "step": step,
        "rows": numbers,
        **{name: a[:, kept] if name in options["fields"] else None for name, a in fields.items()},
        "source_ids": sources,
        "num_targets": np.count_nonzero(targets[:, kept] != NO_TARGET),
        "max_seqlen": seq_len if options["max_segments"] else fields["position_ids"].max() + 1,
        "cu_seqlens": cu_seqlens if batch.cu_seqlens.ndim == 2 else cu_seqlens[0],
    }
    for name, value in expected.items():
        if not np.array_equal(found := getattr(batch, name), value):
            raise Wrong(f"{name} of step {step}, micro-batches {micros}, is\n{found}\nnot\n{value}")


def _columns(positions: NDArray[Any], layout: str, topology: Topology) -> NDArray[Any]:
    rank, size = topology.cp_rank, topology.cp_size
    if layout == "whole":
        return positions
    if layout == "contiguous":
        return positions.reshape(size, -1)[rank]  # type: ignore[no-any-return]
    return positions.reshape(2 * size, -1)[[rank, -1 - rank]].ravel()
