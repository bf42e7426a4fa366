"""Cuts segments between characters, and encodes their parts again.

Whatever it writes spells the same bytes as before. A segment for which that cannot be done, or
whose loss mask would be lost, is cut between tokens instead.
"""

import bisect
import itertools
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import RecipeError
from ..formats.tokenizer import Tokenizer, load_tokenizer

_SPARE_TOKENS = 7  # three sentinels, and what two cuts may add
_PROBE = "ut f(x):\n    return 'Stra"

Part = list[int | bytes]  # tokens that stay as they are, and text to encode


class Cuts(NamedTuple):
    """How a segment is to be rearranged. csrc/transforms.pxi has the same, and explains it."""

    row: int
    start: int
    stop: int
    middle: int
    suffix: int
    is_spm: int
    has_masked: int
    first_draw: int
    second_draw: int


class CharacterCutter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.definition, self._tokenizer = tokenizer.definition, tokenizer
        self._spellings = tokenizer.spellings()
        self._special_ids = {tokenizer.ids[token] for token in tokenizer.special_tokens}
        tokenizer.add_no_space()
        tokenizer.prepare(tokenizer.special_tokens, allow_special=False)
        ordinary = (n for n in tokenizer.ids.values() if n not in self._special_ids)
        self.largest_id = max(ordinary, default=0)

    def __reduce__(self) -> tuple[Any, ...]:
        return CharacterCutter.of, (self.definition, None)

    @classmethod
    def of(cls, given: str, vocab_size: int | None) -> Self:
        """`given` is a path, a name or a definition."""
        cutter = cls(tokenizer := load_tokenizer(given))
        name = tokenizer.name
        if vocab_size and cutter.largest_id >= vocab_size:
            raise RecipeError(
                f"The tokenizer {name} has the id {cutter.largest_id:,}, but vocab_size is "
                f"{vocab_size:,}. Give FillInTheMiddle the tokenizer that wrote the source's files."
            )
        if cutter.encode([_PROBE.encode()]) == [None]:
            raise RecipeError(
                f"The tokenizer {name} does not give back the text that it encodes, such as its "
                "case or its spaces. Leave it out: FillInTheMiddle then cuts between tokens."
            )
        return cutter

    def encode(self, texts: list[bytes]) -> list[list[int] | None]:
        """None for a text that its ids would not spell."""
        found = self._tokenizer.encode([text.decode(errors="replace") for text in texts])
        all_ids = [ids.tolist() for ids in found]
        spelt = (b"".join(map(self._spellings.__getitem__, ids)) for ids in all_ids)
        return [i if s == t else None for i, s, t in zip(all_ids, spelt, texts, strict=True)]

    def rearrange(
        self, tokens: NDArray[Any], table: NDArray[np.int64], ids: tuple[int, int, int]
    ) -> tuple[NDArray[np.int64], int]:
        """Returns the `Cuts` that are left to the kernel, and the tokens that it has touched."""
        chosen = [Cuts(*own) for own in table.reshape(-1, len(Cuts._fields)).tolist()]
        segments = [self._segment(tokens[own.row, own.start : own.stop]) for own in chosen]
        all_parts = [segment.parts(cuts) for segment, cuts in zip(segments, chosen, strict=True)]
        items = [item for parts in all_parts for part in parts for item in part]
        texts = [*dict.fromkeys(item for item in items if isinstance(item, bytes))]
        ids_of, left, touched = dict(zip(texts, self.encode(texts), strict=True)), [], 0
        for cuts, segment, parts in zip(chosen, segments, all_parts, strict=True):
            if new := parts and _arranged(cuts, [_encoded(part, ids_of) for part in parts], ids):
                tokens[cuts.row, cuts.start : cuts.stop] = new
                touched += min(cuts.stop, tokens.shape[1] - 1) - cuts.start
            else:
                middle, suffix = segment.snapped(cuts.middle), segment.snapped(cuts.suffix)
                left.append(cuts._replace(middle=middle, suffix=suffix))
        return np.array(left, np.int64).ravel(), touched

    def _segment(self, tokens: NDArray[Any]) -> "_Segment":
        ids, known = tokens.tolist(), self._spellings
        if max(ids) < len(known):
            spellings = list(map(known.__getitem__, ids))
        else:
            spellings = [known[n] if n < len(known) else b"" for n in ids]
        fixed = set[int]()  # special tokens, and ids that the tokenizer lacks
        if not (self._special_ids.isdisjoint(ids) and all(spellings)):
            fixed = {i for i, n in enumerate(ids) if n in self._special_ids or not spellings[i]}
        return _Segment(ids, [spelling or b"?" for spelling in spellings], fixed)


class _Segment:
    def __init__(self, ids: list[int], spellings: list[bytes], fixed: set[int]) -> None:
        self._ids, self._text = ids, b"".join(spellings)
        self._starts = [0, *itertools.accumulate(map(len, spellings))]
        # A window may begin and end inside a character. Those tokens stay as they are too.
        first = next((i for i in range(len(ids)) if self._begins_character(i)), len(ids))
        last = self.snapped(len(ids) - 1) if self._text[-1] >= 0x80 else len(ids)
        self._fixed = sorted(fixed.union(range(first), range(last, len(ids))))

    def snapped(self, token: int) -> int:
        """The last place up to `token` that is between two characters, or else 0."""
        while token and not self._begins_character(token):
            token -= 1
        return token

    def parts(self, cuts: Cuts) -> list[Part]:
        """The prefix, the middle and the suffix, or nothing if it is to be cut between tokens."""
        if cuts.has_masked or len(self._ids) <= _SPARE_TOKENS:
            return []
        data = np.frombuffer(self._text, np.uint8, self._starts[-1 - _SPARE_TOKENS] + 1)
        if not len(characters := np.flatnonzero(data & 0xC0 != 0x80)):
            return []
        draws = cuts.first_draw, cuts.second_draw
        places = [self._outside_fixed(int(characters[n * len(characters) >> 32])) for n in draws]
        return [self._part(*pair) for pair in itertools.pairwise([0, *places, len(self._text)])]

    def _begins_character(self, token: int) -> bool:
        return self._text[self._starts[token]] & 0xC0 != 0x80

    def _outside_fixed(self, byte: int) -> int:
        token = bisect.bisect_right(self._starts, byte) - 1
        return self._starts[self.snapped(token)] if token in self._fixed else byte

    def _part(self, start: int, stop: int) -> Part:
        part: Part = []
        for token in self._fixed:
            if start <= self._starts[token] < stop:
                part += [self._text[start : self._starts[token]], self._ids[token]]
                start = self._starts[token + 1]
        return [item for item in (*part, self._text[start:stop]) if item != b""]


def _encoded(part: Part, ids_of: dict[bytes, list[int] | None]) -> list[int] | None:
    found: list[int] = []
    for item in part:
        if (ids := ids_of[item] if isinstance(item, bytes) else [item]) is None:
            return None
        found += ids
    return found


def _arranged(cuts: Cuts, parts: list[list[int] | None], ids: tuple[int, int, int]) -> list[int]:
    """Nothing, unless the parts can be made to fill the segment."""
    (prefix, middle, suffix), (prefix_id, middle_id, suffix_id) = parts, ids
    if prefix is None or middle is None or suffix is None:
        return []
    if not 0 <= (room := cuts.stop - cuts.start - 3 - len(prefix) - len(middle)) <= len(suffix):
        return []
    if cuts.is_spm:
        return [prefix_id, suffix_id, *suffix[:room], middle_id, *prefix, *middle]
    return [prefix_id, *prefix, suffix_id, *suffix[:room], middle_id, *middle]
