"""The row space of rows that follow document ends: packed rows, and windows with an index."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._native import kernels
from ..formats.document_ends import DocumentEnds
from ..order.schedule import Numbers
from .file_table import FileTable, Recovery, TableRow
from .marks import Marks, marks_bytes
from .plan import Plan
from .reader import Reading, cancel

Table = NDArray[np.int64]
Range = tuple[int, int, int]  # an index file, an offset and a number of bytes


class Part(NamedTuple):
    """Rows that the kernel can work out from one entry. csrc/document_rows.pxi has the same."""

    num_rows: int  # in the kernel's table, the number of its first row takes this place
    file: int
    first_token: int  # of its span
    num_tokens: int
    packing: int
    multiple: int = 1
    group: int = 0


class Facts(NamedTuple):
    """What the kernel tells of a row: its cost of attention, and then the counts of its group."""

    cost: Any
    rows: Any
    tokens: Any
    documents: Any
    overlong: Any  # documents that are longer than a row
    cut: Any  # other documents that are not in one piece


class Indexes:
    """The document ends of a split's files, as the kernel takes them."""

    def __init__(self, ends: Sequence[DocumentEnds | None]) -> None:
        self.ends = ends
        files, memory, rows = list[TableRow](), [np.empty(0, np.int64)], []
        memory_bytes, no_ends = 0, DocumentEnds("", num_tokens=0, num_ends=0)
        for own in ends:
            own = own or no_ends
            place = (len(files), own.first_byte) if own.stored else (-1, memory_bytes)
            rows.append(
                (
                    *place,
                    own.num_ends,
                    own.num_tokens,
                    own.shift,
                    own.offsets_byte,
                    own.num_sequences,
                )
            )
            if own.stored:
                files.append(TableRow(own.stored))
            elif own.memory is not None:
                memory.append(own.memory)
                memory_bytes += own.memory.nbytes
        self.files, self.memory = FileTable(files), np.concatenate(memory)
        self.table = np.array(rows, np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return Indexes, (self.ends,)


class DocumentRows:
    """To find a row, the kernel looks up its documents, and if need be packs their group."""

    def __init__(
        self,
        indexes: Indexes,
        parts: Mapping[int, Table],
        seq_len: int,
        ignore_boundary_targets: bool = False,
    ) -> None:
        """`parts` has a table of `Part`s for each source to serve."""
        self._arguments = indexes, parts, seq_len, ignore_boundary_targets
        self._indexes, self._marks_bytes = indexes, marks_bytes(seq_len)
        self.sources: Collection[int] = parts
        self._first_rows = np.zeros(max(parts) + 1, np.int64)
        sizes = [int(own[:, 0].sum()) for own in parts.values()]
        self._first_rows[list(parts)] = np.cumsum(sizes) - sizes
        table = np.vstack(list(parts.values()))
        table[:, 0] = np.cumsum(table[:, 0]) - table[:, 0]
        self._kernel = kernels.DocumentRows(
            indexes.files.kernel,
            indexes.memory,
            indexes.table,
            table,
            seq_len,
            ignore_boundary_targets,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return DocumentRows, self._arguments

    def plan(self, source: Numbers, pass_index: Numbers, number: Numbers, how: Reading) -> Plan:
        marks = np.empty((len(source), self._marks_bytes), np.uint8)
        (row, file, offset, length, column), _ = self._find(source, number, marks, how)
        return Plan(source, pass_index, row, file, offset, length, marks, column)

    def facts(self, source: Numbers, number: Numbers, how: Reading) -> Facts:
        """Each of them is an array with an entry for each row."""
        return Facts(*self._find(source, number, None, how)[1].T)

    def _find(
        self, source: Numbers, number: Numbers, marks: Marks | None, how: Reading
    ) -> tuple[Sequence[Numbers], Table]:
        """The kernel says which ranges of an index it could not read. With those it tries again."""
        rows = self._first_rows.take(source) + number
        facts = np.empty((len(rows), len(Facts._fields)), np.int64)
        fetched: dict[Range, bytes] = {}
        recovery = None
        while True:
            pieces, failures = self._kernel.find(rows, marks, facts, how.num_threads, fetched)
            if not failures:
                return pieces, facts
            recovery = recovery or Recovery(self._indexes.files, how.tally)
            for file, cause, _, _ in failures:
                if cause == "index" and (ends := self._indexes.ends[file]):
                    raise ends.damage_error()
            local = {
                at[0]: (cause, detail) for _, cause, detail, at in failures if cause != "remote"
            }
            for index_file, (cause, detail) in local.items():
                recovery.after(index_file, cause, detail)
            if any(cause == "touched" for cause, _ in local.values()):
                fetched.clear()  # anything that was read may be wrong
            else:
                fetched |= self._fetch({at for *_, at in failures}, recovery, how)

    def _fetch(self, ranges: set[Range], recovery: Recovery, how: Reading) -> dict[Range, bytes]:
        fetched, requests = {}, {}
        try:
            for wanted in ranges:
                stored = self._indexes.files.rows[wanted[0]].stored
                if stored.is_remote:
                    requests[wanted] = stored.request(*wanted[1:], how.tally, is_urgent=True)
                else:
                    fetched[wanted] = recovery.read(*wanted)
            return fetched | {wanted: request.result() for wanted, request in requests.items()}
        finally:
            cancel([*requests.values()])
