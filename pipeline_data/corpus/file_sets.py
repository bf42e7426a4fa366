"""Refuses sets of files that would be trained on wrongly."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._allow import Report, doubt
from ..errors import TokenFileError
from ..formats import dtypes
from ..formats.token_file import TokenFile, refuse_other_dtype
from ..storage.arrays import HEAD_ITEMS, read_sample, sample_ranges
from ..storage.waiting import in_parallel

_SAMPLE_TOKENS = 4096
_FEWEST_ZEROS = 256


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
    with file.array.opened() as read:
        layout = file.array.layout._replace(num_tokens=length)
        return read_sample(read, layout, _SAMPLE_TOKENS).astype("<i8").tobytes()


def refuse_repeats(files: Sequence[TokenFile], *, may_be_copies: bool) -> None:
    cure = "To see it more often, make it a source with a weight of its own."
    for path, count in Counter(map(os.fspath, files)).items():
        if count > 1:
            raise TokenFileError(
                f"{path} is named twice, so its windows would come twice in a pass. Name it once. "
                f"{cure}"
            )
    groups = [] if may_be_copies else same_starts(files)
    firsts = in_parallel(lambda group: next(copies(group), None), groups)
    if pair := next(filter(None, firsts), None):
        raise doubt(
            "same_tokens",
            f"{in_words(*pair)}, so they would come twice in a pass. Narrow the paths to "
            f"one of them, and of Megatron's --partitions to the merged file. {cure}",
        )


def refuse_unused_dtype(files: Sequence[TokenFile], dtype: np.dtype[Any] | None) -> None:
    """If all files of a source have headers, its `dtype` must agree with them."""
    if dtype is not None and all(file.format != "raw" for file in files):
        for file in files:
            refuse_other_dtype(file, dtype)


def refuse_mixed_formats(pattern: str, files: Sequence[TokenFile]) -> None:
    for file in files:
        if file.format != files[0].format:
            raise TokenFileError(
                f"{pattern} holds files of different formats: {files[0].path} is "
                f"{files[0].format}, and {file.path} is {file.format}. If one has lost its index, "
                "copy that again. Else narrow the pattern, or name each kind in a list."
            )
        # Any bytes pass for headerless tokens, so only its name can show that a file is a stray.
        if file.format == "raw" and _extension(file) != _extension(files[0]):
            raise TokenFileError(
                f"{pattern} holds headerless files of different kinds: {files[0].path} and "
                f"{file.path}. Narrow it to the token files, with a glob such as *.bin. If both "
                "hold tokens, name each kind in a list."
            )


def report_unnamed_mask(files: Sequence[TokenFile], report: Report) -> None:
    wide = {file.num_tokens: file for file in files if file.dtype.itemsize > 1}
    for file in files:
        other = wide.get(file.num_tokens) if file.dtype.itemsize == 1 else None
        if (
            other
            and file.num_tokens
            and file.read(0, min(file.num_tokens, _SAMPLE_TOKENS)).max() < 2
        ):
            message = (
                f"{file.path} would be trained on as tokens, but has a 0 or a 1 for each token of "
                f"{other.path}. If it is a loss mask, name it in loss_mask_paths."
            )
            report(doubt("missing_masks", message))


def _num_last_zeros(file: TokenFile) -> int:
    """How many of its last tokens were looked at, if they are many and all 0. Otherwise 0."""
    count = min(file.num_tokens, _SAMPLE_TOKENS)
    is_suspect = count >= _FEWEST_ZEROS
    return count if is_suspect and not file.read(file.num_tokens - count, count).any() else 0


def report_zeros(files: Sequence[TokenFile], report: Report) -> None:
    suspects = [file for file in files if file.ends_in_zeros]
    for file, count in zip(suspects, in_parallel(_num_last_zeros, suspects), strict=True):
        if count:
            message = (
                f"The last {count:,} tokens of {file.path} are all 0. Its writer or its copy has "
                "not finished: write or copy it again, or leave it out."
            )
            report(doubt("zeros", message))


def _extension(file: TokenFile) -> str:
    """The file's extension, or "" if that is a shard's number, as in `tokens.001`."""
    extension = os.path.splitext(file)[1].lower()
    return extension if extension[1:].isalpha() else ""


def check_dtypes(files: Sequence[TokenFile], delimiters: Sequence[int], report: Report) -> None:
    largest = max(delimiters, default=0)
    limits = {dtype: np.iinfo(dtype).max for dtype in {file.dtype for file in files}}
    for file in files:
        if file.format == "raw" and largest >= 256**file.dtype.itemsize:
            raise TokenFileError(
                f"{file.path} is read as {file.dtype.name}, which cannot hold the delimiter "
                f'{largest:,}. Pass dtype="{dtypes.wider_dtype(file.dtype)}", or the delimiter of '
                "its own tokenizer."
            )
        if largest > limits[file.dtype]:
            message = (
                f"{file.path} is {file.dtype.name}, which cannot hold the delimiter {largest:,}. "
                "Give the recipe the delimiter of this file's tokenizer."
            )
            report(doubt("wrong_delimiter", message))
        # Where every document is one token, every other id is the delimiter.
        if (found := _suspicion(file)) and not (
            found.repeated_id and found.repeated_id in delimiters
        ):
            message = (
                f"In {file.path}, read as {file.dtype.name}, {found.sign}. Pass "
                f'dtype="{found.likely_dtype}".'
            )
            report(doubt("wrong_dtype", message))


def _suspicion(file: TokenFile) -> dtypes.Suspicion | None:
    """The one that its start has raised, if its middle and its end bear that out."""
    if not file.suspicion:
        return None
    pairs = sample_ranges(file.num_tokens // 2, _SAMPLE_TOKENS // 2)
    with file.array.opened() as read:
        parts = [read(*file.array.range_of(2 * part.start, 2 * len(part))) for part in pairs]
    return dtypes.suspect(np.frombuffer(b"".join(parts), file.dtype))
