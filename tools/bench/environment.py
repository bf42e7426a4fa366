"""Where the benchmark runs: the machine, the versions, and the environment that has the peers."""

import contextlib
import os
import platform
import re
import resource
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pipeline_data
from pipeline_data._native import kernels

ROOT = Path(__file__).resolve().parents[2]

_PEERS = (
    "grain",
    "ai2-olmo-core",
    "megatron-core",
    "turboloader",
    "zephon",
    "datatrove",
    "obstore",
)
_PEERS_FOLDER = ROOT / ".venv-peers"
_REQUIREMENTS = [ROOT / "tools" / name for name in ("requirements.txt", "requirements-peers.txt")]


def move_to_peers_environment(arguments: list[str]) -> None:
    """Start again in it, so that the peers and we take turns in one process."""
    if Path(sys.prefix).resolve() == _PEERS_FOLDER.resolve():
        return
    python, installed = _PEERS_FOLDER / "bin" / "python", _PEERS_FOLDER / "requirements.txt"
    wanted = "".join(path.read_text() for path in _REQUIREMENTS)
    if not python.exists() or not installed.exists() or installed.read_text() != wanted:
        print(f"Installing the peers into {_PEERS_FOLDER}. This can take minutes.", file=sys.stderr)
        venv.create(_PEERS_FOLDER, with_pip=True, symlinks=True)
        files = [f"--requirement={path}" for path in _REQUIREMENTS]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *files], check=True)
        installed.write_text(wanted)
    os.execv(python, [str(python), "-P", "-m", "tools.bench", *arguments])


def prepare_process() -> None:
    """Child processes inherit all of this."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PYTHONPATH=str(ROOT))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # The limit keeps 1,000 files open, and the stream takes a quarter of what is allowed.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))


def machine(folder: Path) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "instruction set": kernels.INSTRUCTION_SETS[-1],
        "memory": f"{memory / 2**30:.0f} GiB",
        "Linux": platform.release().partition("-")[0],
        "file system": _file_system_of(folder),
        "load at the start": f"{os.getloadavg()[0]:.1f}",
    }


def versions() -> dict[str, str]:
    found = {"pipeline_data": pipeline_data.__version__, "Python": platform.python_version()}
    for name in ("numpy", "torch", "tokenizers", *_PEERS):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _file_system_of(folder: Path) -> str:
    mounts = [line.split()[1:3] for line in Path("/proc/self/mounts").read_text().splitlines()]
    kinds = {Path(place): kind for place, kind in mounts}
    return next((kinds[place] for place in (folder, *folder.parents) if place in kinds), "unknown")
