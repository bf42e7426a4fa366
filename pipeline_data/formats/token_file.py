"""One file of tokens."""

import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _checks
from .._native import kernels
from ..errors import TokenFileError
from ..storage.paths import PathLike, absolute, store_of
from ..storage.store import Kind, OpenFile
from . import datatrove, dtypes, llmc, megatron, npy, raw
from .discovery import data_path
from .layout import Candidate, Layout, read_head

HEAD_TOKENS = 64

# Each returns None for a file of another format. A file that none of them knows is headerless.
_PARSERS = (megatron.parse, llmc.parse, npy.parse, datatrove.parse)


class Fingerprint(NamedTuple):
    """What is remembered of a file's first `HEAD_TOKENS`, to recognize the file later."""

    num_bytes: int
    checksum: int  # of the bytes: readers compare it whenever they open the file
    digest: bytes  # of the ids: states hold it, so that a corpus may be converted to another dtype
    high_halves: frozenset[int] | None  # every other id, if a headerless dtype seems too narrow


class TokenFile:
    """A token file of any format. Making it checks the file, and leaves nothing open.

    Args:
        path: The file. For a Megatron pair, its prefix, its `.bin` or its `.idx`.
        dtype: The type of the ids. Only a file without a header needs it.
        header_wins: Ignore `dtype` if the file has a header. By default the two must agree.
        ignore_loss_mask: Accept a datatrove file although its `.loss` mask is not applied.

    Attributes:
        format: "megatron", "llmc", "npy", "datatrove" or "raw".
        dtype: The type of the ids in the file.
        num_tokens: How many ids it holds.
        layout, fingerprint: For the package's own use. They may change in any release.

    Example:
        >>> np.save("tokens.npy", np.arange(100, dtype=np.uint16))
        >>> file = TokenFile("tokens.npy")
        >>> file.format, file.num_tokens, file.read(5, 3).tolist()
        ('npy', 100, [5, 6, 7])
    """

    def __init__(
        self,
        path: PathLike,
        dtype: DTypeLike | None = None,
        *,
        header_wins: bool = False,
        ignore_loss_mask: bool = False,
    ) -> None:
        declared = None if dtype is None else dtypes.token_dtype(dtype)
        self._path = name = data_path(absolute(path))
        store = store_of(name)
        with store.open(name) as file:
            candidate = Candidate(store, name, file, read_head(name, file))
            self.layout = _layout_of(candidate, declared)
            self.fingerprint = _fingerprint(candidate, self.layout)
        if declared is not None and not header_wins:
            refuse_other_dtype(self, declared)
        if (
            name.endswith(".ds")
            and not ignore_loss_mask
            and store.kind(name + ".loss") is Kind.FILE
        ):
            raise TokenFileError(
                f"{name} comes with a loss mask, {name}.loss, which would not be applied. "
                "To train on every token all the same, set ignore_loss_mask or move the mask away."
            )

    @property
    def path(self) -> Path:
        """Absolute. For a Megatron pair it is the `.bin`."""
        return Path(self._path)

    @property
    def format(self) -> str:
        return self.layout.format

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype

    @property
    def num_tokens(self) -> int:
        return self.layout.num_tokens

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
        tokens = np.frombuffer(read_bytes(self, start, count), self.dtype)
        return tokens.astype(self.dtype.newbyteorder("="))


def read_bytes(file: TokenFile, start: int, count: int) -> bytes:
    """`count` tokens as they are stored, once the file is known to be unchanged."""
    path, num_bytes = os.fspath(file), count * file.dtype.itemsize
    with store_of(path).open(path) as opened:
        if _is_unchanged(file, opened):
            data = opened.read(file.layout.byte_of(start), num_bytes)
            if len(data) == num_bytes:
                return data
    raise changed_error(file)


def changed_error(file: TokenFile) -> TokenFileError:
    """The error for a file that no longer is what it was when `file` was made."""
    path, old_size = os.fspath(file), file.layout.size_bytes
    change = "has been replaced: it no longer starts with the same tokens"
    if store_of(path).kind(path) is Kind.FILE:
        with store_of(path).open(path) as opened:
            size = opened.size_bytes
        if size != old_size:
            verb = "truncated" if size < old_size else "extended"
            change = f"has been {verb} or replaced: it had {old_size:,} bytes and now has {size:,}"
    return TokenFileError(f"{path} {change}. Restore it, and resume from the last checkpoint.")


def refuse_other_dtype(file: TokenFile, declared: np.dtype[Any]) -> None:
    if declared.name != file.dtype.name:
        raise TokenFileError(
            f"{file.path} is a {file.format} file of {file.dtype.name} tokens, but dtype is "
            f"{declared.name}. Leave dtype out: only headerless files need it."
        )


def _layout_of(candidate: Candidate, declared: np.dtype[Any] | None) -> Layout:
    for parse in _PARSERS:
        if layout := parse(candidate):
            return layout
    return raw.parse(candidate, declared)


def _fingerprint(candidate: Candidate, layout: Layout) -> Fingerprint:
    start, stop = layout.header_bytes, layout.byte_of(min(layout.num_tokens, HEAD_TOKENS))
    is_in_head = stop <= len(candidate.head)
    data = candidate.head[start:stop] if is_in_head else candidate.file.read(start, stop - start)
    ids = np.frombuffer(data, layout.dtype)
    digest = hashlib.blake2b(ids.astype("<i8").tobytes(), digest_size=8).digest()
    suspicion = dtypes.suspect(ids) if layout.format == "raw" else None
    high_halves = frozenset(ids[1::2].tolist()) if suspicion and suspicion.is_too_narrow else None
    return Fingerprint(len(data), kernels.checksum(data), digest, high_halves)


def _is_unchanged(file: TokenFile, opened: OpenFile) -> bool:
    if opened.size_bytes != file.layout.size_bytes:
        return False
    first_tokens = opened.read(file.layout.header_bytes, file.fingerprint.num_bytes)
    return kernels.checksum(first_tokens) == file.fingerprint.checksum
