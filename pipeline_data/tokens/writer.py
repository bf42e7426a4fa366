"""Writes Megatron pairs, and their loss masks."""

import contextlib
import os
import zlib
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _checks
from ..errors import TokenFileError
from ..formats import megatron
from ..formats.manifest import checksum
from ..storage import atomic
from ..storage.paths import LOCAL, PathLike, local

_MAX_DOCUMENT_TOKENS = 2**31 - 1  # the index stores lengths as int32
_INDEX_BLOCK = 2**16
_WRITE_BACK_BYTES = 2**24


def smallest_dtype(vocab_size: int) -> np.dtype[Any]:
    """The smallest dtype for this vocabulary that Megatron-Core reads. It reads no uint32."""
    codes = ("<u1", "<u2", "<i4", "<i8")
    return np.dtype(next(code for code in codes if vocab_size - 1 <= np.iinfo(code).max))


class TokenWriter:
    """Writes token ids from any container as a Megatron pair, `prefix.bin` and `prefix.idx`.

    The files appear when the `with` block ends without an error. Files that exist with other
    content are never overwritten. Memory does not grow with the number of documents.

    Args:
        prefix: The path of the pair, with or without `.bin`. Missing folders are made.
        vocab_size: All ids must be below it. It chooses the smallest dtype that holds them.

    Example:
        >>> with TokenWriter("chats", vocab_size=50257) as writer:
        ...     writer.add([5, 6, 7], loss_mask=[0, 1, 1])
        ...     writer.add([8, 9, 3, 4], loss_mask=[0, 1, 0, 1], document_ends=[2, 4])
        >>> np.fromfile("chats.bin", "uint16").tolist()
        [5, 6, 7, 8, 9, 3, 4]
    """

    def __init__(self, prefix: PathLike, *, vocab_size: int) -> None:
        local(prefix, error=TokenFileError)  # refuses a URL
        self._prefix = Path(os.path.expanduser(prefix).removesuffix(".bin"))
        self._vocab_size = _checks.integer("vocab_size", vocab_size, 1, 2**32)
        self._writer: MegatronWriter | None = None

    def __enter__(self) -> Self:
        self._prefix.parent.mkdir(parents=True, exist_ok=True)
        dtype = smallest_dtype(self._vocab_size)
        self._writer = MegatronWriter(self._prefix, dtype, atomic.random_tag()).__enter__()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        writer, self._writer = self._writer, None
        assert writer
        with contextlib.closing(writer):
            if error_type is None:
                writer.finish()
                with atomic.alone(self._prefix):  # or its tokens could get another writer's mask
                    writer.publish()

    def add(
        self,
        tokens: ArrayLike,
        *,
        loss_mask: ArrayLike | None = None,
        document_ends: ArrayLike | None = None,
    ) -> None:
        """Append one document, or several. Nothing is added to the ids.

        Args:
            tokens: A list, array or CPU tensor of ids.
            loss_mask: For each token, 1 if the model learns to predict it, and otherwise 0. It is
                not shifted, and goes to `prefix.bin.loss`. Give it in every call or in none.
            document_ends: The position in `tokens` after each document. Tokens after the last one
                begin a document that the next call continues. By default, `tokens` is one document.
        """
        if not self._writer:
            raise ValueError("Call add inside the block of `with TokenWriter(...) as writer:`.")
        ids = _integers("tokens", tokens, self._vocab_size - 1, "iu")
        mask = None if loss_mask is None else _integers("loss_mask", loss_mask, 1, "iub")
        if mask is not None and len(mask) != len(ids):
            raise ValueError(f"loss_mask has {len(mask):,} values for {len(ids):,} tokens.")
        ends = [len(ids)] if document_ends is None else document_ends
        ends = _integers("document_ends", ends, len(ids), "iu").astype(np.int64)
        if (np.diff(ends) < 0).any():
            raise ValueError("document_ends must rise. Give positions, not lengths.")
        self._writer.add(ids.astype(smallest_dtype(self._vocab_size)), ends, mask)


def _integers(name: str, values: ArrayLike, largest: int, dtype_kinds: str) -> NDArray[Any]:
    array = np.asarray(values)
    if array.ndim != 1 or (len(array) and array.dtype.kind not in dtype_kinds):
        raise TypeError(
            f"{name} must be a flat list of integers, not {array.dtype} of shape {array.shape}."
        )
    if len(array) and not 0 <= int(array.min()) <= int(array.max()) <= largest:
        culprit = array.min() if array.min() < 0 else array.max()
        raise ValueError(f"{name} must be from 0 to {largest:,}, but one is {culprit:,}.")
    return array


class MegatronWriter:
    """Writes `prefix.bin` and `prefix.idx`, and `prefix.bin.loss` if it is given masks.

    Each document is one sequence. The files have hidden names until they are published.
    Leaving the `with` block removes what was not published.
    """

    def __init__(self, prefix: Path, dtype: np.dtype[Any], tag: str = "") -> None:
        self.num_tokens = self.num_documents = 0
        self._dtype, self._tag = dtype, tag
        self._data_path, self._index_path = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        self._mask_path = Path(f"{prefix}.bin.loss")
        self._mask: BinaryIO | None = None
        self._document_start = 0
        self._data_checksum = self._mask_checksum = self._bytes_written_back = 0

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            for path in (self._data_path, self._index_path, self._mask_path):
                stack.callback(self._hidden(path).unlink, missing_ok=True)
            self._data = stack.enter_context(open(self._hidden(self._data_path), "wb"))
            self._index = stack.enter_context(open(self._hidden(self._index_path), "w+b"))
            self._index.seek(megatron.HEADER.size)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    def add(
        self,
        tokens: NDArray[Any],
        document_ends: NDArray[np.int64],
        loss_mask: NDArray[Any] | None = None,
    ) -> None:
        """Append `tokens`. Those after the last of `document_ends` go on in the next call."""
        ends = self.num_tokens + document_ends
        lengths = np.diff(ends, prepend=self._document_start)
        lengths = lengths[lengths > 0]
        if lengths.max(initial=0) > _MAX_DOCUMENT_TOKENS:
            raise TokenFileError(
                f"{self._data_path} would hold a document of {lengths.max():,} tokens, but a "
                f"Megatron index allows {_MAX_DOCUMENT_TOKENS:,}. Split it into several."
            )
        if len(tokens):
            self._add_mask(loss_mask)
        self._add_data(tokens.astype(self._dtype, casting="safe", copy=False).data)
        self._index.write(lengths.astype("<i4").data)
        self.num_tokens += len(tokens)
        self.num_documents += len(lengths)
        self._document_start += int(lengths.sum())

    def finish(self) -> dict[str, int]:
        """Complete the hidden files. Returns the CRC-32 of each, by the ending of its name."""
        if not self.num_tokens:
            raise ValueError(f"{self._data_path} would be empty. Add at least one token.")
        if self._document_start != self.num_tokens:
            raise ValueError(f"The last document of {self._data_path} has not ended.")
        self._finish_index()
        for file in filter(None, (self._index, self._mask, self._data)):
            atomic.sync(file)
        of_index = checksum(LOCAL, str(self._hidden(self._index_path)))
        checksums = {".bin": self._data_checksum, ".idx": of_index}
        return checksums | {".bin.loss": self._mask_checksum} if self._mask else checksums

    def publish(self) -> None:
        """After `finish`, name the files. The tokens go last: alone, they would be read wrongly."""
        files = {
            self._index_path: self._index,
            self._mask_path: self._mask,
            self._data_path: self._data,
        }
        # All are compared first, so that no new mask or index ends up beside old tokens, and no
        # old mask beside new ones.
        existing = [*filter(os.path.lexists, files)]
        for path in existing:
            if not files[path]:  # a hidden mask that an earlier, killed writer has left
                self._hidden(path).unlink(missing_ok=True)
            atomic.refuse_other_content(path, self._tag)
        for path in files:
            if files[path] and path not in existing:
                atomic.publish(path, self._tag)

    def _hidden(self, path: Path) -> Path:
        return atomic.hidden(path, self._tag)

    def _add_data(self, data: memoryview) -> None:
        self._data.write(data)
        self._data_checksum = zlib.crc32(data, self._data_checksum)
        start, size = self._bytes_written_back, self._data.tell() - self._bytes_written_back
        if size >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            # The disk starts on these now, and so the sync at the end is short.
            os.posix_fadvise(self._data.fileno(), start, size, os.POSIX_FADV_DONTNEED)
            self._bytes_written_back += size

    def _add_mask(self, loss_mask: NDArray[Any] | None) -> None:
        if loss_mask is not None and not self.num_tokens:
            self._mask = self._stack.enter_context(self._hidden(self._mask_path).open("wb"))
        if (loss_mask is None) != (self._mask is None):
            raise ValueError(f"Give every document of {self._data_path} a loss_mask, or none.")
        if self._mask and loss_mask is not None:
            self._mask.write(data := loss_mask.astype(np.uint8).data)
            self._mask_checksum = zlib.crc32(data, self._mask_checksum)

    def _finish_index(self) -> None:
        index, count, offset_bytes = self._index, self.num_documents, 0
        index.flush()
        for first in range(0, count, _INDEX_BLOCK):
            num_bytes = 4 * min(_INDEX_BLOCK, count - first)
            lengths = os.pread(index.fileno(), num_bytes, megatron.HEADER.size + 4 * first)
            sizes = np.frombuffer(lengths, "<i4").astype(np.int64) * self._dtype.itemsize
            index.write((offset_bytes + np.cumsum(sizes) - sizes).astype("<i8").data)
            offset_bytes += int(sizes.sum())
        for first in range(0, count + 1, _INDEX_BLOCK):
            index.write(np.arange(first, min(first + _INDEX_BLOCK, count + 1), dtype="<i8").data)
        code = next(code for code, name in megatron.DTYPES.items() if name == self._dtype.name)
        index.seek(0)
        index.write(megatron.HEADER.pack(megatron.MAGIC, 1, code, count, count + 1))
