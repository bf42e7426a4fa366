"""PipelineLoader on four ranks."""

import gc
import itertools
import os
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pipeline_data import PipelineLoader, TokenStream, Topology, mpipe_owned_micros
from tests.corpora import counting_source, stream_of
from tests.loaders.expected import assert_is_share, steps_of
from tests.ranks.world import mesh_of, topology_of


def load(stream, layout, options):
    loader = PipelineLoader(stream, topology_of(**layout), **options)
    kept = list(loader)
    for batch in kept:
        assert_is_share(batch, loader)
    return [batch.step for batch in kept], loader.stats


@pytest.mark.parametrize("ownership", ["full", "min", "replicated"])
@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(
    ("layout", "micro_batch_size"),
    [
        ({"pp": 4}, 2),
        ({"pp": 4}, 8),
        ({"pp": 4}, 16),
        ({"pp": 2, "dp": 2}, 2),
        ({"dp": 2, "pp": 2}, 8),
    ],
)
def test_every_mode_gives_the_same_tensors_which_stay_as_they_are(
    ranks, stream, layout, micro_batch_size, ownership, prefetch
):
    options = {"micro_batch_size": micro_batch_size, "ownership": ownership, "prefetch": prefetch}
    results = ranks.run(load, stream, layout, options | {"end_step": 6})
    assert [steps for steps, _ in results] == [[0, 1, 2, 3, 4, 5]] * 4


def load_and_count_bytes_from_files(stream, ownership):
    def bytes_so_far():  # sockets are read with recv(), which this does not count
        return int(Path("/proc/self/io").read_text().split()[1])

    options = {"micro_batch_size": 2, "ownership": ownership, "end_step": 3}
    loader = PipelineLoader(stream, topology_of(pp=4), **options)
    before = bytes_so_far()
    assert len(list(loader)) == 3
    return bytes_so_far() - before, loader.stats


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's count of reads")
@pytest.mark.parametrize("ownership", ["full", "min", "replicated"])
def test_each_window_is_read_from_disk_by_its_owner_alone(ranks, tmp_path, ownership):
    window_bytes = 4 * 2**16
    source = counting_source(tmp_path, "a", [40 * 2**16])
    stream = stream_of(source, seq_len=2**16 - 1, global_batch_size=12)
    for rank, (read, stats) in enumerate(
        ranks.run(load_and_count_bytes_from_files, stream, ownership)
    ):
        shares = ownership != "replicated"
        windows = 3 * 2 * (len(mpipe_owned_micros(4, 6, rank, ownership)) if shares else 6)
        assert read // window_bytes == stats["bytes_read"] / window_bytes == windows
        assert stats["bytes_sent"] == 3 * windows * window_bytes * shares
        assert stats["bytes_received"] == (36 - windows) * window_bytes


def place_and_first_batch(stream, layout, names):
    topology = Topology.from_mesh(mesh_of(**layout), **names)
    with PipelineLoader(
        stream, topology, micro_batch_size=2, context_layout="contiguous"
    ) as loader:
        batch, width = next(iter(loader)), 8 // topology.cp_size
        assert_is_share(
            batch, loader, slice(topology.cp_rank * width, (topology.cp_rank + 1) * width)
        )
    return (topology.dp_rank, topology.pp_rank, topology.cp_rank), str(batch.input_ids)


@pytest.mark.parametrize(
    ("layout", "names", "places"),
    [
        ({"pp": 2, "tp": 2}, {}, [(0, 0, 0), (0, 0, 0), (0, 1, 0), (0, 1, 0)]),
        ({"dp": 2, "tp": 2}, {}, [(0, 0, 0), (0, 0, 0), (1, 0, 0), (1, 0, 0)]),
        ({"pp": 2, "cp": 2}, {}, [(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 1)]),
        ({"dp_replicate": 2, "dp_shard": 2}, {}, [(0, 0, 0), (1, 0, 0), (2, 0, 0), (3, 0, 0)]),
        (
            {"fsdp": 2, "stage": 2},
            {"dp": "fsdp", "pp": "stage"},
            [(0, 0, 0), (0, 1, 0), (1, 0, 0), (1, 1, 0)],
        ),
    ],
)
def test_a_mesh_places_each_rank_and_ranks_of_one_place_get_the_same(
    ranks, stream, layout, names, places
):
    results = ranks.run(place_and_first_batch, stream, layout, names)
    assert [place for place, _ in results] == places
    for (one, batch), (other, other_batch) in itertools.combinations(results, 2):
        assert (batch == other_batch) == (one[::2] == other[::2])


def refuse_wrong_layouts(stream):
    with pytest.raises(ValueError, match="'ep' is named in no role"):
        Topology.from_mesh(mesh_of(pp=2, ep=2))
    with pytest.raises(ValueError, match="'tp' is named in dp and same_data"):
        Topology.from_mesh(mesh_of(pp=2, tp=2), dp="tp")
    with pytest.raises(ValueError, match="Pass the whole mesh"):
        Topology.from_mesh(mesh_of(pp=2, dp=2)["pp"])
    assert Topology.from_mesh(mesh_of(pp=2, tp=2)["pp"]).pp_size == 2
    with pytest.raises(ValueError, match="world of 4 ranks the loader needs a topology"):
        PipelineLoader(stream, micro_batch_size=2)
    with pytest.raises(ValueError, match="of 4 in pp_group, but pp_rank is 0 and pp_size is 2"):
        Topology(pp_size=2, pp_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="dp_rank must be from 0 to 1, not 2"):
        Topology(dp_rank=2, dp_size=2)
    topology = Topology.data_parallel()
    return topology.dp_rank, steps_of(
        PipelineLoader(stream, topology, micro_batch_size=2, end_step=2)
    )


def test_no_layout_is_guessed(ranks, stream):
    assert ranks.run(refuse_wrong_layouts, stream) == [(rank, [0, 1]) for rank in range(4)]


def alternate_and_rewind(stream):
    topology = topology_of(pp=4)
    held_out = TokenStream(stream.recipe, split="validation")
    validation = PipelineLoader(held_out, topology, micro_batch_size=2)
    log = []
    with PipelineLoader(stream, topology, micro_batch_size=4, end_step=4) as loader:
        for batch in loader:
            assert_is_share(batch, loader)
            time.sleep(0.02 * ((dist.get_rank() + len(log)) % 4 == 0))  # another laggard each time
            dist.all_reduce(torch.ones(1), group=topology.pp_group)
            log.append((batch.step, steps_of(validation, 1 + batch.step)))
            if len(log) == 3:
                loader.load_state_dict(stream.state_at(1))
    return log, loader.state_dict()


def test_training_and_validation_alternate_and_a_loaded_state_rewinds(ranks, stream):
    log = [(step, [0, 1, 2][: step + 1]) for step in (0, 1, 2, 1, 2, 3)]
    assert ranks.run(alternate_and_rewind, stream) == [(log, stream.state_at(4))] * 4


def stop_and_resume(stream):
    state, steps = stream.state_at(0), []
    for layout, size, count in [({"pp": 2, "dp": 2}, 2, 3), ({"pp": 4}, 4, 1), ({"dp": 4}, 1, 2)]:
        with PipelineLoader(stream, topology_of(**layout), micro_batch_size=size) as loader:
            loader.load_state_dict(state)
            steps += steps_of(loader, count)
            state = loader.state_dict()
    return steps


def test_a_run_resumes_twice_on_other_layouts(ranks, stream):
    assert ranks.run(stop_and_resume, stream) == [[0, 1, 2, 3, 4, 5]] * 4


def make_and_close_loaders(stream, count):
    def resources():
        dist.barrier()
        threads, descriptors = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
        return threads, descriptors, threading.active_count(), dist.get_pg_count()

    topology, closed = topology_of(pp=4), []
    stream.batch(0)
    gc.collect()
    gc.disable()  # nothing may wait for the collector
    before = resources()
    for number in range(count):
        loader = PipelineLoader(
            stream, topology, micro_batch_size=2, end_step=5, prefetch=number % 3
        )
        assert steps_of(loader, 1 + number % 7) == list(range(5))[: 1 + number % 7]
        if number % 2:
            loader.close()
            closed.append(loader)
        del loader
    gc.enable()
    return before, resources()


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="needs Linux's list of threads")
@pytest.mark.parametrize("seq_len", [8, 2**15])  # closing then cuts messages that are under way
def test_fifty_loaders_leak_no_thread_descriptor_or_group(ranks, tmp_path, seq_len):
    stream = stream_of(counting_source(tmp_path, "a", [2**18]), seq_len=seq_len)
    for before, after in ranks.run(make_and_close_loaders, stream, 50):
        assert after == before
