"""The lines of a text file, however it was saved: compressed or not, UTF-8 or with a mark."""

import codecs
import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import TextFileError
from ..formats import signatures
from ..storage.paths import PathLike
from .zstd import ZstdReader

MAX_LINE_BYTES = 2**28

_BUFFER_BYTES = 2**16
_HEAD_BYTES = 512
_CURES = {
    "compressed": "Unpack it, or use gzip or zstd",
    "archive": "Unpack it",
    "records": "Export it as JSON Lines",
}
_KEEP_INVALID = "pipeline_data.keep_invalid"


def _keep_invalid(error: Any) -> tuple[str, int]:
    """Turn an invalid byte into a lone surrogate, which no valid text has.

    Text is decoded a block at a time. This way the error waits for the line that holds the byte.
    """
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error(_KEEP_INVALID, _keep_invalid)


class BadRecordError(TextFileError):
    """One line or record is at fault, and the rest of its file can still be read."""


class DamagedRecordError(BadRecordError):
    """It is broken in itself, and does not stand for a kind of record that is worth keeping."""


OnBadRecord = Callable[[BadRecordError], None]
OpenRaw = Callable[[Any], io.RawIOBase]  # of a path


def line_error(path: PathLike, line_number: int, problem: str) -> TextFileError:
    return TextFileError(f"{path}, line {line_number}: {problem}")


def bad_line(path: PathLike, line_number: int, problem: str) -> BadRecordError:
    return BadRecordError(f"{path}, line {line_number}: {problem}")


def refuse(error: BadRecordError) -> None:
    raise error from None


def read_lines(
    path: PathLike,
    *,
    max_line_bytes: int = MAX_LINE_BYTES,
    offset: int = 0,
    lines_before: int = 0,
    on_bad: OnBadRecord = refuse,
    open_raw: OpenRaw = io.FileIO,
) -> Iterator[tuple[int, int, str]]:
    """Each line's number, the offset after it, and its text without a byte-order mark.

    Only a line feed ends a line, and the text keeps it; CRLF becomes a line feed. To go on after
    a line, give its offset and number. Offsets count the bytes of the decompressed file.
    A line that is too long or not valid text goes to `on_bad`. If that returns, the line is left
    out, and the offsets after it are wrong.
    """
    number = lines_before
    with open_text(path, open_raw, lambda: f"line {number + 1}") as (file, encoding):
        file.seek(offset)
        lines = io.TextIOWrapper(file, encoding, _KEEP_INVALID, newline="\n")
        while line := lines.readline(max_line_bytes + len("\ufeff\r\n")):
            text, problem = line.removeprefix("\ufeff"), None
            text = text[:-2] + "\n" if text.endswith("\r\n") else text
            try:
                num_bytes = len(line.encode(encoding))
                if num_bytes > max_line_bytes:  # but a mark and a line ending do not count
                    problem = _why_too_long(text, encoding, max_line_bytes)
            except UnicodeEncodeError as error:
                problem = _why_invalid(error, encoding)
            if problem:
                on_bad(bad_line(path, number + 1, problem))
                while line and not line.endswith("\n"):
                    line = lines.readline(_BUFFER_BYTES)
            else:
                offset += num_bytes
                yield number + 1, offset, text
            number += 1


def decode_line(path: PathLike, number: int, line: bytes, max_line_bytes: int) -> str:
    """One line of UTF-8 without its byte-order mark, or the error that `read_lines` has for it."""
    try:
        text = line.decode().removeprefix("\ufeff")
    except UnicodeDecodeError:
        try:
            line.decode(errors=_KEEP_INVALID).encode()
        except UnicodeEncodeError as error:
            problem = _why_invalid(error, "utf-8")
        is_cut_short = len(line) > max_line_bytes
        raise bad_line(
            path, number, _too_long(max_line_bytes) if is_cut_short else problem
        ) from None
    if len(line) > max_line_bytes and len(text.rstrip("\r\n").encode()) > max_line_bytes:
        raise bad_line(path, number, _too_long(max_line_bytes))
    return text


@contextlib.contextmanager
def open_text(
    path: PathLike, open_raw: OpenRaw, place: Callable[[], str] = lambda: "line 1"
) -> Iterator[tuple[Any, str]]:
    """The decompressed bytes, and their encoding. `place` says how far the reading has come."""
    try:
        with _decompressed(path, open_raw) as file:
            encoding = _encoding(path, file.read(4) + file.peek(_HEAD_BYTES))
            file.seek(0)
            yield file, encoding
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        problem = f"the archive is damaged or truncated ({error}). Copy it again."
        raise TextFileError(f"{path}, {place()}: {problem}") from error
    except OSError as error:
        raise TextFileError(f"{path}, {place()}: reading failed: {error}.") from error


@contextlib.contextmanager
def _decompressed(path: PathLike, open_raw: OpenRaw) -> Iterator[Any]:
    """A plain, gzip or zstd file, told apart by its content."""
    try:
        raw = open_raw(path)
    except OSError as error:
        raise TextFileError(f"{path} cannot be opened: {error.strerror}.") from error
    with io.BufferedReader(raw, _BUFFER_BYTES) as file:
        if signatures.GZIP.matches(file.peek()):
            with gzip.open(file) as archive:
                yield archive
        elif signatures.ZSTD.matches(file.peek()):
            yield io.BufferedReader(ZstdReader(path, file), _BUFFER_BYTES)
        else:
            yield file


def _encoding(path: PathLike, head: bytes) -> str:
    """With its byte order, because a reader that resumes does not see the byte-order mark."""
    encoding = json.detect_encoding(head)
    if encoding in ("utf-16", "utf-32"):
        return encoding + ("-le" if head.startswith(codecs.BOM_LE) else "-be")
    if signature := signatures.identify(head):
        cure = _CURES.get(signature.holds, "Name a file of text")
        if signature is signatures.LFS:
            cure = "Fetch its content with `git lfs pull`"
        raise line_error(path, 1, f"the file is {signature.description}. {cure}.")
    if not encoding.startswith("utf-8"):  # that is a guess from zero bytes, which tokens have too
        problem = "the file is binary, or UTF-16 without a byte-order mark. Save it as UTF-8."
        raise line_error(path, 1, problem)
    return "utf-8"


def _why_too_long(text: str, encoding: str, limit: int) -> str | None:
    return None if len(text.removesuffix("\n").encode(encoding)) <= limit else _too_long(limit)


def _too_long(limit: int) -> str:
    return (
        f"the line is longer than {limit:,} bytes. Check that the file has line feeds, or raise "
        "max_line_bytes (in `tokenize`, --max-line-bytes)."
    )


def _why_invalid(error: UnicodeEncodeError, encoding: str) -> str:
    line, index = error.object, error.start
    place = f"byte {len(line[:index].encode(encoding)) + 1} (0x{ord(line[index]) - 0xDC00:02X})"
    if encoding != "utf-8" or index == len(line) - 1:
        cause = "The file is cut off, damaged or in another encoding: copy it again, or save it"
        return f"{place} is not {encoding.upper()}. {cause} as UTF-8."
    return (
        f"{place} is not UTF-8. The file is probably in a legacy code page such as Windows-1252: "
        "save it as UTF-8, or convert it with `iconv -f WINDOWS-1252 -t UTF-8`."
    )
