"""One file of tokens, and the opening of many."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _checks
from .._native import kernels
from ..errors import TokenFileError
from . import formats, paths

_HEAD_TOKENS = 64


class TokenFile:
    """A token file of any format, checked when it is made. It keeps no descriptor open.

    `dtype` is needed for a headerless file. One that contradicts a header is an error, unless
    `header_wins`. `ignore_loss_mask` accepts a datatrove file whose `.loss` is not applied.
    """

    def __init__(
        self,
        path: paths.PathLike,
        dtype: DTypeLike | None = None,
        *,
        header_wins: bool = False,
        ignore_loss_mask: bool = False,
    ) -> None:
        declared = None if dtype is None else formats.token_dtype(dtype)
        self._path = name = paths.data_path(paths.absolute(path))
        try:
            with formats.open_regular_file(name) as file:
                layout = formats.layout_of(name, file, declared)
                self.format, self.dtype, self._header_bytes, self.num_tokens = layout
                head = self._read_head(file)
        except OSError as error:
            raise paths.unreadable(error.filename or name, error) from None
        self._head_checksum = kernels.checksum(head)
        first_ids = np.frombuffer(head, self.dtype).astype("<i8")
        self._head_digest = hashlib.blake2b(first_ids.tobytes(), digest_size=8).digest()
        if declared is not None and not header_wins:
            self._refuse_other_dtype(declared)
        if name.endswith(".ds") and not ignore_loss_mask and os.path.exists(name + ".loss"):
            raise TokenFileError(
                f"{name} comes with a loss mask, {name}.loss, which would not be applied. "
                "To train on every token all the same, set ignore_loss_mask."
            )

    @property
    def path(self) -> Path:
        """Absolute. For a Megatron pair it is the `.bin`."""
        return Path(self._path)

    def __fspath__(self) -> str:
        return self._path

    def __repr__(self) -> str:
        return f"<TokenFile {self._path}: {self.format}, {self.num_tokens:,} {self.dtype.name}>"

    def read(self, start: int, count: int) -> NDArray[Any]:
        """`count` tokens from token `start` on, as a fresh array in this machine's byte order."""
        start, count = _checks.integer("start", start, None), _checks.integer("count", count, None)
        if not 0 <= start <= start + count <= self.num_tokens:
            raise IndexError(
                f"{self._path} has {self.num_tokens:,} tokens, so it has no {count:,} "
                f"from offset {start:,} on."
            )
        tokens = np.empty(count, self.dtype)
        try:
            with open(self._path, "rb") as file:
                is_same = os.fstat(file.fileno()).st_size == self._size_bytes
                is_same &= kernels.checksum(self._read_head(file)) == self._head_checksum
                file.seek(self._header_bytes + start * self.dtype.itemsize)
                if not is_same or file.readinto(tokens.view(np.uint8).data) != tokens.nbytes:
                    raise self._changed()
        except OSError as error:
            raise paths.unreadable(self._path, error) from None
        return tokens.astype(self.dtype.newbyteorder("="), copy=False)

    @property
    def _size_bytes(self) -> int:
        return self._header_bytes + self.num_tokens * self.dtype.itemsize

    @property
    def _head_bytes(self) -> int:
        return min(self.num_tokens, _HEAD_TOKENS) * self.dtype.itemsize

    def _read_head(self, file: BinaryIO) -> bytes:
        return os.pread(file.fileno(), self._head_bytes, self._header_bytes)

    def _changed(self) -> TokenFileError:
        """The error for a file that is no longer what it was when this object was made."""
        size_bytes = os.path.getsize(self._path) if os.path.exists(self._path) else None
        if size_bytes is None or size_bytes == self._size_bytes:
            change = "has been replaced: it no longer starts with the same tokens"
        else:
            verb = "truncated" if size_bytes < self._size_bytes else "extended"
            change = (
                f"has been {verb} or replaced: it had {self._size_bytes:,} bytes "
                f"and now has {size_bytes:,}"
            )
        return TokenFileError(
            f"{self._path} {change}. Restore it, and resume from the last checkpoint."
        )

    def _refuse_other_dtype(self, declared: np.dtype[Any]) -> None:
        if declared.name != self.dtype.name:
            raise TokenFileError(
                f"{self._path} is a {self.format} file of {self.dtype.name} tokens, but dtype is "
                f"{declared.name}. Leave dtype out: only headerless files need it."
            )


def open_token_files(
    patterns: Iterable[str], dtype: np.dtype[Any] | None, *, ignore_loss_mask: bool = False
) -> list[TokenFile]:
    """All that absolute `patterns` name, in order. `dtype` is for the headerless files."""
    files: list[TokenFile] = []
    for pattern in patterns:
        found = paths.find_token_files(pattern)
        opened = [
            TokenFile(path, dtype, header_wins=True, ignore_loss_mask=ignore_loss_mask)
            for path in found.paths
        ]
        refuse_mixed_formats(pattern, opened)
        files += opened
    files.sort(key=lambda file: paths.sort_key(os.fspath(file)))
    for first, *others in same_files(files):
        names = dict.fromkeys(os.fspath(files[index]) for index in (first, others[0]))
        raise TokenFileError(
            f"{' alias '.join(names)} is named twice, so its windows would come twice in a pass. "
            "Name it once; to see it more often, make it a source with a weight of its own."
        )
    return files


def refuse_unused_dtype(files: Sequence[TokenFile], dtype: np.dtype[Any] | None) -> None:
    """Where no file is headerless, a source's `dtype` can only be a claim about the headers."""
    if dtype is not None and all(file.format != "raw" for file in files):
        for file in files:
            file._refuse_other_dtype(dtype)


def refuse_mixed_formats(pattern: str, files: Sequence[TokenFile]) -> None:
    for file in files:
        if file.format != files[0].format:
            raise TokenFileError(
                f"{pattern} holds files of different formats: {files[0].path} is "
                f"{files[0].format}, and {file.path} is {file.format}. If one has lost its index, "
                "copy that again. Else narrow the pattern, or name each kind in a list."
            )


def same_files(files: Sequence[TokenFile]) -> list[list[int]]:
    """The groups of indices whose entries are one file on disk, under whichever names."""
    alike: dict[tuple[int, bytes], list[int]] = {}
    for index, file in enumerate(files):
        alike.setdefault((file.num_tokens, file._head_digest), []).append(index)
    same: dict[str, list[int]] = {}
    for indices in alike.values():
        if len(indices) > 1:  # resolving links asks the file system once per component
            for index in indices:
                same.setdefault(os.path.realpath(files[index]), []).append(index)
    return [indices for indices in same.values() if len(indices) > 1]
