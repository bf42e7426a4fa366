"""Which rows and columns of a step a rank gets, and which PP rank reads each row."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import _checks
from ...errors import RecipeError
from ...order.balance import in_plain_order
from ...ownership import micro_batches_per_step
from ...ranks.settings import Settings
from ...ranks.topology import Topology


class StepShape(NamedTuple):
    """Of what one rank gets in a step."""

    num_rows: int
    seq_len: int
    columns: list[slice]  # the parts of each row that this CP rank keeps
    fields: tuple[str, ...]
    micro_batch_size: int
    max_segments: int | None


class RowShare(NamedTuple):
    """One DP rank's rows of a global batch."""

    rows: NDArray[np.int64]  # of the global batch, micro-batch after micro-batch
    owned: list[NDArray[np.int64]]  # for each PP rank, the indices into `rows` that it reads
    own_rows: NDArray[np.int64]  # the rows that this PP rank reads

    def with_rows(self, rows: NDArray[np.int64], pp_rank: int) -> "RowShare":
        return RowShare(rows, self.owned, rows[self.owned[pp_rank]])


def row_share(settings: Settings, batch_size: int, micro_batch_size: int) -> RowShare:
    """Micro-batch `m` of DP rank `r` is micro-batch `m * dp_size + r` of the global batch."""
    topology = settings.topology
    num_micros = micro_batches_per_step(batch_size, topology.dp_size, micro_batch_size)
    rows = in_plain_order(batch_size, topology.dp_size, micro_batch_size)[topology.dp_rank].copy()
    indices = np.arange(len(rows)).reshape(num_micros, micro_batch_size)
    owned = [
        indices[settings.micros_of(pp_rank, num_micros)].ravel()
        for pp_rank in range(topology.pp_size)
    ]
    return RowShare(rows, owned, rows[owned[topology.pp_rank]])


def checked_layout(layout: str | None, cp_size: int) -> str:
    if layout is not None:
        return _checks.one_of("context_layout", layout, ("zigzag", "contiguous", "whole"))
    if cp_size > 1:
        raise ValueError(
            f"With cp_size {cp_size}, context_layout must say who cuts each row among the CP "
            'ranks. Pass "whole" if your trainer does, as Megatron, torchtitan and OLMo-core do: '
            'after two cuts most tokens reach no rank. Otherwise pass "zigzag" or "contiguous", '
            "whichever your attention expects."
        )
    return "whole"


def column_share(layout: str, seq_len: int, topology: Topology) -> list[slice]:
    """The columns that this CP rank keeps of each row.

    "zigzag" pairs an early chunk with a late one, which evens out the work of causal attention.
    """
    if layout == "whole":
        return [slice(0, seq_len)]
    rank, size = topology.cp_rank, topology.cp_size
    chunks = [rank, 2 * size - 1 - rank] if layout == "zigzag" and size > 1 else [rank]
    length, rest = divmod(seq_len, len(chunks) * size)
    if rest:
        raise RecipeError(
            f"With cp_size {size} the {layout} layout cuts a row into {len(chunks) * size} chunks, "
            f"but seq_len {seq_len} is not a multiple of that. Change cp_size or seq_len."
        )
    return [slice(chunk * length, (chunk + 1) * length) for chunk in chunks]
