"""The `.ends` files that the `index` command writes. docs/reference/files.md has their layout."""

import os
import struct
from collections.abc import Callable
from posixpath import basename, join

import numpy as np

from ..errors import TokenFileError
from ..storage.arrays import digest_of, read_sample
from ..storage.cached import CachedStore
from ..storage.store import Store
from .candidate import open_candidate
from .document_ends import DocumentEnds
from .indexes import Scan, index_array

_MAGIC, _VERSION = b"PDENDS\0\0", 1
# The magic, the version, the number of ends, both delimiters or -1, and two digests.
_HEADER = struct.Struct("<8sqqqq8s8s")
_SAMPLE_TOKENS = 1024
_CURE = "Run `python -m pipeline_data index` on the recipe again."


class SideIndex:
    """The side file for one scan, whether or not it exists yet."""

    def __init__(self, scan: Scan, index_dir: str | None) -> None:
        self._scan, file = scan, scan.file
        with file.array.opened() as read:
            ids = read_sample(read, file.array.layout, _SAMPLE_TOKENS)
        self._tokens_digest = digest_of(np.append(ids.astype("<i8"), file.num_tokens).tobytes())
        self.path = os.fspath(file) + ".ends"
        if index_dir:  # files of several folders may have the same name
            self.path = join(index_dir, f"{basename(file)}.{self._tokens_digest.hex()}.ends")

    def open(self, store: CachedStore) -> DocumentEnds:
        scan, path = self._scan, self.path
        with open_candidate(store, path) as index:
            header = index.head[: _HEADER.size].ljust(_HEADER.size, b"\0")
            magic, version, count, *made_from = _HEADER.unpack(header)
            if magic == _MAGIC and version > _VERSION:
                raise TokenFileError(f"{path} has version {version}. Update pipeline_data. {_CURE}")
            if magic != _MAGIC or count < 0 or index.file.size_bytes != _HEADER.size + 8 * count:
                raise TokenFileError(f"{path} is damaged or incomplete. {_CURE}")
            if made_from != self._made_from():
                what = "delimiters" if made_from[:2] != self._made_from()[:2] else "contents"
                raise TokenFileError(
                    f"{path} is stale: it was made for other {what} than {scan.origin} has now. "
                    f"{_CURE}"
                )
            return DocumentEnds(
                path,
                scan.file.num_tokens,
                count,
                array=index_array(index),
                first_byte=_HEADER.size,
                delimiters=scan.delimiters,
            ).with_digest(index.read)

    def write(self, store: Store, advance: Callable[[int], object]) -> int:
        """Returns the number of documents."""
        count = 0
        with store.writing(self.path) as file:
            file.seek(_HEADER.size)
            for ends in self._scan.blocks(advance):
                file.write(ends.astype("<i8").data)
                count += len(ends)
            file.seek(0)
            file.write(_HEADER.pack(_MAGIC, _VERSION, count, *self._made_from()))
        return count + 1

    def _made_from(self) -> list[int | bytes]:
        scan, origin_digest = self._scan, bytes(8)
        if not scan.delimiters:  # the last bytes of a gzip file are a checksum of all its text
            with open_candidate(scan.store, scan.origin) as origin:
                tail = origin.read(max(0, origin.file.size_bytes - 8), 8)
            origin_digest = digest_of(tail)
        ids = [-1 if token_id is None else token_id for token_id in scan.delimiters or (None, None)]
        return [*ids, self._tokens_digest, origin_digest]
