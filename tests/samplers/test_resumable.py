import json
import tracemalloc
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import Permutation, StateError
from pipeline_data import StatelessResumableDistributedSampler as Sampler

GOLDEN = json.loads(Path(__file__).with_name("resumable_sampler.json").read_text())["cases"]
permutations = st.sampled_from(["torch", "keyed"])


def plain_epoch(size, seed, epoch, permutation):
    if permutation == "keyed":
        return list(Permutation(size, (seed, epoch)))
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed + epoch)).tolist()


@pytest.mark.filterwarnings("ignore:This sampler is looped over again")
@pytest.mark.parametrize("case", GOLDEN)
def test_the_golden_indices_are_reproduced(case):
    arguments = dict(case)
    size, indices = arguments.pop("dataset_size"), arguments.pop("indices")
    sampler = Sampler(range(size), **arguments)
    assert list(sampler) == indices
    sampler.set_epoch(0)
    assert list(sampler) == indices
    assert len(sampler) == len(indices)
    assert {name: getattr(sampler, name) for name in arguments} == arguments


def test_the_keyed_order_is_pinned():
    small = Sampler(range(23), 4, 3, 20, 42, 3, 9, permutation="keyed")
    assert list(small) == [16, 13, 19, 16, 2, 15, 17, 20, 6]
    huge = Sampler(range(10**12), 8, 5, 10**12, 7, 10**12 // 8 - 2, 4, permutation="keyed")
    assert list(huge) == [780251437692, 975310630665, 180584847443, 546711603696]


@given(st.integers(1, 5), st.integers(1, 9), st.integers(0, 6), st.integers(0, 3), permutations)
def test_shares_are_disjoint_complete_and_equally_long(replicas, each, spare, epoch, permutation):
    total, shares = replicas * each, []
    for rank in range(replicas):
        sampler = Sampler(range(total + spare), replicas, rank, total, permutation=permutation)
        sampler.set_epoch(epoch)
        shares.append(list(sampler))
    together = [index for row in zip(*shares, strict=True) for index in row]
    assert together == plain_epoch(total + spare, 42, epoch, permutation)[:total]


@given(st.integers(0, 20), st.none() | st.integers(0, 20), st.integers(0, 5), permutations)
def test_the_sampler_yields_a_stretch_of_the_ranks_stream(offset, count, epoch, permutation):
    stream = [i for e in range(9) for i in plain_epoch(17, -3, e, permutation)[1:15:3]]
    sampler = Sampler(range(17), 3, 1, 15, -3, offset, count, permutation=permutation)
    sampler.set_epoch(epoch)
    start = max(offset, epoch * 5) if count is None else offset
    length = 5 - start % 5 if count is None else count
    assert list(sampler) == stream[start : start + length]
    assert len(sampler) == length


@pytest.mark.parametrize("permutation", ["torch", "keyed"])
def test_a_long_epoch_has_no_seams(permutation):
    sampler = Sampler(range(30_001), 3, 2, 30_000, 1, 5, permutation=permutation)
    assert list(sampler) == plain_epoch(30_001, 1, 0, permutation)[2:30_000:3][5:]


def test_the_offset_is_not_applied_again_in_a_later_epoch():
    resumed, fresh = Sampler(range(10), 1, 0, 10, 0, 14), Sampler(range(10), 1, 0, 10, 0)
    assert len(resumed) == 6
    resumed.set_epoch(2)
    fresh.set_epoch(2)
    assert list(resumed) == list(fresh)


@pytest.mark.parametrize(("permutation", "size"), [("torch", 10**6), ("keyed", 10**12)])
def test_the_epoch_is_not_held_as_a_list(permutation, size):
    tracemalloc.start()
    try:
        indices = list(islice(Sampler(range(size), 1, 0, size, permutation=permutation), 3))
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    assert [type(index) for index in indices] == [int] * 3


def test_torchs_global_generator_and_default_device_play_no_part():
    before = torch.get_rng_state()
    with torch.device("meta"):
        indices = list(Sampler(range(8), np.int64(2), np.int32(1), np.int64(8), np.uint8(3)))
    assert indices == plain_epoch(8, 3, 0, "torch")[1::2]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rank", 2),
        ("rank", -1),
        ("num_replicas", 0),
        ("total_size", 0),
        ("total_size", 7),
        ("total_size", 12),
        ("seed", 2.5),
        ("start_global_offset_samples", -1),
        ("num_samples", 2.5),
        ("permutation", "key"),
        ("dataset", 10),
    ],
)
def test_a_bad_argument_is_refused_by_name(name, value):
    arguments = {"dataset": range(10), "num_replicas": 2, "rank": 0, "total_size": 10}
    with pytest.raises((ValueError, TypeError), match=f"^{name} must"):
        Sampler(**arguments | {name: value})


def test_a_tail_that_would_come_again_without_set_epoch_is_refused():
    sampler = Sampler(range(40), 2, 1, 40, start_global_offset_samples=35)
    indices = iter(sampler)
    for _ in range(len(sampler)):
        next(indices)
    with pytest.raises(StateError, match=r"last 5 of its epoch's 20 .* set_epoch\(2\)"):
        next(iter(sampler))
    sampler.set_epoch(2)
    assert list(sampler) == list(Sampler(range(40), 2, 1, 40, start_global_offset_samples=40))


def test_looping_again_as_intended_is_accepted():
    sampler = Sampler(range(40), 2, 1, 40, start_global_offset_samples=35)
    start = sampler.state_dict()
    next(iter(sampler))
    list(sampler)
    sampler.load_state_dict(start)
    list(sampler)
    for epoch in (1, 2):
        sampler.set_epoch(epoch)
        list(sampler)
    for options in ({}, {"start_global_offset_samples": 35, "num_samples": 3}):
        other = Sampler(range(40), 2, 1, 40, **options)
        assert list(other) == list(other)
