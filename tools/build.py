"""Builds the extension of pipeline_data, unless the build is current.

Any number of processes, on any number of nodes, may run this at once. BUILD.md has the details.
"""

import sys

# A cluster's own python3 is often old, so this file keeps to the syntax of 3.6 to get this far.
if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("build.py: pipeline_data needs Python 3.11 or newer, not " + sys.version.split()[0])

import argparse
import contextlib
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from pipeline_data import _builds

PRIVATE_PREFIX = ".pipeline_data-building-"
ABANDONED_AFTER_SECONDS = 24 * 3600
LOAD = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("_kernels", sys.argv[1])
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
sys.exit(module.SOURCE_DIGEST != sys.argv[2] and "it was built from other sources")
"""


class BuildError(Exception):
    """One line that names the cause and the cure."""


def words_of(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BuildError(f"{variable} is malformed ({error}). Mend its quotes.") from None


def find_compiler() -> list[str]:
    chosen = words_of("CC")
    if chosen:
        if not shutil.which(chosen[0]):
            raise BuildError(f"CC names {chosen[0]}, which is not found. Install it, or unset CC.")
        return chosen
    for name in ("cc", "gcc", "clang"):
        if shutil.which(name):
            return [name]
    raise BuildError("No C compiler is on PATH. Install gcc or clang, or name one in CC.")


def find_headers() -> list[str]:
    folders = [sysconfig.get_path(name) for name in ("include", "platinclude")]
    if not Path(folders[0], "Python.h").exists():
        version = sysconfig.get_python_version()
        raise BuildError(
            f"Python.h is not in {folders[0]}. Install the headers of this Python: "
            f"python{version}-dev (Debian, Ubuntu) or python{version}-devel (RHEL, Fedora)."
        )
    return [f"-I{folder}" for folder in folders]


def find_cython() -> list[str]:
    from importlib import metadata  # Slow to import, and a current build has no use for it.

    cure = "Run: " + shlex.join([sys.executable, "-m", "pip", "install", "Cython>=3.0"])
    if importlib.util.find_spec("Cython") is None:
        raise BuildError(f"Cython is not installed. {cure}")
    with contextlib.suppress(metadata.PackageNotFoundError):
        version = metadata.version("Cython")
        if version.startswith("0."):
            raise BuildError(f"Cython {version} is too old. {cure}")
    return [sys.executable, "-P", "-m", "cython"]


def run(tool: str, command: list[str]) -> None:
    status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode
    if status:
        raise BuildError(f"{tool} failed with status {status}. It ran as: {shlex.join(command)}")


def compile_extension(sources: dict[str, bytes], scratch: Path, output: Path) -> None:
    """Also serves setup.py. It works on a copy, so an edit in mid-build cannot belie the digest."""
    cython, compiler, headers = find_cython(), find_compiler(), find_headers()
    flags = [*_builds.DEFAULT_FLAGS]
    if sys.platform == "darwin":
        flags += ["-undefined", "dynamic_lookup"]
    for variable in _builds.FLAG_VARIABLES:  # After the defaults, so that they win.
        flags += words_of(variable)
    flags.append(f'-DPIPELINE_DATA_SOURCE_DIGEST="{_builds.source_digest(sources)}"')
    cython += [f"-X{name}={value}" for name, value in _builds.cython_directives().items()]
    cython += ["--module-name", "pipeline_data._kernels", "--working", str(scratch)]
    cython.append("--line-directives")  # The C file is not kept, so reports must name the .pxi.

    (scratch / "csrc").mkdir()
    for name, text in sources.items():
        (scratch / "csrc" / name).write_bytes(text)
    output.parent.mkdir(parents=True, exist_ok=True)
    run("Cython", [*cython, "csrc/_kernels.pyx"])
    c_file = scratch / "csrc" / "_kernels.c"
    run("The C compiler", [*compiler, str(c_file), *headers, *flags, "-o", str(output)])


def fault_of(extension: Path, digest: str) -> str | None:
    """Why the extension is of no use, or None. A damaged one kills its loader: hence a child."""
    if not extension.exists():
        return "it is missing"
    command = [sys.executable, "-P", "-c", LOAD, str(extension), digest]
    child = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if child.returncode == 0:
        return None
    return child.stderr.strip().rpartition("\n")[2] or f"loading ends in status {child.returncode}"


def publish(built: Path, target: Path, digest: str) -> None:
    """The first good build stays.

    Replacing a file on NFS kills the processes of other nodes that have it mapped. So it is the
    folder that is renamed, which fails where another process has published before.
    """
    with built.open("rb") as file:
        os.fsync(file.fileno())
    try:
        built.parent.rename(target.parent)
    except OSError:
        if not target.parent.is_dir():
            raise
        if fault_of(target, digest):
            built.replace(target)


def remove_abandoned(folder: Path) -> None:
    """Killed builds leave their private folders. Only age tells those from another node's."""
    for private in folder.glob(f"{PRIVATE_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - private.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                shutil.rmtree(private)


def build(sources: dict[str, bytes], digest: str, target: Path) -> None:
    folder = target.parent.parent
    folder.mkdir(parents=True, exist_ok=True)
    remove_abandoned(folder)
    with tempfile.TemporaryDirectory("", PRIVATE_PREFIX, folder, ignore_cleanup_errors=True) as own:
        built = Path(own, "result", target.name)
        compile_extension(sources, Path(own), built)
        fault = fault_of(built, digest)
        if fault:
            raise BuildError(
                f"The new extension does not load ({fault}). CC and CFLAGS must suit this node, "
                f"and {folder} must not be mounted noexec."
            )
        publish(built, target, digest)


def make_current(folder: Path, *, check_only: bool) -> None:
    if not _builds.MAIN_SOURCE.exists():
        raise BuildError(f"{_builds.MAIN_SOURCE} is missing. Copy the whole repository.")
    sources = _builds.read_sources()
    digest = _builds.source_digest(sources)
    target = _builds.exact_build(folder, digest)
    try:
        fault = fault_of(target, digest)
        if fault is None:
            return
        if check_only:
            raise BuildError(f"{target} is not current: {fault}. Run this without --check.")
        build(sources, digest, target)
    except OSError as error:
        raise BuildError(
            f"Cannot build in {folder} ({error}). Set {_builds.FOLDER_VARIABLE} to a folder that "
            "you can write to, for the build and for the job."
        ) from None
    report(f"Built {target}")
    if folder != _builds.build_folder():
        report(f"To use it: export {_builds.FOLDER_VARIABLE}={shlex.quote(str(folder))}")


def report(line: str) -> None:
    sys.stderr.write(f"build.py: {line}\n")  # One write, so that the lines of ranks do not mix.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="It honours CC and CFLAGS.")
    parser.add_argument(
        "--out",
        metavar="DIR",
        help=f"where builds are kept (default: ${_builds.FOLDER_VARIABLE}, or else build/)",
    )
    parser.add_argument(
        "--check", action="store_true", help="build nothing; exit with 0 if current, else with 1"
    )
    arguments = parser.parse_args()
    # Schedulers end jobs with SIGTERM. As an exception, it removes the private folder.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        make_current(_builds.build_folder(arguments.out), check_only=arguments.check)
    except BuildError as error:
        report(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
