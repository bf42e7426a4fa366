import random
import tracemalloc
import warnings
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from pipeline_data import DistributedSamplerChunkByNode

pytestmark = pytest.mark.filterwarnings("ignore:Each node yields")


def make(sizes, flags, nodes=1, per_node=1, node=0, local=0, epoch=0, **options):
    sampler = DistributedSamplerChunkByNode(
        range(sum(sizes)),
        [range(size) for size in sizes],
        flags,
        node_rank=node,
        node_number=nodes,
        process_num_per_node=per_node,
        rank_within_local_node=local,
        **options,
    )
    sampler.set_epoch(epoch)
    return sampler


def node_epoch(sizes, flags, nodes, per_node, node, **options):
    samplers = [make(sizes, flags, nodes, per_node, node, i, **options) for i in range(per_node)]
    return [index for sampler in samplers for index in sampler]


def plain_homes(sizes, flags, nodes):
    """For each index its node, or -1 if it is shared."""
    chunks = np.flatnonzero(flags)
    each, homes = len(chunks) // nodes, np.full(len(sizes), -1)
    for number, part in enumerate(chunks):
        homes[part] = number // each if number < each * nodes else number - each * nodes
    return np.repeat(homes, sizes)


@st.composite
def layouts(draw):
    nodes = draw(st.integers(1, 3))
    chunks = draw(st.lists(st.integers(0, 12), min_size=nodes, max_size=2 * nodes + 1))
    shared = draw(st.lists(st.integers(0, 25), max_size=2))
    parts = draw(st.permutations([(s, True) for s in chunks] + [(s, False) for s in shared]))
    return *zip(*parts, strict=True), nodes, draw(st.integers(1, 3))


@settings(max_examples=300)
@given(layouts(), st.booleans(), st.booleans(), st.integers(0, 3))
def test_every_layout_keeps_the_contract(layout, shuffle, drop_last, epoch):
    sizes, flags, nodes, per_node = layout
    homes = plain_homes(sizes, flags, nodes)
    assume(all(np.isin(homes, (-1, node)).any() for node in range(nodes)))
    length = len(DistributedSampler(homes, nodes * per_node, 0, drop_last=drop_last))
    gaps = [length * per_node - (homes == node).sum() for node in range(nodes)]
    num_shared = (homes == -1).sum()
    is_even = sum(max(0, gap) for gap in gaps) <= num_shared if drop_last else min(gaps) >= 0
    seen = []
    for node, local in np.ndindex(nodes, per_node):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            sampler = make(*layout, node, local, epoch, shuffle=shuffle, drop_last=drop_last)
            indices = list(sampler)
        assert len(caught) == (not is_even)
        assert len(indices) == len(sampler) == sampler.num_samples == length
        assert sampler.normal_dataset_size == num_shared
        assert set(homes[indices]) <= {-1, node}
        assert shuffle or indices == sorted(indices)
        seen += indices
    assert len(seen) == sampler.total_size
    if is_even:
        assert len(set(seen)) == min(len(seen), len(homes))
    else:
        assert len(set(seen)) == len(homes) - sum(max(0, -gap) for gap in gaps)


PINNED_LAYOUTS = {
    "padded": ([3, 6, 4, 2], [1, 0, 1, 1], 2, 2),
    "uneven": ([1, 2, 13], [1, 0, 1], 2, 1),
}


@pytest.mark.parametrize(
    ("layout", "options", "by_node"),
    [
        ("padded", {}, [[6, 3, 13, 1, 0, 14, 2, 5], [8, 4, 11, 7, 12, 5, 10, 9]]),
        (
            "padded",
            {"seed": 7, "epoch": 3},
            [[2, 1, 6, 0, 8, 3, 13, 14], [10, 9, 4, 5, 11, 12, 3, 7]],
        ),
        ("padded", {"drop_last": True}, [[1, 3, 13, 0, 14, 2], [9, 6, 11, 12, 4, 10]]),
        (
            "padded",
            {"shuffle": False, "epoch": 1},
            [[0, 1, 3, 13, 0, 2, 4, 14], [5, 7, 9, 11, 6, 8, 10, 12]],
        ),
        ("uneven", {"epoch": 1}, [[0, 2, 2, 1, 1, 0, 1, 0], [14, 8, 9, 11, 4, 3, 15, 13]]),
        (
            "uneven",
            {"shuffle": False, "epoch": 1},
            [[0, 0, 0, 1, 1, 2, 2, 2], [3, 4, 5, 11, 12, 13, 14, 15]],
        ),
    ],
)
def test_the_order_is_pinned(layout, options, by_node):
    assert [node_epoch(*PINNED_LAYOUTS[layout], node, **options) for node in (0, 1)] == by_node


def test_leftover_chunks_go_to_the_first_nodes_wherever_chunks_stand():
    flags = [1, 1, 0, 1, 1, 1, 0, 1, 1, 1, 0]
    samplers = [make([4] * 11, flags, 3, 1, node) for node in range(3)]
    assert [sampler.node_chunks for sampler in samplers] == [[0, 1, 8], [3, 4, 9], [5, 7]]
    assert {index for sampler in samplers for index in sampler} == set(range(44))


@pytest.mark.parametrize("drop_last", [False, True])
def test_no_row_is_dropped_when_sizes_divide(drop_last):
    layout = ([6000, 7000, 11_000], [1, 0, 1], 2, 2)
    seen = [i for node in (0, 1) for i in node_epoch(*layout, node, drop_last=drop_last)]
    assert sorted(seen) == list(range(24_000))


def test_shared_and_chunk_indices_are_shuffled_together_anew_for_each_epoch_and_seed():
    layout = ([1000, 1000, 1000], [1, 0, 1], 2, 1)
    orders = [list(make(*layout)), list(make(*layout, epoch=1)), list(make(*layout, seed=1))]
    for order in orders:
        assert 40 < sum(index >= 1000 for index in order[:200]) < 95
    assert len({frozenset(order) for order in orders}) == 3


def test_padding_neither_reads_nor_moves_a_global_generator():
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    orders = {tuple(node_epoch([20, 21], [1, 0], 1, 8, 0)) for _ in range(3)}
    after = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert len(orders) == 1
    assert after == before


def test_uneven_nodes_are_a_warning_with_the_numbers():
    with pytest.warns(UserWarning, match="50 indices.* 10 to 80 .* 10 shared .* 30 items .* 30 r"):
        make([80, 10, 10], [1, 0, 1], 2)


@pytest.mark.parametrize("shuffle", [False, True])
def test_what_is_left_out_takes_turns_and_repeats_are_spread(shuffle):
    layout = ([80, 10, 10], [1, 0, 1], 2, 2)
    large = [set(node_epoch(*layout, 0, epoch=epoch, shuffle=shuffle)) for epoch in (0, 1)]
    assert large[0] | large[1] == set(range(80))
    counts = Counter(node_epoch(*layout, 1, shuffle=shuffle))
    assert counts.keys() == set(range(80, 100))
    assert set(counts.values()) == {2, 3}


@pytest.mark.parametrize("node", [0, 1])
def test_a_node_with_nothing_to_read_is_an_error_on_every_rank(node):
    with pytest.raises(ValueError, match="Node 1 has nothing to read"):
        make([5, 0], [1, 1], 2, 1, node)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_trillion_items_take_no_memory(shuffle):
    tracemalloc.start()
    try:
        sampler = make([10**12, 10**11, 3 * 10**12], [1, 0, 1], 2, 4, epoch=10**9, shuffle=shuffle)
        assert all(0 <= index < 11 * 10**11 for index in islice(sampler, 5000))
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_rank_and_size_follow_from_the_node_arguments_or_the_process_group():
    sampler = make([4, 4], [1, 1], 2, 3, 1, 2)
    assert (sampler.rank, sampler.num_replicas) == (5, 6)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(ValueError, match=r"process group.* = 6, not 1"):
            make([4, 4], [1, 1], 2, 3, 1, 2)
        with pytest.raises(ValueError, match=r"process group.* = 5, not 0"):
            make([4, 4], [1, 1], 2, 3, 1, 2, num_replicas=6)
        assert make([4, 4], [1, 1], 2, 3, 1, 2, num_replicas=6, rank=5).rank == 5
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_replicas", 3),
        ("rank", 1),
        ("node_rank", 2),
        ("rank_within_local_node", 1),
        ("process_num_per_node", 2.5),
        ("dataset", range(7)),
        ("chunk_or_not", [True]),
        ("chunk_or_not", [True, False]),
        ("chunk_or_not", [True, "false"]),
        ("shuffle", "no"),
    ],
)
def test_arguments_that_contradict_each_other_are_refused(name, value):
    arguments = {"dataset": range(8), "all_datasets": [range(4)] * 2, "chunk_or_not": [True] * 2}
    with pytest.raises((ValueError, TypeError), match=name):
        DistributedSamplerChunkByNode(**arguments | {"node_number": 2, name: value})
