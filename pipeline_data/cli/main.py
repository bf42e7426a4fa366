"""The arguments of all commands. A command's module is imported only when it runs."""

import argparse
import contextlib
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import NoReturn

from .. import __version__
from ..errors import PipelineDataError
from ..storage.urls import without_secrets
from .argument_types import TOKENIZER, count, positive, up_to
from .console import escape, note
from .tokenize.arguments import add_arguments as _tokenize

_MOST_RANKS, _MOST_STAGES = 2**24, 4096


def main(argv: Sequence[str | os.PathLike[str]] | None = None) -> int:
    """Run a command. The status is 0, 1 for a fault, or 2 for a misuse of the arguments."""
    try:
        arguments = _parser().parse_args(None if argv is None else [os.fspath(a) for a in argv])
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        name = {"tokenize": "tokenize.command"}.get(arguments.command, arguments.command)
        command = importlib.import_module(f".{name}", __package__)
        with _escaping_warnings():
            status: int = command.run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # `| head` has seen enough; the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        note("Interrupted.")
        return 130
    except (PipelineDataError, ImportError, OSError, MemoryError) as error:
        note(f"error: {error}")
        return 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """The message may quote file names, which a shell's glob has put among the arguments."""
        super().error(escape(" ".join(map(without_secrets, message.split(" ")))))


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"warning: {record.getMessage()}")


@contextlib.contextmanager
def _escaping_warnings() -> Iterator[None]:
    """Warnings and the log quote file names, in which a terminal may find commands."""
    log, handler = logging.getLogger(__name__.removesuffix(".cli.main")), _Notes(logging.WARNING)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: note(f"warning: {message}")
            yield
    finally:
        log.removeHandler(handler)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="pipeline-data",
        description="From text to tokens, and answers about a run before and after it.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments in (
        ("tokenize", "turn text into token files and a recipe", _tokenize),
        ("check", "find every bad file of a corpus", _check),
        ("index", "write down where documents end, for packing", _index),
        ("plan", "tell what a run will read", _plan),
        ("show", "print what was in a step", _show),
        ("find", "find documents, and the steps that have them", _find),
    ):
        command = commands.add_parser(name, help=summary)
        add_arguments(command)
        if name != "tokenize":
            command.add_argument("--json", action="store_true", help="print JSON, for programs")
    return parser


def _check(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Report every bad file: format, truncation, ids outside the vocabulary, a likely wrong "
        "dtype, a delimiter that never occurs, long runs of one token, an index or a loss mask "
        "that does not fit the tokens. The status is then 1."
    )
    parser.epilog = "Example: %(prog)s corpus/recipe.toml --full"
    add = parser.add_argument
    add("--allow", action="append", default=[], metavar="WORD", help="as allow in a recipe")
    add(
        "targets",
        nargs="+",
        metavar="RECIPE_OR_FILES",
        help="a recipe (.toml), or token files, Megatron prefixes, folders and globs",
    )
    add("--full", action="store_true", help="read every token, not a sample of each file")
    add(
        "--max-run",
        type=positive,
        default=1000,
        metavar="N",
        help="the longest run of one token that is no fault (default: 1000)",
    )
    add = parser.add_argument_group("for files without a recipe").add_argument
    add("--dtype", metavar="T", help="of headerless files, such as uint16")
    add("--vocab-size", type=positive, metavar="N", help="all ids must be below it")
    add("--delimiter", type=count, metavar="ID", help="the id that opens or closes documents")
    add("--ignore-loss-mask", action="store_true", help="leave out masks beside the tokens")


def _index(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Find the document ends of files that have no index of their own, and write them beside "
        "each file or into its source's index_dir. Files that are done already are skipped. For "
        "balance=True, also write the costs of the rows of each source over 2 GiB."
    )
    parser.epilog = "Example: %(prog)s recipe.toml"
    parser.add_argument("recipe", metavar="RECIPE", help="a TOML file")
    parser.add_argument(
        "--source",
        action="append",
        default=[],
        metavar="NAME",
        help="only this source; may be given several times (default: all)",
    )


def _plan(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Tell, for each source and phase, what a run draws, when it repeats and what it loses. "
        "The status is 1 if the layout does not divide, or the stream ends before --steps."
    )
    parser.epilog = "Example: %(prog)s recipe.toml --steps 1e5 --dp 8 --pp 4 --micro-batch-size 2"
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="a TOML file")
    length = parser.add_mutually_exclusive_group().add_argument
    length("--tokens", type=positive, metavar="N", help="the length of the run in tokens")
    length(
        "--steps",
        type=positive,
        metavar="N",
        help="or in steps (default: to the stream's end or, if it has none, until as "
        "many tokens are drawn as the sources have)",
    )
    add("--plot", metavar="FILE", help="draw the mix and the passes into a .png, .svg or .pdf")
    add = parser.add_argument_group("a layout (what is left out is 1)").add_argument
    add("--dp", type=up_to(_MOST_RANKS), metavar="N", help="data-parallel ranks")
    add("--pp", type=up_to(_MOST_STAGES), metavar="N", help="pipeline-parallel ranks")
    add("--micro-batch-size", type=up_to(_MOST_RANKS), metavar="N", help="rows of a micro-batch")
    add("--cp", type=up_to(_MOST_RANKS), metavar="N", help="context-parallel ranks")
    add("--tp", type=up_to(_MOST_RANKS), metavar="N", help="tensor-parallel ranks that load data")
    add("--step-ms", type=positive, default=1000, metavar="N", help="a step's time (default: 1000)")


def _show(parser: argparse.ArgumentParser) -> None:
    parser.description = "Print the source, documents, origins, segments and text of a step's rows."
    parser.epilog = "Example: %(prog)s recipe.toml --step 81250 --rows 0:4"
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="a TOML file")
    add("--step", type=count, required=True, metavar="N", help="counted from 0")
    add("--rows", type=_rows, metavar="A:B", help="rows A to B - 1, or one row (default: all)")
    add(
        "--tokenizer",
        metavar="NAME",
        help=f"{TOKENIZER} (default: the one that `tokenize` used; without one, ids are printed)",
    )
    add("--split", choices=("train", "validation"), default="train", help="(default: train)")


def _find(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Print each document that matches, its origin, and the steps and rows that have it."
    )
    parser.epilog = "Example: %(prog)s recipe.toml --texts questions.txt --out contaminated.txt"
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="a TOML file")
    wanted = parser.add_mutually_exclusive_group(required=True).add_argument
    wanted("--text", help="the documents that have this text")
    wanted("--texts", metavar="FILE", help="or any of these: one a line, or records with --key")
    wanted("--id", help="the documents of the record with this id")
    wanted("--ids", metavar="FILE", help="or with any of these: one a line, or records with --key")
    wanted("--document", type=count, metavar="N", help="the document with this number")
    add("--key", help="of the texts or ids in JSON, CSV or Parquet (default: text, or id)")
    add("--source", metavar="NAME", help="look only in this source")
    add("--steps", type=count, metavar="N", help="the length of the run (default: as for `plan`)")
    add("--out", metavar="LIST", help="write the documents' numbers into this text file or .npy")
    add("--tokenizer", metavar="NAME", help=f"{TOKENIZER} (default: the one that `tokenize` used)")


def _rows(text: str) -> slice:
    first, colon, stop = text.partition(":")
    if not colon:
        return slice(count(first), count(first) + 1)
    rows = slice(count(first or "0"), count(stop) if stop else None)
    if rows.stop is not None and rows.stop <= rows.start:
        raise argparse.ArgumentTypeError(f"{text} is no row: A:B is the rows A to B - 1")
    return rows
