"""Storage that fails for a moment, and files that are written to under a run."""

import contextlib
import errno
import logging
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from pipeline_data import PipelineLoader, Source, TokenFile, TokenFileError, TokenStream
from tests.cli.support import ENVIRONMENT
from tests.corpora import documents, stream_of, write_megatron, write_npy, write_raw
from tests.specification import rows_of
from tools.soak import faults

TOKENS = documents(5000, 0)


@pytest.fixture
def source(tmp_path):
    """Packed and masked, so that three kinds of file are read."""
    path = write_megatron(tmp_path / "corpus/part/a", TOKENS)
    write_raw(f"{path}.loss", TOKENS % 2, "uint8")
    return Source("a", tmp_path / "corpus", packing="best_fit")


def descriptors_of(path):
    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            found += [int(name)] * (os.readlink(f"/proc/self/fd/{name}") == str(path))
    return found


@pytest.mark.parametrize("name", ["a.bin", "a.idx", "a.bin.loss"])
@pytest.mark.parametrize("stand_in", ["/proc/self/mem", os.devnull], ids=["EIO", "end of file"])
def test_a_stale_descriptor_is_dropped(source, tmp_path, caplog, name, stand_in):
    """The open descriptor is swapped for one on which every read fails."""
    stream, path = stream_of(source), tmp_path / "corpus/part" / name
    expected = stream.batch(0).targets
    with open(stand_in, "rb") as broken:
        os.dup2(broken.fileno(), *descriptors_of(path))
    with PipelineLoader(stream, micro_batch_size=8, end_step=1) as loader:
        assert np.array_equal(next(iter(loader)).targets, expected)
    assert loader.stats["retries"] == len(caplog.records) == 1
    assert f"{path}: " in caplog.text and "Trying again" in caplog.text


READING_UNDER_FAULTS = """
import errno, sys
from pipeline_data import Source
from tests.corpora import stream_of
from tests.specification import rows_of
from tools.soak import faults

def read():
    source = Source("a", sys.argv[1], packing="whole", overlong="split")
    stream = stream_of(source, seq_len=50)
    return rows_of(stream, 0), stream.state_at(1)

expected = read()
for code in (errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT, 0):
    faults.ReadErrors(every=5, times=10**6, code=code).arm()
    assert read() == expected
    assert faults.take_read_error_count() > 30
"""


@pytest.mark.slow
def test_every_fifth_read_may_fail_while_files_are_opened_and_read(source, tmp_path):
    environment = ENVIRONMENT | {"LD_PRELOAD": str(faults.build(tmp_path))}
    command = [sys.executable, "-c", READING_UNDER_FAULTS, *source.paths]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize("call", ["scandir", "lstat", "open", "fstat"])
def test_a_call_that_fails_once_while_files_are_found_is_made_again(source, monkeypatch, call):
    expected, real, failed = rows_of(stream_of(source), 0), getattr(os, call), set()

    def stumbling(target, *arguments, **options):
        if target not in failed and (call == "fstat" or source.paths[0] in str(target)):
            failed.add(target)
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(target, *arguments, **options)

    monkeypatch.setattr(os, call, stumbling)
    stream = stream_of(source)
    monkeypatch.undo()
    assert rows_of(stream, 0) == expected
    assert 0 < PipelineLoader(stream, micro_batch_size=1).stats["retries"] <= len(failed)


def test_a_folder_may_be_away_for_a_while(source, tmp_path):
    expected, stream = rows_of(stream_of(source), 0), stream_of(source)
    os.rename(tmp_path / "corpus", tmp_path / "away")
    threading.Timer(0.1, os.rename, (tmp_path / "away", tmp_path / "corpus")).start()
    assert rows_of(stream, 0) == expected


def test_retrying_ends_after_the_set_time_and_a_later_attempt_works(source, tmp_path):
    stream = TokenStream(stream_of(source).recipe, retry_seconds=0.05)
    os.rename(tmp_path / "corpus", tmp_path / "away")
    with pytest.raises(TokenFileError, match=r"does not exist.*again for 0\.05 s; retry_seconds"):
        stream.batch(0)
    os.rename(tmp_path / "away", tmp_path / "corpus")
    assert rows_of(stream, 0) == rows_of(stream_of(source), 0)


def test_a_path_that_was_never_there_is_an_error_at_once(tmp_path, caplog):
    with pytest.raises(TokenFileError, match="does not exist"):
        stream_of(Source("a", tmp_path / "misspelt.bin"))
    assert not caplog.records


def overwrite(path, tokens):
    """In place, as `cp` does. The time is set, because a file system's clock is coarse."""
    shutil.copyfile(write_npy(path.with_name("new"), tokens), path)
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))


@pytest.mark.parametrize("uses_out", [False, True])
def test_a_file_that_is_overwritten_while_it_is_open_is_an_error(tmp_path, uses_out):
    stream = stream_of(Source("a", path := write_npy(tmp_path / "a", TOKENS)))
    first = stream.batch(0)
    overwrite(path, TOKENS + 1)
    for _ in range(2):
        with pytest.raises(TokenFileError, match=f"{path} has been replaced"):
            stream.batch(1, out=first if uses_out else None)


def test_opening_asks_little_and_goes_side_by_side_on_slow_storage(tmp_path, monkeypatch):
    for number in range(200):
        write_megatron(tmp_path / f"{number}", number + TOKENS[:9])
    calls = []

    def slow(real):
        def call(*arguments, **options):
            calls.append(threading.get_ident())
            time.sleep(0.002)
            return real(*arguments, **options)

        return call

    for name in ("open", "stat", "lstat", "scandir"):
        monkeypatch.setattr(os, name, slow(getattr(os, name)))
    assert len(stream_of(Source("a", tmp_path)).files) == 200
    assert len(calls) < 2 * 200 + 20 and len(set(calls)) > 4


def test_validation_opens_only_the_files_that_it_needs(tmp_path):
    for name in ("a/0", "b/0", "c/0"):
        Path(write_npy(tmp_path / name, TOKENS)).write_text("This file cannot be opened as tokens.")
    held_out, last = write_npy(tmp_path / "v", TOKENS), write_npy(tmp_path / "a/1", TOKENS + 1)
    sources = [
        Source("a", tmp_path / "a", validation_tokens=100),
        Source("b", tmp_path / "b", validation_paths=held_out),
        Source("c", tmp_path / "c"),
    ]
    assert [file.path for file in stream_of(*sources, split="validation").files] == [last, held_out]


def test_the_log_says_what_was_opened(source, caplog):
    with caplog.at_level(logging.INFO, "pipeline_data"):
        stream_of(source)
    assert "Opened 1 files of the train split" in caplog.text
    assert "'a' has 5000 tokens in 1 files" in caplog.text


def test_a_token_file_reads_through_a_stumble_too(tmp_path):
    file = TokenFile(write_npy(tmp_path / "a", TOKENS))
    os.rename(tmp_path / "a", tmp_path / "b")
    threading.Timer(0.05, os.rename, (tmp_path / "b", tmp_path / "a")).start()
    assert file.read(7, 9).tolist() == TOKENS[7:16].tolist()
