"""Token files to measure on. Within a document the ids count up, so any slip shows."""

import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline_data import Recipe, Source, TokenStream
from pipeline_data.formats import megatron

SEQ_LEN = 4096
STEP_ROWS = 128
STEP_TOKENS = STEP_ROWS * SEQ_LEN
EOT = 0
LARGEST_ID = 50_021  # the id after it is 1


@dataclass(frozen=True)
class Corpus:
    """Megatron pairs of equal size, which every contender can read. Each is a source."""

    paths: tuple[Path, ...]
    dtype: str
    file_windows: int
    seq_len: int

    @property
    def num_steps(self) -> int:
        """The steps that it fills before a window comes again."""
        return len(self.paths) * self.file_windows // STEP_ROWS

    @property
    def window_bytes(self) -> int:
        return (self.seq_len + 1) * np.dtype(self.dtype).itemsize

    def stream(self, **options: Any) -> TokenStream:
        sources = [Source(path.stem, path, **options) for path in self.paths]
        return TokenStream(
            Recipe(sources, seq_len=self.seq_len, global_batch_size=STEP_ROWS, eot_token_id=EOT)
        )

    def memory_maps(self) -> list[NDArray[Any]]:
        """As plain arrays: slicing the subclass `np.memmap` costs microseconds more."""
        return [np.asarray(np.memmap(path, self.dtype, "r")) for path in self.paths]

    def evict(self) -> None:
        """Drop the files from the page cache. Pages that are still mapped stay."""
        for descriptor in self._descriptors():
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def flush(self) -> None:
        """Dirty pages cannot be evicted, and writing them later would disturb a timing."""
        for descriptor in self._descriptors():
            os.fdatasync(descriptor)

    def _descriptors(self) -> Iterator[int]:
        for path in self.paths:
            with path.open("rb") as file:
                yield file.fileno()


def write_corpus(
    folder: Path,
    num_files: int,
    file_windows: int,
    *,
    dtype: str = "int32",
    seq_len: int = SEQ_LEN,
    document_tokens: int = 900,
    is_log_normal: bool = False,
) -> Corpus:
    """Documents have random lengths, `document_tokens` on average."""
    rng = np.random.default_rng(0)
    num_tokens = file_windows * seq_len + 1
    ids = np.arange(1, LARGEST_ID + 1, dtype=dtype)
    paths = tuple(folder / f"part-{number:05}.bin" for number in range(num_files))
    for path in paths:
        count = 2 * num_tokens // document_tokens + 1
        if is_log_normal:
            lengths = log_normal_lengths(rng, document_tokens / math.exp(0.5), count)
        else:
            lengths = rng.geometric(1 / document_tokens, count)
        ends = np.cumsum(lengths)
        ends = np.append(ends[ends < num_tokens], num_tokens)
        tokens = np.resize(np.roll(ids, rng.integers(LARGEST_ID)), num_tokens)
        tokens[ends - 1] = EOT
        tokens.tofile(path)
        write_index(path.with_suffix(".idx"), ends, tokens.dtype)
    return Corpus(paths, dtype, file_windows, seq_len)


def log_normal_lengths(rng: np.random.Generator, median: float, count: int) -> NDArray[np.int64]:
    """With a sigma of 1, so their mean is 1.65 times the median."""
    return np.ceil(rng.lognormal(math.log(median), 1, count)).astype(np.int64)


def write_index(path: Path, ends: NDArray[np.int64], dtype: np.dtype[Any]) -> None:
    code = next(code for code, name in megatron.DTYPES.items() if name == dtype.name)
    lengths = np.diff(ends, prepend=0)
    with path.open("wb") as index:
        index.write(megatron.MAGIC + struct.pack("<QBQQ", 1, code, len(ends), len(ends) + 1))
        index.write(lengths.astype("<i4").tobytes())
        index.write(((ends - lengths) * dtype.itemsize).astype("<i8").tobytes())
        index.write(np.arange(len(ends) + 1, dtype="<i8").tobytes())
