"""What both samplers, alone and under PPRankOwnedSampler, do with a state."""

import pickle
from itertools import islice

import pytest
from torch.utils.data import DataLoader, DistributedSampler

from pipeline_data import (
    DistributedSamplerChunkByNode,
    PPRankOwnedSampler,
    StateError,
    StatelessResumableDistributedSampler,
)

from . import resuming


def resumable(seed=0, rank=1, **options):
    return StatelessResumableDistributedSampler(range(21), 2, rank, 18, seed, **options)


def chunked(seed=0, rank=1):
    parts = [range(5), range(7), range(6)]
    return DistributedSamplerChunkByNode(
        range(18), parts, [True, False, True], seed=seed, node_rank=rank, node_number=2
    )


def owned(base):
    return PPRankOwnedSampler(base, {0, 2}, 1, 4)


MAIN = {
    "resumable": resumable,
    "chunked": chunked,
    "owned torch": lambda: owned(DistributedSampler(range(18), 2, 1)),
    "owned resumable": lambda: owned(resumable(permutation="keyed")),
    "owned chunked": lambda: owned(chunked()),
}
ALL = MAIN | {
    "offset": lambda: resumable(start_global_offset_samples=13, permutation="keyed"),
    "num_samples": lambda: resumable(start_global_offset_samples=6, num_samples=7),
    "owned offset": lambda: owned(resumable(start_global_offset_samples=13)),
    "owned num_samples": lambda: owned(resumable(start_global_offset_samples=6, num_samples=9)),
}
main_samplers = pytest.mark.parametrize("make", MAIN.values(), ids=MAIN)
all_samplers = pytest.mark.parametrize("make", ALL.values(), ids=ALL)
both_samplers = pytest.mark.parametrize("make", [resumable, chunked])


def state_inside(make, epoch, count):
    sampler = make()
    sampler.set_epoch(epoch)
    list(islice(sampler, count))
    return resuming.stored(sampler.state_dict())


def whole_epoch(make, epoch):
    sampler = make()
    sampler.set_epoch(epoch)
    return list(sampler)


@all_samplers
@pytest.mark.parametrize(("batch_size", "drop_last"), [(3, False), (4, False), (2, True)])
def test_a_stateful_loader_resumes_anywhere(make, batch_size, drop_last):
    build = resuming.over_sampler(make, batch_size=batch_size, drop_last=drop_last)
    resuming.assert_resumes_anywhere(build)


@main_samplers
def test_a_stateful_loader_resumes_anywhere_without_batching(make):
    build = resuming.over_sampler(make, batch_size=None)
    assert resuming.train(build, range(100)) == resuming.train(build)


@pytest.mark.slow
@main_samplers
@pytest.mark.parametrize(
    "options", [{}, {"persistent_workers": True, "snapshot_every_n_steps": 2}], ids=str
)
def test_a_stateful_loader_resumes_anywhere_with_forked_workers(make, options):
    build = resuming.over_sampler(make, batch_size=3)
    resuming.assert_resumes_with_forked_workers(build, **options)


@pytest.mark.slow
@main_samplers
def test_a_stateful_loader_resumes_with_spawned_workers(make):
    resuming.assert_resumes_with_spawned_workers(resuming.over_sampler(make, batch_size=3))


@main_samplers
@pytest.mark.parametrize("num_workers", [0, 2])
def test_torchs_loader_goes_on_from_a_state_loaded_into_the_sampler(make, num_workers):
    sampler = make()
    sampler.load_state_dict(state_inside(make, 1, 3))
    loader = DataLoader(range(100), 2, sampler=sampler, num_workers=num_workers)
    for epoch, done in [(1, 3), (2, 0)]:
        sampler.set_epoch(epoch)
        assert [int(i) for batch in loader for i in batch] == whole_epoch(make, epoch)[done:]


@all_samplers
def test_a_state_holds_for_one_iteration_and_leaves_len_alone(make):
    sampler, whole = make(), whole_epoch(make, 2)
    sampler.set_epoch(2)
    sampler.load_state_dict(state_inside(make, 2, 3))
    assert sampler.state_dict() == state_inside(make, 2, 3)
    assert len(sampler) == len(whole)
    assert [list(sampler), list(sampler)] == [whole[3:], whole]


@all_samplers
def test_without_set_epoch_a_state_resumes_in_its_own_epoch(make):
    sampler = make()
    sampler.load_state_dict(state_inside(make, 2, 3))
    assert list(sampler) == whole_epoch(make, 2)[3:]


@main_samplers
@pytest.mark.parametrize(("done", "earlier"), [(3, 0), (3, 1), (0, 1)])
def test_a_later_epoch_starts_whole_and_an_earlier_one_is_refused(make, done, earlier):
    sampler = make()
    sampler.load_state_dict(state_inside(make, 2, done))
    sampler.set_epoch(earlier)
    with pytest.raises(StateError, match=r"Resume with set_epoch\(2\)"):
        iter(sampler)
    sampler.set_epoch(3)
    assert list(sampler) == whole_epoch(make, 3)


@main_samplers
def test_a_state_saved_after_set_epoch_is_that_epochs_start(make):
    first, second = make(), make()
    list(first)
    first.set_epoch(1)
    second.load_state_dict(first.state_dict())
    assert list(second) == whole_epoch(make, 1)


@pytest.mark.parametrize("name", ["num_samples", "owned num_samples"])
def test_with_num_samples_set_epoch_does_not_disturb_a_state(name):
    first, second = ALL[name](), ALL[name]()
    indices = iter(first)
    next(indices)
    first.set_epoch(1)
    second.load_state_dict(first.state_dict())
    second.set_epoch(2)
    assert list(second) == list(indices)


@main_samplers
def test_a_sampler_can_be_pickled_in_mid_iteration(make):
    sampler = make()
    next(iter(sampler))
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler)


@both_samplers
def test_one_ranks_state_serves_all(make):
    sampler = make(rank=0)
    sampler.load_state_dict(state_inside(make, 0, 4))
    assert list(sampler) == list(make(rank=0))[4:]


@both_samplers
def test_a_foreign_or_newer_state_is_refused(make):
    state = state_inside(make, 0, 1)
    for bad, cause in [
        (make(seed=5).state_dict(), "seed was 5 and is now 0"),
        (state | {"version": 2}, "Update pipeline_data"),
        (state | {"position": -1}, "position"),
        ({"yielded": 3}, "lacks version"),
    ]:
        with pytest.raises(StateError, match=cause):
            make().load_state_dict(bad)


def test_a_state_beyond_num_samples_is_refused():
    sampler = resumable(num_samples=2)
    sampler.load_state_dict(state_inside(resumable, 0, 3))
    with pytest.raises(StateError, match="ends at 2"):
        iter(sampler)


def test_a_state_from_a_run_across_epochs_goes_on_in_the_epoch_that_it_had_reached():
    sampler = resumable()
    sampler.load_state_dict(state_inside(lambda: resumable(num_samples=40), 0, 21))
    sampler.set_epoch(2)
    assert list(sampler) == whole_epoch(resumable, 2)[3:]


def test_states_of_version_1_load():
    place = {"version": 1, "seed": 0, "epoch": 1, "position": 11}
    layout = {"node_number": 2, "process_num_per_node": 1, "parts_digest": "5f2eb35776d30887"}
    sizes = {"dataset_size": 21, "num_replicas": 2, "total_size": 18}
    for make, settings in [
        (resumable, sizes | {"permutation": "torch"}),
        (chunked, layout | {"shuffle": True, "drop_last": False}),
    ]:
        sampler = make()
        sampler.load_state_dict(place | settings)
        assert list(sampler) == whole_epoch(make, 1)[2:]
