"""The third station of a step: from a plan to the tokens of its rows."""

import operator
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from .._native import kernels
from ..errors import TokenFileError
from ..formats.dtypes import ID_LIMIT
from ..formats.masks import Mask, bad_value_error
from ..formats.stored import Stored
from ..formats.token_file import TokenFile
from .assembly import RowRule
from .batch import Batch
from .compact import Bytes, CompactRows
from .file_table import FileTable, Recovery, TableRow
from .marks import Marks, blank_marks
from .plan import Plan

Requests = list[Future[bytes] | None]  # for each piece, its tokens and its mask; None if local


class Reading(NamedTuple):
    """How to read one plan."""

    num_threads: int = 1
    tally: Counter[str] | None = None  # counts requests and retries
    requests: Requests | None = None  # if `request` has been called for the plan already


DEFAULT_READING = Reading()


class TokenFiles:
    """The files that a plan's `file` is an index into, with their loss masks."""

    def __init__(
        self, files: Sequence[TokenFile], masks: Sequence[Mask | None], vocab_size: int | None
    ) -> None:
        self._files, self._masks, self.vocab_size = files, masks, vocab_size
        dtypes = {file.dtype for file in files}
        # The bytes of a token in a compact row, whichever dtype its file has.
        self.width = 2 if all(dtype.itemsize <= 2 for dtype in dtypes) else 4
        limits = {dtype: min(np.iinfo(dtype).max + 1, vocab_size or ID_LIMIT) for dtype in dtypes}
        rows, mask_rows = [], list[TableRow]()
        for file, mask in zip(files, masks, strict=True):
            rows.append(
                TableRow(
                    file.stored, limits[file.dtype], len(files) + len(mask_rows) if mask else -1
                )
            )
            mask_rows += [TableRow(mask.stored)] if mask else []
        self.table, self.has_masks = FileTable(rows + mask_rows), bool(mask_rows)
        sizes = [[s.layout.dtype.itemsize for s in self.parts_of(f) if s] for f in range(len(rows))]
        self._bytes_a_token = list(map(sum, sizes))

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenFiles, (self._files, self._masks, self.vocab_size)

    def parts_of(self, file: int) -> tuple[Stored, Stored | None]:
        """Its tokens and its mask."""
        stored, _, mask = self.table.rows[file]
        return stored, self.table.rows[mask].stored if mask >= 0 else None

    def stored_bytes(self, plan: Plan) -> int:
        """How many bytes the pieces of `plan` take in their files, masks included."""
        sizes = map(self._bytes_a_token.__getitem__, plan.file.tolist())
        return sum(map(operator.mul, sizes, plan.length.tolist()))

    def num_requests(self, file: int) -> int:
        """For each piece of this file."""
        return sum(part.is_remote for part in self.parts_of(file) if part)

    def request(self, plan: Plan, tally: Counter[str] | None) -> Requests:
        """Start to fetch what is remote: one request for each piece, and one for its mask."""
        pieces = zip(plan.file.tolist(), plan.offset.tolist(), plan.length.tolist(), strict=True)
        return [
            part.request(*part.range_of(offset, length), tally) if part and part.is_remote else None
            for file, offset, length in pieces
            for part in self.parts_of(file)
        ]


def cancel(requests: Requests) -> None:
    for request in filter(None, requests):
        request.cancel()


class RowReader:
    """Reads plans of one `seq_len`, and checks their ids.

    The kernel reads local files itself, without the GIL. Remote pieces are fetched first, and
    handed to the kernel.
    """

    def __init__(self, files: TokenFiles, rule: RowRule) -> None:
        self.files, self.rule = files, rule
        self.row_bytes = (rule.seq_len + 1) * files.width
        self.kernel = kernels.Reader(files.table.kernel, rule.seq_len, files.width)
        self.is_plain = not (files.has_masks or files.table.has_remote_files)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowReader, (self.files, self.rule)

    def read(self, plan: Plan, how: Reading = DEFAULT_READING) -> CompactRows:
        tokens = np.empty((len(plan.source), self.row_bytes), np.uint8)
        return CompactRows(tokens, self._read(plan, None, tokens, how))

    def read_and_assemble(
        self, plan: Plan, batch: Batch, marks: Marks | None = None, how: Reading = DEFAULT_READING
    ) -> None:
        """`read` and `assemble` in one pass, while each row is still in the processor's cache."""
        self._read(plan, self.rule.outputs(batch, len(plan.source), marks), None, how)

    def _read(
        self, plan: Plan, outputs: "kernels.Assembly | None", tokens: Bytes | None, how: Reading
    ) -> Marks | None:
        """Returns the plan's marks, with the loss masks added."""
        remote, marked = None, plan
        if not self.is_plain:
            remote, marked = self._fetch(plan, how), self._with_fresh_marks(plan)
        failure = self.kernel.read(marked, outputs, tokens, how.num_threads, remote)
        if not failure:
            return marked.marks
        recovery = Recovery(self.files.table, how.tally)
        remote = remote or [None] * (2 * len(plan.file))
        fetched = remote.copy()
        while failure:
            piece, cause, detail, file, row = failure
            if cause in ("id", "mask"):
                raise self._value_error(file, int(plan.offset[piece]) + detail, cause)
            recovery.after(file, cause, detail)
            if cause == "touched":  # anything that was read may be wrong
                row, fetched, marked = 0, remote.copy(), self._with_fresh_marks(plan)
            elif row < len(plan.source):
                # Read the failed piece here, so that every attempt gets further than the last.
                stored, is_mask = self.files.table.rows[file].stored, file != plan.file[piece]
                wanted = stored.range_of(int(plan.offset[piece]), int(plan.length[piece]))
                fetched[2 * piece + is_mask] = recovery.read(file, *wanted)
            failure = self.kernel.read(marked, outputs, tokens, how.num_threads, fetched, row)
        return marked.marks

    def _with_fresh_marks(self, plan: Plan) -> Plan:
        if not self.files.has_masks:
            return plan
        is_blank = plan.marks is None
        marks = (
            blank_marks(len(plan.source), self.rule.seq_len) if is_blank else np.array(plan.marks)
        )
        return Plan(*plan[:6], marks, plan.column)

    def _fetch(self, plan: Plan, how: Reading) -> list[bytes | None] | None:
        if not self.files.table.has_remote_files:
            return None
        requests = how.requests or self.files.request(plan, how.tally)
        try:
            return [request.result() if request else None for request in requests]
        except BaseException:
            cancel(requests)
            raise

    def _value_error(self, file: int, offset: int, cause: str) -> TokenFileError:
        stored, vocab_size = self.files.table.rows[file].stored, self.files.vocab_size
        value, (format, dtype, _, _) = int(stored.read(offset, 1)[0]), stored.layout
        if cause == "mask":
            return bad_value_error(stored.path, value)
        rule = f"vocab_size is {vocab_size:,}" if vocab_size else "ids run from 0 to 2**32 - 1"
        suspects = [f"the dtype ({dtype.name}) is wrong"] * (format == "raw")
        suspects += ["another tokenizer wrote the file"] * bool(vocab_size)
        causes = ", or ".join([*suspects, "the file is damaged"])
        return TokenFileError(
            f"{stored.path} has the id {value:,} at offset {offset:,}, but {rule}. "
            f"Find out whether {causes}: `python -m pipeline_data check` helps."
        )
