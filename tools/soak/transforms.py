"""What transforms make of a row of the reference, stated plainly."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline_data import Exclude, FillInTheMiddle, MaskRepeats, Recipe, Source

from ..specification import ORDER
from .scenario import File


def transformed(
    recipe: Recipe, source: Source, file: File, row: Any, step: int, pass_index: int, number: int
) -> tuple[NDArray[Any], ...]:
    """The row's inputs, targets and starts of segments. `file` is the whole source."""
    is_target, places, seq_len = row.targets >= 0, row.places, len(row.targets)
    tokens = np.append(row.input_ids, max(row.targets[-1], 0))
    if places is not None:
        tokens = np.where(places < 0, 0, file.tokens[places])
    segments = list(itertools.pairwise([*np.flatnonzero(row.opens).tolist(), seq_len]))
    for transform in source.transforms:
        if step < getattr(transform, "start_step", 0):
            continue
        is_blank = (tokens == 0) & ~np.append(is_target[0], is_target)
        if isinstance(transform, Exclude):
            numbers = np.searchsorted(file.ends, places, "right")
            is_listed = np.isin(numbers, np.array(transform.documents)) & (places >= 0)
            tokens[is_listed] = 0
            is_target &= ~is_listed[:-1] & ~is_listed[1:]
        elif isinstance(transform, MaskRepeats):
            for start, stop in segments:
                if has_run(tokens[start:stop], is_blank[start:stop], transform):
                    is_target[start:stop] = False
        elif isinstance(transform, FillInTheMiddle):
            for column, stop in segments:
                stop += stop == seq_len and places[-1] == places[-2] + 1 not in file.ends
                while stop > column and is_blank[stop - 1]:
                    stop -= 1
                stop -= stop > column and tokens[stop - 1] == recipe.eot_token_id
                start = column + (stop > column and tokens[column] == recipe.bos_token_id)
                key = recipe.seed, source.name, 0, pass_index, number, column
                tokens[start:stop] = ORDER.filled_in(tokens[start:stop].tolist(), transform, *key)
        else:
            is_target &= tokens[1:] % 7 != step % 7
    return tokens[:-1], np.where(is_target, tokens[1:], -100), row.opens


def has_run(tokens: NDArray[Any], is_blank: NDArray[np.bool_], transform: MaskRepeats) -> bool:
    for period in range(1, min(transform.max_period, len(tokens) // transform.min_count) + 1):
        repeats = (tokens[:-period] == tokens[period:]) & ~is_blank[:-period]
        if b"\1" * ((transform.min_count - 1) * period) in repeats.tobytes():
            return True
    return False
