"""Tells the format of an input from its name and its first bytes."""

import json
import re
from collections.abc import Collection

from ....adapters.text import open_text
from . import tables
from .chunks import InputFile

_HEAD_BYTES = 2**16
_PACKED = r"(\.(gz|zst|zstd))?"
_NAMES = {
    "jsonl": rf"\.(jsonl?|ndjson|jsonlines){_PACKED}",
    "csv": rf"\.[ct]sv{_PACKED}",
    "parquet": r"\.parquet",
    "arrow": r"\.(arrows?|feather)",
}
_ANY_NAME = re.compile("|".join(f"(?P<{name}>{end})$" for name, end in _NAMES.items()), re.I)


def format_by_name(path: str) -> str | None:
    found = _ANY_NAME.search(path)
    return found.lastgroup if found else None


def format_of(file: InputFile, named: str | None, keys: Collection[str]) -> str:
    """One of text, csv, parquet, arrow, jsonl, and json for an array or indented objects.

    `named` is what the user or the file's name says. Without that, a file whose first record has
    one of `keys` is still not taken for text.
    """
    known = named or tables.format_by_content(file)
    if known not in (None, "json", "jsonl"):
        return str(known)
    with open_text(file.path, file.open_raw) as (stream, encoding):
        head = stream.read(_HEAD_BYTES).decode(encoding, "ignore").removeprefix("\ufeff").lstrip()
    layout = _layout(head, may_be_one_value=not re.search(r"\.(jsonl|ndjson)\b", file.path))
    if known:
        return layout
    if not re.match(r'(\[\s*)?\{\s*"', head):
        return "text"
    has_key = re.search(rf'[{{,]\s*"({"|".join(map(re.escape, keys))})"\s*:', head)
    if layout != "jsonl":
        return layout if has_key else "text"
    first, *others = re.split(r"[\r\n]\s*", head, maxsplit=2)
    is_record = _is_object(first) or not others  # a long line is cut short in `head`
    has_second = others and others[0].startswith("{")
    return "jsonl" if is_record and (has_key or has_second) else "text"


def _layout(head: str, may_be_one_value: bool) -> str:
    first, ending, rest = head.partition("\n")
    if first.startswith("["):
        return "jsonl" if first.rstrip().endswith("]") and rest.startswith("{") else "json"
    is_indented = first.strip() == "{" and rest.lstrip().startswith(('"', "}"))
    goes_on = ending and rest[:1] not in "{" and first.startswith("{") and not _is_object(first)
    return "json" if is_indented or (may_be_one_value and goes_on) else "jsonl"


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False
