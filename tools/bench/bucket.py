"""A corpus in a bucket, on a minimal server on loopback that delays each request."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline_data import Recipe, Source
from tools.servers.backends import Buckets
from tools.servers.environment import only_loopback
from tools.servers.proxy import Proxy, Rule, proxy_apart

from .corpus import EOT, STEP_ROWS, Corpus
from .setting import Setting

DELAY_SECONDS = 0.05
NAME = "bucket"


@dataclass(frozen=True)
class Bucket:
    """Its objects are the files in `folder`."""

    folder: Path
    server: Proxy

    def new_folder(self, name: str) -> Path:
        (self.folder / name).mkdir()
        return self.folder / name

    def key_of(self, path: Path) -> str:
        return str(path.relative_to(self.folder))

    def url_of(self, path: Path) -> str:
        return f"s3://{NAME}/{self.key_of(path)}"

    def spoil(self, rule: Rule | None) -> None:
        self.server.configure(rule, delay_seconds=DELAY_SECONDS, slow_seconds=2)

    def traffic(self) -> tuple[int, int]:
        """The requests and the bytes since the last call, as the server has counted them."""
        records = self.server.take_records()
        return len(records), sum(record.num_bytes for record in records)

    def wait_until_quiet(self) -> None:
        """A loader that is left in mid-run may go on until its queues are full."""
        while self.traffic()[0]:
            time.sleep(10 * DELAY_SECONDS)


@contextlib.contextmanager
def served_bucket(setting: Setting) -> Iterator[Bucket]:
    with (
        setting.scratch() as root,
        proxy_apart(Buckets(root)) as server,
        only_loopback(server.url()),
    ):
        os.environ["S3_ENDPOINT_URL"] = server.url()  # Zephon's name for the endpoint
        (root / NAME).mkdir()
        bucket = Bucket(root / NAME, server)
        bucket.spoil(None)
        yield bucket


def recipe_of(
    corpus: Corpus, bucket: Bucket | None, step_rows: int = STEP_ROWS, **options: Any
) -> Recipe:
    """One source of all files: in the bucket, or without one on the disk."""
    folder = corpus.paths[0].parent
    source = Source("web", bucket.url_of(folder) if bucket else folder, **options)
    return Recipe([source], seq_len=corpus.seq_len, global_batch_size=step_rows, eot_token_id=EOT)


def have_same_targets(batch: Any, other: Any) -> bool:
    return np.array_equal(batch.targets, other.targets)
