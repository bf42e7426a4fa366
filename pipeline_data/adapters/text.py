"""The lines of a text file, however it was saved: compressed or not, UTF-8 or with a mark."""

import codecs
import io
import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from ..errors import TextFileError

Path = str | os.PathLike[str]
Reader: TypeAlias = "io.BufferedReader[Any]"

MAX_LINE_BYTES = 2**28

_BUFFER_BYTES = 2**16
_GZIP = re.compile(rb"\x1f\x8b")
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or a skippable one
_FOREIGN = {
    rb"BZh[1-9]1AY&SY": "is compressed with bzip2. Unpack it, or use gzip or zstd",
    rb"\xfd7zXZ\x00": "is compressed with xz. Unpack it, or use gzip or zstd",
    rb"PK\x03\x04": "is a zip archive. Unpack it",
    rb"(?s).{257}ustar[ \x00] ?\x00?[0\x00]": "is a tar archive. Unpack it",
    rb"PAR1\x15": "is Parquet, not text. Export it as JSON Lines",
    rb"version https://git-lfs": "is a Git LFS pointer. Fetch its content with `git lfs pull`",
    rb"(?:[^\x00]\x00){2}|(?:\x00[^\x00]){2}": (
        "is binary, or UTF-16 without a byte-order mark. Save it as UTF-8"
    ),
}
_MARKS = {  # UTF-32's comes first because it begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


class _ArchiveError(TextFileError):
    """Raised where the line is not known."""


def line_error(path: Path, line_number: int, problem: str) -> TextFileError:
    return TextFileError(f"{path}, line {line_number}: {problem}")


@contextmanager
def open_decompressed(path: Path) -> Iterator[Reader]:
    """The bytes of a plain, gzip or zstd file, told apart by content. Only a plain one can seek."""
    try:
        raw = io.FileIO(path)
    except OSError as error:
        raise TextFileError(f"{path} cannot be opened: {error.strerror}.") from error
    with io.BufferedReader(raw, _BUFFER_BYTES) as file:
        head = file.peek()
        # A decoder returns all that its input inflates to. These pieces give 8 MiB at most.
        if _GZIP.match(head):
            blocks = _inflate(path, file, lambda: zlib.decompressobj(wbits=31), zlib.error, 8192)
        elif _ZSTD.match(head):
            blocks = _inflate(path, file, *_zstd_decoder(path), 256)
        else:
            yield file
            return
        yield io.BufferedReader(_BlockReader(blocks), _BUFFER_BYTES)


def read_lines(
    path: Path, *, max_line_bytes: int = MAX_LINE_BYTES, offset: int = 0, lines_before: int = 0
) -> Iterator[tuple[int, int, str]]:
    """Each line's number, the offset after it, and its text without a byte-order mark.

    Only a line feed ends a line, and the text keeps it; CRLF becomes a line feed. To go on after
    a line, give its offset and number. Offsets count the bytes of the decompressed file.
    """
    number = lines_before
    encoding = "utf-8"
    try:
        with open_decompressed(path) as file:
            encoding = _encoding(path, file.peek())
            _skip(file, offset)
            # A mark and a line ending do not count, so there is room for them.
            limit = max_line_bytes + len("\ufeff\r\n".encode(encoding))
            for raw in _raw_lines(file, encoding, limit):
                if len(raw) > max_line_bytes and _is_too_long(raw, encoding, max_line_bytes):
                    raise line_error(
                        path,
                        number + 1,
                        f"the line is longer than max_line_bytes, {max_line_bytes:,}. Check that "
                        "the file has line feeds, or raise the limit.",
                    )
                text = raw.decode(encoding).removeprefix("\ufeff")
                number += 1
                offset += len(raw)
                yield number, offset, text[:-2] + "\n" if text.endswith("\r\n") else text
    except _ArchiveError as error:
        problem = str(error).removeprefix(f"{path}: ")
        raise line_error(path, number + 1, problem) from error.__cause__
    except UnicodeDecodeError as error:
        raise line_error(path, number + 1, _why_undecodable(error, encoding)) from None
    except OSError as error:
        raise line_error(path, number + 1, f"reading failed: {error}.") from error


def _encoding(path: Path, head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    for pattern, problem in _FOREIGN.items():
        if re.match(pattern, head):
            raise line_error(path, 1, f"the file {problem}.")
    return "utf-8"


def _skip(file: Reader, num_bytes: int) -> None:
    if file.seekable():
        file.seek(num_bytes)
        return
    while num_bytes and (skipped := file.read(min(num_bytes, _BUFFER_BYTES))):
        num_bytes -= len(skipped)


def _raw_lines(file: Reader, encoding: str, limit: int) -> Iterator[bytes]:
    """Lines as they are stored, cut off once they reach `limit` bytes."""
    if encoding == "utf-8":
        return itertools.takewhile(len, map(file.readline, itertools.repeat(limit)))
    return _wide_lines(file, "\n".encode(encoding), limit)


def _wide_lines(file: Reader, line_feed: bytes, limit: int) -> Iterator[bytes]:
    """In UTF-16 and UTF-32 other characters hold the byte 10 too, so alignment decides."""
    width = len(line_feed)
    line = bytearray()
    while piece := file.readline(_BUFFER_BYTES):
        line += piece
        line += file.read(-len(line) % width)
        if line.endswith(line_feed) or len(line) >= limit:
            yield bytes(line)
            line.clear()
    if line:
        yield bytes(line)


def _is_too_long(raw: bytes, encoding: str, max_line_bytes: int) -> bool:
    mark, ending, line_feed = (text.encode(encoding) for text in ("\ufeff", "\r\n", "\n"))
    spare = len(mark) * raw.startswith(mark)
    spare += len(ending) if raw.endswith(ending) else len(line_feed) * raw.endswith(line_feed)
    return len(raw) - spare > max_line_bytes


def _why_undecodable(error: UnicodeDecodeError, encoding: str) -> str:
    place = f"byte {error.start + 1} (0x{error.object[error.start]:02X})"
    if encoding != "utf-8" or error.reason == "unexpected end of data":
        cause = "The file is cut off, damaged or in another encoding: copy it again, or save it"
        return f"{place} is not {encoding.upper()}. {cause} as UTF-8."
    return (
        f"{place} is not UTF-8. The file is probably in a legacy code page such as Windows-1252: "
        "save it as UTF-8, or convert it with `iconv -f WINDOWS-1252 -t UTF-8`."
    )


def _zstd_decoder(path: Path) -> tuple[Callable[[], Any], type[Exception]]:
    try:
        import zstandard
    except ImportError:
        raise ImportError(f"{path} is compressed with zstd. Run: pip install zstandard") from None
    # Public corpora are packed with `--long=31`, which the default window refuses.
    return zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj, zstandard.ZstdError


def _inflate(
    path: Path,
    file: Reader,
    new_decoder: Callable[[], Any],
    decoder_error: type[Exception],
    piece_bytes: int,
) -> Iterator[bytes]:
    """All members or frames. zstandard's own reader would end a truncated file in silence."""
    decoder = None
    while piece := file.read(piece_bytes):
        # Zeros may pad an archive after a member.
        while piece := piece if decoder else piece.lstrip(b"\0"):
            decoder = decoder or new_decoder()
            try:
                block = decoder.decompress(piece)
            except decoder_error as error:
                raise _ArchiveError(
                    f"{path}: the archive is damaged ({error}). Copy it again."
                ) from error
            if block:
                yield block
            piece, decoder = (decoder.unused_data, None) if decoder.eof else (b"", decoder)
    if decoder:
        raise _ArchiveError(f"{path}: the archive is truncated. Copy it again.")


class _BlockReader(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        # The first `peek` must see enough to know the format, however short the first member is.
        head = b""
        while len(head) < 4 and (block := next(blocks, b"")):
            head += block
        self._rest = memoryview(head)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size
