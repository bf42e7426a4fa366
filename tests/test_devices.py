"""Tensors on a device. The tests that need a GPU skip without one."""

import itertools
import os
import threading
from unittest import mock

import numpy as np
import pytest
import torch

from pipeline_data import PipelineLoader, ReadOnceDataset, Topology, TransposedLoader
from pipeline_data._devices import SideStream
from tests.corpora import counting_source, stream_of, write_raw
from tests.loaders.expected import assert_is_share
from tests.ranks.world import Ranks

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


@needs_gpu
def test_batches_are_assembled_in_pinned_memory():
    block = SideStream(torch.device("cuda", 0)).host_memory(4096)
    assert torch.from_numpy(block[64:]).is_pinned()


@needs_gpu
def test_a_graph_is_captured_in_a_pause_while_the_loader_has_room_to_prefetch(stream):
    loader, graph = (
        PipelineLoader(stream, micro_batch_size=2, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    batch = next(iter(loader))
    with loader.paused(), torch.cuda.graph(graph):
        doubled = 2 * batch.input_ids
    graph.replay()
    assert torch.equal(doubled, 2 * batch.input_ids)


def test_a_bare_accelerator_gets_the_trainers_index_in_the_background_too(stream):
    threads = []
    with mock.patch.multiple(
        torch.accelerator,
        is_available=lambda: True,
        current_accelerator=lambda: torch.device("xpu"),
        current_device_index=lambda: 3,
        set_device_index=lambda index: threads.append((threading.current_thread().name, index)),
    ):
        loader = TransposedLoader([{"n": 1}], None, micro_batch_num=1, device="xpu")
        assert (loader.device, list(loader)) == (torch.device("xpu", 3), [[{"n": 1}]])
        assert PipelineLoader(stream, micro_batch_size=2, device="xpu:1").device.index == 1
        assert PipelineLoader(stream, micro_batch_size=2, device="meta").device.index is None
    assert threads == [("pipeline_data prefetch", 3)]


@pytest.mark.parametrize(("current", "prefetch", "chosen"), [(0, 2, []), (5, 2, [5]), (5, 0, [])])
def test_a_loader_for_the_cpu_chooses_no_gpu_that_the_trainer_has_not(current, prefetch, chosen):
    calls = []
    with mock.patch.multiple(
        torch.cuda,
        is_initialized=lambda: True,
        current_device=lambda: current,
        set_device=calls.append,
    ):
        list(TransposedLoader([{}], None, micro_batch_num=1, prefetch=prefetch))
    assert calls == chosen


def new_threads_while_loading(stream):
    torch.set_num_threads(4)
    pixels = torch.from_numpy(np.ones((1024, 1024), np.float32)).T
    before = len(os.listdir("/proc/self/task"))
    loaders = [
        TransposedLoader(itertools.repeat({"pixels": pixels}), None, micro_batch_num=1),
        PipelineLoader(
            stream, Topology(cp_size=2), micro_batch_size=2, read_threads=1, context_layout="zigzag"
        ),
    ]
    for loader in loaders:
        next(iter(loader))
    return len(os.listdir("/proc/self/task")) - before


@pytest.mark.slow
def test_the_background_threads_start_no_openmp_team(stream):
    with Ranks(1, join=False) as alone:
        assert alone.run(new_threads_while_loading, stream) == [2]


def test_the_side_stream_has_a_priority_that_trainers_and_nccl_do_not_ask_for():
    with mock.patch.object(torch.cuda, "Stream") as make:
        SideStream(torch.device("cuda", 0))
    assert make.call_args.args[1] not in (0, -1, -3)


@needs_gpu
def test_no_stream_of_a_trainer_is_the_side_stream():
    ours = SideStream(torch.device("cuda", 0))._stream  # noqa: SLF001
    assert all(torch.cuda.Stream(0, priority) != ours for priority in [0, -1] * 64)
