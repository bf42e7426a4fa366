"""Opens the files of a source, and refuses sets of files that would be trained on wrongly."""

import os
import warnings
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ..errors import TokenFileError
from ..storage.paths import sort_key, store_of
from .discovery import find_token_files
from .dtypes import wider_dtype
from .token_file import TokenFile, refuse_other_dtype


def open_token_files(
    patterns: Iterable[str], dtype: np.dtype[Any] | None, *, ignore_loss_mask: bool = False
) -> list[TokenFile]:
    """The files that absolute `patterns` name, in order. `dtype` is for the headerless files."""
    files: list[TokenFile] = []
    for pattern in patterns:
        opened = [
            TokenFile(path, dtype, header_wins=True, ignore_loss_mask=ignore_loss_mask)
            for path in find_token_files(pattern)
        ]
        refuse_mixed_formats(pattern, opened)
        files += opened
    files.sort(key=lambda file: sort_key(os.fspath(file)))
    if repeats := same_files(files):
        names = dict.fromkeys(os.fspath(files[index]) for index in repeats[0])
        raise TokenFileError(
            f"{' alias '.join(names)} is named twice, so its windows would come twice in a pass. "
            "Name it once; to see it more often, make it a source with a weight of its own."
        )
    return files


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


def _extension(file: TokenFile) -> str:
    """The file's extension, or "" if that is a shard's number, as in `tokens.001`."""
    extension = os.path.splitext(file)[1].lower()
    return extension if extension[1:].isalpha() else ""


def refuse_narrow_dtype(files: Sequence[TokenFile], delimiter: int | None) -> None:
    """Tokens read at half their width alternate with their high halves, which are nearly 0."""
    for file in files:
        wider = wider_dtype(file.dtype)
        if file.format == "raw" and (delimiter or 0) >= 256**file.dtype.itemsize:
            raise TokenFileError(
                f"{file.path} is read as {file.dtype.name}, which cannot hold the delimiter "
                f'{delimiter:,}. Pass dtype="{wider}", or the delimiter of its own tokenizer.'
            )
        if not file.fingerprint.high_halves:
            continue
        sign = f"In {file.path}, read as {file.dtype.name}, every other id is 0 or close to it"
        if file.fingerprint.high_halves != {delimiter}:
            raise TokenFileError(
                f'{sign}, so it seems to be {wider}. Pass dtype="{wider}". If those really are its '
                "tokens, save them with numpy.save, whose header leaves no doubt."
            )
        if delimiter == 0:
            warnings.warn(
                f"{sign}. Either each document is one token, or it is {wider}.", stacklevel=1
            )


def same_files(files: Sequence[TokenFile]) -> list[list[int]]:
    """The groups of indices whose entries are one file on disk, under whichever names."""
    alike: dict[tuple[int, bytes], list[int]] = {}
    for index, file in enumerate(files):
        alike.setdefault((file.num_tokens, file.fingerprint.digest), []).append(index)
    same: dict[Hashable, list[int]] = {}
    for indices in alike.values():
        if len(indices) > 1:  # only these are worth a request to the store
            for index in indices:
                path = os.fspath(files[index])
                same.setdefault(store_of(path).identity(path), []).append(index)
    return [indices for indices in same.values() if len(indices) > 1]
