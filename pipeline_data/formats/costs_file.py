"""The `.costs` files that the `index` command writes. docs/reference/files.md has their layout."""

import struct
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import TokenFileError
from ..storage.arrays import digest_of
from ..storage.store import Store

_MAGIC, _VERSION = b"PDCOSTS\0", 1
_HEADER = struct.Struct("<8sq8s")  # the magic, the version, and the digest


class CostTable(NamedTuple):
    digest: bytes  # of the costs, or without them of the document ends that they follow from
    costs: NDArray[np.uint16] | None  # of each row. None if they must be looked up.

    @classmethod
    def of(cls, costs: NDArray[np.uint16]) -> Self:
        return cls(digest_of(costs.astype("<u2", copy=False).data), costs)


def read_costs(store: Store, path: str, num_rows: int) -> CostTable:
    with store.open(path) as file:
        data = file.read(0, file.size_bytes)
    if len(data) == _HEADER.size + 2 * num_rows:
        table = CostTable.of(np.frombuffer(data, "<u2", -1, _HEADER.size))
        if data.startswith(_HEADER.pack(_MAGIC, _VERSION, table.digest)):
            return table
    raise TokenFileError(
        f"{path} is damaged or incomplete. Run `python -m pipeline_data index` on the recipe again."
    )


def write_costs(store: Store, path: str, table: CostTable) -> None:
    assert table.costs is not None
    with store.writing(path) as file:
        file.write(_HEADER.pack(_MAGIC, _VERSION, table.digest))
        file.write(table.costs.astype("<u2", copy=False).data)
