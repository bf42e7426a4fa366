"""Folders as `tokenize` writes them. The tests run in an empty folder."""

import shutil
from pathlib import Path

import numpy as np

from pipeline_data import Source
from tests.cli.support import write_records
from tests.corpora import stream_of

FIRST_ANSWER = 1000  # ids below it are prompts


def tokenize_chats(cli, out="out", first=0):
    """Several shards of different sizes. Returns the ids of the answers."""
    records, answers = [], iter(range(FIRST_ANSWER + first, 60_000))
    for number in range(60):
        prompt, answer = [1 + number] * (2 + number // 9), [next(answers) for _ in range(3)]
        records.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    write_records(f"in-{first}/a.jsonl", records)
    cli.ok("tokenize", f"in-{first}", "--out", out, "--shard-bytes", 600)
    return list(range(FIRST_ANSWER + first, next(answers)))


def chats(paths, allow=(), **options):
    source = Source("a", paths, **{"packing": "whole"} | options)
    return stream_of(source, seq_len=16, global_batch_size=1, allow=allow)


def targets_of(stream):
    """Of one pass."""
    targets = np.hstack([stream.batch(step).targets[0] for step in range(stream.num_windows["a"])])
    return sorted(targets[targets >= 0].tolist())


def copy(pattern, folder):
    Path(folder).mkdir(exist_ok=True)
    for path in Path().glob(pattern):
        shutil.copy(path, folder)
