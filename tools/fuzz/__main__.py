"""Damages token files, recipes and states at random.

Each must then be read rightly, or refused with one of the package's own errors.
"""

import argparse
import itertools
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from .cases import run_case


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev fuzz", description=__doc__)
    parser.add_argument("--minutes", type=float, default=1, help="how long (default: 1)")
    parser.add_argument("--seed", type=int, default=0, help="of the first case (default: 0)")
    arguments = parser.parse_args()
    deadline, outcomes = time.monotonic() + 60 * arguments.minutes, Counter[tuple[str, str]]()
    for seed in itertools.count(arguments.seed):
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcomes[run_case(seed, Path(folder))] += 1
            except Exception:
                print(f"To repeat this case: --seed {seed} --minutes 0", file=sys.stderr)
                raise
        if time.monotonic() > deadline:
            break
    for (kind, outcome), count in sorted(outcomes.items()):
        print(f"{count:10,} {kind} {outcome}")


if __name__ == "__main__":
    main()
