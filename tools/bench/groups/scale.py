"""`balance=True` in large jobs, of which single ranks are played, and in a real pipeline."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from pipeline_data import PipelineLoader, Recipe, Source, TokenStream, Topology, shared_stream
from pipeline_data.cli.plan.layout import COST_OF_A_TOKEN, layout_report

from ..bucket import Bucket, served_bucket
from ..corpus import EOT
from ..ranks import TIMEOUT_SECONDS, Turns, on_ranks
from ..results import Case
from ..setting import Setting
from .long_context import write_sources

WITHOUT, WITH = "without balance", "balance=True"

_PIPELINE_STEPS = 8  # as many as `plan` samples


def cases(setting: Setting) -> Iterator[Case]:
    with served_bucket(setting) as bucket:
        sources = write_sources(bucket.folder, setting.size(2**29, 2**25))
        in_bucket = [
            replace(s, paths=(bucket.url_of(bucket.folder / f"{s.name}.bin"),)) for s in sources
        ]
        yield from bucket.apart(partial(_requests, setting, in_bucket, bucket))
        yield from setting.apart(partial(_processor_time, setting, sources))
        stream = _stream(sources, setting.size(131_072, 4096), 16)
        job = partial(_pipeline_times, stream, setting.size(25, 1) / 1000)
        ((times, *_),) = on_ranks(setting, 4, job)
        (gain,) = layout_report(stream, 1, 4, 1, steps=_PIPELINE_STEPS, problems=[])["balance"]
    title = "PP 4 under 1F1B, 16 micro-batches"
    yield Case(f"{title}: a step", "ms", times)
    saved, estimate = 100 * (1 - times[WITH][0] / times[WITHOUT][0]), 100 * gain["time_saved"]
    turns = {"measured": [saved], "plan's estimate": [estimate], "apart": [abs(saved - estimate)]}
    yield Case(f"{title}: time saved by balance=True", "%", turns).hold("apart", at_most=5)


def _stream(sources: list[Source], seq_len: int, rows: int, **options: Any) -> TokenStream:
    sources = [replace(source, **options) for source in sources]
    recipe = Recipe(
        sources, seq_len=seq_len, global_batch_size=rows, eot_token_id=EOT, allow="zeros"
    )
    return shared_stream(recipe, balance=True)


def _loader(stream: TokenStream, rank: int, size: int, num_steps: int, name: str) -> PipelineLoader:
    topology = Topology(dp_rank=rank, dp_size=size)
    return PipelineLoader(
        stream, topology, micro_batch_size=1, balance=name == WITH, end_step=num_steps
    )


def _requests(setting: Setting, sources: list[Source], bucket: Bucket) -> list[Case]:
    """Ranks get unlike rows, so the job's mean is taken from ranks all over it."""
    case = Case("DP 512 with a row each, on a bucket: a rank's requests", "a step", {})
    ranks, num_steps = range(5, 512, setting.size(16, 256)), setting.size(32, 2)
    bucket.server.configure()
    for packing in ("windows", "best_fit"):
        stream = _stream(sources, 4096, 512, packing=packing)
        for name in (WITHOUT, WITH):
            bucket.traffic()
            for rank in ranks:
                list(_loader(stream, rank, 512, num_steps, name))
            case.turns[f"{packing}, {name}"] = [bucket.traffic()[0] / len(ranks) / num_steps]
        case.compare(f"{packing}, {WITH}", f"{packing}, {WITHOUT}", "times", at_most=1.1)
    return [case]


def _processor_time(setting: Setting, sources: list[Source]) -> list[Case]:
    title, num_steps = "DP 1,024 with 16,384 rows, on a disk", setting.size(20, 2)
    times = Case(f"{title}: processor time that balance=True adds to a rank's step", "ms", {})
    slowest = Case(f"{title}: the slowest rank's cost of attention", "times the mean", {})
    kinds: dict[str, dict[str, Any]] = {
        "windows": {"packing": "windows"},
        "best_fit": {},
        "best_fit, shuffled documents": {"shuffle": "documents"},
    }
    for kind, options in kinds.items():
        stream, times.turns[kind] = _stream(sources, 4096, 16_384, **options), []
        for rank in range(0, 1024, setting.size(205, 1024)):
            seconds = {}
            for name in (WITHOUT, WITH):
                loader, start = _loader(stream, rank, 1024, num_steps, name), time.process_time()
                for _ in loader:
                    pass
                seconds[name] = (time.process_time() - start) / num_steps
            times.turns[kind].append(1e3 * (seconds[WITH] - seconds[WITHOUT]))
        times.hold(kind, at_most=20)
        slowest.turns[f"{kind}, {WITHOUT}"] = [loader.stats["imbalance_without_balance"]]
        slowest.turns[f"{kind}, {WITH}"] = [loader.stats["imbalance"]]
    return [times, slowest]


class _Sleep(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, seconds: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.seconds = float(seconds)
        time.sleep(context.seconds)
        return seconds.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        time.sleep(2 * context.seconds)
        return gradients[0], torch.zeros(1)


class _Stage(torch.nn.Module):
    """It passes on the seconds that its micro-batch takes forward."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.sleeps = False  # torch first tries it out, on memory that holds anything

    def forward(self, seconds: torch.Tensor) -> Any:
        if not self.sleeps:
            return seconds + self.weight
        return _Sleep.apply(seconds, self.weight)  # type: ignore[no-untyped-call]


def _pipeline_times(stream: TokenStream, least_seconds: float, topology: Topology) -> Turns:
    """`least_seconds` is a forward pass of one stage without attention."""
    stage = PipelineStage(module := _Stage(), topology.pp_rank, 4, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 16, loss_fn=lambda output, _: output.sum())

    def step(seconds: torch.Tensor) -> float:
        dist.barrier()
        start = time.perf_counter()
        schedule.step(*[seconds] * stage.is_first, target=seconds if stage.is_last else None)
        dist.barrier()
        return time.perf_counter() - start

    step(torch.zeros(16))  # the stages tell each other their shapes
    module.sleeps = True
    times, without_attention = {}, COST_OF_A_TOKEN * stream.recipe.seq_len
    options: dict[str, Any] = {"end_step": _PIPELINE_STEPS, "timeout": TIMEOUT_SECONDS}
    for name in (WITHOUT, WITH):
        with PipelineLoader(
            stream, topology, micro_batch_size=1, balance=name == WITH, **options
        ) as own:
            costs = [(batch.cu_seqlens.diff().double() ** 2).sum(1).float() for batch in own]
        seconds = [step(least_seconds * (1 + cost / without_attention)) for cost in costs]
        times[name] = [1e3 * float(np.mean(seconds))]
    return times
