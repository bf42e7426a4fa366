import numpy as np
import pytest
import torch

from pipeline_data import PipelineLoader
from pipeline_data.loaders.pipeline import slots
from tests.loaders.expected import assert_is_share


def address_of(batch):
    return batch.targets.data_ptr()


@pytest.mark.parametrize(
    "keep",
    [
        lambda tensor: tensor,
        lambda tensor: tensor[1:].detach(),
        lambda tensor: tensor.untyped_storage(),
        lambda tensor: tensor.numpy()[1:].view(np.uint8).T,
        lambda tensor: tensor.numpy().data,
        torch.utils.dlpack.to_dlpack,
    ],
    ids=["tensor", "view", "storage", "array", "memoryview", "capsule"],
)
def test_memory_is_used_again_only_when_nothing_refers_to_it(stream, keep):
    batches = iter(PipelineLoader(stream, micro_batch_size=2, prefetch=0, start_step=3))
    first = next(batches)
    address, kept = address_of(first), keep(first.targets)
    del first
    assert address not in [address_of(next(batches)) for _ in range(6)]
    del kept
    assert address in [address_of(next(batches)) for _ in range(6)]


def test_batches_that_are_kept_stay_right_and_outlive_their_loader(stream):
    with PipelineLoader(stream, micro_batch_size=2, end_step=200) as loader:
        kept = [batch for batch in loader if batch.step % 7 < 2]
    for batch in kept:
        assert_is_share(batch, loader)


def test_what_a_memory_monitor_holds_for_a_while_frees_no_batch(stream, monkeypatch):
    """As `gc.get_objects()` in another thread may, while a slot is made."""
    seen, make = [], slots.empty_batch
    monkeypatch.setattr(slots, "empty_batch", lambda *args: seen.append(make(*args)) or seen[-1])
    loader, kept = PipelineLoader(stream, micro_batch_size=2, prefetch=0, end_step=20), []
    for batch in loader:
        seen.clear()
        kept.append(batch)
    for batch in kept:
        assert_is_share(batch, loader)
