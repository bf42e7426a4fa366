"""The yardsticks: NumPy, and the limit. They are told where the windows are for free."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline_data import Batch
from pipeline_data._native import kernels
from pipeline_data.batch.fields import empty_batch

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
        ("num_blocks", ctypes.c_int64),
        ("streams", ctypes.c_int64),
        ("value", ctypes.c_int64),
        ("hints", ctypes.c_int64),
        ("num_threads", ctypes.c_int64),
        ("num_calls", ctypes.c_int64),
    )


class Limit(Contender):
    """limit.c, with every file open and every buffer aligned. Python calls it for each batch."""

    name, num_blocks = LIMIT, 1

    def __init__(
        self,
        work: Work,
        library: Path,
        *,
        streams: bool = False,
        value: int = 0,
        hints: bool = False,
        threads: int = 1,
    ) -> None:
        super().__init__(work)
        self.library = ctypes.CDLL(str(library))
        streams, self._value = streams and "avx2" in kernels.INSTRUCTION_SETS, value
        self._how = self.num_blocks, streams, value, hints, threads
        self._files = [path.open("rb") for path in work.corpus.paths]
        for file in self._files:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        block = np.empty(work.corpus.window_bytes + 64, np.uint8)
        self._window = block[-block.ctypes.data % 64 :][: work.corpus.window_bytes]
        out = empty_batch(self.num_blocks * work.call_rows, SEQ_LEN, work.fields)
        self._outputs = list(self.fields_of(out).values())

    def __del__(self) -> None:
        for file in self._files:
            file.close()

    def calls(self, steps: range) -> Iterator[Any]:
        files, offsets = self.work.places(steps).T
        descriptors = np.array([file.fileno() for file in self._files])
        item_bytes = np.dtype(self.work.corpus.dtype).itemsize
        places = np.column_stack([descriptors[files], offsets * item_bytes])
        job = _Job(
            places.ctypes.data,
            self.work.call_rows,
            self._window.ctypes.data,
            len(self._window),
            len(self._outputs),
            tuple(output.ctypes.data for output in self._outputs),
            tuple(output.strides[0] for output in self._outputs),
            *self._how,
        )
        return self.run(ctypes.byref(job), places)

    def run(self, job: Any, places: NDArray[np.int64]) -> Iterator[int]:
        read_batch = self.library.read_batch
        for _ in range(len(places) // self.work.call_rows):
            yield read_batch(job)

    def check(self, steps: range) -> None:
        steps = range(steps.start, max(steps.stop, steps.start + self.num_blocks))
        for output in self._outputs:
            output.fill(-1)
        failures, last_window = list(self.calls(steps)), self.work.windows(steps)[-1]
        require(
            not any(failures) and self._window.tobytes() == last_window.tobytes(), "it misreads"
        )
        written = (output.view(np.uint8).max() == self._value for output in self._outputs)
        require(all(written), "it leaves outputs unwritten")


class LoaderLimit(Limit):
    """A loop wholly in C, which writes into four steps' worth of memory in turn."""

    num_blocks = 4

    def run(self, job: Any, places: NDArray[np.int64]) -> Iterator[int]:
        yield self.library.read_batches(job, ctypes.c_int64(len(places) // self.work.call_rows))
