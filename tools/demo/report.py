"""What the demo shows of a run."""

import zlib

import torch
import torch.distributed as dist

from pipeline_data import PipelineLoader, StepBatch


class Report:
    """One rank's log. Losses and checksums are those of whole steps, and the same on all ranks."""

    def __init__(self) -> None:
        self.losses: dict[int, float] = {}
        self.checksums: dict[int, int] = {}
        self.stats: dict[str, float] = {}
        self.place = ""

    def add(self, loader: PipelineLoader, batch: StepBatch, own_loss: float) -> None:
        topology, size = loader.topology, loader.micro_batch_size
        self.stats, self.place = loader.stats, f"PP {topology.pp_rank}, DP {topology.dp_rank}"
        checksum = 0
        if topology.pp_rank == 0 and batch.input_ids is not None:
            # Each micro-batch is hashed with its place in the global batch, which no layout moves.
            for m, rows in enumerate(batch.input_ids.cpu().split(size)):
                checksum += zlib.crc32(rows.numpy(), m * topology.dp_size + topology.dp_rank)
        totals = torch.tensor([own_loss, checksum], dtype=torch.float64, device=loader.device)
        dist.all_reduce(totals)
        self.losses[batch.step] = float(totals[0])
        self.checksums[batch.step] = int(totals[1]) % 2**32
        if dist.get_rank() == 0 and (batch.step < 10 or batch.step % 10 == 0):
            print(f"  step {batch.step:3}  loss {self.losses[batch.step]:.3f}", flush=True)


def show_reading(reports: list[Report]) -> None:
    print(f"\n  {'rank':12}{'bytes read':>12}{'bytes received':>16}")
    for report in reports:
        stats = report.stats
        print(f"  {report.place:12}{stats['bytes_read']:12,}{stats['bytes_received']:16,}")
    names = [key for key in reports[0].stats if key.startswith("samples/")]
    samples = {name: sum(report.stats[name] for report in reports) for name in names}
    total = sum(samples.values())
    mix = (
        f"{name.removeprefix('samples/')} {count / total:.1%}" for name, count in samples.items()
    )
    print(f"\n  The mix: {', '.join(mix)}")


def show_comparison(unbroken: Report, resumed: Report) -> bool:
    """Returns whether the resumed run had the same batches."""
    print("\n          unbroken          resumed")
    print("  step     batch   loss     batch   loss")
    for step in resumed.losses:
        cells = (f"  {r.checksums[step]:08x}{r.losses[step]:7.3f}" for r in (unbroken, resumed))
        print(f"  {step:4}{''.join(cells)}")
    return bool(resumed.checksums) and resumed.checksums.items() <= unbroken.checksums.items()
