"""Forks, the end of a process, and what is imported."""

import subprocess
import sys
import textwrap

import pytest

from tests.remote.support import DATA

pytestmark = pytest.mark.slow


def run(program):
    command = [sys.executable, "-c", textwrap.dedent(program)]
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
    assert "extra named remote. Run: pip install obstore botocore" in line
