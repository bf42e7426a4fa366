"""Encodes a long text in short pieces, with the ids that the whole would have.

The library may need 200 bytes for each byte of a text, and gives a text one thread.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...formats.tokenizer import Tokenizer

CHUNK_BYTES = 2**17

_CONTEXT_BYTES = 2**10
_WORD_END = re.compile(rb"(?<=\S)\s")
_WINDOW_CHARACTERS = 2**16
_OVERLAP_CHARACTERS = 2**12
_LONGEST_TOKEN = 2**8
_FEW_TOKENS = 8


class Context(NamedTuple):
    """The end of the chunk before, with which a chunk begins. Its tokens must be dropped."""

    num_bytes: int
    num_tokens: int


def cut_at_words(
    tokenizer: Tokenizer, text: bytes, context: Context | None
) -> list[tuple[bytes, Context | None]]:
    """Chunks that can be encoded apart, cut where the tokenizer is seen to have a boundary."""
    chunks, start, search_from = [], 0, CHUNK_BYTES
    while found := _WORD_END.search(text, search_from, len(text) - _CONTEXT_BYTES):
        end = found.start()
        search_from = end + _CONTEXT_BYTES
        before = text[end - _CONTEXT_BYTES : end].decode(errors="ignore")
        following = text[end:search_from].decode(errors="ignore")
        alone, joined = tokenizer.encode([before, before + following])
        if np.array_equal(alone, joined[: len(alone)]):  # else a token spans this place
            chunks.append((text[start:end], context))
            context = Context(len(before.encode()), len(alone))
            start, search_from = end - context.num_bytes, end + CHUNK_BYTES
    return [*chunks, (text[start:], context)]


def encode_in_windows(tokenizer: Tokenizer, text: str) -> Iterator[NDArray[Any]]:
    """The ids of a text that has no words to cut at, such as Chinese or a run of spaces.

    Windows overlap. The ids pass from one window to the next in the middle of tokens on which both
    agree, far from the edge of either. Where there are none, the window grows instead.
    """
    start, end, num_done, shift = 0, _WINDOW_CHARACTERS, 0, 0
    [ids] = tokenizer.encode([text[:end]])
    while end < len(text):
        if overlap := _find_overlap(tokenizer, text, end, ids[num_done:], shift):
            shift, shared, num_held = overlap
            next_start, num_before = end - _OVERLAP_CHARACTERS - shift, len(shared) - num_held
            [following] = tokenizer.encode([text[next_start : next_start + _WINDOW_CHARACTERS]])
            if np.array_equal(following[:num_before], shared[:num_before]):
                yield ids[num_done : len(ids) - num_held]
                start, end = next_start, next_start + _WINDOW_CHARACTERS
                ids, num_done = following, num_before
                continue
        end += end - start
        [ids] = tokenizer.encode([text[start:end]])
    yield ids[num_done:]


def _find_overlap(
    tokenizer: Tokenizer, text: str, end: int, ids: NDArray[Any], last_shift: int
) -> tuple[int, NDArray[Any], int] | None:
    """A start shortly before `end` from which the text ends with the same tokens as `ids`.

    In a run of one character, the tokens depend on where the run starts, so the start is shifted
    until they agree. Returns the shift, the ids from there, and how many of the last ones are left
    to the next window.
    """
    for shift in (last_shift, *range(_LONGEST_TOKEN)):
        [shared] = tokenizer.encode([text[end - _OVERLAP_CHARACTERS - shift : end]])
        num_equal = (len(shared) + 1) // 2
        num_held = (num_equal + 1) // 2
        # How a Unigram model divides a run of one pattern depends on where the run ends, too.
        if tokenizer.is_unigram and len(set(shared[::-1][:num_held])) <= _FEW_TOKENS < num_held:
            return None
        if np.array_equal(shared[::-1][:num_equal], ids[::-1][:num_equal]):
            return shift, shared, num_held
    return None
