"""`balance=True`, on web text beside long documents."""

import os
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

from pipeline_data import PipelineLoader, Recipe, Source, TokenStream, Topology, shared_stream
from pipeline_data.order import balance

from ..checks import require
from ..corpus import log_normal_lengths, write_index
from ..ranks import TIMEOUT_SECONDS, Turns, on_ranks
from ..results import Case
from ..setting import Setting

# An 8B model's operations, forward and backward: for a token, and for a segment's squared length.
_PER_TOKEN, _PER_SQUARE = 6 * 7.5e9, 6 * 32 * 4096
_MEDIANS_AND_WEIGHTS = {"web": (546, 7), "long": (36_000, 3)}  # web text has a mean of 900


def cases(setting: Setting) -> Iterator[Case]:
    with setting.scratch() as folder:
        sources = write_sources(folder, setting.size(2**30, 2**27))
        windows = [replace(s, packing="windows", boundaries="index") for s in sources]
        kinds = {"windows": windows, "best_fit": sources}
        for seq_len, dp_size, rows_each in ((32_768, 32, 4), (131_072, 8, 16)):
            title = (
                f"seq_len {seq_len:,}, DP {dp_size} with {rows_each} rows each: the slowest rank"
            )
            case = Case(title, "times the mean", {})
            for kind, own in kinds.items():
                stream = _stream(own, seq_len, dp_size * rows_each)
                plain, dealt = _slowest(stream, dp_size, setting.size(25, 1))
                case.turns |= {kind: plain, f"{kind}, balance=True": dealt}
                case.hold(f"{kind}, balance=True", at_most=1.03)
            yield case

        stream = _stream(sources, setting.size(32_768, 4096), 8)
        job = partial(_time_saved, stream, setting.size(16, 3))
        ((saved, _),) = on_ranks(setting, 2, job, dimension="dp")
        case = Case("DP 2 with 4 rows each: time saved by balance=True", "%", saved)
        yield case.compare("measured", "predicted by the costs", "percent", at_least=0.5)


def write_sources(folder: Path, num_tokens: int) -> list[Source]:
    """Only the lengths matter, so the tokens are sparse files of zeros."""
    rng, sources = np.random.default_rng(0), []
    for name, (median, weight) in _MEDIANS_AND_WEIGHTS.items():
        ends = np.cumsum(log_normal_lengths(rng, median, round(num_tokens / 1.65 / median)))
        write_index(folder / f"{name}.idx", ends, np.dtype(np.uint16))
        (path := folder / f"{name}.bin").touch()
        os.truncate(path, 2 * ends[-1])
        sources.append(Source(name, path, weight=weight, packing="best_fit"))
    return sources


def _stream(sources: list[Source], seq_len: int, batch_size: int) -> TokenStream:
    recipe = Recipe(sources, seq_len=seq_len, global_batch_size=batch_size, allow="zeros")
    return shared_stream(recipe, balance=True)


def _slowest(stream: TokenStream, dp_size: int, num_steps: int) -> list[list[float]]:
    """Without and with `balance`. Operations are counted from batches, not from the dealt costs."""
    seq_len = stream.recipe.seq_len
    turns: list[list[float]] = [[], []]
    for step in range(num_steps):
        positions = stream.batch(step, fields=["position_ids"]).position_ids
        assert positions is not None
        squares = 2 * positions.sum(axis=1) + seq_len  # n**2 is the sum of the first n odd numbers
        operations = _PER_TOKEN * seq_len + _PER_SQUARE * squares
        plain = balance.in_plain_order(len(squares), dp_size, 1)
        dealt = balance.deal(stream.costs(step), dp_size)
        require(sorted(dealt.flat) == sorted(plain.flat), "a deal has lost a row")
        for values, rows_by_rank in zip(turns, (plain, dealt), strict=True):
            loads = operations[rows_by_rank].sum(axis=1)
            values.append(loads.max() / loads.mean())
    return turns


def _time_saved(stream: TokenStream, num_steps: int, topology: Topology) -> Turns:
    """A step is one head of causal attention for each document, and then a wait for all."""
    options: dict[str, Any] = {
        "micro_batch_size": 1,
        "end_step": num_steps,
        "timeout": TIMEOUT_SECONDS,
    }
    plain, dealt = (PipelineLoader(stream, topology, balance=b, **options) for b in (False, True))
    vectors, seconds = torch.randn(1, 1, stream.recipe.seq_len, 16), [0.0, 0.0]
    with plain, dealt:
        for batches in zip(plain, dealt, strict=True):
            for mode, batch in enumerate(batches):
                dist.barrier()
                start = time.perf_counter()
                for length in filter(None, batch.cu_seqlens.diff().flatten().tolist()):
                    document = vectors[:, :, :length]
                    F.scaled_dot_product_attention(document, document, document, is_causal=True)
                dist.barrier()
                seconds[mode] += time.perf_counter() - start
    predicted = 1 - dealt.stats["imbalance"] / dealt.stats["imbalance_without_balance"]
    measured = 1 - seconds[1] / seconds[0]
    return {"measured": [100 * measured], "predicted by the costs": [100 * predicted]}
