import itertools
import json
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from pipeline_data import (
    ExchangeError,
    JsonlSourceAdapter,
    PPRankOwnedSampler,
    SourceDataset,
    StateError,
    StatelessResumableDistributedSampler,
    TokenFileError,
    TransposedLoader,
    mpipe_owned_micros,
)
from tests.ranks.world import topology_of

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.uint16, torch.uint32, torch.int64]
DTYPES += [torch.bfloat16, torch.float8_e4m3fn, torch.float64, torch.complex64]


def micro_batch(step, m):
    """Shapes and dtypes vary, and some tensors are empty, scalar or strided."""
    number = 7 * step + m
    shape = [(), (0, 3), (1,), (5, number), (2, 3, 4)][number % 5]
    values = (torch.arange(torch.Size(shape).numel()) % 9).reshape(shape)
    return {
        "pixels": values.to(DTYPES[number % len(DTYPES)]),
        "labels": torch.arange(12).reshape(3, 4).T[::2] + number,
        "crops": [torch.ones(m), {"box": (1, 2.5), 3: None}],
        "name": f"ünï-{number}",
        "looks_like_a_tensor": ["tensor", "int64", [1]],
    }


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.to(torch.complex128).tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value


def own_micro_batches(topology, micro_batch_num, ownership, steps):
    owned = range(micro_batch_num)
    if ownership != "replicated":
        owned = mpipe_owned_micros(topology.pp_size, micro_batch_num, topology.pp_rank, ownership)
    assert owned, "a rank that owns nothing must not iterate"
    for step in steps:
        yield from (micro_batch(step, m) for m in sorted(owned))


def load_all(micro_batch_num, ownership, prefetch, routes):
    topology = topology_of(pp=4)
    source = own_micro_batches(topology, micro_batch_num, ownership, range(5))
    options = {"ownership": ownership, "prefetch": prefetch, "routes": routes}
    loader = TransposedLoader(source, topology, micro_batch_num=micro_batch_num, **options)
    return plain(list(loader)), loader.stats


@pytest.mark.parametrize("ownership", ["full", "min", "replicated"])
@pytest.mark.parametrize(("micro_batch_num", "prefetch"), [(1, 2), (3, 0), (6, 2)])
def test_every_rank_gets_every_micro_batch_in_order(ranks, micro_batch_num, ownership, prefetch):
    expected = [[micro_batch(step, m) for m in range(micro_batch_num)] for step in range(5)]
    results = ranks.run(load_all, micro_batch_num, ownership, prefetch, None)
    assert [steps for steps, _ in results] == [plain(expected)] * 4
    sent, received = (sum(s[name] for _, s in results) for name in ("bytes_sent", "bytes_received"))
    assert sent == received and (sent > 0) == (ownership != "replicated")


@pytest.mark.parametrize("ownership", ["full", "replicated"])
def test_a_routed_field_is_absent_on_the_other_ranks(ranks, ownership):
    routes = {"pixels": 0, "labels": [-1, 2], "crops": []}
    everywhere = {"name", "looks_like_a_tensor"}
    fields = [{"pixels"}, set(), {"labels"}, {"labels"}]
    for (steps, _), routed in zip(
        ranks.run(load_all, 4, ownership, 2, routes), fields, strict=True
    ):
        for step, m in itertools.product(range(5), range(4)):
            whole = plain(micro_batch(step, m))
            assert steps[step][m] == {name: whole[name] for name in everywhere | routed}


def run_out_unevenly():
    topology = topology_of(pp=4)
    source = [{"n": n} for n in range(7 if topology.pp_rank == 1 else 100)]
    loader = TransposedLoader(source, topology, micro_batch_num=8)
    return [[micro_batches[5]["n"] for micro_batches in loader] for _ in range(2)]


def test_all_stop_at_the_first_step_that_an_owner_cannot_fill_and_may_start_anew(ranks):
    assert ranks.run(run_out_unevenly) == [[[1, 3, 5]] * 2] * 4


def fail_on_rank_2(failure, prefetch):
    def source():
        yield from [{"n": 0}, {"n": 1}]
        if topology.pp_rank == 2 and isinstance(failure, Exception):
            raise failure
        yield failure if topology.pp_rank == 2 else {}

    topology = topology_of(pp=4)
    options = {"micro_batch_num": 3, "prefetch": prefetch, "timeout": 10_000}
    loader = TransposedLoader(source(), topology, **options)
    with pytest.raises(Exception) as error:
        list(loader)
    with pytest.raises(ExchangeError, match="lost its place"):
        list(loader)
    return loader.stats["steps"], error.type, str(error.value)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(
    ("failure", "kind", "words"),
    [
        (OSError("cat.jpg is damaged"), OSError, "cat.jpg is damaged"),
        (TokenFileError("a.bin is short"), TokenFileError, "a.bin is short"),
        ({"x": np.zeros(3)}, TypeError, "field 'x' holds the ndarray"),
        ([1, 2], TypeError, "must be a dict"),
    ],
)
def test_an_exception_is_itself_on_its_rank_and_named_on_the_others(
    ranks, failure, kind, words, prefetch
):
    for rank, (steps, raised, message) in enumerate(ranks.run(fail_on_rank_2, failure, prefetch)):
        assert (steps, raised) == (2, kind if rank == 2 else ExchangeError)
        assert words in message
        assert rank == 2 or f"PP rank 2 failed to load step 2. {kind.__name__}: " in message


def hang_on_rank_3():
    def source():
        yield {}
        time.sleep(2.5 * (topology.pp_rank == 3))
        yield {}

    topology = topology_of(pp=4)
    with pytest.raises(ExchangeError) as error:
        list(TransposedLoader(source(), topology, micro_batch_num=4, timeout=2))
    return str(error.value)


@pytest.mark.slow
def test_an_iterable_that_hangs_is_blamed_by_all(ranks):
    *others, own = ranks.run(hang_on_rank_3)
    assert "this rank is still loading" in own
    assert all("PP rank 3 has " in message for message in others)


def disagree_on_routes():
    topology = topology_of(pp=4)
    with pytest.raises(ExchangeError, match="routes is"):
        TransposedLoader([], topology, micro_batch_num=4, routes={"x": topology.pp_rank})


def test_ranks_must_agree_on_routes(ranks):
    ranks.run(disagree_on_routes)


def disagree_across_pipelines():
    topology = topology_of(pp=2, dp=2)
    with pytest.raises(ExchangeError, match="micro_batch_num is . on DP rank"):
        TransposedLoader([], topology, micro_batch_num=2 + topology.dp_rank)


def test_pipelines_must_agree_on_the_number_of_micro_batches(ranks):
    ranks.run(disagree_across_pipelines)


def start_passes_at_different_steps():
    topology = topology_of(pp=2, dp=2)
    loader = TransposedLoader([{}] * (2 + topology.dp_rank), topology, micro_batch_num=2)
    for _ in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 7):
        dist.barrier()
    return loader.stats["steps"]


def test_a_pipeline_starts_its_next_pass_without_the_others(ranks):
    assert ranks.run(start_passes_at_different_steps) == [7] * 4


def differ_in_the_base_on_rank_2(name):
    topology = topology_of(pp=4)
    values = {"rank": 0, "seed": 0, "length": 20, "epoch": 0}
    values[name] += topology.pp_rank == 2
    dataset = [{}] * 2 * values["length"]
    base = DistributedSampler(dataset, 2, values["rank"], seed=values["seed"])
    base.set_epoch(values["epoch"])
    sampler = PPRankOwnedSampler(base, mpipe_owned_micros(4, 3, topology.pp_rank), 1, 3)
    source = DataLoader(dataset, sampler=sampler) if topology.pp_rank < 3 else None
    with pytest.raises(ExchangeError, match=f"the base sampler's {name} is"):
        next(iter(TransposedLoader(source, topology, micro_batch_num=3)))


@pytest.mark.parametrize("name", ["rank", "seed", "length", "epoch"])
def test_owners_must_share_one_base_sampler(ranks, name):
    ranks.run(differ_in_the_base_on_rank_2, name)


def use_a_sampler_for_another_layout(mode, micro_batch_num, batch_size):
    topology = topology_of(pp=2, dp=2)
    owned = mpipe_owned_micros(2, micro_batch_num, topology.pp_rank, mode)
    sampler = PPRankOwnedSampler(range(40), owned, 2, micro_batch_num)
    source = DataLoader(range(40), batch_size, sampler=sampler)
    with pytest.raises(ValueError, match="The sampler"):
        TransposedLoader(source, topology, micro_batch_num=4)


@pytest.mark.parametrize("arguments", [("min", 4, 2), ("full", 6, 2), ("full", 4, 4)])
def test_a_sampler_for_another_layout_is_refused(ranks, arguments):
    ranks.run(use_a_sampler_for_another_layout, *arguments)


def epochs_of(topology, micro_batch_num, num_workers=0):
    dataset = [{"index": index} for index in range(40)]
    base = StatelessResumableDistributedSampler(dataset, topology.dp_size, topology.dp_rank, 40)
    owned = mpipe_owned_micros(topology.pp_size, micro_batch_num, topology.pp_rank)
    sampler = PPRankOwnedSampler(base, owned, 2, micro_batch_num)
    workers = {"num_workers": num_workers, "multiprocessing_context": "fork"} if num_workers else {}
    source = StatefulDataLoader(dataset, 2, sampler=sampler, **workers)
    return sampler, TransposedLoader(source, topology, micro_batch_num=micro_batch_num)


def indices(micro_batches):
    return [index for micro in micro_batches for index in micro["index"].tolist()]


def stop_and_resume(layout, micro_batch_num, num_workers, stops, folder):
    """The indices of two epochs, with a new loader after each of `stops` steps, and the base's."""
    topology, seen = topology_of(**layout), []
    sampler, loader = epochs_of(topology, micro_batch_num, num_workers)
    expected, epoch = [], 0
    for number in range(2):
        sampler.set_epoch(number)
        order = list(sampler.base)
        expected += order[: len(order) // sampler.step_size * sampler.step_size]
    sampler, loader = epochs_of(topology, micro_batch_num, num_workers)
    while epoch < 2:
        sampler.set_epoch(epoch)
        for micro_batches in loader:
            seen.append(indices(micro_batches))
            if len(seen) in stops:
                dcp.save({"data": loader}, checkpoint_id=folder / str(len(seen)))
                loader.close()
                sampler, loader = epochs_of(topology, micro_batch_num, num_workers)
                dcp.load({"data": loader}, checkpoint_id=folder / str(len(seen)))
                break
        else:
            epoch += 1
    return [index for step in seen for index in step], expected


@pytest.mark.parametrize(
    ("layout", "micro_batch_num", "num_workers", "stops"),
    [
        ({"pp": 4}, 3, 0, (2, 6, 8)),
        ({"pp": 2, "dp": 2}, 3, 0, (1, 3, 4)),
        pytest.param({"pp": 2, "dp": 2}, 3, 1, (2, 3), marks=pytest.mark.slow),
    ],
)
def test_a_checkpoint_counts_consumed_steps_only(
    ranks, tmp_path, layout, micro_batch_num, num_workers, stops
):
    arguments = layout, micro_batch_num, num_workers, stops, tmp_path
    for seen, expected in ranks.run(stop_and_resume, *arguments):
        assert seen == expected != []


def cap_epochs(steps):
    """The indices of three capped epochs, the rest of the last, that again resumed, and all."""
    (sampler, loader), seen = epochs_of(topology_of(pp=4), 3), []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        seen.append(take(loader, 1))
        sampler.set_epoch(epoch)
        seen[-1] += take(loader, steps - 1)
    state, rest = loader.state_dict(), take(loader, 99)
    sampler, loader = epochs_of(topology_of(pp=4), 3)
    loader.load_state_dict(state)
    sampler.set_epoch(2)
    resumed, whole = take(loader, 99), []
    for epoch in range(3):
        base = epochs_of(topology_of(dp=1, tp=4), 3)[0].base
        base.set_epoch(epoch)
        whole.append(np.reshape(list(base)[:36], (6, 6)).tolist())
    return seen, rest, resumed, whole


@pytest.mark.parametrize("steps", [2, 6])
def test_a_new_epoch_after_a_break_starts_a_new_pass(ranks, steps):
    for seen, rest, resumed, whole in ranks.run(cap_epochs, steps):
        assert seen == [epoch[:steps] for epoch in whole]
        assert rest == resumed == whole[2][steps:]


def test_a_new_epoch_of_a_dataset_starts_a_new_pass_too(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"index": {n}}}\n' for n in range(9)))
    dataset = SourceDataset(JsonlSourceAdapter(tmp_path / "a.jsonl"))
    loader = TransposedLoader(DataLoader(dataset), None, micro_batch_num=2)
    assert take(loader, 1) + take(loader, 1) == [[0, 1], [2, 3]]
    dataset.set_epoch(1)
    assert take(loader, 1) == [[0, 1]]


def load_copies():
    source, topology = DataLoader([{"index": n} for n in range(4)], 2), topology_of(pp=4)
    with pytest.raises((ValueError, ExchangeError), match="the same micro-batches for step 0"):
        list(TransposedLoader(source, topology, micro_batch_num=2))
    return len(
        list(TransposedLoader(source, topology, micro_batch_num=2, allow="same_micro_batches"))
    )


def test_owners_that_yield_the_same_micro_batches_are_refused(ranks):
    assert ranks.run(load_copies) == [2] * 4


def resume_after_an_uneven_end():
    def make():
        data = [{"n": n + 99 * dist.get_rank()} for n in range(2 + 3 * dist.get_rank())]
        return TransposedLoader(StatefulDataLoader(data), topology_of(pp=4), micro_batch_num=4)

    loader, resumed = make(), make()
    first_pass = plain(list(loader))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    return first_pass, plain(list(loader)), plain(list(resumed))


def test_a_state_saved_after_an_uneven_end_starts_the_next_pass_on_every_rank(ranks):
    for first_pass, second_pass, resumed in ranks.run(resume_after_an_uneven_end):
        assert first_pass == second_pass == resumed and len(resumed) == 2


class Counting:
    """An endless iterator that hands out one tensor, again and again."""

    def __init__(self):
        self.buffer = torch.zeros(1, dtype=torch.int64)

    def __iter__(self):
        return self

    def __next__(self):
        return {"index": self.buffer.add_(1)}

    def state_dict(self):
        return {"buffer": self.buffer}

    def load_state_dict(self, state):
        self.buffer = state["buffer"]


def take(loader, count):
    return [indices(step) for step in list(itertools.islice(loader, count))]


@pytest.mark.parametrize("prefetch", [0, 3])
def test_a_break_goes_on_a_load_rewinds_and_no_batch_is_overwritten(prefetch):
    loader = TransposedLoader(Counting(), None, micro_batch_num=2, prefetch=prefetch)
    at_start = loader.state_dict()
    assert take(loader, 2) == [[1, 2], [3, 4]]
    later = loader.state_dict()
    assert take(loader, 2) == [[5, 6], [7, 8]]
    for state, expected in [(later, [5, 6]), (at_start, [1, 2]), (later, [5, 6])]:
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        assert take(loader, 1) == [expected]


def test_tensors_do_not_share_a_history_and_carry_no_gradient():
    source = [{"a": torch.ones(2, requires_grad=True) * 2, "b": torch.ones(2)}]
    ((micro,),) = TransposedLoader(source, None, micro_batch_num=1)
    assert not micro["a"].requires_grad
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * micro["a"]).sum()
    micro["b"].zero_()
    loss.backward()
    assert weight.grad.tolist() == [2, 2]


def test_a_state_that_does_not_fit_is_refused():
    loader = TransposedLoader(Counting(), None, micro_batch_num=2)
    ((key, text),) = loader.state_dict().items()
    for state, message in [
        ({"dp1-pp0-cp0": text}, "has the key 'dp0-pp0-cp0'"),
        ({key: text.replace('"version": 1', '"version": 2')}, "Update pipeline_data"),
        (
            {key: text.replace('"micro_batch_num": 2', '"micro_batch_num": 4')},
            "micro_batch_num was 4",
        ),
        ({key: text[:-9]}, "damaged"),
        ({key: text[:-42] + '"}'}, "damaged"),
        ({key: json.dumps(json.loads(text) | {"iterable": None})}, "damaged"),
        ({key: "[" * 10**5}, "damaged"),
    ]:
        with pytest.raises(StateError, match=message):
            loader.load_state_dict(state)


def test_a_state_that_could_not_be_loaded_is_refused_when_it_is_saved():
    with pytest.raises(StateError, match="A list has no state_dict"):
        TransposedLoader([], None, micro_batch_num=1).state_dict()
    source = Counting()
    source.buffer = np.zeros(1)
    with pytest.raises(StateError, match="holds .*numpy"):
        TransposedLoader(source, None, micro_batch_num=1).state_dict()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"routes": {"x": 1}}, ValueError),
        ({"routes": {"x": [-2]}}, ValueError),
        ({"routes": ["x"]}, TypeError),
        ({"micro_batch_num": 0}, ValueError),
        ({"owned_micro_batches": 3}, TypeError),
    ],
)
def test_a_bad_argument_is_refused_at_once(options, error):
    with pytest.raises(error, match=next(iter(options))):
        TransposedLoader(
            **{"owned_micro_batches": [], "topology": None, "micro_batch_num": 1} | options
        )


def run_out_on_rank_0_only(prefetch):
    numbers = iter(range(2 if dist.get_rank() == 0 else 10))
    source = ({"n": time.sleep(0.02) or number} for number in numbers)
    with TransposedLoader(
        source, topology_of(pp=4), micro_batch_num=4, prefetch=prefetch
    ) as loader:
        return len(list(loader)), next(numbers, None)


@pytest.mark.slow
@pytest.mark.parametrize(("prefetch", "next_number"), [(0, 3), (2, 4)])
def test_where_a_pass_that_is_cut_short_leaves_the_iterable_is_no_matter_of_chance(
    ranks, prefetch, next_number
):
    assert ranks.run(run_out_on_rank_0_only, prefetch) == [(2, None), *[(2, next_number)] * 3]
