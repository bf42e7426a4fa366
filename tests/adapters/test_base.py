import dataclasses
import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import BaseSourceAdapter, ShardableSourceAdapter, SourceContext

from .sources import ALONE, Numbers, contexts

GOLDEN = json.loads(Path(__file__).with_name("shard_items.json").read_text())["cases"]
shard_items = ShardableSourceAdapter.shard_items


@pytest.mark.parametrize("number", [int, np.int64])
@pytest.mark.parametrize("case", GOLDEN)
def test_shard_items_gives_the_golden_shares(case, number):
    context = SourceContext(*(number(case[f.name]) for f in dataclasses.fields(SourceContext)))
    items = range(int(case["items"].removeprefix("range(").removesuffix(")")))
    share = shard_items(
        items, context, shuffle=case["shuffle"], seed_offset=number(case["seed_offset"])
    )
    assert share == case["result"]


@given(st.integers(0, 30), st.integers(1, 4), st.integers(0, 3), st.booleans())
def test_shares_are_disjoint_and_complete(size, world_size, num_workers, shuffle):
    items, generator_state = list(range(size)), random.getstate()
    shares = [shard_items(items, c, shuffle=shuffle) for c in contexts(world_size, num_workers)]
    assert sorted(item for share in shares for item in share) == items == list(range(size))
    assert random.getstate() == generator_state


def test_loading_in_the_main_process_still_shares_among_ranks():
    context = SourceContext(0, 1, 3, 0, 0, 0)
    assert (context.global_worker_count, context.global_worker_id) == (3, 1)
    assert shard_items(range(8), context) == [1, 4, 7]
    assigned = [i for i in range(8) if ShardableSourceAdapter.is_assigned_index(i, context)]
    assert assigned == [1, 4, 7]


def test_a_set_is_refused_because_ranks_would_order_it_differently():
    with pytest.raises(TypeError, match="Sort it"):
        shard_items({"a", "b"}, ALONE)


@pytest.mark.parametrize(
    "change",
    [{"rank": 1}, {"world_size": 0}, {"worker_id": 1}, {"num_workers": -1}, {"epoch": 2.5}],
)
def test_a_bad_context_is_refused(change):
    with pytest.raises((ValueError, TypeError), match=next(iter(change))):
        dataclasses.replace(ALONE, **change)


@pytest.mark.parametrize("method", ["normalize_state", "clone_state"])
def test_neither_a_shared_initial_state_nor_a_given_one_is_changed_in_place(method):
    initial, given_state = {"seen": [], "queue": []}, {"queue": [1]}

    class Sharing(Numbers):
        def initial_state(self):
            return initial

    state = getattr(Sharing([]), method)(given_state)
    assert state == {"seen": [], "queue": [1]}
    state["seen"].append(2)
    state["queue"].append(2)
    assert (initial, given_state) == ({"seen": [], "queue": []}, {"queue": [1]})


def test_by_default_an_adapter_cannot_cycle():
    with pytest.raises(RuntimeError, match="Numbers cannot start another pass"):
        BaseSourceAdapter.advance_cycle(Numbers([]), {})
