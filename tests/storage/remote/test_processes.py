"""Forks, the end of a process, and what is imported."""

import re
import subprocess
import sys
import textwrap
from functools import partial

import pytest

from pipeline_data import PipelineDataError, Source
from tests import corpora
from tests.storage.remote.support import DATA

pytestmark = pytest.mark.slow


def run(program):
    # Python 3.12 and newer warn of every fork in a process that has threads.
    command = [sys.executable, "-W", "ignore:This process", "-c", textwrap.dedent(program)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_a_fork_reads_until_its_parent_has_and_then_says_to_spawn(folder):
    folder.put("a")
    lines = run("""
        import os

        def read():
            from pipeline_data.storage.remote import remote_store
            with remote_store("s3://bucket").open("s3://bucket/a") as file:
                print(file.size_bytes, flush=True)

        def read_in_a_fork():
            if os.fork():
                return os.wait()
            try:
                read()
            except Exception as error:
                print(error, flush=True)
            os._exit(0)

        read_in_a_fork(), read(), read_in_a_fork()
    """)
    assert lines[:2] == [str(len(DATA))] * 2
    assert 'multiprocessing_context="spawn"' in lines[2]


def test_a_process_ends_cleanly_with_requests_stalled_and_in_flight(folder):
    folder.put("a")
    folder.proxy.configure(
        lambda request: "stall" if request.headers["range"] == "bytes=7-7" else None,
        slow_seconds=1000,
    )
    run("""
        from pipeline_data.storage.remote import remote_store
        store = remote_store("s3://bucket", {"stall_seconds": 1000})
        with store.open("s3://bucket/a") as file:
            futures = [store.request("s3://bucket/a", file.version, at, 1) for at in range(9000)]
        futures[100].result()
    """)


def test_a_missing_extra_is_named():
    (line,) = run("""
        import sys
        sys.modules["obstore"] = None
        try:
            import pipeline_data.storage.remote
        except ImportError as error:
            print(error)
    """)
    assert "extra named remote. Run: pip install 'obstore" in line


def test_a_local_stream_imports_nothing_for_object_storage(tmp_path):
    path = corpora.write_npy(tmp_path / "a.npy", range(100))
    (line,) = run(f"""
        import sys
        from pipeline_data import Recipe, Source, TokenStream
        TokenStream(Recipe([Source("a", "{path}")], seq_len=4, global_batch_size=4)).batch(0)
        print(*sys.modules)
    """)
    assert "pipeline_data.tokens.stream" in line
    assert not re.search("obstore|botocore|storage.remote|request_pool", line)


class FirstTokens:
    def __init__(self, stream):
        self.stream = stream

    def __len__(self):
        return 2

    def __getitem__(self, step):
        return corpora.first_tokens(self.stream, [step])


def test_a_spawned_worker_reads_and_a_forked_one_says_to_spawn(folder):
    from torch.utils.data import DataLoader

    corpora.counting_source(folder.path, "web", [9000])
    steps = FirstTokens(corpora.stream_of(Source("web", f"{folder.url}/web")))
    loader = partial(DataLoader, steps, batch_size=None, num_workers=1, timeout=100)
    assert list(loader(multiprocessing_context="spawn")) == [steps[0], steps[1]]
    with pytest.raises(PipelineDataError, match='multiprocessing_context="spawn"'):
        list(loader(multiprocessing_context="fork"))
