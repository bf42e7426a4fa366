"""The last station of a step: from compact rows to the fields of a batch."""

from collections.abc import Iterable
from typing import NamedTuple

from .._native import kernels
from ..order.schedule import Numbers
from .batch import Batch
from .compact import CompactRows
from .marks import Marks


class RowRule(NamedTuple):
    """How delimiters divide a row into segments."""

    seq_len: int
    eot_token_id: int = -1  # -1: none. Without both, a row is one segment.
    bos_token_id: int = -1
    ignore_boundary_targets: bool = False

    def outputs(self, batch: Batch, num_rows: int, marks: Marks | None) -> "kernels.Assembly":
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
            )
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"out must be an earlier Batch of {num_rows} rows of {seq_len} tokens: {error}"
            ) from None


def assemble(
    rule: RowRule, parts: Iterable[tuple[Numbers, CompactRows]], batch: Batch, marks: Marks
) -> None:
    """Fill `batch`, and write each row's complete marks. Each part comes with its row numbers."""
    outputs = rule.outputs(batch, len(marks), marks)
    for rows, compact in parts:
        outputs.fill(rows, compact.tokens, compact.marks)
