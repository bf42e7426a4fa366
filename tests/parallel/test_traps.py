"""Ways of using the loader that would train on the wrong data in silence."""

import sys
import types

import pytest
from torch.utils.data import DataLoader, IterableDataset

from pipeline_data import PipelineLoader, Topology, TransposedLoader
from tests.parallel.expected import assert_is_share

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TRAINERS = {"megatron.core": "Megatron", "torchtitan": "torchtitan", "olmo_core": "OLMo-core"}


@pytest.fixture
def no_trainer(monkeypatch):
    for module in TRAINERS:
        monkeypatch.delitem(sys.modules, module, raising=False)


@pytest.mark.parametrize(("module", "name"), TRAINERS.items())
def test_the_default_cut_beside_a_trainer_that_cuts_is_a_warning(
    stream, no_trainer, monkeypatch, module, name
):
    def make(cp_size=2, **options):
        return PipelineLoader(stream, Topology(cp_size=cp_size), micro_batch_size=2, **options)

    make()
    monkeypatch.setitem(sys.modules, module, types.ModuleType(module))
    make(cp_size=1), make(context_layout="zigzag"), make(context_layout="whole")
    with pytest.warns(UserWarning, match=f'{name} does so too.* context_layout="whole"') as caught:
        make()
    assert caught[0].filename == __file__


def test_whole_gives_every_cp_rank_whole_rows_even_if_it_could_not_cut_them(stream):
    for cp_rank in range(3):
        topology = Topology(cp_rank=cp_rank, cp_size=3)
        loader = PipelineLoader(stream, topology, micro_batch_size=2, context_layout="whole")
        assert_is_share(next(iter(loader)), loader)


def test_advancing_an_older_iterator_after_a_newer_one_is_a_warning(stream):
    loader = PipelineLoader(stream, micro_batch_size=2)
    older, newer = iter(loader), iter(loader)
    assert [next(older).step, next(newer).step, next(newer).step] == [0, 1, 2]
    with pytest.warns(UserWarning, match="Two iterators .* share its steps") as caught:
        assert next(older).step == 3
    assert caught[0].filename == __file__


class Wrapped(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        for batch in self.loader:
            yield from batch.input_ids


@pytest.mark.slow
def test_a_loader_under_accelerate_is_a_warning(stream):
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    rows = DataLoader(Wrapped(PipelineLoader(stream, Topology(dp_size=2), micro_batch_size=2)))
    next(iter(rows))
    with pytest.warns(UserWarning, match="shards its rows a second time.* StreamDataset"):
        next(iter(prepare(rows, num_processes=2, process_index=0)))


def test_a_prefetch_that_would_fill_the_memory_is_refused(stream):
    with pytest.raises(ValueError, match="prefetch must be at most 1024"):
        PipelineLoader(stream, micro_batch_size=2, prefetch=10**9)
    with pytest.raises(ValueError, match="prefetch must be at most 1024"):
        TransposedLoader([], None, micro_batch_num=1, prefetch=1025)
