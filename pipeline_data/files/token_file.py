"""One file of tokens."""

import hashlib
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _checks
from .._native import kernels
from ..errors import TokenFileError
from . import content, formats, paths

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
        self._high_halves = (
            content.high_halves(first_ids.tolist()) if self.format == "raw" else None
        )
        if declared is not None and not header_wins:
            self._refuse_other_dtype(declared)
        if name.endswith(".ds") and not ignore_loss_mask and os.path.exists(name + ".loss"):
            raise TokenFileError(
                f"{name} comes with a loss mask, {name}.loss, which would not be applied. "
                "To train on every token all the same, set ignore_loss_mask or move the mask away."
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
