"""Where a build of the extension lies: what tools/build.py and the import must agree on.

Each build has a folder of its own, named for everything that went into it:

    build/cpython-311-x86_64-glibc2.36-<sources>-<processor>-<settings>/_kernels.so
"""

import hashlib
import os
import platform
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MAIN_SOURCE = ROOT / "csrc" / "_kernels.pyx"
FILE_NAME = "_kernels.so"
FOLDER_VARIABLE = "PIPELINE_DATA_BUILD_DIR"

# -fwrapv: wrong tables may overflow an index, which is then refused rather than undefined.
DEFAULT_FLAGS = ("-O3", "-DNDEBUG", "-fwrapv", "-pthread", "-fPIC", "-shared")
FLAG_VARIABLES = ("CPPFLAGS", "CFLAGS", "LDFLAGS")
ANY_PROCESSOR = "any"


def read_sources() -> dict[str, bytes]:
    return {
        path.name: path.read_bytes()
        for path in sorted(MAIN_SOURCE.parent.iterdir())
        # Editors and archivers leave hidden files with the same suffixes.
        if path.suffix in (".pyx", ".pxi", ".pxd", ".h") and not path.name.startswith(".")
    }


def source_digest(sources: dict[str, bytes]) -> str:
    return _digest({name: hashlib.sha256(text).hexdigest() for name, text in sources.items()})


def cython_directives() -> dict[str, object]:
    return {
        "language_level": 3,
        "boundscheck": os.environ.get("PIPELINE_DATA_BOUNDSCHECK") == "1",
        "wraparound": False,
        "cdivision": True,
        "initializedcheck": False,
        "autotestdict": False,
    }


def build_folder(out: str | None = None) -> Path:
    chosen = out or os.environ.get(FOLDER_VARIABLE)
    return Path(chosen).expanduser().resolve() if chosen else ROOT / "build"


def node_kind() -> str:
    """The C library counts, because a build may not load where that is older."""
    python = f"{sys.implementation.cache_tag}{sys.abiflags}"
    return f"{python}-{platform.machine()}-{''.join(platform.libc_ver()) or sys.platform}"


def exact_build(folder: Path, digest: str) -> Path:
    """The extension for these sources, this node and this environment's compiler settings."""
    settings = [os.environ.get(name, "").split() for name in ("CC", *FLAG_VARIABLES)]
    is_native = any("native" in word for words in settings for word in words if word[:2] == "-m")
    prefix = _prefix(digest, _processor() if is_native else ANY_PROCESSOR)
    return folder / (prefix + _digest([DEFAULT_FLAGS, cython_directives(), settings])) / FILE_NAME


def find_build(folder: Path, digest: str) -> Path | None:
    """The exact build, or else the newest that fits: a job need not repeat its build's CFLAGS."""
    exact = exact_build(folder, digest)
    if exact.exists():
        return exact
    others = [
        path
        for processor in (ANY_PROCESSOR, _processor())
        for path in folder.glob(f"{_prefix(digest, processor)}*/{FILE_NAME}")
    ]
    return max(others, key=os.path.getmtime, default=None)


def _prefix(digest: str, processor: str) -> str:
    return f"{node_kind()}-{digest}-{processor}-"


def _processor() -> str:
    """Tells apart the nodes on which -march=native means different things."""
    try:
        with open("/proc/cpuinfo") as lines:
            return _digest(next(line for line in lines if line.startswith(("flags", "Features"))))
    except (OSError, StopIteration):
        return _digest(platform.node())


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
