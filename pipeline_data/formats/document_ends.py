"""Where the documents of a token file end. csrc/document_ends.pxi searches the same layouts."""

import bisect
import contextlib
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import TokenFileError
from ..storage.arrays import FileArray, ReadBytes, digest_of, sample_ranges

Ends = NDArray[np.int64]

_SAMPLE_ENDS = 512
_BLOCK_ENDS = 2**20


class Delimiters(NamedTuple):
    """With both, a document ends only where the first is followed by the second."""

    eot_token_id: int | None
    bos_token_id: int | None

    @property
    def ids(self) -> list[int]:
        return [token_id for token_id in self if token_id is not None]

    def ends_in(self, tokens: NDArray[np.integer]) -> Ends:
        """Each `i` at which a document starts, from 1 to `len(tokens) - 1`."""
        is_end = np.full(max(0, len(tokens) - 1), bool(self.ids))
        if self.eot_token_id is not None:
            is_end &= tokens[:-1] == self.eot_token_id
        if self.bos_token_id is not None:
            is_end &= tokens[1:] == self.bos_token_id
        return np.flatnonzero(is_end) + 1


class DocumentEnds(NamedTuple):
    """The end of each document but the last, which ends with the file. They are sorted.

    They are `num_ends` int64 from `first_byte` on, in an index file or in `memory`.
    """

    origin: str  # the file to blame
    num_tokens: int
    num_ends: int
    array: FileArray | None = None
    memory: Ends | None = None
    first_byte: int = 0
    shift: int = 0  # Megatron stores bytes: this many bits turn them into tokens
    # If a document may be several sequences, what is stored is the number of the sequence after
    # it, and the offsets of the sequences start at this byte.
    offsets_byte: int = -1
    num_sequences: int = 0
    delimiters: Delimiters | None = None  # if the ends were found by a scan
    digest: bytes = b""  # of a sample, whatever its layout: states hold it

    @classmethod
    def in_memory(
        cls, origin: str, num_tokens: int, ends: Ends, delimiters: Delimiters | None
    ) -> Self:
        found = cls(origin, num_tokens, len(ends), memory=ends, delimiters=delimiters)
        return found.with_digest(found._read_memory)

    def with_digest(self, read: ReadBytes) -> Self:
        """A copy whose `digest` is set from a sample of the ends. It raises if that is damaged."""
        parts = sample_ranges(self.num_ends, _SAMPLE_ENDS)
        sample = np.concatenate([self._read(read, part.start, len(part)) for part in parts])
        self._check_rising(sample, self.num_tokens)
        return self._replace(digest=digest_of(np.append(sample, self.num_ends).astype("<i8").data))

    def last_at_most(self, token: int) -> int:
        """The start of the document that holds `token`."""
        if token >= self.num_tokens:
            return self.num_tokens
        with self._opened() as read:
            number = self._count_up_to(read, token)
            return int(self._read(read, number - 1, 1)[0]) if number else 0

    def numbers_in(self, start: int, stop: int) -> range:
        """Of the documents that those tokens have. An empty one goes with the tokens after it."""
        first, last = 0, self.num_ends + bool(self.num_tokens or self.num_ends)
        if start or stop < self.num_tokens:
            with self._opened() as read:
                if start:
                    first = self._count_up_to(read, start - 1)
                    first += first < self.num_ends and int(self._read(read, first, 1)[0]) == start
                if stop < self.num_tokens:
                    last = self._count_up_to(read, stop - 1) + 1
        return range(first, last)

    def bounds(self, first: int, count: int) -> Ends:
        """The start of document `first`, and the ends of `count` documents from it on."""
        start, stop = max(first - 1, 0), min(first + count, self.num_ends)
        with self._opened() as read:
            stored = self._read(read, start, stop - start)
        before, after = [0] * (first == 0), [self.num_tokens] * (first + count > self.num_ends)
        return np.concatenate([np.array(before, np.int64), stored, np.array(after, np.int64)])

    def first(self, count: int) -> Ends:
        with self._opened() as read:
            return self._read(read, 0, min(count, self.num_ends))

    def between(self, start: int, stop: int) -> Ends:
        """Those above `start` and below `stop`."""
        with self._opened() as read:
            first, last = (self._count_up_to(read, token) for token in (start, stop - 1))
            return self._read(read, first, max(0, last - first))

    def blocks(self) -> Iterator[Ends]:
        """All of them, checked."""
        with self._opened() as read:
            for first in range(0, self.num_ends, _BLOCK_ENDS):
                overlap = int(first > 0)
                count = min(_BLOCK_ENDS, self.num_ends - first)
                yield self._read(read, first - overlap, count + overlap)[overlap:]

    def loaded(self) -> "DocumentEnds":
        """The same, in memory."""
        ends = np.concatenate([np.empty(0, np.int64), *self.blocks()])
        return self.in_memory(self.origin, self.num_tokens, ends, self.delimiters)

    def damage_error(self) -> TokenFileError:
        return damage_error(self.origin, self.num_tokens)

    def _opened(self) -> contextlib.AbstractContextManager[ReadBytes]:
        return self.array.opened() if self.array else contextlib.nullcontext(self._read_memory)

    def _read_memory(self, offset: int, num_bytes: int) -> bytes:
        assert self.memory is not None
        return self.memory[offset // 8 : (offset + num_bytes) // 8].tobytes()

    def _count_up_to(self, read: ReadBytes, token: int) -> int:
        numbers = range(self.num_ends)
        return bisect.bisect_right(numbers, token, key=lambda n: self._read(read, n, 1)[0])

    def _read(self, read: ReadBytes, first: int, count: int) -> Ends:
        values = np.frombuffer(read(self.first_byte + 8 * first, 8 * count), "<i8")
        if self.offsets_byte >= 0 and count:
            self._check_rising(values, self.num_sequences)
            start, stop = int(values[0]), min(int(values[-1]) + 1, self.num_sequences)
            offsets = np.frombuffer(read(self.offsets_byte + 8 * start, 8 * (stop - start)), "<i8")
            values = np.append(offsets, self.num_tokens << self.shift)[values - start]
        ends: Ends = values >> self.shift
        self._check_rising(ends, self.num_tokens)
        if (ends << self.shift != values).any():
            raise self.damage_error()
        return ends

    def _check_rising(self, values: Ends, most: int) -> None:
        if len(values) and (values[0] < 0 or values[-1] > most or (values[1:] < values[:-1]).any()):
            raise self.damage_error()


def damage_error(origin: str, num_tokens: int) -> TokenFileError:
    return TokenFileError(
        f"{origin} is damaged, or belongs to other tokens: its documents do not follow each other "
        f"through the {num_tokens:,} tokens of its file. Copy it again, or write it again."
    )
