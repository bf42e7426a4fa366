"""Other loaders on object storage. docs/benchmark.md lists their settings."""

import itertools
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from .bucket import Bucket
from .checks import Fields, check_rows, require
from .contenders import Contender, Work
from .corpus import EOT, LARGEST_ID, SEQ_LEN, STEP_TOKENS, Corpus

with warnings.catch_warnings(action="ignore"):  # of GPU libraries that they miss
    import zephon.build_index
    import zephon.io
    import zephon.work
    from olmo_core.data import DataCollator, NumpyFSLDataLoader, NumpyFSLDataset

_ROW_GROUP_ROWS = 256


class OlmoCoreLoader(Contender):
    """Its own loader, which also makes one range request for each window."""

    name = "OLMo-core"
    has_own_order = True

    def __init__(self, work: Work, bucket: Bucket, threads: int | None, folder: Path) -> None:
        super().__init__(work)
        self._bucket = bucket
        dataset = NumpyFSLDataset(
            *map(bucket.url_of, work.corpus.paths),
            sequence_length=SEQ_LEN,
            pad_token_id=LARGEST_ID + 1,
            eos_token_id=EOT,
            vocab_size=LARGEST_ID + 2,
            dtype=np.uint32,
        )
        self._loader = NumpyFSLDataLoader(
            dataset,
            collator=DataCollator(pad_token_id=LARGEST_ID + 1),
            global_batch_size=STEP_TOKENS,
            work_dir=folder,
            num_threads=threads,
        )

    def calls(self, steps: range) -> Iterator[Any]:
        self._bucket.wait_until_quiet()
        self._loader.reset()
        self._loader.reshuffle(in_memory=True)
        return itertools.islice(self._loader, len(steps))

    def fields_of(self, result: Any) -> Fields:
        return {"input_ids": result["input_ids"]}


def write_parquet_shards(corpus: Corpus, folder: Path) -> Path:
    """The windows of each file as one shard of the same size, and Zephon's index of them."""
    for path, tokens in zip(corpus.paths, corpus.memory_maps(), strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(tokens, SEQ_LEN + 1)[::SEQ_LEN]
        pyarrow.parquet.write_table(
            pyarrow.table({"tokens": [window.tobytes() for window in windows]}),
            folder / f"{path.stem}.parquet",
            row_group_size=_ROW_GROUP_ROWS,
            compression="none",
            use_dictionary=False,
            write_statistics=False,
        )
    zephon.build_index.build_index("parquet", folder, progress=False)
    return folder


@dataclass(frozen=True)
class Zephon:
    bucket: Bucket
    folder: Path
    step_rows: int
    shuffle_block_size: str | None

    def job_of_resuming_at(self, step: int) -> Callable[[], tuple[float, int]]:
        """Runs up to `step`. The job resumes there, and gives its seconds and its bytes."""
        with self._cache() as cache:
            pipeline = self._pipeline(cache)
            batches = iter(pipeline)
            for _ in range(step):
                next(batches)
            state, expected = pipeline.checkpoint(), _windows_of(next(batches))
            batches.close()
        check_rows({"input_ids": expected[:, :-1], "targets": expected[:, 1:]}, None)
        return partial(self._resume, state, expected)

    def _resume(self, state: Any, expected: Any) -> tuple[float, int]:
        with self._cache() as cache:
            self.bucket.traffic()
            start = time.perf_counter()
            pipeline = self._pipeline(cache)
            pipeline.restore(state)
            batches = iter(pipeline)
            batch = next(batches)
            seconds, (_, num_bytes) = time.perf_counter() - start, self.bucket.traffic()
            batches.close()
        require(np.array_equal(_windows_of(batch), expected), "Zephon resumes with other rows")
        return seconds, num_bytes

    def _cache(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory(dir=self.bucket.folder.parent)

    def _pipeline(self, cache: str) -> Any:
        work = zephon.work.StaticMixtureWorkSource(
            [zephon.io.Dataset.from_path("web", self.bucket.url_of(self.folder))],
            {"web": 1.0},
            chunk_size=self.step_rows,  # a resume replays its chunk, by default of 16,384 rows
            shuffle_within_shard=True,
            shuffle_block_size=self.shuffle_block_size,
        )
        storage = {"cache": {"enabled": True, "root": cache}}
        return zephon.Pipeline(work).batch(self.step_rows).options(io_options=storage)


def _windows_of(batch: Any) -> Any:
    return np.stack([np.frombuffer(record.payload["tokens"], np.int32) for record in batch.records])
