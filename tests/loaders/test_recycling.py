import numpy as np
import pytest
import torch

from pipeline_data.batch.fields import empty_batch
from pipeline_data.loaders.pipeline.step_batch import BlockPool


def fresh(num_bytes):
    return np.empty(num_bytes, np.uint8)


@pytest.mark.parametrize(
    "keep",
    [
        lambda array: array,
        lambda array: array[1:].view(np.uint8).T,
        lambda array: array.data,
        lambda array: torch.from_numpy(array)[1:].detach(),
        lambda array: torch.from_numpy(array).untyped_storage(),
    ],
    ids=["array", "view", "memoryview", "tensor", "storage"],
)
def test_memory_is_lent_again_only_when_nothing_refers_to_it(keep):
    pool = BlockPool(4, fresh)

    def targets():
        return empty_batch(2, 8, ("input_ids", "targets"), pool.take).targets

    first = targets()
    address, kept = first.ctypes.data, keep(first)
    del first
    second = targets()
    assert second.ctypes.data != address
    del kept
    assert targets().ctypes.data == address


def test_a_block_has_the_size_asked_for_whatever_is_spare():
    pool = BlockPool(4, fresh)
    assert [len(pool.take(size)) for size in (8, 64, 64, 8)] == [8, 64, 64, 8]


def test_a_block_outlives_its_pool():
    block = BlockPool(4, fresh).take(2**20)
    block[:] = 7
    assert not np.shares_memory(block, np.zeros(2**20, np.uint8)) and (block == 7).all()
