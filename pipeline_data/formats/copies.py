"""Finds files that hold the same tokens, under whichever names and in whichever formats."""

import os
from collections.abc import Iterable, Iterator
from functools import partial

from ..storage.threads import in_parallel
from .stored import HEAD_ITEMS, read_sample
from .token_file import TokenFile

_SAMPLE_TOKENS = 4096


def same_starts(files: Iterable[TokenFile]) -> list[list[TokenFile]]:
    """The groups of several paths whose first tokens are the same. It reads nothing."""
    groups: dict[bytes, dict[str, TokenFile]] = {}
    for file in files:
        if file.num_tokens:
            groups.setdefault(file.digest, {})[os.fspath(file)] = file
    return [list(group.values()) for group in groups.values() if len(group) > 1]


def copies(group: list[TokenFile]) -> Iterator[tuple[TokenFile, TokenFile]]:
    """Each pair in one of `same_starts` of which the second begins with all of the first.

    Chats may share a long system prompt, so a group can be large. One read of each file, where
    the shortest ends, nearly always tells them all apart.
    """
    groups = [sorted(group, key=lambda file: file.num_tokens)]
    while groups:
        group = groups.pop()
        shortest, length = group[0], group[0].num_tokens
        parts: dict[bytes, list[TokenFile]] = {}
        for file, ids in zip(group, in_parallel(partial(_before, length), group), strict=True):
            parts.setdefault(ids, []).append(file)
        alike = next(iter(parts.values()))
        del alike[0]
        for other in alike:
            if _sample(shortest, length) == _sample(other, length):
                yield shortest, other
        groups += [part for part in parts.values() if len(part) > 1]


def in_words(first: TokenFile, second: TokenFile) -> str:
    verb = (
        "has the same tokens as" if first.num_tokens == second.num_tokens else "begins with all of"
    )
    return f"{second.path} {verb} {first.path}"


def _before(stop: int, file: TokenFile) -> bytes:
    count = min(stop, HEAD_ITEMS)
    return file.read(stop - count, count).astype("<i8").tobytes()


def _sample(file: TokenFile, length: int) -> bytes:
    with file.stored.opened() as read:
        layout = file.stored.layout._replace(num_tokens=length)
        return read_sample(read, layout, _SAMPLE_TOKENS).astype("<i8").tobytes()
