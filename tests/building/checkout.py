"""A copy of the repository, used as a user would: through processes of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
PARTS = "csrc pipeline_data tools setup.py pyproject.toml MANIFEST.in README.md BUILD.md"
TIMEOUT = 240

# Compiles in a fraction of the time, for the tests in which it does not matter what is compiled.
TINY_SOURCE = """
cdef extern from *:
    '''
    #ifdef __OPTIMIZE__
    #define IS_OPTIMIZED 1
    #else
    #define IS_OPTIMIZED 0
    #endif
    '''
    const char* PIPELINE_DATA_SOURCE_DIGEST
    const int IS_OPTIMIZED

SOURCE_DIGEST = PIPELINE_DATA_SOURCE_DIGEST.decode()
OPTIMIZED = IS_OPTIMIZED
"""
IMPORT = "from pipeline_data._native import kernels"


def environment(**variables):
    """This repository is off the path, and no setting of the developer's reaches the build."""
    dropped = ("PYTHONPATH", "PIPELINE_DATA_", "CPPFLAGS", "LDFLAGS")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return {**kept, "CFLAGS": "-O0", **{name: str(value) for name, value in variables.items()}}


def python(*arguments, cwd, **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )


def output(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def last_error(result):
    assert result.returncode == 1, result.stdout + result.stderr
    return result.stderr.splitlines()[-1]


def only_error(result):
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return last_error(result)


class Checkout:
    def __init__(self, root, *, origin=ROOT):
        self.root = root
        self.script = root / "tools" / "build.py"
        self.main_source = root / "csrc" / "_kernels.pyx"
        root.mkdir(parents=True)
        for part in PARTS.split():
            if (origin / part).is_dir():
                junk = shutil.ignore_patterns("__pycache__", "*.so")
                shutil.copytree(origin / part, root / part, ignore=junk)
            else:
                shutil.copy(origin / part, root / part)

    def copy_with_builds(self, root):
        copy = Checkout(root, origin=self.root)
        shutil.copytree(self.root / "build", root / "build")
        return copy

    def build(self, *arguments, **variables):
        return python(self.script, *arguments, cwd=self.root.parent, **variables)

    def evaluate(self, expression, **variables):
        return python("-c", f"{IMPORT}; print({expression})", cwd=self.root, **variables)

    def extensions(self):
        return sorted(self.root.glob("build/[!.]*/*.so"))

    def private_folders(self):
        return sorted(self.root.glob("build/.*"))

    def edit_a_source(self):
        self.main_source.write_text(self.main_source.read_text() + "\nEDITED = True\n")
