"""The memory in which steps are assembled, and the way from there to a `StepBatch`."""

import weakref
from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..._devices import SideStream
from ..._native import kernels
from ...batch.assembly import RowRule
from ...batch.fields import empty_batch
from ...errors import RecipeError
from ...rows.plan import Marks, bit_plane, blank_marks
from .shares import StepShape
from .step_batch import StepBatch


class Slot:
    """Room for one step."""

    def __init__(
        self, shape: StepShape, rule: RowRule, side_stream: SideStream, marks: Marks
    ) -> None:
        """Slots share `marks`, which are counted before the next step is assembled."""
        self._shape, self._side_stream, seq_len = shape, side_stream, rule.seq_len
        is_kept = np.zeros(seq_len, bool)
        for kept in shape.columns:
            is_kept[kept] = True
        self._is_cut = not is_kept.all()
        batch = empty_batch(shape.num_rows, seq_len, shape.fields, side_stream.host_memory)
        assembly = rule.outputs(batch, shape.num_rows, marks, is_cold=not self._is_cut)
        self.outputs = kernels.StepOutputs(assembly, bit_plane(is_kept), shape.micro_batch_size)
        self._names = *shape.fields, "source_ids", "cu_seqlens"
        self._arrays: list[NDArray[Any]] = [getattr(batch, name) for name in shape.fields]
        self._lent: list[weakref.ref[NDArray[Any]]] = []

    @property
    def is_free(self) -> bool:
        """A tensor's storage refers to the array that it was made from, as long as it lives."""
        return all(array() is None for array in self._lent)

    def batch(
        self, step: int, rows: NDArray[np.int64], sources: NDArray[np.int64]
    ) -> tuple[StepBatch, list[torch.Tensor]]:
        """What `outputs` has now, and all its tensors."""
        max_segments = self._shape.max_segments
        counts, bounds = self.outputs.bounds(max_segments or 0)
        most_segments = len(bounds) // len(counts) - 1
        if max_segments:
            if most_segments > max_segments:
                raise RecipeError(
                    f"A micro-batch of step {step:,} has {most_segments:,} segments, but "
                    f"max_segments is {max_segments:,}. Raise it to at least that, and "
                    "resume. `python -m pipeline_data plan --micro-batch-size` suggests a value."
                )
            counts = [(own[0], max_segments, self._shape.seq_len) for own in counts]
        cu_seqlens = np.ndarray((len(counts), 1 + most_segments), np.int32, bounds)
        if self._is_cut:
            arrays = [self._cut(array) for array in self._arrays]
        else:
            arrays = [array.view() for array in self._arrays]
            self._lent = list(map(weakref.ref, arrays))
        tensors = self._side_stream.move_all([*arrays, sources, cu_seqlens])
        made = object.__new__(StepBatch)  # a frozen class's `__init__` takes three times as long
        named = zip(self._names, tensors, strict=True)
        vars(made).update(named, step=step, rows=rows.copy(), _counts=counts)
        return made, tensors

    def _cut(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([array[:, kept] for kept in self._shape.columns], axis=1)


class Slots:
    """Uses the memory of steps again. One thread takes slots, and any thread may drop batches.

    The C library gives such large blocks back to the system, and faulting them in again takes
    longer than filling them.

    No code runs when a batch is dropped, because Python swallows a Ctrl-C that arrives in a
    finalizer. Instead `take` looks which of the last `size` slots are free.
    """

    def __init__(self, shape: StepShape, rule: RowRule, side_stream: SideStream, size: int) -> None:
        marks = blank_marks(shape.num_rows, rule.seq_len)
        self.shape, self._arguments = shape, (shape, rule, side_stream, marks)
        self._lent: deque[Slot] = deque(maxlen=size)

    def take(self, count: int) -> list[Slot]:
        """Make their batches before you take more."""
        lent, taken = self._lent, list[Slot]()
        for _ in range(len(lent)):
            if len(taken) == count:
                break
            slot = lent.popleft()  # the oldest, which is likeliest to be free
            (taken if slot.is_free else lent).append(slot)
        while len(taken) < count:
            taken.append(Slot(*self._arguments))
        lent += taken
        return taken
