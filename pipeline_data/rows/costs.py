"""The costs of all rows of a step, from tables, so that a rank looks up only its own rows."""

import logging
import os
from collections.abc import Iterable
from posixpath import basename, join

import numpy as np

from ..corpus.documents import open_ends, tag
from ..formats.costs_file import CostTable, read_costs
from ..order.balance import Costs
from ..order.schedule import Draws
from ..storage.arrays import digest_of
from ..storage.cached import CachedStore
from ..storage.ranges import ReadOptions
from ..storage.waiting import in_parallel
from .kinds import Finder, Rows, coarse

log = logging.getLogger(__name__)

MOST_BYTES_AT_THE_START = 2**31  # of a source's tokens. A larger one needs a side file.
MOST_ROWS = 2**28  # in the tables of one length


def prepare_costs(finder: Finder, sources: Iterable[int]) -> str:
    """Gives some sources their tables. It returns a digest of those, for ranks to compare.

    A side file may be stale, so a rank that has one does not agree with a rank that looks rows up.
    """
    wanted = [finder.rows[source] for source in sources]
    held = {id(rows) for rows in within_limit(finder)}

    def prepare(rows: Rows) -> CostTable:
        rows.cost_table = rows.cost_table or _table_of(rows, fits=id(rows) in held)
        return rows.cost_table

    return tag(sorted(table.digest.hex() for table in in_parallel(prepare, wanted)))


def within_limit(finder: Finder) -> list[Rows]:
    """Those of its sources' rows that can have a table. The smallest come first."""
    fixed = sorted((r for r in finder.rows.values() if not r.varies), key=lambda r: r.num_rows)
    return fixed[: np.searchsorted(np.cumsum([r.num_rows for r in fixed]), MOST_ROWS, "right")]


def costs_of(finder: Finder, draws: Draws, options: ReadOptions) -> Costs:
    """They are `coarse`, with a table or without."""
    sources, passes, numbers = map(np.asarray, draws)
    costs, unknown = np.empty(len(sources), np.int64), []
    narrow = np.min_scalar_type(-1 - max(finder.rows))  # which sorts faster
    order = np.argsort(sources.astype(narrow), kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(sources.take(order))) + 1):
        rows = finder.rows.get(int(sources[own[0]]))
        known = rows.known_costs(passes.take(own), numbers.take(own)) if rows else None
        if known is None:
            unknown.append(own)
        else:
            costs[own] = known
    if unknown:
        own = np.concatenate(unknown)
        _, exact = finder.plan_with_costs((sources[own], passes[own], numbers[own]), options)
        costs[own] = coarse(exact, finder.seq_len)
    return costs


def is_large(rows: Rows) -> bool:
    num_bytes = (span.num_tokens * span.file.dtype.itemsize for span in rows.documents.spans)
    return sum(num_bytes) > MOST_BYTES_AT_THE_START


def side_file_of(rows: Rows) -> tuple[CachedStore, str]:
    """Its name has the settings that decide the rows, and a digest of samples of the files."""
    source, recipe, first = rows.source, rows.recipe, os.fspath(rows.documents.spans[0].file)
    ending = f".{rows.seq_len}.{tag([rows.fingerprint(), recipe.delimiters])[1:]}.costs"
    path = (join(source.index_dir, basename(first)) if source.index_dir else first) + ending
    return rows.documents.store_of(path), path


def computed(rows: Rows) -> CostTable:
    open_ends([rows.documents], "balance=True")
    return CostTable.of(np.concatenate([coarse(own, rows.seq_len) for own in rows.all_costs()]))


def _table_of(rows: Rows, *, fits: bool) -> CostTable:
    if rows.varies:
        return _without_costs(rows)
    cure = f"The tables of one length hold {MOST_ROWS:,} rows, and it has no room in them."
    if fits:
        if not is_large(rows):
            return computed(rows)
        store, path = side_file_of(rows)
        if store.has_file(path):
            return read_costs(store, path, rows.num_rows)
        cure = "Run `python -m pipeline_data index` on the recipe to write their costs down."
    table = _without_costs(rows)
    log.warning(
        "To balance, every rank looks up all of a step's rows of source %r, which is slow on many "
        "ranks. %s",
        rows.source.name,
        cure,
    )
    return table


def _without_costs(rows: Rows) -> CostTable:
    open_ends([rows.documents], "balance=True")
    digests = b"".join(ends.digest for ends in rows.documents.opened_ends())
    return CostTable(digest_of(digests), None)
