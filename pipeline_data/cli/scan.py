"""Looks through the tokens of one file, or a sample of them, for signs of damage."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..formats import dtypes
from ..formats.token_file import TokenFile

_BLOCK_TOKENS = 2**22
_SAMPLE_BLOCKS = 32
_SAMPLE_BLOCK_TOKENS = 2**15
_MIN_TOKENS_TO_JUDGE = 256


class Expectations(NamedTuple):
    vocab_size: int | None
    delimiter: int | None
    max_run: int


class Problem(NamedTuple):
    kind: str
    file: str | None
    message: str


def blocks_to_read(num_tokens: int, full: bool) -> list[range]:
    """All of a file, or blocks that are spread evenly from its first token to its last."""
    if full or num_tokens <= _SAMPLE_BLOCKS * _SAMPLE_BLOCK_TOKENS:
        whole = range(num_tokens)
        return [whole[start : start + _BLOCK_TOKENS] for start in whole[::_BLOCK_TOKENS]]
    last = num_tokens - _SAMPLE_BLOCK_TOKENS
    starts = (last * block // (_SAMPLE_BLOCKS - 1) for block in range(_SAMPLE_BLOCKS))
    return [range(start, start + _SAMPLE_BLOCK_TOKENS) for start in starts]


def scan(
    file: TokenFile, blocks: list[range], expected: Expectations, advance: Callable[[int], object]
) -> Iterator[Problem]:
    def problem(kind: str, message: str) -> Problem:
        return Problem(kind, str(file.path), f"{file.path} {message}")

    if not blocks:
        return
    limit = expected.vocab_size or dtypes.ID_LIMIT
    runs = LongRuns(expected.max_run)
    num_bad, first_bad, lacks_delimiter = 0, "", expected.delimiter is not None
    for block in blocks:
        ids = file.read(block.start, len(block))
        if block.start == 0 and file.format == "raw" and (sign := _wrong_dtype(ids, expected)):
            yield problem("dtype", f"is probably not {file.dtype.name}: {sign}")
        if int(ids.min()) < 0 or int(ids.max()) >= limit:
            bad = np.flatnonzero(ids.astype(np.uint64) >= limit)  # negative ones wrap around
            first_bad = first_bad or f"{int(ids[bad[0]]):,} at offset {block[bad[0]]:,}"
            num_bad += len(bad)
        lacks_delimiter = lacks_delimiter and not np.any(ids == expected.delimiter)
        runs.add(ids, block.start)
        advance(len(block))
    runs.end()
    num_read = sum(map(len, blocks))
    where = f"{'its' if num_read == file.num_tokens else 'a sample of'} {num_read:,} tokens"
    if num_bad:
        yield problem(
            "ids",
            f"has ids outside 0 to {limit - 1:,}: {num_bad:,} in {where}, the first {first_bad}. "
            "The file is damaged, or the dtype, vocab_size or tokenizer is wrong.",
        )
    if lacks_delimiter:
        yield problem(
            "delimiter",
            f"never has the delimiter {expected.delimiter} in {where}, so its documents run "
            "together. Check the id, and that it was added (Megatron needs --append-eod).",
        )
    if runs.count:
        length, offset, token_id = runs.longest
        yield problem(
            "run",
            f"has runs of over {expected.max_run:,} equal tokens: {runs.count:,} in {where}, the "
            f"longest {length:,} times the id {token_id} from offset {offset:,}. That is padding, "
            "a hole in a copy, or junk text. To accept it, raise --max-run.",
        )


def _wrong_dtype(ids: NDArray[Any], expected: Expectations) -> str | None:
    """Why a headerless file that starts with `ids` seems to have another dtype, and which."""
    if ids.itemsize <= 2 and (expected.vocab_size or 0) > 256**ids.itemsize:
        wider = dtypes.wider_dtype(ids.dtype)
        return f"that cannot hold a vocab_size of {expected.vocab_size:,}. Try {wider}."
    if len(ids) >= _MIN_TOKENS_TO_JUDGE and (found := dtypes.suspect(ids[:_SAMPLE_BLOCK_TOKENS])):
        return f"{found.sign}. Try {found.likely_dtype}."
    return None


class LongRuns:
    """The runs of one token that are longer than `max_run`, also across adjoining blocks."""

    def __init__(self, max_run: int) -> None:
        self.count = 0
        self.longest = (0, 0, 0)  # length, offset, id
        self._max_run = max_run
        self._open = (0, 0, 0)  # the run at the end of the last block

    def add(self, ids: NDArray[Any], offset: int) -> None:
        # Equal neighbours are rare, so only they are listed: `edges` pairs first and last tokens.
        same = np.concatenate(([False], ids[1:] == ids[:-1], [False]))
        edges = np.flatnonzero(same[1:] != same[:-1]).reshape(-1, 2)
        long = edges[edges[:, 1] - edges[:, 0] >= self._max_run]
        head = int(edges[0, 1]) + 1 if same[1] else 1
        tail = int(edges[-1, 0]) if same[-2] else len(ids) - 1
        inner = long[(long[:, 0] > 0) & (long[:, 1] < len(ids) - 1)]
        self._extend(head, offset, int(ids[0]))
        if head < len(ids):
            for first, last in inner.tolist():
                self._extend(last + 1 - first, offset + first, int(ids[first]))
            self._extend(len(ids) - tail, offset + tail, int(ids[-1]))

    def end(self) -> None:
        if self._open[0] > self._max_run:
            self.count += 1
            self.longest = max(self.longest, self._open, key=lambda run: run[0])

    def _extend(self, length: int, offset: int, token_id: int) -> None:
        open_length, open_offset, open_id = self._open
        if (open_offset + open_length, open_id) == (offset, token_id):
            self._open = (open_length + length, open_offset, token_id)
        else:
            self.end()
            self._open = (length, offset, token_id)
