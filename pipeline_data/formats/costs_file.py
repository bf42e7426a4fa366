"""The `.costs` files that the `index` command writes. docs/reference/files.md has their layout."""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import TokenFileError
from ..storage.arrays import digest_of
from ..storage.store import Store

_MAGIC, _VERSION = b"PDCOSTS\0", 1
_HEADER = struct.Struct("<8sq16s8s")  # the magic, the version, `ends`, and a digest of all else


class CostTable(NamedTuple):
    ends: str  # tells which document ends the costs follow from
    costs: NDArray[np.uint16] | None  # of each row. None if they must be looked up.


def read_costs(store: Store, path: str, num_rows: int) -> CostTable:
    with store.open(path) as file:
        data = file.read(0, file.size_bytes)
    if len(data) == _HEADER.size + 2 * num_rows:
        _, _, ends, _ = _HEADER.unpack_from(data)
        costs = np.frombuffer(data, "<u2", -1, _HEADER.size)
        table = CostTable(ends.rstrip(b"\0").decode("latin-1"), costs)
        if data.startswith(_header(table)):
            return table
    raise TokenFileError(
        f"{path} is damaged or incomplete. Run `python -m pipeline_data index` on the recipe again."
    )


def write_costs(store: Store, path: str, table: CostTable) -> None:
    assert table.costs is not None
    with store.writing(path) as file:
        file.write(_header(table))
        file.write(table.costs.astype("<u2", copy=False).data)


def _header(table: CostTable) -> bytes:
    assert table.costs is not None
    ends = table.ends.encode("latin-1")
    digest = digest_of(ends + digest_of(table.costs.astype("<u2", copy=False).data))
    return _HEADER.pack(_MAGIC, _VERSION, ends, digest)
