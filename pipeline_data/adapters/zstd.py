"""A zstd file as a stream of bytes.

`zstandard.open` is not enough: it ends a truncated file without an error, which would silently
drop the rest of a corpus. Only the library's `decompressobj` tells whether a frame is whole.
"""

import io
from collections.abc import Iterator
from typing import Any, BinaryIO

from ..storage.paths import PathLike

_INPUT_BYTES = 256  # a call returns all that its input expands to, which for this is at most 8 MiB


class ZstdReader(io.RawIOBase):
    """As with `gzip.open`, damage is an `EOFError`, and a seek decompresses up to the place."""

    def __init__(self, path: PathLike, file: BinaryIO) -> None:
        try:
            import zstandard
        except ImportError:
            raise ImportError(
                f"{path} is compressed with zstd. Run: pip install zstandard"
            ) from None
        self._library, self._file = zstandard, file
        self.seek(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        assert whence == io.SEEK_SET
        self._file.seek(0)
        self._blocks, self._rest, self._position = self._decompress(), memoryview(b""), 0
        while self._position < offset and self.read(min(offset - self._position, 2**16)):
            pass
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        self._position += size
        return size

    def _decompress(self) -> Iterator[bytes]:
        # Public corpora are packed with `--long=31`, which the default window refuses.
        decompressor, frame = self._library.ZstdDecompressor(max_window_size=2**31), None
        while data := self._file.read(_INPUT_BYTES):
            while data := data if frame else data.lstrip(b"\0"):  # zeros may follow a frame
                frame = frame or decompressor.decompressobj()
                try:
                    yield from filter(None, [frame.decompress(data)])
                except self._library.ZstdError as error:
                    raise EOFError(error) from None
                data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        if frame:
            raise EOFError("it ends inside a frame")
