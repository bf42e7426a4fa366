"""Whatever one rank does, the others end in time, with an error that says what happened."""

import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pipeline_data import (
    ExchangeError,
    Phase,
    PipelineLoader,
    Source,
    TokenFileError,
    TokenStream,
    Topology,
    TransposedLoader,
)
from tests.corpora import counting_source, stream_of
from tests.loaders.expected import steps_of
from tests.ranks.world import Ranks, mesh_of, topology_of

PATIENT = 10_000  # seconds: a test with this timeout passes only if the error comes without it


def read_a_truncated_file(stream, bad_step, prefetch):
    stream.batch(bad_step)  # the file is open on every rank
    dist.barrier()
    if dist.get_rank() == 0:
        os.truncate(stream.files[1].path, os.path.getsize(stream.files[1].path) - 4)
    dist.barrier()
    options = {"micro_batch_size": 2, "prefetch": prefetch, "timeout": PATIENT}
    loader = PipelineLoader(stream, topology_of(pp=4), **options)
    with pytest.raises(TokenFileError) as error:
        steps_of(loader)
    assert loader.stats["steps"] == bad_step
    return str(error.value)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_file_truncated_under_its_owner_is_an_error_on_every_rank(ranks, tmp_path, prefetch):
    stream = stream_of(counting_source(tmp_path, "a", [4 * 39 + 1, 4 + 1]))
    step, row = divmod([f for s in range(5) for f in stream.locate(s).file].index(1), 8)
    assert step > 0
    start = (
        f"PP rank {row // 2} of DP rank 0 could not read step {step}. {stream.files[1].path} has"
    )
    for message in ranks.run(read_a_truncated_file, stream, step, prefetch):
        assert message.startswith(start)


def make_loader(streams, layout, options):
    """Rank 3 takes the second stream, and the options."""
    is_odd_one = dist.get_rank() == 3
    options = {"micro_batch_size": 2, "timeout": PATIENT} | (options if is_odd_one else {})
    with pytest.raises(ExchangeError) as error:
        PipelineLoader(
            streams[is_odd_one], topology_of(**layout), context_layout="zigzag", **options
        )
    return str(error.value)


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"seed": 7}, {}, ["seed is", "7 on", "0 on", "rank 3"]),
        ({"phases": [Phase(900, skip_steps=1)]}, {}, ["weights and phases"]),
        ({"eot_token_id": 1, "allow": "wrong_delimiter"}, {}, ["eot_token_id is"]),
        ({}, {"micro_batch_size": 4}, ["micro_batch_size is"]),
        ({}, {"end_step": 9}, ["end_step is"]),
    ],
)
@pytest.mark.parametrize("layout", [{"pp": 4}, {"pp": 2, "dp": 2}, {"dp": 4}, {"dp": 2, "cp": 2}])
def test_ranks_that_disagree_are_all_told_at_construction(
    ranks, stream, layout, changes, options, words
):
    other = TokenStream(replace(stream.recipe, **changes))
    for message in ranks.run(make_loader, (stream, other), layout, options):
        assert all(word in message for word in words), message


def test_ranks_of_a_pipeline_must_agree_on_ownership(ranks, stream):
    for message in ranks.run(make_loader, (stream, stream), {"pp": 4}, {"ownership": "min"}):
        assert "ownership is" in message


def test_a_node_that_sees_fewer_files_is_caught_before_step_0(ranks, tmp_path):
    source = counting_source(tmp_path, "web", [50, 50, 50])
    streams = stream_of(source), stream_of(Source("web", tmp_path / "web/000[01].npy"))
    for message in ranks.run(make_loader, streams, {"pp": 2, "dp": 2}, {}):
        assert "source 'web' is" in message
        assert "3 files with 150 tokens" in message and "2 files with 100 tokens" in message


def seed_by_rank(stream):
    own = TokenStream(replace(stream.recipe, seed=dist.get_rank() % 2))
    try:
        PipelineLoader(own, topology_of(dp=2, tp=2), micro_batch_size=2, timeout=PATIENT)
    except ExchangeError as error:
        return str(error)
    return ""


def test_tensor_parallel_ranks_with_their_own_seeds_are_caught(ranks, stream):
    messages = ranks.run(seed_by_rank, stream)
    assert any("seed is" in message and "TP rank" in message for message in messages[:2])
    assert any("seed is" in message and "TP rank" in message for message in messages[2:])


def load_on_the_first_tp_rank_only(stream):
    mesh = mesh_of(tp=2, pp=2)
    if mesh["tp"].get_local_rank() == 0:
        return steps_of(PipelineLoader(stream, Topology.from_mesh(mesh), micro_batch_size=2), 2)
    return None


def test_no_one_waits_for_tensor_parallel_ranks_that_have_no_loader(ranks, stream):
    assert ranks.run(load_on_the_first_tp_rank_only, stream) == [[0, 1], [0, 1], None, None]


def use_the_world_rank_as_dp_rank(stream):
    topology = topology_of(pp=4)
    with pytest.raises(ExchangeError, match="dp_rank is"):
        wrong = replace(topology, dp_rank=dist.get_rank(), dp_size=4)
        PipelineLoader(stream, wrong, micro_batch_size=2)


def test_a_pipeline_whose_ranks_have_different_dp_ranks_is_caught(ranks, stream):
    ranks.run(use_the_world_rank_as_dp_rank, stream)


def start_at_different_steps(stream, layout, ownership):
    options = {"micro_batch_size": 2, "ownership": ownership, "timeout": PATIENT}
    with PipelineLoader(stream, topology_of(**layout), **options) as loader:
        loader.load_state_dict(stream.state_at(7 if dist.get_rank() == 2 else 5))
        with pytest.raises(
            ExchangeError, match="next step is (5 .* 7|7 .* 5) on .* same checkpoint"
        ):
            next(iter(loader))
        loader.load_state_dict(stream.state_at(5))
        return steps_of(loader, 2)


@pytest.mark.parametrize("ownership", ["full", "replicated"])
@pytest.mark.parametrize("layout", [{"pp": 4}, {"pp": 2, "dp": 2}])
def test_ranks_at_different_steps_get_an_error_and_can_recover(ranks, stream, layout, ownership):
    assert ranks.run(start_at_different_steps, stream, layout, ownership) == [[5, 6]] * 4


def come_late(stream):
    loader = PipelineLoader(stream, topology_of(pp=4), micro_batch_size=2, timeout=2)
    if dist.get_rank() == 1:
        dist.barrier()
    with pytest.raises(ExchangeError, match="PP rank 1 did not come to start step 0 within 2 s"):
        next(iter(loader))
    if dist.get_rank() != 1:
        dist.barrier()
    loader.load_state_dict(stream.state_at(1))
    return steps_of(loader, 2)


@pytest.mark.slow
def test_a_rank_that_comes_late_is_named_on_all_and_all_can_try_again(ranks, stream):
    assert ranks.run(come_late, stream) == [[1, 2]] * 4


def look_at_a_batch_on_rank_0(stream, layout):
    options = {"micro_batch_size": 2, "ownership": "replicated", "timeout": 1}
    topology = topology_of(**layout)
    dist.barrier()
    with PipelineLoader(stream, topology, **options) as loader:
        first = next(iter(loader)).step
        if dist.get_rank() == 0:
            with pytest.raises(ExchangeError, match="did not come to start step 1 .* to look at"):
                next(iter(loader))
        dist.barrier()
    return first


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"pp": 4}, {"dp": 4}])
def test_a_rank_that_looks_at_a_batch_alone_does_not_train_a_step_ahead(ranks, stream, layout):
    assert ranks.run(look_at_a_batch_on_rank_0, stream, layout) == [0] * 4


def rewind_on_rank_2_alone(stream):
    with PipelineLoader(stream, topology_of(pp=4), micro_batch_size=2, timeout=PATIENT) as loader:
        next(iter(loader))
        if dist.get_rank() == 2:
            loader.load_state_dict(loader.state_dict())
        with pytest.raises(ExchangeError, match="the loop is (new .* going on|going on .* new)"):
            next(iter(loader))
        return steps_of(loader, 2)


def test_a_state_loaded_on_one_rank_alone_is_an_error_on_all(ranks, stream):
    assert ranks.run(rewind_on_rank_2_alone, stream) == [[1, 2]] * 4


def interrupt_a_meeting(stream):
    loader = PipelineLoader(stream, topology_of(pp=4), micro_batch_size=2, timeout=PATIENT)
    if dist.get_rank() == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            next(iter(loader))


def test_ctrl_c_reaches_a_rank_that_waits_for_the_others(ranks, stream):
    ranks.run(interrupt_a_meeting, stream)


def lose_rank_1(stream, how, prefetch, timeout):
    """Rank 1 leaves after step 2. Returns the last step that a rank got, and its error."""
    topology = topology_of(pp=dist.get_world_size())
    loader = PipelineLoader(
        stream, topology, micro_batch_size=2, prefetch=prefetch, timeout=timeout
    )
    loop = iter(loader)
    assert steps_of(loader, 3, loop) == [0, 1, 2]
    if isinstance(how, signal.Signals):
        dist.barrier()
    if topology.pp_rank == 1:
        if isinstance(how, signal.Signals):
            time.sleep(0.2)  # for the others to leave the barrier
            os.kill(os.getpid(), how)
        elif how == "close":
            loader.close()
        else:
            dist.barrier()
        return None
    with pytest.raises(ExchangeError) as error:
        steps_of(loader, loop=loop)
    assert 3 <= loader.stats["steps"] <= 3 + 2 * prefetch  # by then a round has two steps
    if how == "break":
        dist.barrier()
    return str(error.value)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_the_peers_of_a_rank_that_closes_its_loader_are_told(ranks, stream, prefetch):
    for message in filter(None, ranks.run(lose_rank_1, stream, "close", prefetch, PATIENT)):
        assert message.count("has died, or has closed") == 1
        assert "1" in message.partition(": PP rank ")[2]


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_break_on_one_rank_hangs_no_one(ranks, stream, prefetch):
    messages = list(filter(None, ranks.run(lose_rank_1, stream, "break", prefetch, 2)))
    assert len(messages) == 3
    assert all("PP rank 1 has not answered" in message for message in messages)


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(
    ("how", "timeout", "words"),
    [(signal.SIGKILL, PATIENT, " has died"), (signal.SIGSTOP, 3, "PP rank 1 has not answered")],
)
def test_a_rank_that_is_killed_or_stopped_ends_the_others(stream, how, timeout, words, prefetch):
    ranks = Ranks(3)
    try:
        arguments = stream, how, prefetch, timeout
        for message in ranks.run(lose_rank_1, *arguments, answering=[0, 2], timeout=40):
            assert words in message
            assert "1" in message.partition(": PP rank ")[2]
    finally:
        ranks.close()


def lose_rank_1_in_mid_message(how, timeout):
    def source():
        yield {"pixels": torch.zeros(2**28 * rank, dtype=torch.uint8)}

    def resident_bytes():
        return int(Path(f"/proc/{pids[0]}/statm").read_text().split()[1]) * os.sysconf(
            "SC_PAGESIZE"
        )

    def die_once_the_receiver_has_a_part(before):
        while resident_bytes() < before + 2**25:
            time.sleep(0.001)
        os.kill(os.getpid(), how)

    rank, pids = dist.get_rank(), [None, None]
    dist.all_gather_object(pids, os.getpid())
    loader = TransposedLoader(source(), topology_of(pp=2), micro_batch_num=2, timeout=timeout)
    if rank == 1:
        threading.Thread(target=die_once_the_receiver_has_a_part, args=[resident_bytes()]).start()
    with pytest.raises(ExchangeError) as error:
        next(iter(loader))
    return str(error.value), threading.active_count()


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux's resident size")
@pytest.mark.parametrize(
    ("how", "timeout", "words"),
    [
        (signal.SIGKILL, PATIENT, "PP rank 1 has died"),
        (signal.SIGSTOP, 5, "PP rank 1 has not answ"),
    ],
)
def test_a_rank_lost_in_the_middle_of_a_large_message_is_named(how, timeout, words):
    ranks = Ranks(2)
    try:
        ((message, threads),) = ranks.run(
            lose_rank_1_in_mid_message, how, timeout, answering=[0], timeout=40
        )
    finally:
        ranks.close()
    assert words in message and threads == 1


def evaluate_for_longer_than_the_timeout(stream):
    topology = topology_of(pp=4)
    with PipelineLoader(stream, topology, micro_batch_size=2, timeout=2) as loader:
        loop = iter(loader)
        steps = steps_of(loader, 1 + topology.pp_rank % 2, loop)  # so that some wait for a header
        time.sleep(3)
        return steps + steps_of(loader, 6 - len(steps), loop)


@pytest.mark.slow
def test_a_long_evaluation_does_not_time_the_prefetcher_out(ranks, stream):
    assert ranks.run(evaluate_for_longer_than_the_timeout, stream) == [[0, 1, 2, 3, 4, 5]] * 4


SCRIPT = """
import os, sys
import torch.distributed as dist
from pipeline_data import *

folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
stream = TokenStream(Recipe([Source("a", f"{folder}/a")], seq_len=2**16, global_batch_size=32))
topology = Topology(pp_rank=rank, pp_size=2, pp_group=dist.group.WORLD)
loaders = [PipelineLoader(stream, topology, micro_batch_size=1, timeout=10_000) for _ in "ab"]
next(iter(loaders[0]))  # this one is left with a full queue, and the other in mid-exchange
try:
    for batch in loaders[1]:
        if batch.step == 1:
            if child := os.fork():
                os.waitpid(child, 0)
            else:
                del batch, loaders  # a child that drops its copy must not cut the connections
                os._exit(0)
        if batch.step == 5 and rank == 1:
            break
except ExchangeError as error:
    print(batch.step >= 5, error)
"""


@pytest.mark.slow
def test_an_exit_without_close_neither_hangs_nor_aborts(tmp_path):
    counting_source(tmp_path, "a", [2**18])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    processes = [
        subprocess.Popen([*command, rank], env=environment, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert "True PP rank 0 cannot get step" in outputs[0]


BUSY_SCRIPT = """
import threading, time, torch
from pipeline_data import TransposedLoader

def encoding():
    yield {}
    end = time.monotonic() + 5
    while time.monotonic() < end:
        torch.ones(200, 200) @ torch.ones(200, 200)
    print("finished")
    yield {}

def waiting():
    yield {}
    threading.Event().wait()

sources = waiting(), encoding()
loaders = [TransposedLoader(s, None, micro_batch_num=1, timeout=10_000) for s in sources]
for loader in loaders:
    next(iter(loader))
"""


@pytest.mark.slow
def test_an_exit_awaits_an_iterable_that_computes_but_not_one_that_is_stuck():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", BUSY_SCRIPT]
    assert subprocess.check_output(command, env=environment, timeout=120) == b"finished\n"


def test_a_topology_needs_real_groups():
    with pytest.raises(TypeError, match="pp_group must be a process group"):
        Topology(pp_group=dist.GroupMember.NON_GROUP_MEMBER)
