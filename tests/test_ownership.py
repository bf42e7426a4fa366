"""Resuming under real loaders is in samplers/test_seekable.py."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import PPRankOwnedSampler, StateError, mpipe_owned_micros

modes = st.sampled_from(["full", "min"])


class Counting:
    """A base with a state, which it hands out without copying."""

    def __init__(self, stop, rank=0):
        self.stop, self.rank, self.state = stop, rank, {"next": 0}

    def __iter__(self):
        while self.state["next"] < self.stop:
            self.state["next"] += 1
            yield self.state["next"] - 1

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_four_ranks_share_six_micro_batches():
    assert [mpipe_owned_micros(4, 6, rank) for rank in range(4)] == [{0, 4}, {1, 5}, {2}, {3}]
    assert [mpipe_owned_micros(4, 6, r, "min") for r in range(4)] == [{0, 4, 5}, {1}, {2}, {3}]


@given(st.integers(1, 6), st.integers(1, 8), st.integers(1, 3), st.integers(0, 60), modes)
def test_the_ranks_yield_every_whole_step_once(pp_size, micros, size, length, mode):
    steps = np.arange(length - length % (micros * size)).reshape(-1, micros, size)
    seen = []
    for rank in range(pp_size):
        owned = mpipe_owned_micros(pp_size, micros, rank, mode)
        sampler = PPRankOwnedSampler(range(length), owned, size, micros)
        assert bool(owned) == (rank < micros)
        assert list(sampler) == steps[:, sorted(owned)].ravel().tolist()
        assert len(sampler) == len(steps) * len(owned) * size
        seen += sampler
    assert sorted(seen) == list(range(steps.size))


@pytest.mark.parametrize(
    "arguments", [(4, 2, 3, "fll"), (4, 6, 4), (4, 6, -1), (0, 6, 0), (4, 0, 0), (4, 2.5, 0)]
)
def test_a_bad_layout_is_refused_even_on_an_idle_rank(arguments):
    with pytest.raises((ValueError, TypeError), match="must be"):
        mpipe_owned_micros(*arguments)


@pytest.mark.parametrize(
    "arguments", [([1, 1], 2, 4), ([4], 2, 4), ([-1], 2, 4), ([0.5], 2, 4), (0, 2, 4), ([0], 0, 4)]
)
def test_micro_batches_that_repeat_or_lie_out_of_range_are_refused(arguments):
    with pytest.raises((ValueError, TypeError), match="must"):
        PPRankOwnedSampler(range(8), *arguments)


def test_its_arguments_are_attributes():
    sampler = PPRankOwnedSampler(base := range(9), np.array([3, 1]), np.int64(2), 4)
    assert sampler.base is sampler.base_sampler is base
    assert (sampler.owned_micros, sampler.micro_bs, sampler.step_size) == ([1, 3], 2, 8)
    assert (sampler.micro_batch_size, sampler.pp_micro_batch_num) == (2, 4)


@pytest.mark.timeout(10)
def test_a_rank_that_owns_nothing_does_not_touch_an_endless_base():
    base = itertools.count()
    assert list(PPRankOwnedSampler(base, set(), 2, 4)) == []
    assert next(base) == 0


@pytest.mark.parametrize("make_base", [lambda: Counting(20), lambda: np.arange(20)])
@pytest.mark.parametrize("done", range(9))
def test_a_state_taken_in_mid_step_keeps_the_rest_of_the_step(make_base, done):
    first, second = (PPRankOwnedSampler(make_base(), {1, 3}, 2, 4) for _ in range(2))
    first.set_epoch(5)
    indices = iter(first)
    head, state = list(itertools.islice(indices, done)), first.state_dict()
    list(indices)
    second.load_state_dict(json.loads(json.dumps(state)))
    assert head + list(second) == [2, 3, 6, 7, 10, 11, 14, 15]


def test_a_state_with_only_the_bases_or_nothing_loads():
    sampler = PPRankOwnedSampler(Counting(12), {1}, 2, 2)
    sampler.load_state_dict({})
    assert next(iter(sampler)) == 2
    assert sampler.state_dict()["base"] == {"next": 4}
    sampler.load_state_dict({"base": {"next": 8}})
    assert list(sampler) == [10, 11]


def test_a_state_of_version_1_loads():
    layout = {"owned_micros": [1], "micro_batch_size": 2, "pp_micro_batch_num": 2, "dp_rank": None}
    place = {"epoch": None, "steps_read": 2, "last_index": 7, "pending": [7]}
    sampler = PPRankOwnedSampler(range(12), {1}, 2, 2)
    sampler.load_state_dict({"version": 1} | layout | place)
    assert list(sampler) == [7, 10, 11]


@pytest.mark.parametrize("other_base", [range(11, -1, -1), range(3)])
def test_a_base_that_does_not_repeat_its_order_is_an_error(other_base):
    first, second = (PPRankOwnedSampler(base, {0}, 2, 2) for base in (range(12), other_base))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(StateError, match="has not repeated its first 4"):
        list(second)


def test_a_state_of_another_rank_base_or_release_is_refused():
    state = PPRankOwnedSampler(Counting(8), {0}, 2, 2).state_dict()
    for base, owned, loaded, cause in [
        (Counting(8), {1}, state, r"owned_micros was \[0\] and is now \[1\]"),
        (Counting(8, rank=1), {0}, state, "dp_rank was 0 and is now 1"),
        (Counting(8), {0}, state | {"version": 2}, "Update pipeline_data"),
        (range(8), {0}, {"base": {"next": 4}}, "range cannot load"),
    ]:
        with pytest.raises(StateError, match=cause):
            PPRankOwnedSampler(base, owned, 2, 2).load_state_dict(loaded)


def test_neither_torch_nor_the_extension_is_needed():
    code = (
        "import sys; sys.modules['torch'] = sys.modules['pipeline_data._native'] = None;"
        "from pipeline_data import PPRankOwnedSampler, mpipe_owned_micros;"
        "print(list(PPRankOwnedSampler(range(4), mpipe_owned_micros(2, 2, 1), 1, 2)))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1])
    assert output == b"[1, 3]\n"
