"""`check`: every fault of a corpus, where a stream would stop at the first."""

import argparse
import contextlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ..errors import PipelineDataError, TokenFileError
from ..formats.discovery import find_token_files
from ..formats.file_sets import refuse_mixed_formats, refuse_unused_dtype
from ..formats.token_file import TokenFile
from ..tokens.recipe import Recipe, Source
from ..tokens.stream import TokenStream
from .console import CommandError, Report, counted, print_report, progress, table
from .manifest import Manifest
from .scan import Expectations, Problem, blocks_to_read, scan

_THREADS = 8  # shared storage answers several requests in about the time of one


class _Job(NamedTuple):
    source: str
    file: TokenFile
    expected: Expectations
    full: bool

    @property
    def blocks(self) -> list[range]:
        return blocks_to_read(self.file.num_tokens, self.full)

    @property
    def tokens_read(self) -> int:
        return sum(map(len, self.blocks))

    def describe(self) -> Report:
        return {
            "source": self.source,
            "path": str(self.file.path),
            "format": self.file.format,
            "dtype": self.file.dtype.name,
            "tokens": self.file.num_tokens,
            "tokens_read": self.tokens_read,
            "vocab_size": self.expected.vocab_size,
            "delimiter": self.expected.delimiter,
        }


def run(arguments: argparse.Namespace) -> int:
    recipe = _recipe(arguments)
    sources = recipe.sources if recipe else _sources_of_files(arguments)
    problems: list[Problem] = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        files = [(source.name, file) for source in sources for file in _open(source, problems)]
        if recipe and not problems:
            with _noting(problems, "recipe"):
                TokenStream(recipe)
                if any(source.has_validation for source in sources):
                    TokenStream(recipe, split="validation")
    manifests = _manifests([file for _, file in files], problems)
    jobs = [
        _Job(name, file, _expectations(arguments, recipe, manifests.get(file.path)), arguments.full)
        for name, file in files
    ]
    problems += _scan_all(jobs)
    report = {
        "ok": not problems,
        "files": [job.describe() for job in jobs],
        "problems": [problem._asdict() for problem in dict.fromkeys(problems)],
        "warnings": list(dict.fromkeys(str(warning.message) for warning in caught)),
    }
    print_report(report, arguments.json, _lines)
    return int(bool(problems))


def _recipe(arguments: argparse.Namespace) -> Recipe | None:
    targets = arguments.targets
    if not any(target.lower().endswith(".toml") for target in targets):
        return None
    if len(targets) > 1:
        raise CommandError("Name one recipe, or token files without a recipe.")
    for option in ("dtype", "vocab_size", "delimiter", "ignore_loss_mask"):
        if (value := getattr(arguments, option)) is not None and value is not False:
            raise CommandError(
                f"--{option.replace('_', '-')} is for files without a recipe. "
                f"Set it in {targets[0]}, where the run will see it too."
            )
    return Recipe.from_toml(targets[0])


def _sources_of_files(arguments: argparse.Namespace) -> Sequence[Source]:
    options = {"dtype": arguments.dtype, "ignore_loss_mask": arguments.ignore_loss_mask}
    return [Source("files", arguments.targets, **options)]


@contextlib.contextmanager
def _noting(problems: list[Problem], kind: str, path: str | None = None) -> Iterator[None]:
    try:
        yield
    except PipelineDataError as error:
        problems.append(Problem(kind, path, str(error)))


def _open(source: Source, problems: list[Problem]) -> list[TokenFile]:
    def report(error: TokenFileError) -> None:
        problems.append(Problem("paths", None, str(error)))

    files: dict[str, TokenFile] = {}
    for pattern in (*source.paths, *(source.validation_paths or ())):
        found, opened = [], {}
        with _noting(problems, "paths"):
            found = find_token_files(pattern, report)
        with progress(len(found), "file") as advance:
            for path in found:
                with _noting(problems, "format", path):
                    opened[path] = TokenFile(
                        path,
                        source.dtype,
                        header_wins=True,
                        ignore_loss_mask=source.ignore_loss_mask,
                    )
                advance(1)
        with _noting(problems, "paths"):
            refuse_mixed_formats(pattern, list(opened.values()))
        files |= opened
    with _noting(problems, "dtype"):
        refuse_unused_dtype(list(files.values()), source.dtype)
    return list(files.values())


def _manifests(files: list[TokenFile], problems: list[Problem]) -> dict[Path, Manifest]:
    """For each file that `tokenize` wrote, its manifest."""
    manifests: dict[Path, Manifest] = {}
    for folder in dict.fromkeys(file.path.parent for file in files):
        with _noting(problems, "manifest"):
            if manifest := Manifest.read(folder):
                manifests |= dict.fromkeys(manifest.shard_paths(folder), manifest)
                if not manifest.finished:
                    raise CommandError(f"`tokenize` has not finished {folder}. Run it again.")
    return manifests


def _expectations(
    arguments: argparse.Namespace, recipe: Recipe | None, manifest: Manifest | None
) -> Expectations:
    """From the options or the recipe, and otherwise from the manifest that `tokenize` wrote."""
    vocab_size, delimiter = arguments.vocab_size, arguments.delimiter
    if recipe:
        vocab_size = recipe.vocab_size
        delimiter = recipe.delimiter
    if manifest:
        vocab_size = vocab_size or manifest.vocab_size
        delimiter = manifest.eot_token_id if delimiter is None else delimiter
    return Expectations(vocab_size, delimiter, arguments.max_run)


def _scan_all(jobs: list[_Job]) -> list[Problem]:
    lock, is_over = threading.Lock(), threading.Event()

    def advance(num_tokens: int) -> None:
        if is_over.is_set():  # else Ctrl-C would wait for the end of a large file
            raise CancelledError
        with lock:
            advance_bar(num_tokens)

    def problems_of(job: _Job) -> list[Problem]:
        problems: list[Problem] = []
        with _noting(problems, "format", str(job.file.path)):
            problems += scan(job.file, job.blocks, job.expected, advance)
        return problems

    total = sum(job.tokens_read for job in jobs)
    with progress(total, "token") as advance_bar, ThreadPoolExecutor(_THREADS) as threads:
        try:
            return [problem for own in threads.map(problems_of, jobs) for problem in own]
        finally:
            is_over.set()


def _lines(report: Report) -> Iterator[str]:
    files, problems = report["files"], report["problems"]
    groups: dict[tuple[str, ...], list[Report]] = {}
    for file in files:
        groups.setdefault((file["source"], file["format"], file["dtype"]), []).append(file)
    if files:
        yield from table(
            ["source", "format", "dtype", "files", "tokens", "tokens read"],
            (
                [*key, len(group), *(sum(f[n] for f in group) for n in ("tokens", "tokens_read"))]
                for key, group in groups.items()
            ),
            left=3,
        )
        yield ""
    for problem in problems:
        yield f"{problem['kind']}: {problem['message']}"
        yield ""
    for warning in report["warnings"]:
        yield f"warning: {warning}"
        yield ""
    for key, what in (("vocab_size", "the range of ids"), ("delimiter", "the delimiter")):
        if unknown := sum(file[key] is None for file in files):
            yield f"Not checked in {counted(unknown, 'file')}: {what}, as no {key} is given."
    if any(file["tokens_read"] < file["tokens"] for file in files):
        yield "Large files were sampled. --full reads everything."
    yield f"Found {counted(len(problems), 'problem')}." if problems else "Found no problem."
