"""Compact rows: what is read for a plan, and what travels between the PP ranks."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .marks import Marks, marks_bytes

Bytes = NDArray[np.uint8]


class CompactRows(NamedTuple):
    """Rows at 2 or 4 bytes a token. Their fields take 28 bytes a token, once they are assembled."""

    tokens: Bytes  # [rows, (seq_len + 1) * width]
    marks: Marks | None = None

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
