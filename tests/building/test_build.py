"""One build at a time."""

import os
import shlex
import subprocess

import pytest

from .checkout import TIMEOUT, environment, last_error, output, python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("arguments", [[], ["--check"]])
def test_a_current_build_needs_no_cython_or_compiler_and_writes_nothing(built, arguments):
    os.utime(built.root / "build", (0, 0))
    result = python("-S", built.script, *arguments, cwd="/", PATH="/nowhere")
    assert output(result) == result.stderr == ""
    assert (built.root / "build").stat().st_mtime == 0


def test_cflags_win_over_the_defaults_and_a_job_need_not_repeat_them(built):
    assert output(built.evaluate("kernels.OPTIMIZED", CFLAGS="")) == "0"
    assert built.build("--check", CFLAGS="").returncode == 1
    output(built.build(CFLAGS=""))
    assert output(built.evaluate("kernels.OPTIMIZED", CFLAGS="")) == "1"
    assert output(built.evaluate("kernels.OPTIMIZED", CFLAGS="-O0")) == "0"


def test_cc_names_the_compiler_with_its_arguments(tiny, tmp_path):
    wrapper = tmp_path / "wrapper"
    wrapper.write_text('#!/bin/sh\ntouch "$0.ran"\nexec "$@"\n')
    wrapper.chmod(0o755)
    output(tiny.build(CC="./wrapper cc"))
    assert (tmp_path / "wrapper.ran").exists()


def test_a_build_of_other_sources_is_refused_and_the_command_given_cures_it(built, tmp_path):
    built.edit_a_source()
    assert built.build("--check").returncode == 1
    error = last_error(built.evaluate("kernels"))
    assert error.startswith("ImportError: The extension of pipeline_data is not built from these")
    command = error.partition("Run: ")[2]
    subprocess.run(command, shell=True, cwd="/", env=environment(), check=True, timeout=TIMEOUT)
    assert output(built.evaluate("kernels.EDITED")) == "True"


def test_an_old_extension_under_the_new_name_is_refused(built):
    (old,) = built.extensions()
    built.edit_a_source()
    output(built.build())
    (new,) = set(built.extensions()) - {old}
    old.replace(new)
    assert "was built from other sources. Run: " in last_error(built.evaluate("kernels"))
    assert built.build("--check").returncode == 1


def test_out_and_the_variable_leave_the_checkout_untouched(tiny, tmp_path):
    elsewhere = tmp_path / "some where"
    before = set(tiny.root.rglob("*"))
    variables = {"PIPELINE_DATA_BUILD_DIR": elsewhere, "PYTHONDONTWRITEBYTECODE": 1}
    error = last_error(tiny.evaluate("kernels", **variables))
    assert shlex.split(error.partition("Run: ")[2])[2:] == ["--out", str(elsewhere)]

    result = tiny.build("--out", "some where", PYTHONDONTWRITEBYTECODE=1)
    assert f"export PIPELINE_DATA_BUILD_DIR='{elsewhere}'" in result.stderr
    output(tiny.build("--check", **variables))
    assert output(tiny.evaluate("kernels.__file__", **variables)).startswith(str(elsewhere))
    assert set(tiny.root.rglob("*")) == before


@pytest.mark.parametrize("num_bytes_left", [None, 0, 5000])
def test_a_damaged_build_is_noticed_and_mended(built, num_bytes_left):
    (extension,) = built.extensions()
    if num_bytes_left is None:
        extension.unlink()
    else:
        os.truncate(extension, num_bytes_left)
    if not num_bytes_left:
        assert "Run: " in last_error(built.evaluate("kernels"))
    assert built.build("--check").returncode == 1
    output(built.build())
    output(built.evaluate("kernels"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--no-such-flag", "The C compiler failed"), ("-O0 -c", "The new extension does not load")],
)
def test_a_bad_build_is_not_published(tiny, flags, cause):
    assert cause in last_error(tiny.build(CFLAGS=flags))
    assert not list(tiny.root.glob("build/*"))


def test_other_users_can_read_a_build_as_the_umask_allows(shared_tiny_build):
    (extension,) = shared_tiny_build.extensions()
    usual_mode = (shared_tiny_build.root / "build").stat().st_mode & 0o777
    assert extension.parent.stat().st_mode & 0o777 == usual_mode
    assert extension.stat().st_mode & 0o777 == usual_mode
