"""`check`: every fault of a corpus, where a stream would stop at the first."""

import argparse
import contextlib
import itertools
import os
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ... import _allow
from ...corpus.file_lists import Listed
from ...corpus.file_sets import refuse_unused_dtype
from ...corpus.masks import Mask
from ...corpus.shards import Shard
from ...corpus.source_files import Opened, SourceFiles
from ...corpus.tokenizers import compare_tokenizers
from ...errors import PipelineDataError, TokenFileError
from ...formats.document_ends import Delimiters, DocumentEnds
from ...formats.indexes import Scan
from ...formats.manifest import Manifest, ManifestError, checksum
from ...formats.token_file import TokenFile
from ...storage.cached import CachedStores
from ...storage.urls import set_secrets_aside
from ...storage.waiting import in_parallel
from ...tokens.recipe import Recipe
from ...tokens.source import Source
from ...tokens.stream import TokenStream
from ..console import (
    Advance,
    CommandError,
    Report,
    counted,
    print_report,
    progress,
    run_jobs,
    table,
)
from .scan import Expectations, Problem, blocks_to_read, scan, scan_mask


class _Job(NamedTuple):
    files: SourceFiles
    file: TokenFile
    mask: Mask | None
    shard: Shard | None
    expected: Expectations
    full: bool
    truncated_to: int | None  # the shortest row to which the source cuts longer documents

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
            "loss_mask": self.mask and self.mask.array.path,
            "follows_index": self.expected.follows_index,
        }


def run(arguments: argparse.Namespace) -> int:
    recipe = _recipe(arguments)
    options = {"dtype": arguments.dtype, "ignore_loss_mask": arguments.ignore_loss_mask}
    sources = recipe.sources if recipe else [Source("files", arguments.targets, **options)]
    delimiters = recipe.delimiters if recipe else Delimiters(None, None)
    stores, problems = CachedStores(), list[Problem]()
    allow = recipe.allow if recipe else _allow.checked(arguments.allow)

    def note(error: TokenFileError) -> None:
        problems.append(Problem(_kind_of(error, "paths"), None, str(error)))

    with warnings.catch_warnings(record=True, action="always") as caught:
        all_files = [SourceFiles(source, delimiters, stores, allow, note) for source in sources]
        opened = [(files, own) for files in all_files for own in _open(files, problems)]
        compare_tokenizers(((own.file, own.tokenizer) for _, own in opened), all_files[0].report)
        if recipe and not problems:
            with _noting(problems, "recipe"):
                TokenStream(recipe)
                if any(source.has_validation for source in sources):
                    TokenStream(recipe, split="validation")
        jobs = []
        for files, (file, mask, _, shard, _) in opened:
            expected = _expectations(
                arguments, recipe, files.source, shard.manifest if shard else None
            )
            shortest = min(recipe.seq_lens) if recipe else None
            truncated_to = shortest if files.source.overlong == "truncate" else None
            jobs.append(_Job(files, file, mask, shard, expected, arguments.full, truncated_to))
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
    for option in ("dtype", "vocab_size", "delimiter", "ignore_loss_mask", "allow"):
        if (value := getattr(arguments, option)) not in (None, []) and value is not False:
            raise CommandError(
                f"--{option.replace('_', '-')} is for files without a recipe. "
                f"Set it in {targets[0]}, where the run will see it too."
            )
    return Recipe.from_toml(targets[0])


@contextlib.contextmanager
def _noting(problems: list[Problem], kind: str, path: str | None = None) -> Iterator[None]:
    try:
        yield
    except PipelineDataError as error:
        problems.append(Problem(_kind_of(error, kind), path, str(error)))


def _kind_of(error: PipelineDataError, default: str) -> str:
    if isinstance(error, ManifestError):
        return "manifest"
    return {"missing_masks": "mask", "short_table": "index"}.get(
        getattr(error, "word", ""), default
    )


def _open(files: SourceFiles, problems: list[Problem]) -> list[Opened]:
    def open_one(listed: Listed) -> tuple[Opened | None, list[Problem]]:
        (path, pattern, mask_path), own, faults = listed, None, list[Problem]()
        with _noting(faults, "format", path):
            own = Opened(files.open_tokens(path), None, pattern, None, None)
        with _noting(faults, "mask" if mask_path else "manifest", mask_path or path):
            own = own and files.complete(own.file, listed)
        advance(1)
        return own, faults

    lists = files.training(), files.held_out()
    with progress(sum(map(len, lists)), "file") as advance:
        results = [in_parallel(open_one, own) for own in lists]
    opened: dict[str, Opened] = {}
    for result in results:
        problems += [fault for _, faults in result for fault in faults]
        sound = [own for own, _ in result if own]
        with _noting(problems, "index"):
            sound = files.without_blanks(sound)
        with _noting(problems, "paths"):
            files.check_set(sound)
        opened |= {os.fspath(own.file): own for own in sound}
    with _noting(problems, "dtype"):
        refuse_unused_dtype([own.file for own in opened.values()], files.source.dtype)
    return list(opened.values())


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
    may_lack = "wrong_delimiter" in (recipe.allow if recipe else arguments.allow)
    return Expectations(
        vocab_size, delimiter, arguments.max_run, readings, source.needs_ends, may_lack
    )


def _scan(job: _Job, advance: Advance) -> list[Problem]:
    problems, path, ends = list[Problem](), os.fspath(job.file), None
    with _noting(problems, "index", path):
        ends = _checked_ends(job)
    with _noting(problems, "format", path):
        problems += scan(job.file, ends, job.blocks, job.expected, advance)
    if job.mask:
        with _noting(problems, "mask", job.mask.array.path):
            scan_mask(job.file, job.mask, job.blocks)
            if job.truncated_to:
                problems += _untargeted(job, job.mask, ends, job.truncated_to)
    if job.full and job.shard:
        with _noting(problems, "checksum", path):
            _compare_checksums(job, job.shard.entry.get("crc32", {}))
    return problems


def _untargeted(job: _Job, mask: Mask, ends: DocumentEnds | None, seq_len: int) -> list[Problem]:
    """The documents whose targets all lie in what truncating cuts off. It reads no others."""
    found = ends or job.files.ends_or_scan(job.file)
    if not found:
        return []
    start = num_documents = num_lost = 0
    for block in itertools.chain(found.blocks(), [np.array([job.file.num_tokens])]):
        lengths = np.diff(block, prepend=start)
        num_documents += int(np.count_nonzero(lengths))
        for end, length in zip(block[lengths > seq_len], lengths[lengths > seq_len], strict=True):
            is_target = mask.read(int(end - length), int(length))
            # The token after the cut is still the row's last target.
            num_lost += bool(is_target[1:].any() and not is_target[1 : seq_len + 1].any())
        start = int(block[-1]) if len(block) else start
    message = (
        f"{num_lost:,} of {num_documents:,} documents in {job.file.path} lose all their targets "
        f'when overlong="truncate" cuts them to {seq_len:,} tokens, and would fill rows for '
        'nothing. Raise seq_len, or set overlong="drop" to leave out all that are too long.'
    )
    return [Problem("overlong", os.fspath(job.file), message)] if num_lost else []


def _compare_checksums(job: _Job, recorded: dict[str, int]) -> None:
    prefix = os.fspath(job.file).removesuffix(".bin")
    paths = {".bin": prefix + ".bin", ".idx": prefix + ".idx"}
    if job.mask and job.mask.array.path.endswith(".bin.loss"):
        paths[".bin.loss"] = job.mask.array.path
    for ending, path in paths.items():
        if ending in recorded and checksum(job.files.store_of(path), path) != recorded[ending]:
            raise TokenFileError(
                f"{path} is not as `tokenize` wrote it: its checksum differs. Copy it again."
            )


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
