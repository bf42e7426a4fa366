"""Looks through the tokens of one file, or a sample of them, for signs of damage."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._allow import way_round
from ...corpus.masks import Mask, check_labels
from ...errors import TokenFileError
from ...formats import dtypes
from ...formats.document_ends import Delimiters, DocumentEnds
from ...formats.token_file import TokenFile
from ..console import Advance, counted

_BLOCK_TOKENS = 2**22
_SAMPLE_BLOCKS = 32
_SAMPLE_BLOCK_TOKENS = 2**15
_MIN_TOKENS_TO_JUDGE = 256


class Expectations(NamedTuple):
    vocab_size: int | None
    delimiter: int | None
    max_run: int
    readings: list[Delimiters]  # how the delimiter may mark the end of a document
    follows_index: bool  # the source's segments come from its index, not from the delimiter
    may_lack_delimiter: bool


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
    file: TokenFile,
    ends: DocumentEnds | None,
    blocks: list[range],
    expected: Expectations,
    advance: Advance,
) -> Iterator[Problem]:
    def problem(kind: str, message: str) -> Problem:
        return Problem(kind, str(file.path), f"{file.path} {message}")

    if not blocks:
        return
    limit = expected.vocab_size or dtypes.ID_LIMIT
    runs = LongRuns(expected.max_run)
    agreement = Agreement(ends, expected.readings) if ends and expected.readings else None
    num_bad, first_bad, lacks_delimiter = 0, "", expected.delimiter is not None
    for block in blocks:
        ids = file.read(block.start, min(len(block) + 1, file.num_tokens - block.start))
        if agreement:
            agreement.add(ids, block.start)
        ids = ids[: len(block)]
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
    if lacks_delimiter and not (expected.may_lack_delimiter or (ends and expected.follows_index)):
        other = ' Or give its source boundaries="index".' if ends else ""
        yield problem(
            "delimiter",
            f"never has the delimiter {expected.delimiter} in {where}, so its documents run "
            f"together. Check the id, and that it was added (Megatron needs --append-eod).{other} "
            f"{way_round('wrong_delimiter')}",
        )
    elif agreement and (joined := agreement.joined_documents(where)):
        if expected.follows_index:
            warnings.warn(f"{file.path} {joined} Its source follows the index.", stacklevel=1)
        else:
            cure = 'If the index is right, give its source boundaries="index".'
            yield problem("index", f"{joined} Such documents share a segment with the next. {cure}")
    if agreement and (inner := agreement.inner_delimiters(where)):
        effect = "They end no segment." if expected.follows_index else "Each ends a segment."
        warnings.warn(f"{file.path} {inner} {effect}", stacklevel=1)
    if runs.count:
        length, offset, token_id = runs.longest
        yield problem(
            "run",
            f"has runs of over {expected.max_run:,} equal tokens: {runs.count:,} in {where}, the "
            f"longest {length:,} times the id {token_id} from offset {offset:,}. That is padding, "
            "a hole in a copy, or junk text. To accept it, raise --max-run.",
        )


def scan_mask(file: TokenFile, mask: Mask, blocks: list[range]) -> None:
    """It raises at the first fault."""
    has_target = False
    for block in blocks:
        has_target |= bool(mask.read(block.start, len(block)).any())
        if mask.array.layout.dtype.itemsize > 1:
            labels = mask.array.read(block.start, len(block))
            check_labels(mask, file, block.start, labels, file.read(block.start, len(block)))
    if blocks and not has_target:
        raise TokenFileError(
            f"{mask.array.path} masks all {sum(map(len, blocks)):,} tokens that were read, so "
            "nothing would be learnt from them. Write it again, with 1 for a token to train on."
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


class Agreement:
    """It is given blocks of tokens. Of several `readings` of the delimiters, the best counts."""

    def __init__(self, ends: DocumentEnds, readings: list[Delimiters]) -> None:
        self._ends, self._readings = ends, readings
        self._num_documents = 1
        self._unmarked = [0] * len(readings)  # ends without a delimiter
        self._unlisted = [0] * len(readings)  # delimiters without an end
        self._first_unmarked: dict[int, int] = {}
        self._first_id = self._last_id = -1

    def add(self, ids: NDArray[Any], offset: int) -> None:
        """`ids` has one token more than its block, unless the file ends with it."""
        self._first_id, self._last_id = self._first_id if offset else int(ids[0]), int(ids[-1])
        listed = np.unique(self._ends.between(offset, offset + len(ids)))
        self._num_documents += len(listed)
        for number, delimiters in enumerate(self._readings):
            marked = offset + delimiters.ends_in(ids)
            unmarked = np.setdiff1d(listed, marked, assume_unique=True)
            self._unmarked[number] += len(unmarked)
            self._unlisted[number] += len(marked) - (len(listed) - len(unmarked))
            if len(unmarked):
                self._first_unmarked.setdefault(number, int(unmarked[0]))

    def joined_documents(self, where: str) -> str | None:
        """Words on the documents that run into the next one, if there are any."""
        if not (count := self._unmarked[self._best]):
            return None
        # Only ends between two documents are compared. One more delimiter may be at an edge.
        eot, bos = self._readings[self._best]
        has_outer = self._first_id == bos if eot is None else self._last_id == eot
        num_delimiters = self._num_documents - 1 - count + has_outer
        return (
            f"has {counted(self._num_documents, 'document')} in {where} by {self._ends.origin}, "
            f"but {counted(num_delimiters, 'delimiter')} at their ends. The first "
            f"without one ends at offset {self._first_unmarked[self._best]:,}."
        )

    def inner_delimiters(self, where: str) -> str | None:
        if not (count := self._unlisted[self._best]):
            return None
        delimiters = counted(count, "delimiter")
        return f"has {delimiters} in {where} at which {self._ends.origin} ends no document."

    @property
    def _best(self) -> int:
        return int(np.argmin(np.add(self._unmarked, self._unlisted)))
