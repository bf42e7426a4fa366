import contextlib
import os
import signal
import subprocess
import sys

import pytest

from .checkout import TINY_SOURCE, Checkout, environment, output

# The space shows up any path that is not quoted.
NAME = "a checkout"


@pytest.fixture
def clean(tmp_path):
    return Checkout(tmp_path / NAME)


@pytest.fixture
def tiny(clean):
    clean.main_source.write_text(TINY_SOURCE)
    return clean


@pytest.fixture(scope="session")
def shared_tiny_build(tmp_path_factory):
    checkout = Checkout(tmp_path_factory.mktemp("tiny") / NAME)
    checkout.main_source.write_text(TINY_SOURCE)
    output(checkout.build())
    return checkout


@pytest.fixture
def built(shared_tiny_build, tmp_path):
    return shared_tiny_build.copy_with_builds(tmp_path / NAME)


@pytest.fixture
def start():
    """Starts Python in a process group of its own, which ends with the test."""
    processes = []

    def start(*arguments, cwd, **variables):
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=cwd,
            env=environment(**variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        with process, contextlib.suppress(ProcessLookupError):
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
