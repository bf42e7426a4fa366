from collections import Counter
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import (
    BaseSourceAdapter,
    JsonlSourceAdapter,
    SequentialSourceAdapter,
    StateError,
    WeightedSourceAdapter,
)

from .sources import ALONE, Numbers, assert_resumes_anywhere, contexts, ids, write_files

pytestmark = pytest.mark.timeout(60)


def sequence(**children):
    return SequentialSourceAdapter({name: Numbers(items) for name, items in children.items()})


def mix(**children):
    return WeightedSourceAdapter(children, dict.fromkeys(children, 1))


def take(adapter, count, context=ALONE, state=None):
    return list(islice(adapter.iter_samples(context, state=state), count))


def test_a_sequence_reads_its_children_in_order_and_ends():
    adapter = sequence(z=[1, 2], empty=[], a=[3])
    assert ids(adapter.iter_samples(ALONE)) == [1, 2, 3]
    assert_resumes_anywhere(adapter, ALONE)


def test_a_sequence_starts_its_next_cycle_in_every_child():
    adapter = sequence(a=[1], b=[2])
    states = [sample["_adapter_state"] for sample in adapter.iter_samples(ALONE)]
    again = adapter.advance_cycle(states[-1])
    assert [adapter.is_cycle_start_state(s) for s in [None, *states, again]] == [1, 0, 0, 1]
    assert [child["cycle"] for child in again["children"].values()] == [1, 1]
    assert ids(adapter.iter_samples(ALONE, state=again)) == [1, 2]


@given(st.lists(st.floats(0.01, 9) | st.integers(1, 9), min_size=1, max_size=4))
def test_every_prefix_of_a_mix_is_within_2_samples_of_each_weight(weights):
    weights = {f"s{i}": weight for i, weight in enumerate(weights)}
    adapter = WeightedSourceAdapter({name: Numbers(range(7)) for name in weights}, weights)
    counts, total = Counter(), sum(weights.values())
    for drawn, sample in enumerate(take(adapter, 60), 1):
        assert sample["id"] == counts[sample["source_name"]] % 7
        counts[sample["source_name"]] += 1
        assert all(abs(counts[name] - drawn * w / total) <= 2 for name, w in weights.items())


def test_the_mix_is_pinned_and_has_no_seams():
    adapter = WeightedSourceAdapter({"a": Numbers([0]), "b": Numbers([1])}, {"b": 1, "a": 2})
    assert "".join(sample["source_name"] for sample in take(adapter, 2100)) == "aba" * 700


def test_a_worker_whose_share_is_empty_reads_the_whole_child():
    adapter = mix(a=Numbers([1, 2]))
    shares = [ids(take(adapter, 4, context)) for context in contexts(3, 0)]
    assert shares == [[1, 1, 1, 1], [2, 2, 2, 2], [1, 2, 1, 2]]


@pytest.mark.parametrize("context", [ALONE, contexts(2, 2)[-1]])
@pytest.mark.parametrize("empty", [Numbers([]), sequence(a=[], b=[])])
def test_an_empty_child_is_named_at_once_unless_its_weight_is_0(context, empty):
    children = {"full": Numbers(range(9)), "void": empty}
    with pytest.raises(ValueError, match="'void' has no samples"):
        take(WeightedSourceAdapter(children, {"full": 10**9, "void": 1}), 1, context)
    assert len(take(WeightedSourceAdapter(children, {"full": 1, "void": 0}), 20, context)) == 20


@pytest.mark.parametrize("context", [ALONE, *contexts(2, 2, epoch=1)])
def test_nested_adapters_resume_anywhere(tmp_path, context):
    files = JsonlSourceAdapter(write_files(tmp_path, [2, 0, 3]), shuffle=True)
    inner = SequentialSourceAdapter({"none": Numbers([]), "files": files, "one": Numbers([9])})
    mixed = mix(inner=inner, mixed=mix(a=Numbers([20, 21]), b=Numbers(range(30, 35))))
    adapter = SequentialSourceAdapter({"first": Numbers([40, 41]), "then": mixed})
    assert_resumes_anywhere(adapter, context)


def test_a_child_whose_last_sample_carries_the_next_cycle_resumes_alike():
    class Cycles(Numbers):
        def iter_samples(self, context, *, state=None):
            yield {"id": state["cycle"], "_adapter_state": self.advance_cycle(state)}

    assert ids(take(mix(a=Cycles([])), 3)) == [0, 1, 2]
    assert_resumes_anywhere(mix(a=Cycles([])), ALONE)


@pytest.mark.parametrize("combine", [SequentialSourceAdapter, lambda children: mix(**children)])
def test_a_child_that_changes_its_state_in_place_spoils_nothing(combine):
    initial = {"next": 0, "cycle": 0}

    class Careless(Numbers):
        def initial_state(self):
            return initial

        def iter_samples(self, context, *, state=None):
            while state["next"] < 2:
                state["next"] += 1
                yield {"id": state["next"], "_adapter_state": dict(state)}

    assert_resumes_anywhere(combine({"a": Careless([]), "b": Careless([])}), ALONE)
    assert initial == {"next": 0, "cycle": 0}


def test_a_child_that_breaks_the_contract_is_named():
    class Once(Numbers):
        advance_cycle = BaseSourceAdapter.advance_cycle

    class Stateless(Numbers):
        def iter_samples(self, context, *, state=None):
            return [{"id": 0}]

    with pytest.raises(RuntimeError, match="Once cannot start another pass"):
        take(mix(a=Once([1])), 2)
    with pytest.raises(TypeError, match=r"Stateless .* '_adapter_state'"):
        take(mix(a=Stateless([])), 1)


def test_states_of_version_1_load():
    state = {"version": 1, "children": {"a": {"next": 1, "cycle": 0}, "b": {"next": 0, "cycle": 0}}}
    in_sequence = state | {"names": ["a", "b"], "children_done": 0}
    assert ids(take(sequence(a=[1, 2], b=[3]), 9, state=in_sequence)) == [2, 3]
    in_mix = state | {"weights": {"a": 1, "b": 1}, "draws": 1, "unshared": {"a": False, "b": False}}
    assert ids(take(mix(a=Numbers([1, 2]), b=Numbers([3])), 4, state=in_mix)) == [3, 2, 3, 1]


def test_a_state_of_other_children_or_weights_is_refused():
    with pytest.raises(StateError, match="names was"):
        sequence(a=[], b=[]).iter_samples(ALONE, state=sequence(b=[], a=[]).initial_state())
    children = {"a": Numbers([1]), "b": Numbers([2])}
    state = WeightedSourceAdapter(children, {"a": 2, "b": 1}).initial_state()
    with pytest.raises(StateError, match="weights was"):
        mix(**children).iter_samples(ALONE, state=state)


@pytest.mark.parametrize(
    ("adapters", "weights", "cause"),
    [
        ({}, {}, "at least one adapter"),
        ([Numbers([])], {}, "dict of name: adapter"),
        ({"web": "a.jsonl"}, {"web": 1}, "must be a BaseSourceAdapter"),
        ({"web": Numbers([])}, [1], "dict of name: weight"),
        ({"web": Numbers([])}, {"wbe": 1}, "Did you mean 'web'"),
        ({"web": Numbers([])}, {"web": 0}, "above 0"),
        ({"web": Numbers([])}, {"web": float("nan")}, "finite"),
    ],
)
def test_bad_children_and_weights_are_refused(adapters, weights, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        WeightedSourceAdapter(adapters, weights)
