"""Finds texts in token files without decoding them.

A text is in a document if the bytes that the document's tokens stand for contain it, so it does
not matter where tokens begin and end. One byte of each text is chosen, and every token that could
hold that byte is listed as a lead. The kernel passes over the files, and compares bytes only round
a lead. The byte is the one whose leads are rarest.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._native import kernels
from ...corpus.documents import Documents, Span
from ...formats.token_file import TokenFile
from ..console import Advance, CommandError, progress, run_jobs
from ..vocabulary import Vocabulary

_JOB_TOKENS = 2**26
_BLOCK_TOKENS = 2**18  # it stays in the processor's cache between the read and the search
_SAMPLE_TOKENS = 2**18
_BYTES_TO_CHOOSE_FROM = 96  # at the start of a text


class Match(NamedTuple):
    text: str
    start: int  # its tokens in the file
    stop: int


class TextSearch:
    def __init__(
        self, texts: list[str], vocabulary_of: Callable[[TokenFile], Vocabulary | None]
    ) -> None:
        self._texts, self._vocabulary_of = texts, vocabulary_of
        self._finders: dict[int, tuple[kernels.TextFinder, int]] = {}

    def run(self, sources: Mapping[str, Documents]) -> dict[str, dict[int, list[Match]]]:
        """For each source and document: the first match of each text that it has."""
        jobs = []
        for name, documents in sources.items():
            documents.opened_ends()  # now, since it may be refused
            for span in documents.spans:
                starts = range(0, span.num_tokens, _JOB_TOKENS)
                jobs += [(name, span, start, self._finder_for(span.file)) for start in starts]

        def search(
            job: tuple[str, Span, int, tuple["kernels.TextFinder", int]], advance: Advance
        ) -> list[tuple[int, Match]]:
            name, span, start, finder = job
            found = _matches(span.file, start, *finder, advance)
            return [
                pair for some in found for pair in self._in_documents(sources[name], span, some)
            ]

        total = sum(span.num_tokens for own in sources.values() for span in own.spans)
        with progress(total, "token") as advance:
            results = run_jobs(search, jobs, advance)
        found: dict[str, dict[int, list[Match]]] = {name: {} for name in sources}
        for (name, *_), pairs in zip(jobs, results, strict=True):
            for number, match in pairs:
                own = found[name].setdefault(number, [])
                if all(match.text != other.text for other in own):
                    own.append(match)
        return found

    def text_of(self, file: TokenFile, start: int, stop: int) -> str:
        """The ids, if the tokenizer is unknown."""
        ids, vocabulary = file.read(start, stop - start).tolist(), self._vocabulary_of(file)
        if not vocabulary:
            return " ".join(map(str, ids))
        return vocabulary.decode([i for i in ids if 0 <= i < vocabulary.size])

    def _in_documents(
        self, documents: Documents, span: Span, found: NDArray[np.int64]
    ) -> Iterator[tuple[int, Match]]:
        """A match that runs from one document into the next is none."""
        text, start, count = found.T.copy()
        text %= len(self._texts)
        files = np.full_like(start, span.file_index)
        _, number, offset, length = documents.around(files, start, np.ones_like(start))
        kept = np.flatnonzero(start + count <= offset + length)
        _, firsts = np.unique(number[kept] * len(self._texts) + text[kept], return_index=True)
        for i in np.sort(kept[firsts]).tolist():
            yield (
                int(number[i]),
                Match(self._texts[text[i]], int(start[i]), int(start[i] + count[i])),
            )

    def _finder_for(self, file: TokenFile) -> tuple["kernels.TextFinder", int]:
        """And the most tokens that a match can have."""
        if not (vocabulary := self._vocabulary_of(file)):
            raise CommandError(f"The tokenizer of {file.path} is unknown. Give --tokenizer.")
        if id(vocabulary) not in self._finders:
            spellings, texts = _spelt(vocabulary, self._texts)
            if not all(texts):
                lost = self._texts[texts.index(b"") % len(self._texts)]
                raise CommandError(
                    f"The tokenizer leaves nothing of {lost!r}. Leave that text out."
                )
            sample = file.read(0, min(file.num_tokens, _SAMPLE_TOKENS)).astype(np.int64)
            sample = sample[(sample >= 0) & (sample < len(spellings))]
            tokens = _Tokens(spellings, np.bincount(sample, minlength=len(spellings)) + 0.1)
            leads = sorted(
                (t, n, at) for n, text in enumerate(texts) for t, at in tokens.leads(text)
            )
            finder = kernels.TextFinder(*_joined(spellings), *_joined(texts), np.array(leads))
            self._finders[id(vocabulary)] = finder, max(map(len, texts))
        return self._finders[id(vocabulary)]


def _spelt(vocabulary: Vocabulary, texts: list[str]) -> tuple[list[bytes], list[bytes]]:
    """The bytes of each token, and of the texts. "text" must not be found in "<|endoftext|>".

    So a special token gets bytes that no text has. If a text names one, all come a second time,
    with those bytes.
    """
    spellings, plain = vocabulary.spell(texts)
    special = plain
    for number, token in vocabulary.special_tokens.items():
        spellings[number] = bytes([0xFE, *(0xF8 + (number >> n & 3) for n in range(0, 32, 2))])
        special = [text.replace(token.encode(), spellings[number]) for text in special]
    return spellings, plain if special == plain else plain + special


def _matches(
    file: TokenFile, start: int, finder: "kernels.TextFinder", overlap: int, advance: Advance
) -> Iterator[NDArray[np.int64]]:
    """Of each block that has any: [matches, 3], as the kernel gives them."""
    stop, dtype = min(start + _JOB_TOKENS, file.num_tokens), file.dtype
    is_plain = dtype.isnative and dtype.itemsize in (2, 4)
    with file.array.opened() as read:
        for first in range(start, stop, _BLOCK_TOKENS):
            count = min(_BLOCK_TOKENS + overlap, file.num_tokens - first)
            ids = np.frombuffer(read(*file.array.range_of(first, count)), dtype)
            if found := finder.find(
                ids.view(f"u{dtype.itemsize}") if is_plain else ids.astype("u4")
            ):
                yield np.reshape(found, (-1, 3)) + np.array([0, first, 0])
            advance(min(_BLOCK_TOKENS, stop - first))


def _joined(strings: list[bytes]) -> tuple[bytes, NDArray[np.int64]]:
    return b"".join(strings), np.cumsum([0, *map(len, strings)])


class _Sorted:
    """Tokens in the order of their bytes, so that those with one beginning are a range."""

    def __init__(self, spellings: list[bytes], counts: NDArray[Any]) -> None:
        self.ids = sorted(range(len(spellings)), key=spellings.__getitem__)
        self._spellings = [spellings[i] for i in self.ids]
        self._totals: list[float] = np.cumsum([0, *counts[self.ids].tolist()]).tolist()

    def ranges(self, start: bytes) -> tuple[range, range]:
        """The tokens that are `start`, and those that begin with it."""
        first = bisect.bisect_left(self._spellings, start)
        beyond = bisect.bisect_left(self._spellings, start + b"\xff" * 256, first)
        same = bisect.bisect_right(self._spellings, start, first, beyond)
        return range(first, same), range(first, beyond)

    def count(self, tokens: range) -> float:
        return self._totals[tokens.stop] - self._totals[tokens.start]


class _Tokens:
    def __init__(self, spellings: list[bytes], counts: NDArray[Any]) -> None:
        """`counts` says how often each token came in a sample."""
        self._spellings, self._longest = spellings, max(map(len, spellings))
        self._all = b"\xff".join(spellings)
        self._forward = _Sorted(spellings, counts)
        self._backward = _Sorted([spelling[::-1] for spelling in spellings], counts)

    def leads(self, text: bytes) -> set[tuple[int, int]]:
        """Each token that may hold the chosen byte, and the byte of the text at which it starts."""
        options, size = list(self._options(text)), min(len(text), _BYTES_TO_CHOOSE_FROM)
        changes = [0.0] * (len(text) + 1)
        for start, stop, order, tokens in options:
            changes[start] += order.count(tokens)
            changes[stop] -= order.count(tokens)
        costs = list(itertools.accumulate(changes[:size]))
        chosen, leads = costs.index(min(costs)), set()
        for start, stop, order, tokens in options:
            for token in order.ids[tokens.start : tokens.stop] if start <= chosen < stop else ():
                is_before = order is self._backward
                leads.add((token, stop - len(self._spellings[token]) if is_before else start))
        if len(text) < self._longest and text in self._all:  # a token may hold all of it
            leads |= {(t, -own.index(text)) for t, own in enumerate(self._spellings) if text in own}
        return leads

    def _options(self, text: bytes) -> Iterator[tuple[int, int, _Sorted, range]]:
        """Tokens that agree with the bytes from `start` to `stop`, and may jut out of the text."""
        for stop in range(1, min(len(text), self._longest) + 1):
            yield 0, stop, self._backward, self._backward.ranges(text[:stop][::-1])[1]
        for start in range(min(len(text), _BYTES_TO_CHOOSE_FROM)):
            for stop in range(start + 1, len(text) + 1):
                same, longer = self._forward.ranges(text[start:stop])
                if not longer:
                    break
                if stop == len(text) or (start and same):
                    yield start, stop, self._forward, longer if stop == len(text) else same
