"""The yardsticks: NumPy, and the limit. They are told where the windows are for free."""

import ctypes
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline_data import Batch
from pipeline_data.tokens.batch import empty_batch

from .checks import require
from .contenders import Contender, Work
from .corpus import EOT, SEQ_LEN

NUMPY = "NumPy"
TUNED_NUMPY = "NumPy, tuned"
LIMIT = "limit"


class NumPyRows(Contender):
    """The usual loop over `np.memmap`, into three fresh fields."""

    name = NUMPY

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self.unmap()

    def unmap(self) -> None:
        self._maps = self._open()

    def calls(self, steps: range) -> Iterator[Any]:
        places = self.work.places(steps).reshape(-1, self.work.call_rows, 2)
        return map(self._batch, places.tolist())

    def _open(self) -> Sequence[NDArray[Any]]:
        return [np.memmap(path, self.work.corpus.dtype, "r") for path in self.work.corpus.paths]

    def _batch(self, places: list[list[int]]) -> Batch:
        inputs, targets = np.empty((2, len(places), SEQ_LEN), np.int64)
        segment_ids = np.zeros((len(places), SEQ_LEN), np.int32)
        for row, (file, offset) in enumerate(places):
            window = self._maps[file][offset : offset + SEQ_LEN + 1].astype(np.int64)
            inputs[row], targets[row] = window[:-1], window[1:]
            segment_ids[row, 1:] = np.cumsum(window[:-2] == EOT)
        return Batch(inputs, targets, segment_ids)


class TunedNumPyRows(NumPyRows):
    """The same without the subclass `np.memmap`, without temporaries, and into the same arrays."""

    name = TUNED_NUMPY

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._out = empty_batch(work.call_rows, SEQ_LEN, work.fields)

    def _open(self) -> Sequence[NDArray[Any]]:
        return self.work.corpus.memory_maps()

    def _batch(self, places: list[list[int]]) -> Any:
        out: Any = self._out
        for row, (file, offset) in enumerate(places):
            window = self._maps[file][offset : offset + SEQ_LEN + 1]
            out.input_ids[row], out.targets[row] = window[:-1], window[1:]
            out.segment_ids[row, 0] = 0
            np.cumsum(window[:-2] == EOT, dtype=np.int32, out=out.segment_ids[row, 1:])
        return out


class _Job(ctypes.Structure):
    _fields_ = (
        ("places", ctypes.c_void_p),
        ("num_rows", ctypes.c_int64),
        ("window", ctypes.c_void_p),
        ("window_bytes", ctypes.c_int64),
        ("num_fields", ctypes.c_int64),
        ("fields", ctypes.c_void_p * 4),
        ("row_bytes", ctypes.c_int64 * 4),
    )


class Limit(Contender):
    """limit.c, with every file open and every buffer aligned."""

    name = LIMIT

    def __init__(self, work: Work, library: Path) -> None:
        super().__init__(work)
        self._read_batch = ctypes.CDLL(str(library)).read_batch
        self._files = [path.open("rb") for path in work.corpus.paths]
        block = np.empty(work.corpus.window_bytes + 64, np.uint8)
        self._window = block[-block.ctypes.data % 64 :][: work.corpus.window_bytes]
        out = empty_batch(work.call_rows, SEQ_LEN, work.fields)
        self._outputs = list(self.fields_of(out).values())

    def __del__(self) -> None:
        for file in self._files:
            file.close()

    def calls(self, steps: range) -> Iterator[Any]:
        files, offsets = self.work.places(steps).T
        descriptors = np.array([file.fileno() for file in self._files])
        item_bytes = np.dtype(self.work.corpus.dtype).itemsize
        return self._run(np.column_stack([descriptors[files], offsets * item_bytes]))

    def check(self, steps: range) -> None:
        size = self.work.call_rows
        for output in self._outputs:
            output.fill(-1)
        last_windows = self.work.windows(steps)[size - 1 :: size]
        for window, failure in zip(last_windows, self.calls(steps), strict=True):
            require(not failure and self._window.tobytes() == window.tobytes(), "it misreads")
        require(not any(output.any() for output in self._outputs), "it leaves outputs unwritten")

    def _run(self, places: NDArray[np.int64]) -> Iterator[int]:
        job = _Job(
            places.ctypes.data,
            self.work.call_rows,
            self._window.ctypes.data,
            len(self._window),
            len(self._outputs),
            tuple(output.ctypes.data for output in self._outputs),
            tuple(output.strides[0] for output in self._outputs),
        )
        read_batch, argument = self._read_batch, ctypes.byref(job)
        for _ in range(len(places) // self.work.call_rows):
            yield read_batch(argument)
