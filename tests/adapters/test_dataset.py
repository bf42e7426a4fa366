import copy
from itertools import islice

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

from pipeline_data import JsonlSourceAdapter, SourceDataset, StateError, WeightedSourceAdapter

from ..samplers import resuming
from .sources import Numbers, ids, write_files


@pytest.fixture
def files(tmp_path):
    """Rank 1 of 2 gets shares of unequal length with two workers."""
    return JsonlSourceAdapter(write_files(tmp_path, [1, 2, 1, 1, 1, 1, 1, 4]), shuffle=True)


def over_dataset(adapter, **options):
    def build(**more_options):
        dataset = SourceDataset(adapter, rank=1, world_size=2)
        loader = resuming.stateful_loader(dataset, collate_fn=ids, **options | more_options)
        return loader, dataset

    return build


def whole_epoch(adapter, epoch):
    dataset = SourceDataset(adapter)
    dataset.set_epoch(epoch)
    return ids(dataset)


def test_samples_lose_their_state_and_every_iteration_starts_anew():
    dataset = SourceDataset(Numbers([5, 6]))
    assert list(dataset) == list(dataset) == [{"id": 5}, {"id": 6}]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_ranks_and_workers_read_everything_once(files, num_workers):
    seen = []
    for rank in range(2):
        dataset = SourceDataset(files, rank=rank, world_size=2)
        seen += ids(DataLoader(dataset, batch_size=None, num_workers=num_workers))
    assert sorted(seen) == list(range(12))


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_persistent_workers_see_set_epoch_even_in_a_copy(files, start):
    dataset = copy.deepcopy(SourceDataset(files))
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": start}
    loader = DataLoader(dataset, batch_size=None, timeout=120, **options)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert ids(loader) == whole_epoch(files, epoch) != whole_epoch(files, epoch + 1)


@pytest.mark.parametrize(("batch_size", "drop_last"), [(2, False), (3, False), (3, True)])
def test_a_stateful_loader_resumes_anywhere(files, batch_size, drop_last):
    build = over_dataset(files, batch_size=batch_size, drop_last=drop_last)
    resuming.assert_resumes_anywhere(build)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"persistent_workers": True}, {"snapshot_every_n_steps": 2}], ids=str
)
def test_a_stateful_loader_resumes_anywhere_with_forked_workers(files, options):
    resuming.assert_resumes_with_forked_workers(over_dataset(files, batch_size=2), **options)


@pytest.mark.slow
def test_a_stateful_loader_resumes_with_spawned_workers(files):
    resuming.assert_resumes_with_spawned_workers(over_dataset(files, batch_size=2))


@pytest.mark.parametrize("num_workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_an_endless_mix_resumes_at_every_step(files, num_workers):
    adapter = WeightedSourceAdapter({"a": files, "b": Numbers([20])}, {"a": 0.7, "b": 0.3})
    build = over_dataset(adapter, batch_size=3, num_workers=num_workers)
    state = {}
    for batch in list(islice(build()[0], 12)):
        loader, _ = build()
        loader.load_state_dict(state)
        assert next(iter(loader)) == batch
        state = resuming.stored(loader.state_dict())


def test_a_state_resumes_its_epoch_yields_to_a_later_one_and_refuses_an_earlier_one(files):
    first, second = SourceDataset(files), SourceDataset(files)
    first.set_epoch(2)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert ids(second) == whole_epoch(files, 2)[1:]
    second.load_state_dict(first.state_dict())
    second.set_epoch(1)
    with pytest.raises(StateError, match=r"set_epoch\(2\)"):
        iter(second)
    second.set_epoch(3)
    assert ids(second) == whole_epoch(files, 3)


def test_a_state_of_version_1_loads_into_its_own_rank_and_layout_only():
    layout = {"rank": 1, "world_size": 2, "worker_id": 0, "num_workers": 1, "seed": 0}
    state = {"version": 1, **layout, "epoch": 0, "adapter": {"next": 1}}
    dataset = SourceDataset(Numbers(range(6)), rank=1, world_size=2)
    dataset.load_state_dict(state)
    assert ids(dataset) == [3, 5]
    for key in [*layout, "version"]:
        with pytest.raises(StateError, match=key):
            dataset.load_state_dict(state | {key: 7})


@pytest.mark.slow
def test_a_state_does_not_pass_to_another_number_of_workers(files):
    build = over_dataset(files, batch_size=2)
    (first, _), (second, _) = build(num_workers=1), build(num_workers=2)
    next(iter(first))
    dataset = SourceDataset(files)
    dataset.load_state_dict(dataset.state_dict())
    second.load_state_dict(first.state_dict())
    for loader in (second, DataLoader(dataset, num_workers=2)):
        with pytest.raises(StateError, match="num_workers was 1 and is now 2"):
            list(loader)


def test_a_launched_job_needs_its_process_group_or_explicit_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(ValueError, match="every rank would read everything"):
        SourceDataset(Numbers([]))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert SourceDataset(Numbers([])).world_size == 1
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "options", [{"rank": 1}, {"rank": 2, "world_size": 2}, {"seed": 2.5}, {"adapter": "a.jsonl"}]
)
def test_a_bad_argument_is_refused_by_name(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        SourceDataset(**{"adapter": Numbers([])} | options)
