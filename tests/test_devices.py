"""Tensors on a device. The tests that need a GPU skip without one."""

import pytest
import torch

from pipeline_data import PipelineLoader, ReadOnceDataset, TransposedLoader
from tests.corpora import counting_source, stream_of, write_raw
from tests.parallel.expected import assert_is_share

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BUSY_CYCLES = 2 * 10**9  # about a second


@pytest.fixture
def dataset(tmp_path):
    return ReadOnceDataset([write_raw(tmp_path / "a.bin", range(500))], 8, [1], 0, 2, 7)


@pytest.fixture
def stream(tmp_path):
    return stream_of(counting_source(tmp_path, "a", [2**20]), seq_len=1024, eot_token_id=77)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_get_batch_is_get_numpy_as_tensors(dataset, device):
    tensors, arrays = dataset.get_batch(1, 0, 4, 0, 1, device), dataset.get_numpy(1, 0, 4, 0, 1)
    for tensor, array in zip(tensors, arrays, strict=True):
        torch.testing.assert_close(tensor, torch.from_numpy(array).to(device))


def test_get_batch_honours_a_device_that_is_no_gpu(dataset):
    assert {t.device.type for t in dataset.get_batch(0, 0, 4, 0, 1, device="meta")} == {"meta"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_refused_with_the_cure(dataset, stream):
    with pytest.raises(ValueError, match='Pass device="cpu"'):
        dataset.get_batch(0, 0, 4, 0, 1)
    with pytest.raises(ValueError, match='Pass device="cpu"'):
        PipelineLoader(stream, micro_batch_size=2, device="cuda")


@needs_gpu
@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_on_a_gpu_are_right_and_stay_so(stream, prefetch):
    loader = PipelineLoader(
        stream, micro_batch_size=2, device="cuda", prefetch=prefetch, end_step=30
    )
    for batch in list(loader):
        assert batch.targets.is_cuda and batch.cu_seqlens.is_cuda
        assert_is_share(batch, loader)


@needs_gpu
def test_copies_overtake_a_busy_trainer_and_reuse_no_memory_that_it_has_yet_to_read(stream):
    loader, sums = PipelineLoader(stream, micro_batch_size=2, device="cuda", end_step=30), []
    torch.ones(8, 1024, dtype=torch.int64, device="cuda").sum()  # loads the kernel, which waits
    for batch in loader:
        if batch.step == 5:
            torch.cuda._sleep(BUSY_CYCLES)  # noqa: SLF001
        sums.append(batch.input_ids.sum())
    assert not torch.cuda.current_stream().query()
    assert [int(total) for total in sums] == [stream.batch(s).input_ids.sum() for s in range(30)]


@needs_gpu
def test_the_transposed_loader_takes_and_gives_tensors_on_a_gpu():
    source = ({"x": torch.full((n, 3), n, device="cuda"), "n": n} for n in range(20))
    steps = list(TransposedLoader(source, None, micro_batch_num=2, device="cuda"))
    assert len(steps) == 10
    for micro in (micro for step in steps for micro in step):
        assert micro["x"].is_cuda and micro["x"].tolist() == [[micro["n"]] * 3] * micro["n"]
