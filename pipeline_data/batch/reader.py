"""From a plan to the tokens of its rows, with their loss masks."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._native import kernels
from ..corpus.masks import Mask, bad_value_error
from ..errors import TokenFileError
from ..formats.dtypes import ID_LIMIT
from ..formats.token_file import TokenFile
from ..rows.plan import Marks, Plan, blank_marks, marks_bytes
from ..storage.arrays import FileArray
from ..storage.ranges import (
    DEFAULT_OPTIONS,
    Fetched,
    FileTable,
    Miss,
    Range,
    ReadOptions,
    Requests,
    joined,
    read_ranges,
)
from .assembly import Bytes, CompactRows, RowRule
from .changes import Change, Edit, Editable, counter_of
from .fields import Batch

Edits = Sequence[tuple[Change, Edit]]


class TokenFiles:
    """The files that a plan's `file` is an index into, with their loss masks."""

    def __init__(
        self,
        files: Sequence[TokenFile],
        masks: Sequence[Mask | None],
        vocab_size: int | None,
        largest_id: int = 0,
    ) -> None:
        """`largest_id` is that which a transform may write."""
        self._arguments, self.vocab_size = (files, masks, vocab_size, largest_id), vocab_size
        dtypes = {file.dtype for file in files}
        # The bytes of a token in a compact row, whichever dtype its file has.
        self.width = 2 if largest_id < 2**16 and all(dtype.itemsize <= 2 for dtype in dtypes) else 4
        limits = {dtype: min(np.iinfo(dtype).max + 1, vocab_size or ID_LIMIT) for dtype in dtypes}
        arrays, self._mask_places = [file.array for file in files], []  # masks follow all tokens
        for mask in masks:
            self._mask_places.append(len(arrays) if mask else -1)
            if mask:
                arrays.append(mask.array)
        self.table = FileTable(arrays, [limits[file.dtype] for file in files], self._mask_places)
        self.has_masks = len(arrays) > len(files)
        self._bytes_a_token = [
            sum(array.layout.dtype.itemsize for array in self.arrays_of(file).values())
            for file in range(len(files))
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenFiles, self._arguments

    def arrays_of(self, file: int) -> dict[int, FileArray]:
        """Its tokens and any mask, by their places in the table."""
        places = file, self._mask_places[file]
        return {place: self.table.arrays[place] for place in places if place >= 0}

    def stored_bytes(self, plan: Plan) -> int:
        """How many bytes the pieces of `plan` take in their files, masks included."""
        sizes = map(self._bytes_a_token.__getitem__, plan.file.tolist())
        return sum(map(operator.mul, sizes, plan.length.tolist()))

    def request(self, plan: Plan, tally: Counter[str] | None) -> Requests:
        """Start to fetch what the kernel would miss."""
        return self.table.request(self.runs_of(plan), tally)

    def runs_of(self, plan: Plan) -> Iterator[list[Range]]:
        """A range for each piece, and for its mask. Those of one row are joined."""
        columns = (numbers.tolist() for numbers in (plan.row, plan.file, plan.offset, plan.length))
        for _, pieces in itertools.groupby(zip(*columns, strict=True), operator.itemgetter(0)):
            yield from joined(
                (place, *array.range_of(offset, length))
                for _, file, offset, length in pieces
                for place, array in self.arrays_of(file).items()
            )


class RowReader:
    """Reads plans of one `seq_len`, and checks their ids."""

    def __init__(self, files: TokenFiles, rule: RowRule) -> None:
        self.files, self.rule = files, rule
        self.row_bytes = (rule.seq_len + 1) * files.width
        self.kernel = kernels.Reader(files.table.kernel, rule.seq_len, files.width)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowReader, (self.files, self.rule)

    def read(
        self, plan: Plan, options: ReadOptions = DEFAULT_OPTIONS, edits: Edits = ()
    ) -> CompactRows:
        tokens = np.empty((len(plan.source), self.row_bytes), np.uint8)
        if not edits:
            return CompactRows(tokens, self._read(plan, None, tokens, options))
        # An assembly without fields decides the segments, which the edits then cannot move.
        seq_len = self.rule.seq_len
        marks = np.empty((len(tokens), marks_bytes(seq_len)), np.uint8)
        self._read(plan, self.rule.outputs(Batch(), len(tokens), marks), tokens, options)
        ids = tokens.view(f"u{self.files.width}")
        editable = Editable(ids, marks, kernels.RowEditor(tokens, marks, seq_len))
        for change, edit in edits:
            num_touched = edit(editable)
            if options.tally is not None:
                options.tally[counter_of(change)] += num_touched
        return CompactRows(tokens, marks)

    def read_and_assemble(
        self,
        plan: Plan,
        outputs: "kernels.Assembly",
        options: ReadOptions = DEFAULT_OPTIONS,
        edits: Edits = (),
    ) -> None:
        """Without `edits` both are one pass, while each row is still in the processor's cache."""
        if edits:
            outputs.fill(np.arange(len(plan.source)), *self.read(plan, options, edits))
        else:
            self._read(plan, outputs, None, options)

    def _read(
        self,
        plan: Plan,
        outputs: "kernels.Assembly | None",
        tokens: Bytes | None,
        options: ReadOptions,
    ) -> Marks | None:
        """Returns the plan's marks, with the loss masks added."""
        files, marked, row = self.files, plan, 0

        def attempt(fetched: Fetched, restarts: bool) -> Sequence[Miss]:
            nonlocal marked, row
            if restarts:
                marked, row = self._with_fresh_marks(plan) if files.has_masks else plan, 0
            failure = self.kernel.read(marked, outputs, tokens, options.num_threads, fetched, row)
            if not failure:
                return ()
            piece, cause, detail, file, row = failure
            offset, length = int(plan.offset[piece]), int(plan.length[piece])
            if cause in ("id", "mask"):
                raise self._value_error(file, offset + detail, cause)
            return [((file, *files.table.arrays[file].range_of(offset, length)), cause, detail)]

        if files.table.max_requests and options.requests is None:
            options = options._replace(requests=files.request(plan, options.tally))
        read_ranges(files.table, attempt, options)
        return marked.marks

    def _with_fresh_marks(self, plan: Plan) -> Plan:
        """The kernel adds masks to them."""
        if plan.marks is None:
            return Plan(*plan[:6], blank_marks(len(plan.source), self.rule.seq_len), plan.column)
        return Plan(*plan[:6], plan.marks.copy(), plan.column)

    def _value_error(self, file: int, offset: int, cause: str) -> TokenFileError:
        array, vocab_size = self.files.table.arrays[file], self.files.vocab_size
        value, (format, dtype, _, _) = int(array.read(offset, 1)[0]), array.layout
        if cause == "mask":
            return bad_value_error(array.path, value)
        rule = f"vocab_size is {vocab_size:,}" if vocab_size else "ids run from 0 to 2**32 - 1"
        suspects = []
        if format == "raw":
            suspects.append(f"the dtype ({dtype.name}) is wrong")
        if vocab_size:
            suspects.append("another tokenizer wrote the file")
        causes = ", or ".join([*suspects, "the file is damaged"])
        return TokenFileError(
            f"{array.path} has the id {value:,} at offset {offset:,}, but {rule}. "
            f"Find out whether {causes}: `python -m pipeline_data check` helps."
        )
