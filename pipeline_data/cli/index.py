"""`index`: writes down where documents end, and what the rows of large sources cost."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from .. import _checks
from ..corpus.source_files import SourceFiles
from ..errors import RecipeError, TokenFileError
from ..formats.costs_file import read_costs, write_costs
from ..formats.ends_file import SideIndex
from ..formats.indexes import Scan
from ..formats.token_file import TokenFile
from ..rows import costs
from ..rows.kinds import Rows
from ..storage.cached import CachedStores
from ..storage.store import Store, WriteError
from ..storage.waiting import in_parallel
from ..tokens.recipe import Recipe
from ..tokens.stream import TokenStream
from .console import Advance, CommandError, Report, counted, note, print_report, progress, run_jobs


class _Job(NamedTuple):
    side: SideIndex
    scan: Scan
    store: Store  # of the side file


def run(arguments: argparse.Namespace) -> int:
    recipe = Recipe.from_toml(arguments.recipe)
    names = [source.name for source in recipe.sources]
    for name in arguments.source:
        _checks.one_of("--source", name, names, error=CommandError)
    stores, jobs, num_files = CachedStores(), dict[str, _Job](), 0
    large = set()
    for source in recipe.sources:
        if source.name in (arguments.source or names):
            found, num_bytes = _work_of(
                SourceFiles(source, recipe.delimiters, stores, recipe.allow)
            )
            if num_bytes > costs.MOST_BYTES_AT_THE_START and source.shuffle == "rows":
                large.add(source.name)
            jobs |= {job.side.path: job for job in found if job}
            num_files += len(found)
    total = sum(job.scan.file.num_tokens for job in jobs.values())
    with progress(total, "token") as advance:
        counts = run_jobs(_write, list(jobs.values()), advance)
    report = {
        "written": [{"path": p, "documents": n} for p, n in zip(jobs, counts, strict=True)],
        "files": num_files,
        "costs": _write_all_costs(recipe, large) if large else [],
    }
    print_report(report, arguments.json, _lines)
    return 0


def _work_of(files: SourceFiles) -> tuple[list[_Job | None], int]:
    """For each file, None if it has an index of its own or a sound side file. And their bytes."""

    def work(file: TokenFile) -> _Job | None:
        scan = files.own_ends_or_scan(file)
        if scan is None:
            raise CommandError(
                f"Nothing tells the documents of {os.fspath(file)} apart. Give the recipe its "
                "eot_token_id or bos_token_id, or name the other sources with --source."
            )
        if not isinstance(scan, Scan):
            return None
        side = SideIndex(scan, files.source.index_dir)
        store = files.store_of(side.path)
        with contextlib.suppress(TokenFileError):  # it is stale or damaged
            if store.kind(side.path) and side.open(store):
                return None
        return _Job(side, scan, store.store)

    opened = in_parallel(files.open, files.training() + files.held_out())
    found = [own.file for own in files.without_blanks(opened)]
    return in_parallel(work, found), sum(file.array.size_bytes for file in found)


def _write(job: _Job, advance: Advance) -> int:
    try:
        return job.side.write(job.store, advance)
    except WriteError as error:
        raise CommandError(f"{error} Give the source an index_dir that you can write to.") from None


def _write_all_costs(recipe: Recipe, names: set[str]) -> list[str]:
    """Only `balance=True` has a use for them, so to go without is no failure."""
    written = []
    try:
        streams = [TokenStream(recipe)] if any(source.paths for source in recipe.sources) else []
        if any(source.has_validation for source in recipe.sources):
            streams += [TokenStream(recipe, split="validation", seq_len=n) for n in recipe.seq_lens]
        for finder in (finder for stream in streams for finder in stream.finders):
            for rows in costs.within_limit(finder):
                if rows.source.name in names and costs.is_large(rows):
                    written += _write_costs(rows)
    except WriteError as error:
        note(
            f"warning: {error} For balance=True, give the source an index_dir that takes its costs."
        )
    except (RecipeError, TokenFileError) as error:
        note(f"warning: The costs for balance=True are not written. {error}")
    return written


def _write_costs(rows: Rows) -> list[str]:
    """They are always computed, because only that shows whether those of a side file are right."""
    (store, path), table = costs.side_file_of(rows), costs.computed(rows)
    with contextlib.suppress(TokenFileError):  # it is damaged
        if store.has_file(path) and read_costs(store, path, rows.num_rows).digest == table.digest:
            return []
    write_costs(store.store, path, table)
    return [path]


def _lines(report: Report) -> Iterator[str]:
    written = report["written"]
    documents = counted(sum(file["documents"] for file in written), "document")
    if written:
        files = counted(len(written), "file")
        yield f"Wrote the ends of {documents} into {files}, such as {written[0]['path']}."
    for path in report["costs"]:
        yield f"Wrote the costs for balance=True into {path}."
    if others := report["files"] - len(written):
        yield f"Already indexed: {counted(others, 'file')}."
