"""`check`: every fault of a corpus, where a stream would stop at the first."""

import argparse
import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..errors import PipelineDataError, TokenFileError
from ..formats.discovery import UnfinishedFolderError
from ..formats.document_ends import Delimiters, DocumentEnds
from ..formats.file_lists import Listed
from ..formats.file_sets import refuse_mixed_formats, refuse_unused_dtype
from ..formats.masks import Mask, open_mask
from ..formats.scanning import Scan
from ..formats.token_file import TokenFile
from ..storage.survey import Surveys
from ..storage.threads import in_parallel
from ..storage.urls import set_secrets_aside
from ..tokens.recipe import Recipe
from ..tokens.source import Source
from ..tokens.source_files import SourceFiles
from ..tokens.stream import TokenStream
from .console import CommandError, Report, counted, print_report, progress, table
from .jobs import Advance, run_jobs
from .manifest import Manifest
from .scan import Expectations, Problem, blocks_to_read, scan, scan_mask


class _Job(NamedTuple):
    files: SourceFiles
    file: TokenFile
    mask: Mask | None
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
            "source": self.files.source.name,
            "path": str(self.file.path),
            "format": self.file.format,
            "dtype": self.file.dtype.name,
            "tokens": self.file.num_tokens,
            "tokens_read": self.tokens_read,
            "vocab_size": self.expected.vocab_size,
            "delimiter": self.expected.delimiter,
            "loss_mask": self.mask and self.mask.stored.path,
            "follows_index": self.expected.follows_index,
        }


def run(arguments: argparse.Namespace) -> int:
    recipe = _recipe(arguments)
    sources = recipe.sources if recipe else _sources_of_files(arguments)
    delimiters = recipe.delimiters if recipe else Delimiters(None, None)
    surveys, problems = Surveys(), list[Problem]()
    with warnings.catch_warnings(record=True, action="always") as caught:
        all_files = [SourceFiles(source, delimiters, surveys) for source in sources]
        opened = [(files, *pair) for files in all_files for pair in _open(files, problems)]
        if recipe and not problems:
            with _noting(problems, "recipe"):
                TokenStream(recipe)
                if any(source.has_validation for source in sources):
                    TokenStream(recipe, split="validation")
        manifests = _manifests([file for _, file, _ in opened], problems)
        jobs = []
        for files, file, mask in opened:
            manifest = manifests.get(os.fspath(file))
            expected = _expectations(arguments, recipe, files.source, manifest)
            jobs.append(_Job(files, file, mask, expected, arguments.full))
        with progress(sum(job.tokens_read for job in jobs), "token") as advance:
            problems += [problem for own in run_jobs(_scan, jobs, advance) for problem in own]
    report = {
        "ok": not problems,
        "files": [job.describe() for job in jobs],
        "problems": [problem._asdict() for problem in dict.fromkeys(problems)],
        "warnings": list(dict.fromkeys(str(warning.message) for warning in caught)),
    }
    print_report(report, arguments.json, _lines)
    return int(bool(problems))


def _recipe(arguments: argparse.Namespace) -> Recipe | None:
    targets = [set_secrets_aside(target) for target in arguments.targets]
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


def _open(files: SourceFiles, problems: list[Problem]) -> list[tuple[TokenFile, Mask | None]]:
    def report(error: TokenFileError) -> None:
        kind = "manifest" if isinstance(error, UnfinishedFolderError) else "paths"
        problems.append(Problem(kind, None, str(error)))

    def open_one(listed: Listed) -> tuple[TokenFile | None, Mask | None, list[Problem]]:
        (path, _, mask_path), file, mask, faults = listed, None, None, list[Problem]()
        with _noting(faults, "format", path):
            file = TokenFile.found(files.store_of(path), path, files.source.dtype)
        with _noting(faults, "mask", mask_path):
            if file and mask_path:
                mask = open_mask(files.store_of(mask_path), mask_path, file)
        advance(1)
        return file, mask, faults

    found = files.training(report) + files.held_out(report)
    with progress(len(found), "file") as advance:
        results = in_parallel(open_one, found)
    opened, by_pattern = {}, dict[str, list[TokenFile]]()
    for listed, (file, mask, faults) in zip(found, results, strict=True):
        problems += faults
        if file:
            opened[listed.path] = file, mask
            by_pattern.setdefault(listed.pattern, []).append(file)
    for pattern, own in by_pattern.items():
        with _noting(problems, "paths"):
            refuse_mixed_formats(pattern, own)
    with _noting(problems, "dtype"):
        refuse_unused_dtype([file for file, _ in opened.values()], files.source.dtype)
    return list(opened.values())


def _manifests(files: list[TokenFile], problems: list[Problem]) -> dict[str, Manifest]:
    """For each file that `tokenize` wrote, its manifest."""
    manifests: dict[str, Manifest] = {}
    for folder, store in {os.path.dirname(file): file.stored.store for file in files}.items():
        with _noting(problems, "manifest"):
            if manifest := Manifest.fetch(store, folder):
                manifests |= dict.fromkeys(manifest.shard_paths(folder), manifest)
    return manifests


def _expectations(
    arguments: argparse.Namespace, recipe: Recipe | None, source: Source, manifest: Manifest | None
) -> Expectations:
    """From the options or the recipe, and otherwise from the manifest that `tokenize` wrote."""
    vocab_size, delimiter = arguments.vocab_size, arguments.delimiter
    readings = [Delimiters(delimiter, None), Delimiters(None, delimiter)]  # it may open or close
    if recipe:
        vocab_size, delimiter, readings = recipe.vocab_size, recipe.delimiter, [recipe.delimiters]
    if manifest:
        vocab_size = vocab_size or manifest.vocab_size
        if delimiter is None:
            delimiter, readings = manifest.eot_token_id, [Delimiters(manifest.eot_token_id, None)]
    readings = [reading for reading in readings if reading.ids]
    return Expectations(vocab_size, delimiter, arguments.max_run, readings, source.needs_ends)


def _scan(job: _Job, advance: Advance) -> list[Problem]:
    problems, path, ends = list[Problem](), os.fspath(job.file), None
    with _noting(problems, "index", path):
        ends = _checked_ends(job)
    with _noting(problems, "format", path):
        problems += scan(job.file, ends, job.blocks, job.expected, advance)
    if job.mask:
        with _noting(problems, "mask", job.mask.stored.path):
            scan_mask(job.file, job.mask, job.blocks)
    return problems


def _checked_ends(job: _Job) -> DocumentEnds | None:
    """What an index says of the file's documents, if it has one."""
    ends = job.files.ends_or_scan(job.file)
    if isinstance(ends, Scan):
        return None if ends.delimiters else ends.run()
    if ends and job.tokens_read == job.file.num_tokens:
        for _ in ends.blocks():
            pass
    return ends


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
        needing = (file for file in files if key == "vocab_size" or not file["follows_index"])
        if unknown := sum(file[key] is None for file in needing):
            yield f"Not checked in {counted(unknown, 'file')}: {what}, as no {key} is given."
    if any(file["tokens_read"] < file["tokens"] for file in files):
        yield "Large files were sampled. --full reads everything."
    yield f"Found {counted(len(problems), 'problem')}." if problems else "Found no problem."
