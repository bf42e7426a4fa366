"""Builds that meet other builds, importers and signals."""

import os
import random
import signal
import time

import pytest

from .checkout import IMPORT, TIMEOUT, output

pytestmark = pytest.mark.slow

# Each import is in a new process, and prints the inode that it loaded or the error that it met.
KEEP_IMPORTING = f"""
import os, select, sys
is_last = False
while not is_last:
    is_last = bool(select.select([sys.stdin], [], [], 0.02)[0])
    if os.fork() == 0:
        try:
            {IMPORT}
            print(os.stat(kernels.__file__).st_ino, flush=True)
        except Exception as error:
            print("missing" if "is not built" in str(error) else repr(error), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0, "the import crashed"
"""

# A compiler that leaves half of its output lying for a while, as a slow file system does.
HALTING_COMPILER = """#!/bin/sh
cc "$@" || exit
for output; do :; done
cp "$output" "$output.whole"
truncate --size 5000 "$output"
touch "$0.halted"
sleep "$HALT_SECONDS"
mv "$output.whole" "$output"
"""


@pytest.fixture
def halting_compiler(tmp_path):
    path = tmp_path / "halting-cc"
    path.write_text(HALTING_COMPILER)
    path.chmod(0o755)
    return path


def finish(process, text=None):
    printed = process.communicate(text, timeout=TIMEOUT)[0]
    assert process.returncode == 0, printed
    return printed


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_8_builds_at_once_succeed_and_an_importer_sees_nothing_or_one_whole_file(
    tiny, start, halting_compiler
):
    importer = start("-c", KEEP_IMPORTING, cwd=tiny.root)
    assert importer.stdout.readline() == "missing\n"
    builds = [start(tiny.script, cwd="/", CC=halting_compiler, HALT_SECONDS=1) for _ in range(8)]
    for build in builds:
        finish(build)
    seen = finish(importer, "stop").splitlines()

    (extension,) = tiny.extensions()
    first_success = seen.index(str(extension.stat().st_ino))
    assert set(seen[:first_success]) == {"missing"}
    assert len(set(seen[first_success:])) == 1
    assert not tiny.private_folders()


def test_a_build_killed_at_a_random_moment_is_followed_by_a_good_one(tiny, start, tmp_path):
    began = time.monotonic()
    output(tiny.build("--out", tmp_path / "timed"))
    duration = time.monotonic() - began
    moments = random.Random(0)
    for quarter in range(4):
        variables = {"PIPELINE_DATA_BUILD_DIR": tmp_path / str(quarter)}
        build = start(tiny.script, cwd="/", **variables)
        time.sleep(duration * (quarter + moments.random()) / 4)
        os.killpg(build.pid, signal.SIGKILL)
        build.wait()
        output(tiny.build(**variables))
        output(tiny.evaluate("kernels", **variables))


def test_a_killed_build_leaves_only_a_private_folder_that_goes_after_a_day(
    tiny, start, halting_compiler
):
    build = start(tiny.script, cwd="/", CC=halting_compiler, HALT_SECONDS=TIMEOUT)
    wait_until(halting_compiler.with_suffix(".halted").exists)
    os.killpg(build.pid, signal.SIGKILL)
    assert not tiny.extensions()
    (private,) = tiny.private_folders()

    output(tiny.build(CC=halting_compiler, HALT_SECONDS=0))
    assert tiny.private_folders() == [private]
    os.utime(private, (0, time.time() - 25 * 3600))
    output(tiny.build())
    assert not tiny.private_folders()


def test_a_cancelled_build_leaves_nothing(tiny, start, halting_compiler):
    build = start(tiny.script, cwd="/", CC=halting_compiler, HALT_SECONDS=TIMEOUT)
    wait_until(halting_compiler.with_suffix(".halted").exists)
    os.killpg(build.pid, signal.SIGTERM)
    assert build.wait(TIMEOUT) != 0
    assert not list(tiny.root.glob("build/*"))


def test_a_rebuild_does_not_disturb_a_process_that_has_the_old_extension(clean, start):
    output(clean.build())
    (old,) = clean.extensions()
    before = old.stat()
    program = (
        "from pipeline_data import Permutation\n"
        "for _ in range(2):\n"
        "    print([Permutation(1000, 7)[i] for i in range(20)], flush=True)\n"
        "    input()"
    )
    job = start("-c", program, cwd=clean.root)
    order = job.stdout.readline()

    clean.edit_a_source()
    output(clean.build())
    assert output(clean.evaluate("kernels.EDITED")) == "True"
    assert finish(job, "\n\n") == order
    assert (old.stat().st_ino, old.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
