"""From compact rows to the fields of a batch."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .._native import kernels
from ..rows.plan import Marks, marks_bytes
from .fields import Batch

Bytes = NDArray[np.uint8]


class CompactRows(NamedTuple):
    """Rows at 2 or 4 bytes a token. Their fields take 28 bytes a token, once they are assembled."""

    tokens: Bytes  # [rows, (seq_len + 1) * width]
    marks: Marks | None = None

    @staticmethod
    def room(num_rows: int, seq_len: int, width: int, has_marks: bool) -> Bytes:
        """For `from_bytes`, so that rows can be read into the message that carries them."""
        row_bytes = (seq_len + 1) * width + (marks_bytes(seq_len) if has_marks else 0)
        return np.empty(num_rows * row_bytes, np.uint8)

    def first(self, count: int) -> "CompactRows":
        return CompactRows(self.tokens[:count], None if self.marks is None else self.marks[:count])

    def to_bytes(self) -> Bytes:
        if self.marks is None:
            return self.tokens.reshape(-1)
        return np.concatenate([self.tokens, self.marks], axis=None)

    @classmethod
    def from_bytes(cls, data: Bytes, num_rows: int, seq_len: int, width: int) -> Self:
        """Views of `data`. Its size shows whether it has marks."""
        row_bytes = (seq_len + 1) * width
        tokens, marks = data[: num_rows * row_bytes], data[num_rows * row_bytes :]
        return cls(
            tokens.reshape(num_rows, row_bytes),
            marks.reshape(num_rows, marks_bytes(seq_len)) if len(marks) else None,
        )


class RowRule(NamedTuple):
    """How delimiters divide a row into segments."""

    seq_len: int
    eot_token_id: int = -1  # -1: none. Without both, a row is one segment.
    bos_token_id: int = -1
    ignore_boundary_targets: bool = False

    def outputs(
        self, batch: Batch, num_rows: int, marks: Marks | None = None, is_cold: bool = False
    ) -> "kernels.Assembly":
        """The arrays to fill, and this rule, in the form that the kernels take."""
        seq_len, eot_token_id, bos_token_id, ignore_boundary_targets = self
        try:
            return kernels.Assembly(
                num_rows,
                seq_len,
                eot_token_id,
                bos_token_id,
                ignore_boundary_targets,
                batch.input_ids,
                batch.targets,
                batch.segment_ids,
                batch.position_ids,
                marks,
                is_cold,
            )
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"out must be an earlier Batch of {num_rows} rows of {seq_len} tokens: {error}"
            ) from None
