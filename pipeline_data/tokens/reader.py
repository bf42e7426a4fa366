"""The third station of a step: from a plan to the tokens of its rows."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._native import kernels
from ..errors import TokenFileError
from ..formats.dtypes import ID_LIMIT
from ..formats.token_file import TokenFile, changed_error, read_bytes
from ..storage.local import unreadable
from ..storage.paths import LOCAL, store_of
from .assembly import RowRule
from .batch import Batch
from .compact import CompactRows
from .marks import Marks
from .plan import Plan


class FileEntry(NamedTuple):
    """What the kernel needs to know to read a file."""

    path: bytes
    size_bytes: int
    header_bytes: int
    head_bytes: int  # of the first tokens, which `head_checksum` covers
    head_checksum: int
    item_bytes: int
    is_swapped: bool  # the file has the other byte order
    id_limit: int  # an id from here on is an error


class RowReader:
    """Reads the plans whose `file` is an index into `files`, and checks their ids.

    The kernel reads local files itself, without the GIL. It opens them on demand, and all readers
    of a process share one bounded set of open files. Pieces in any other store are fetched first,
    and handed to the kernel.
    """

    def __init__(self, files: Sequence[TokenFile], rule: RowRule, vocab_size: int | None) -> None:
        self.rule = rule
        self._files, self._vocab_size = files, vocab_size
        dtypes = {file.dtype for file in files}
        # The bytes of a token in a compact row, whichever dtype its file has.
        self.width = 2 if all(dtype.itemsize <= 2 for dtype in dtypes) else 4
        self.row_bytes = (rule.seq_len + 1) * self.width
        limits = {dtype: min(np.iinfo(dtype).max + 1, vocab_size or ID_LIMIT) for dtype in dtypes}
        entries = tuple(_entry(file, limits[file.dtype]) for file in files)
        self.kernel = kernels.FileTable(entries, rule.seq_len, self.width)
        self._item_bytes = np.array([entry.item_bytes for entry in entries])
        self._remote = {i for i, file in enumerate(files) if store_of(os.fspath(file)) is not LOCAL}

    def __reduce__(self) -> tuple[Any, ...]:
        return RowReader, (self._files, self.rule, self._vocab_size)

    @property
    def is_local(self) -> bool:
        return not self._remote

    def read(self, plan: Plan, num_threads: int = 1) -> CompactRows:
        tokens = np.empty((len(plan.source), self.row_bytes), np.uint8)
        fetched = self._fetch(plan) if self._remote else None
        if failure := self.kernel.read(plan, None, tokens, num_threads, fetched):
            raise self._error(plan, *failure)
        return CompactRows(tokens, plan.marks)

    def read_and_assemble(
        self, plan: Plan, batch: Batch, marks: Marks | None = None, num_threads: int = 1
    ) -> None:
        """`read` and `assemble` in one pass, while each row is still in the processor's cache."""
        outputs = self.rule.outputs(batch, len(plan.source), marks)
        fetched = self._fetch(plan) if self._remote else None
        if failure := self.kernel.read(plan, outputs, None, num_threads, fetched):
            raise self._error(plan, *failure)

    def stored_bytes(self, plan: Plan) -> int:
        """How many bytes the pieces of `plan` take in their files."""
        return int(self._item_bytes.take(plan.file) @ plan.length)

    def _fetch(self, plan: Plan) -> list[bytes | None]:
        pieces = zip(plan.file.tolist(), plan.offset.tolist(), plan.length.tolist(), strict=True)
        return [
            read_bytes(self._files[file], offset, length) if file in self._remote else None
            for file, offset, length in pieces
        ]

    def _error(self, plan: Plan, piece: int, cause: str, detail: int) -> TokenFileError:
        file = self._files[int(plan.file[piece])]
        if cause == "errno":
            return unreadable(os.fspath(file), OSError(detail, os.strerror(detail)))
        if cause == "id":
            return _bad_id_error(file, int(plan.offset[piece]) + detail, self._vocab_size)
        return changed_error(file)


def _entry(file: TokenFile, id_limit: int) -> FileEntry:
    return FileEntry(
        path=os.fsencode(file),
        size_bytes=file.layout.size_bytes,
        header_bytes=file.layout.header_bytes,
        head_bytes=file.fingerprint.num_bytes,
        head_checksum=file.fingerprint.checksum,
        item_bytes=file.dtype.itemsize,
        is_swapped=not file.dtype.isnative,
        id_limit=id_limit,
    )


def _bad_id_error(file: TokenFile, offset: int, vocab_size: int | None) -> TokenFileError:
    token_id = int(file.read(offset, 1)[0])
    rule = f"vocab_size is {vocab_size:,}" if vocab_size else "ids run from 0 to 2**32 - 1"
    suspects = [f"the dtype ({file.dtype.name}) is wrong"] * (file.format == "raw")
    suspects += ["another tokenizer wrote the file"] * bool(vocab_size)
    causes = ", or ".join([*suspects, "the file is damaged"])
    return TokenFileError(
        f"{file.path} has the id {token_id:,} at offset {offset:,}, but {rule}. "
        f"Find out whether {causes}: `python -m pipeline_data check` helps."
    )
