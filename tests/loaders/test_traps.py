"""Ways of using the loader that would train on the wrong data in silence."""

import pytest
from torch.utils.data import DataLoader, IterableDataset

from pipeline_data import (
    DistributedSamplerChunkByNode,
    JsonlSourceAdapter,
    PipelineLoader,
    SourceDataset,
    StateError,
    StatelessResumableDistributedSampler,
    Topology,
    TransposedLoader,
)
from tests.cli.support import write_jsonl
from tests.loaders.expected import assert_is_share

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_with_cp_the_layout_must_be_given(stream):
    with pytest.raises(ValueError, match='context_layout must say .* Pass "whole" if'):
        PipelineLoader(stream, Topology(cp_size=2), micro_batch_size=2)


def test_whole_gives_every_cp_rank_whole_rows_even_if_it_could_not_cut_them(stream):
    for cp_rank in range(3):
        topology = Topology(cp_rank=cp_rank, cp_size=3)
        loader = PipelineLoader(stream, topology, micro_batch_size=2, context_layout="whole")
        assert_is_share(next(iter(loader)), loader)


def test_only_the_latest_iterator_takes_steps(stream):
    loader = PipelineLoader(stream, micro_batch_size=2)
    with pytest.raises(StateError, match="Make one iterator and keep it"):
        next(zip(loader, loader, strict=True))
    older = iter(loader)
    assert [next(older).step, next(iter(loader)).step] == [0, 1]
    with pytest.raises(StateError, match="Make one iterator and keep it"):
        next(older)
    assert next(iter(loader)).step == 2


class Wrapped(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return (0 for _ in self.batches)


def prepared(loader, num_processes=2):
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    return prepare(loader, num_processes=num_processes, process_index=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda stream: PipelineLoader(stream, Topology(dp_size=2), micro_batch_size=2),
        lambda stream: PipelineLoader(stream, micro_batch_size=2).micro_batches(),
        lambda _: TransposedLoader([{"a": 1}] * 9, None, micro_batch_num=1),
    ],
)
def test_a_loader_under_accelerate_is_refused(stream, make):
    next(iter(DataLoader(Wrapped(make(stream)))))
    with pytest.raises(ValueError, match="shard the rows a second time.* StreamDataset"):
        next(iter(prepared(DataLoader(Wrapped(make(stream))))))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["resumable", "by node", "records"])
def test_a_share_that_accelerate_would_shard_again_is_refused(kind, tmp_path):
    def loader(size):
        data = range(8)
        if kind == "records":
            write_jsonl(tmp_path / "a.jsonl", "abcdefgh")
            adapter = JsonlSourceAdapter(tmp_path / "a.jsonl")
            return DataLoader(Wrapped(SourceDataset(adapter, rank=0, world_size=size)))
        sampler = StatelessResumableDistributedSampler(data, size, 0, 8)
        if kind == "by node":
            sampler = DistributedSamplerChunkByNode(data, [data], [True], process_num_per_node=size)
        return DataLoader(data, sampler=sampler)

    assert len([*prepared(loader(1))]) == len([*prepared(loader(2), num_processes=1)]) == 4
    with pytest.raises(ValueError, match="share of 2, and accelerate shards that again"):
        next(iter(prepared(loader(2))))


def test_a_prefetch_that_would_fill_the_memory_is_refused(stream):
    with pytest.raises(ValueError, match="prefetch must be at most 1024"):
        PipelineLoader(stream, micro_batch_size=2, prefetch=10**9)
    with pytest.raises(ValueError, match="prefetch must be at most 1024"):
        TransposedLoader([], None, micro_batch_num=1, prefetch=1025)
