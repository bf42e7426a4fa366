"""What goes wrong before anything is compiled."""

import shlex
import shutil
import sys

import pytest

from .checkout import last_error, only_error, python


def test_an_import_without_a_build_compiles_nothing_and_gives_the_command(clean):
    error = last_error(clean.evaluate("kernels"))
    assert error.startswith("ImportError: ")
    assert shlex.split(error.partition("Run: ")[2]) == [sys.executable, str(clean.script)]
    assert not (clean.root / "build").exists()


def test_check_fails_without_a_build_and_writes_nothing(clean):
    assert "is not current: it is missing" in only_error(clean.build("--check"))
    assert not (clean.root / "build").exists()


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"CC": "", "PATH": "/nowhere"}, "No C compiler is on PATH"),
        ({"CC": "no-such-cc -m64"}, "CC names no-such-cc"),
        ({"CFLAGS": "-DA='b"}, "CFLAGS is malformed"),
        ({"PIPELINE_DATA_BUILD_DIR": "/dev/null/builds"}, "Cannot build in /dev/null/builds"),
    ],
)
def test_a_wrong_setting_is_one_line_and_leaves_nothing(clean, variables, cause):
    assert cause in only_error(clean.build(**variables))
    assert not list(clean.root.glob("build/*"))


def test_missing_cython_is_one_line(clean):
    without_packages = python("-S", clean.script, cwd=clean.root)
    assert "Cython is not installed. Run: " in only_error(without_packages)


def test_cython_before_3_is_one_line(clean, tmp_path):
    (tmp_path / "Cython-0.29.36.dist-info").mkdir()
    (tmp_path / "Cython-0.29.36.dist-info" / "METADATA").write_text("Version: 0.29.36\n")
    assert "Cython 0.29.36 is too old" in only_error(clean.build(PYTHONPATH=tmp_path))


def test_missing_python_headers_are_one_line(clean):
    program = (
        "import runpy, sysconfig\n"
        "sysconfig.get_path = lambda name: '/nowhere'\n"
        "runpy.run_path('tools/build.py', run_name='__main__')"
    )
    assert "Python.h is not in /nowhere" in only_error(python("-c", program, cwd=clean.root))


def test_a_copy_without_csrc_is_told_to_take_the_whole_repository(clean):
    shutil.rmtree(clean.root / "csrc")
    assert "Copy the whole repository" in only_error(clean.build())
    assert "Copy the whole repository" in last_error(clean.evaluate("kernels"))
