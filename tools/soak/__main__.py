"""The command line: it runs several jobs side by side, and adds up what they have been through."""

import argparse
import math
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from . import faults

_FAULTS = (
    "kills",
    "stops",
    "pauses",
    "interrupts",
    "saves",
    "read errors",
    "touches",
    "outages",
    "bad answers",
)
_PROGRESS_SECONDS = 30


def main() -> int:
    arguments = _parsed_arguments()
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        if faults.is_preloaded():
            faults.die_with_parent()
            return _soak(arguments, Path(folder))
        variables = {"OMP_NUM_THREADS": "1", "LD_PRELOAD": str(faults.build(Path(folder)))}
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "TORCH_CPP_LOG_LEVEL": "ERROR"}
        return subprocess.call([sys.executable, *sys.orig_argv[1:]], env=os.environ | variables)


def _parsed_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "tools/dev soak",
        description="Train random recipes on random layouts under random faults, and compare "
        "every batch with an independent reading.",
    )
    parser.add_argument("--minutes", type=float, help="how long to run (5, without --faults)")
    parser.add_argument(
        "--faults", type=int, help="end after this many, 5%% of them kills or stops"
    )
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="(random)")
    parser.add_argument("--jobs", type=int, default=6, help="how many run side by side (6)")
    arguments = parser.parse_args()
    for name in ("minutes", "faults", "jobs"):
        if (value := getattr(arguments, name)) is not None and not value > 0:
            parser.error(f"--{name} must be above 0, not {value}")
    return arguments


def _soak(arguments: argparse.Namespace, folder: Path) -> int:
    from .jobs import HAS_OBJECT_STORAGE, Jobs  # only now, because it imports torch
    from .ranks import Failure

    seconds = 60 * (arguments.minutes or (math.inf if arguments.faults else 5))
    wanted = arguments.faults or math.inf
    print(f"Soaking with --seed {arguments.seed}.", flush=True)
    if not HAS_OBJECT_STORAGE:
        print("Object storage is left out, because obstore or botocore is not installed.")
    totals, start_time, num_lines = Counter[str](), time.monotonic(), 0
    try:
        with Jobs(arguments.seed, arguments.jobs, folder) as jobs:
            for counts in jobs:
                totals += counts
                elapsed, lost = time.monotonic() - start_time, totals["kills"] + totals["stops"]
                if elapsed > seconds or min(_num_faults(totals), 20 * lost) >= wanted:
                    jobs.wind_down()
                if elapsed // _PROGRESS_SECONDS > num_lines:
                    num_lines += 1
                    print(_summary(totals, elapsed), flush=True)
    except Failure as failure:
        print(f"{_summary(totals, time.monotonic() - start_time)}\nFAILED. {failure}")
        return 1
    print(f"{_summary(totals, time.monotonic() - start_time)}\nNo wrong batch and no hang.")
    return 0


def _num_faults(totals: Counter[str]) -> int:
    return sum(totals[name] for name in _FAULTS)


def _summary(totals: Counter[str], seconds: float) -> str:
    kinds = ", ".join(f"{totals[name]:,} {name}" for name in _FAULTS)
    rest = ", ".join(f"{totals[name]:,} {name}" for name in ("recipes", "resumes", "batches"))
    return f"{seconds:.0f} s: {_num_faults(totals):,} faults ({kinds}); {rest}"


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
