"""Refuses sets of files that would be trained on wrongly."""

import os
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..errors import TokenFileError
from ..storage.threads import in_parallel
from .dtypes import wider_dtype
from .token_file import TokenFile, refuse_other_dtype


def refuse_repeats(files: Sequence[TokenFile]) -> None:
    if repeats := same_files(files):
        names = dict.fromkeys(os.fspath(files[index]) for index in repeats[0])
        raise TokenFileError(
            f"{' alias '.join(names)} is named twice, so its windows would come twice in a pass. "
            "Name it once; to see it more often, make it a source with a weight of its own."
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


def warn_of_unnamed_mask(files: Sequence[TokenFile]) -> None:
    wide = {file.num_tokens: file for file in files if file.dtype.itemsize > 1}
    for file in files:
        if file.dtype.itemsize == 1 and (other := wide.get(file.num_tokens)):
            warnings.warn(
                f"{file.path} is trained on as tokens, but has one byte for each token of "
                f"{other.path}. If it is a loss mask, name it in loss_mask_paths.",
                stacklevel=1,
            )
            return


def _extension(file: TokenFile) -> str:
    """The file's extension, or "" if that is a shard's number, as in `tokens.001`."""
    extension = os.path.splitext(file)[1].lower()
    return extension if extension[1:].isalpha() else ""


def check_declared_dtype(files: Sequence[TokenFile], delimiters: Sequence[int]) -> None:
    """A headerless file's dtype is refused only on proof. What merely looks odd is a warning."""
    headerless = [file for file in files if file.format == "raw"]
    for file in headerless:
        if (delimiter := max(delimiters, default=0)) >= 256**file.dtype.itemsize:
            raise TokenFileError(
                f"{file.path} is read as {file.dtype.name}, which cannot hold the delimiter "
                f'{delimiter:,}. Pass dtype="{wider_dtype(file.dtype)}", or the delimiter of its '
                "own tokenizer."
            )
    largest = max(delimiters, default=0)
    if narrow := [file for file in files if largest > np.iinfo(file.dtype).max]:
        warnings.warn(
            f"{narrow[0].path} is {narrow[0].dtype.name}, which cannot hold the delimiter "
            f"{largest:,}. Check that the recipe's delimiter is of this file's tokenizer.",
            stacklevel=1,
        )
    for file in headerless:
        if not (suspicion := file.suspicion):
            continue
        sign = f"In {file.path}, read as {file.dtype.name}, {suspicion.sign}"
        if suspicion.repeated_id not in delimiters:
            cure = "If its first tokens really are like that, all is well."
            sign += f', so it may need dtype="{suspicion.likely_dtype}". {cure}'
        elif suspicion.repeated_id == 0:
            sign += f". Either each document is one token, or it is {suspicion.likely_dtype}."
        else:
            continue
        warnings.warn(f"{sign} `python -m pipeline_data check` looks further.", stacklevel=1)
        return


def same_files(files: Sequence[TokenFile]) -> list[list[int]]:
    """The groups of indices whose entries are one file on disk, under whichever names."""
    alike: dict[tuple[int, bytes], list[int]] = {}
    for index, file in enumerate(files):
        alike.setdefault((file.num_tokens, file.digest), []).append(index)
    # Only these are worth a request to the store.
    suspects = [index for indices in alike.values() if len(indices) > 1 for index in indices]
    identities = in_parallel(
        lambda i: files[i].stored.store.identity(files[i].stored.path), suspects
    )
    same: dict[Hashable, list[int]] = {}
    for index, identity in zip(suspects, identities, strict=True):
        same.setdefault(identity, []).append(index)
    return [indices for indices in same.values() if len(indices) > 1]
