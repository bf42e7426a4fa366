"""The tokens are those that the run began with."""

import multiprocessing
import os
import pickle
import shutil
import threading
import time

import numpy as np
import pytest

from pipeline_data import ReadOnceDataset, Source, StateError, TokenFileError, TokenWriter
from pipeline_data.storage import atomic
from tests.corpora import stream_of, write_megatron, write_npy, write_raw

TOKENS = np.arange(1, 1002)


def whole(path, allow=(), **options):
    return stream_of(Source("a", path, **options), seq_len=1000, global_batch_size=1, allow=allow)


def edit(path, *, in_place=True):
    """One byte in the middle. It waits, because a file system's clock is coarse."""
    time.sleep(0.02)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    written = path if in_place else path.with_name(".new")
    written.write_bytes(data)
    written.replace(path)


@pytest.mark.parametrize("name", ["a.bin", "a.bin.loss", "a.idx"])
@pytest.mark.parametrize(("was_read", "in_place"), [(False, False), (False, True), (True, True)])
def test_a_file_that_is_edited_after_the_stream_was_made(tmp_path, name, was_read, in_place):
    path = write_megatron(tmp_path / "a", TOKENS[:1000], lengths=[2] * 500)
    write_raw(tmp_path / "a.bin.loss", np.ones(1000), "uint8")
    stream = stream_of(Source("a", path, boundaries="index"), seq_len=999, global_batch_size=1)
    if was_read:
        stream.batch(0)
    edit(tmp_path / name, in_place=in_place)
    for _ in range(2):
        with pytest.raises(TokenFileError, match=f"{name} has been written to.*touched_files"):
            stream.batch(0)


def test_read_once_notices_it_too(tmp_path):
    dataset = ReadOnceDataset([path := write_npy(tmp_path / "a", TOKENS)], 8, [1], 0, 1, 0)
    edit(path)
    with pytest.raises(TokenFileError, match="has been written to"):
        dataset.get_numpy(0, 0, 8, 0, 1)


@pytest.mark.filterwarnings("error")
def test_a_site_may_touch_its_files_but_not_change_their_ends(tmp_path):
    stream = whole(path := write_npy(tmp_path / "a", TOKENS), "touched_files")
    for seconds in (1, 2):
        os.utime(path, (seconds, seconds))
        assert stream.batch(0).targets[0].tolist() == TOKENS[1:].tolist()
    write_npy(path, [*TOKENS[:-1], 7])
    with pytest.raises(TokenFileError, match="no longer ends as it did"):
        stream.batch(0)


def test_a_stream_is_sent_to_a_node_with_a_copy_of_its_own(tmp_path):
    sent = pickle.dumps(whole(path := write_npy(tmp_path / "a", TOKENS)))
    time.sleep(0.02)
    shutil.copy(path.rename(tmp_path / "on the first node"), path)
    stream = pickle.loads(sent)
    assert stream.batch(0).targets[0].tolist() == TOKENS[1:].tolist()
    edit(path, in_place=False)
    os.utime(path, (1, 1))  # as `rsync -a` leaves it
    with pytest.raises(TokenFileError, match="has been written to"):
        stream.files[0].read(0, 1)


def read_first_step(stream):
    with pytest.raises(TokenFileError, match="has been written to"):
        stream.batch(0)


@pytest.mark.slow
def test_a_spawned_worker_takes_no_replacement_for_a_copy(tmp_path):
    stream = whole(path := write_npy(tmp_path / "a", TOKENS))
    edit(path, in_place=False)
    worker = multiprocessing.get_context("spawn").Process(target=read_first_step, args=[stream])
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0


def test_a_worker_that_starts_after_an_edit_notices_it(tmp_path):
    stream = whole(path := write_npy(tmp_path / "a", TOKENS))
    edit(path)
    with pytest.raises(TokenFileError, match="has been written to"):
        pickle.loads(pickle.dumps(stream)).batch(0)


def test_a_state_knows_the_end_of_a_file(tmp_path):
    state = whole(path := write_npy(tmp_path / "a", TOKENS)).state_at(1)
    write_npy(path, TOKENS * (TOKENS <= 64))
    with pytest.raises(StateError, match=f"has other tokens .new or changed: {path}"):
        whole(path).resume_step(state)
    assert whole(write_npy(path, TOKENS, "uint16")).resume_step(state) == 1


def test_of_two_writers_on_one_prefix_one_wins_whole(tmp_path, monkeypatch):
    outcomes, publish = {}, atomic.publish
    monkeypatch.setattr(atomic, "publish", lambda *given: time.sleep(0.05) or publish(*given))

    def write(number):
        try:
            with TokenWriter(tmp_path / "a", vocab_size=9) as writer:
                writer.add([number] * 2, loss_mask=[number] * 2)
            outcomes["written"] = number
        except TokenFileError as error:
            outcomes["refused"] = str(error)

    threads = [threading.Thread(target=write, args=[number]) for number in (0, 1)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert "exists with other content" in outcomes["refused"]
    contents = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert contents.keys() == {"a.bin", "a.idx", "a.bin.loss"}
    assert contents["a.bin"] == contents["a.bin.loss"] == bytes([outcomes["written"]] * 2)


def test_the_lock_of_a_killed_writer_is_named(tmp_path, monkeypatch):
    def write():
        with TokenWriter(tmp_path / "a", vocab_size=9) as writer:
            writer.add([1])

    monkeypatch.setattr(atomic, "LOCK_SECONDS", 0)
    (lock := tmp_path / ".a.lock").mkdir()
    with pytest.raises(TokenFileError, match=f"remove the folder {lock}"):
        write()
    lock.rmdir()
    write()
    assert (tmp_path / "a.bin").read_bytes() == b"\1"
