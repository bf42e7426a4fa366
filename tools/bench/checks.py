"""Nothing is timed before its output has been found right."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .corpus import EOT, LARGEST_ID

Fields = Mapping[str, NDArray[Any]]


class WrongOutput(Exception):
    pass


def require(condition: object, fault: str) -> None:
    if not condition:
        raise WrongOutput(fault)


def check_rows(fields: Fields, windows: NDArray[Any] | None) -> None:
    """Rows must be `windows` or, from a loader with an order of its own, different runs of text."""
    inputs = fields["input_ids"]
    if windows is None:
        windows = np.hstack([inputs, fields["targets"][:, -1:]]) if "targets" in fields else inputs
        before, after = windows[:, :-1], windows[:, 1:]
        goes_on = (after == before % LARGEST_ID + 1) | (before == EOT) | (after == EOT)
        require(goes_on.all(), "its rows are not text of the corpus")
        require(len({row.tobytes() for row in inputs}) == len(inputs), "it repeats a row")
    else:
        require(np.array_equal(inputs, windows[:, :-1]), "its input_ids are wrong")
    starts_segment = np.pad(inputs[:, :-1] == EOT, ((0, 0), (1, 0)))
    columns = np.arange(inputs.shape[1])
    expected = {
        "input_ids": inputs,
        "targets": windows[:, 1:],
        "segment_ids": starts_segment.cumsum(axis=1),
        "position_ids": columns - np.maximum.accumulate(starts_segment * columns, axis=1),
    }
    for name, array in fields.items():
        require(np.array_equal(array, expected[name]), f"its {name} are wrong")
