"""One file of tokens."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _checks
from ..errors import TokenFileError
from ..storage.arrays import FileArray, Layout, digest_of, first_items, last_items
from ..storage.cached import CachedStore, CachedStores
from ..storage.paths import PathLike, absolute
from ..storage.urls import check_options
from . import datatrove, dtypes, llmc, megatron, npy, raw
from .candidate import Candidate, open_candidate
from .mask_names import refuse_mask

# Each returns None for a file of another format. A file that none of them knows is headerless.
_PARSERS = (megatron.parse, llmc.parse, npy.parse, datatrove.parse)


class TokenFile:
    """A token file of any format. Making it checks the file, and leaves nothing open.

    Args:
        path: The file, or its URL. For a Megatron pair, its prefix, its `.bin` or its `.idx`.
        dtype: The type of the ids. Only a file without a header needs it.
        header_wins: Ignore `dtype` if the file has a header. By default the two must agree.
        storage_options: As for a `Source`.

    Attributes:
        format: "megatron", "llmc", "npy", "datatrove" or "raw".
        dtype: The type of the ids in the file.
        num_tokens: How many ids it holds.
        array, digest, tail_digest, edges, ends_in_zeros, suspicion: For the package's own use.
            They may change in any release.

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
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        declared = None if dtype is None else dtypes.token_dtype(dtype)
        path = absolute(path)
        store = CachedStores().of(path, check_options(storage_options))
        self._open(store, megatron.data_path(store, path), declared)
        if declared is not None and not header_wins:
            refuse_other_dtype(self, declared)

    @classmethod
    def found(cls, store: CachedStore, path: str, dtype: np.dtype[Any] | None) -> Self:
        """For the package's own use: a file that a search of `store` has found."""
        file = cls.__new__(cls)
        cls._open(file, store, path, dtype)
        return file

    def _open(self, store: CachedStore, path: str, dtype: np.dtype[Any] | None) -> None:
        refuse_mask(path)
        with open_candidate(store, path) as candidate:
            layout = _layout_of(candidate, dtype)
            head, tail = first_items(candidate.read, layout), last_items(candidate.read, layout)
            self.array = candidate.array(layout, tail)
        ids = np.frombuffer(head + tail, layout.dtype).astype("<i8")
        # States hold these. They cover ids, not bytes, so that a corpus may change its dtype.
        data, half = ids.tobytes(), ids.nbytes // 2
        self.digest, self.tail_digest = digest_of(data[:half]), digest_of(data[half:])
        self.edges = (ids.item(0), ids.item(-1)) if half else ()  # its first and its last id
        self.ends_in_zeros = not any(tail)
        self.suspicion = None
        if layout.format == "raw":
            count = len(candidate.head) // layout.dtype.itemsize
            self.suspicion = dtypes.suspect(np.frombuffer(candidate.head, layout.dtype, count))

    @property
    def path(self) -> Any:
        """An absolute `Path`, or a remote file's URL. For a Megatron pair it is the `.bin`."""
        return self.array.path_or_url

    @property
    def format(self) -> str:
        return self.array.layout.format

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.layout.dtype

    @property
    def num_tokens(self) -> int:
        return self.array.layout.num_tokens

    def __getstate__(self) -> tuple[Any, ...]:
        """A flat tuple, because a stream's pickle may hold a million of these.

        It leaves out what only the checks at the opening need.
        """
        return (*self.array.layout, self.digest, self.tail_digest, *self.array[:-1])

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.digest, self.tail_digest = state[4:6]
        self.array = FileArray._make((*state[6:], Layout(*state[:4])))

    def __fspath__(self) -> str:
        return self.array.path

    def __repr__(self) -> str:
        return f"<TokenFile {self.path}: {self.format}, {self.num_tokens:,} {self.dtype.name}>"

    def read(self, start: int, count: int) -> NDArray[Any]:
        """`count` tokens from token `start` on, as a fresh array in this machine's byte order."""
        start, count = _checks.integer("start", start, None), _checks.integer("count", count, None)
        if not 0 <= start <= start + count <= self.num_tokens:
            raise IndexError(
                f"{self.path} has {self.num_tokens:,} tokens, so it has no {count:,} "
                f"from offset {start:,} on."
            )
        return self.array.read(start, count)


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
