"""A new store is one class: nothing above it asks the operating system about a file."""

import contextlib
import types

import numpy as np
import pytest

from pipeline_data import PipelineLoader, Source, TokenFileError
from pipeline_data.storage.paths import STORES
from pipeline_data.storage.store import Kind
from tests import corpora
from tests.parallel.expected import steps_of


class MemoryStore:
    def __init__(self, files):
        self.files = files

    def kind(self, path):
        return Kind.FILE if path in self.files else Kind.FOLDER if self.list(path) else None

    def list(self, folder):
        below = [path[len(folder) + 1 :] for path in self.files if path.startswith(folder + "/")]
        return {p.partition("/")[0]: Kind.FOLDER if "/" in p else Kind.FILE for p in below}

    def open(self, path):
        data = self.files[path]
        file = types.SimpleNamespace(size_bytes=len(data), read=lambda at, n: data[at : at + n])
        return contextlib.nullcontext(file)

    def identity(self, path):
        return path


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A file of each format, on the disk and in the store."""
    corpora.write_megatron(tmp_path / "megatron/a", corpora.documents(90, 0))
    corpora.write_npy(tmp_path / "npy/deep/a.npy", corpora.documents(90, 1), ">i8")
    corpora.write_datatrove(tmp_path / "datatrove/a.ds", corpora.documents(90, 2))
    corpora.write_raw(tmp_path / "a.raw", corpora.documents(90, 3))
    corpora.write_llmc(tmp_path / "a.llmc", corpora.documents(90, 4))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    store = MemoryStore({f"memory://x/{p.relative_to(tmp_path)}": p.read_bytes() for p in files})
    monkeypatch.setitem(STORES, "memory", store)
    return store


def stream_under(*roots):
    patterns = ["megatron/a", "n*/**/*.npy", "datatrove", "a.raw", "a.llmc"]
    sources = [
        Source(name, f"{roots[n % len(roots)]}/{name}", dtype="uint32" if "raw" in name else None)
        for n, name in enumerate(patterns)
    ]
    return corpora.stream_of(*sources, eot_token_id=0)


def test_another_store_gives_the_batches_and_the_state_of_the_disk(store, tmp_path):
    local = stream_under(tmp_path)
    for stream in (stream_under("memory://x"), stream_under("memory://x", tmp_path)):
        for step in range(14):
            assert np.array_equal(stream.batch(step).targets, local.batch(step).targets)
        assert stream.state_at(14) == local.state_at(14)
        assert steps_of(PipelineLoader(stream, micro_batch_size=2), 2) == [0, 1]


def test_a_file_that_changes_in_another_store_is_an_error(store):
    stream = stream_under("memory://x")
    store.files["memory://x/a.raw"] = store.files["memory://x/a.raw"][::-1]
    with pytest.raises(TokenFileError, match="memory://x/a.raw has been replaced"):
        stream.batch(0)
