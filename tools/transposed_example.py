"""Costly decoding, shared by the ranks of a pipeline: python -m tools.transposed_example"""

import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from pipeline_data import PPRankOwnedSampler, Topology, TransposedLoader, mpipe_owned_micros

from .launch import launch

MICRO_BATCH_SIZE, MICRO_BATCH_NUM = 2, 4


class Images(Dataset[dict[str, Any]]):
    """Compressed images of varying size, which are decoded and cut into patches of 16 x 16."""

    def __init__(self) -> None:
        self.files = [zlib.compress(bytes([n]) * 256 * (128 + 16 * n)) for n in range(48)]
        self.num_decoded = 0

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        self.num_decoded += 1
        pixels = torch.frombuffer(bytearray(zlib.decompress(self.files[index])), dtype=torch.uint8)
        patches = pixels.view(-1, 16, 16, 16).transpose(1, 2).reshape(-1, 256) / 255
        return {"patches": patches, "label": index % 10}


def collate(images: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "patches": torch.cat([image["patches"] for image in images]),
        "lengths": [len(image["patches"]) for image in images],
        "labels": torch.tensor([image["label"] for image in images]),
    }


def run_stage() -> str:
    dist.init_process_group("gloo")
    topology = Topology.from_mesh(init_device_mesh("cpu", (2,), mesh_dim_names=("pp",)))

    images = Images()
    base = DistributedSampler[int](images, topology.dp_size, topology.dp_rank)
    owned = mpipe_owned_micros(topology.pp_size, MICRO_BATCH_NUM, topology.pp_rank)
    sampler = PPRankOwnedSampler(base, owned, MICRO_BATCH_SIZE, MICRO_BATCH_NUM)
    own_micro_batches = DataLoader(images, MICRO_BATCH_SIZE, sampler=sampler, collate_fn=collate)
    routes = {"patches": 0, "labels": -1}  # and `lengths` goes to every stage

    with TransposedLoader(
        own_micro_batches, topology, micro_batch_num=MICRO_BATCH_NUM, routes=routes
    ) as loader:
        got = [micro_batch for micro_batches in loader for micro_batch in micro_batches]

    dist.destroy_process_group()
    return (
        f"PP rank {topology.pp_rank} decoded {images.num_decoded} images, and got "
        f"{' and '.join(got[0])} of {sum(len(micro_batch['lengths']) for micro_batch in got)}."
    )


if __name__ == "__main__":
    print(*launch(2, run_stage), sep="\n")
