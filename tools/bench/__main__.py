"""Measures pipeline_data beside other loaders and the limit. It needs Linux and a C compiler."""

import argparse
import dataclasses
import importlib
import json
import sys
import tempfile
import time
from pathlib import Path

from . import environment, groups
from .checks import WrongOutput
from .results import Report
from .setting import Setting
from .tables import as_markdown


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="small sizes and few turns: rough, in about a minute")
    add("--peers", action="store_true", help="install other loaders, and measure them too")
    add("--only", nargs="+", action="extend", choices=groups.NAMES, help="run these groups alone")
    add("--dir", type=Path, help="a folder on the disk to measure, with room for 4 GB")
    add("--tokenizer", type=Path, help="a tokenizer.json for fill-in-the-middle, such as GPT-2's")
    add("--json", action="store_true", help="print JSON, with every turn, in place of the tables")
    add("--render", type=Path, metavar="JSON", help="run nothing; put a run into docs/benchmark.md")
    arguments = parser.parse_args()
    if arguments.dir and not arguments.dir.is_dir():
        parser.error(f"--dir must be a folder that exists, not {arguments.dir}")
    return arguments


def run(arguments: argparse.Namespace) -> Report:
    options = ["--quick"] * arguments.quick + ["--peers"] * arguments.peers
    options += ["--only", *arguments.only] if arguments.only else []
    with tempfile.TemporaryDirectory(prefix="pipeline_data-bench-", dir=arguments.dir) as name:
        setting = Setting(
            Path(name).resolve(), arguments.quick, arguments.peers, arguments.tokenizer
        )
        report = Report(
            " ".join(["tools/dev bench", *options]),
            environment.machine(setting.folder),
            environment.versions(),
            skipped=setting.skipped,
        )
        start = time.monotonic()
        for group in dict.fromkeys(arguments.only or groups.NAMES):
            for case in importlib.import_module(f"{groups.__name__}.{group}").cases(setting):
                print(f"{time.monotonic() - start:4.0f} s  {case.title}", file=sys.stderr)
                report.cases.append(case)
    return report


def render(path: Path) -> None:
    try:
        from . import page
    except ModuleNotFoundError as error:
        sys.exit(f"The chart needs {error.name}. Run: tools/dev setup")
    try:
        report = Report.from_json(json.loads(path.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError) as error:
        sys.exit(f"{path} is not the output of `tools/dev bench --json`: {error}")
    page.renew(environment.ROOT / "docs" / "benchmark.md", report)


def main() -> None:
    arguments = parse_arguments()
    if arguments.render:
        render(arguments.render)
        return
    environment.prepare_process()
    if arguments.peers:
        environment.move_to_peers_environment(sys.argv[1:])
    try:
        report = run(arguments)
    except WrongOutput as error:
        sys.exit(f"The benchmark has stopped at a wrong output. {error}")
    print(json.dumps(dataclasses.asdict(report)) if arguments.json else as_markdown(report))


if __name__ == "__main__":
    main()
