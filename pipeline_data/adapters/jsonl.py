"""JSON Lines: one object a line."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from .. import _checks
from .._states import State
from ..errors import TextFileError, TokenFileError
from ..order.permutation import Permutation
from ..storage.paths import LOCAL, PathLike, local
from ..storage.search import Search
from ..storage.store import Kind
from .base import (
    STATE_KEY,
    Sample,
    ShardableSourceAdapter,
    SourceContext,
    StateRules,
    check_context,
)
from .text import (
    MAX_LINE_BYTES,
    BadRecordError,
    DamagedRecordError,
    bad_line,
    line_error,
    read_lines,
)

_decode = json.JSONDecoder().raw_decode
_KINDS = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
# Python needs up to 80 bytes for a value that JSON spells in two, so a line's values are limited
# as well as its bytes.
_LINE_BYTES_A_VALUE = 32
_MAX_VALUES = MAX_LINE_BYTES // _LINE_BYTES_A_VALUE


class JsonlSourceAdapter(ShardableSourceAdapter):
    """The records of JSON Lines files, which may be compressed with gzip or zstd.

    Workers share out the files or, if those are fewer than the workers, the records of each file.

    Args:
        paths: A file or a glob, or a list of these.
        shuffle: Read a worker's files in a new order in each epoch and cycle. Which files are the
            worker's never changes.
        max_line_bytes: A longer line is an error. A line may hold 2**23 JSON values, or one for
            every 32 of these bytes if that is more.

    Example:
        >>> web = JsonlSourceAdapter("web.jsonl")
        >>> first = next(web.iter_samples(context))
        >>> [sample["text"] for sample in web.iter_samples(context, state=first["_adapter_state"])]
        ['w1', 'w2']
    """

    _RULES = StateRules(
        settings=("files_digest", "shuffle"),
        counts=("cycle", "files_done", "offset", "line", "records"),
        cure="Give it the same shuffle, and files of the same names and sizes in the same order.",
    )

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        *,
        shuffle: bool = False,
        max_line_bytes: int = MAX_LINE_BYTES,
    ) -> None:
        self.shuffle = _checks.flag("shuffle", shuffle)
        self.max_line_bytes = _checks.integer("max_line_bytes", max_line_bytes, 1, 2**62)
        self.paths = _files_named(paths)
        self._sizes = {path: os.path.getsize(path) for path in self.paths}
        listing = [(os.path.basename(path), size) for path, size in self._sizes.items()]
        self._files_digest = hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]

    def initial_state(self) -> State:
        return {
            "version": 1,
            "files_digest": self._files_digest,
            "shuffle": self.shuffle,
            "cycle": 0,
            "files_done": 0,
            # The place in the current file. `records` counts those of all workers.
            "offset": 0,
            "line": 0,
            "records": 0,
        }

    def is_cycle_start_state(self, state: State | None) -> bool:
        state = self._RULES.checked(self, state)
        return not state["files_done"] and not state["offset"]

    def advance_cycle(self, state: State | None) -> State:
        return {**self.initial_state(), "cycle": self._RULES.checked(self, state)["cycle"] + 1}

    def iter_samples(
        self, context: SourceContext, *, state: State | None = None
    ) -> Iterator[Sample]:
        # Not a generator, so that a wrong state is refused here and not at the first sample.
        return self._samples(check_context(context), self._RULES.checked(self, state))

    def _samples(self, context: SourceContext, state: State) -> Iterator[Sample]:
        num_workers, worker = context.global_worker_count, context.global_worker_id
        by_record = len(self.paths) < num_workers
        files = list(range(len(self.paths)))
        if not by_record:
            files = self.shard_items(files, context)
        if self.shuffle:
            key = (context.seed, "jsonl", context.epoch, state["cycle"], worker)
            files = [files[i] for i in Permutation(len(files), key)]
        for file in files[state["files_done"] :]:
            path, records = self.paths[file], state["records"]
            self._refuse_changed(path)
            for number, offset, text in read_lines(
                path,
                max_line_bytes=self.max_line_bytes,
                offset=state["offset"],
                lines_before=state["line"],
            ):
                if not (text := text.strip()):
                    continue
                records += 1
                # Each file starts at another worker, so that none always gets the leftover records.
                if not by_record or (file + records - 1) % num_workers == worker:
                    sample = parse_record(path, number, text, self.max_line_bytes)
                    sample[STATE_KEY] = dict(state, offset=offset, line=number, records=records)
                    yield sample
            self._refuse_changed(path)
            state = dict(state, files_done=state["files_done"] + 1, offset=0, line=0, records=0)

    def _refuse_changed(self, path: str) -> None:
        """Without this check, a file that was cut at the end of a line would read as whole."""
        if os.path.exists(path) and (size := os.path.getsize(path)) != self._sizes[path]:
            raise TextFileError(
                f"{path} had {self._sizes[path]:,} bytes when the adapter was made, and now has "
                f"{size:,}. Restore it, or make the adapter after the file is complete."
            )


def _files_named(paths: PathLike | Iterable[PathLike]) -> list[str]:
    """Absolute paths. A list keeps its order. A set or a generator has none to rely on."""
    if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable):
        paths = [paths]
    names = []
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"paths must be a path or a list of paths, but one is {path!r}.")
        names.append(os.fspath(path))
    if not names:
        raise ValueError("paths must name at least one file, but is empty.")
    if not isinstance(paths, Sequence):
        names.sort()
    search = Search(LOCAL)
    return refuse_repeats([file for name in names for file in _matches(search, name)])


def refuse_repeats(files: list[str]) -> list[str]:
    [(commonest, times)] = Counter(files).most_common(1)
    if times > 1:
        raise TextFileError(f"{commonest} is named {times} times. Name each file once.")
    return files


def _matches(search: Search, name: str) -> list[str]:
    pattern = local(name, error=TextFileError)
    try:
        matches = search.matches(pattern)
    except TokenFileError as error:
        raise TextFileError(str(error)) from None
    if matches.get(pattern) is Kind.FOLDER:
        example = os.path.join(name, "*.jsonl")
        raise TextFileError(f"{name} is a folder. Name its files, or a pattern such as {example}.")
    # Sorted as strings, unlike token files. Saved states rely on this order.
    files = sorted(path for path, kind in matches.items() if kind is Kind.FILE)
    if not files:
        raise TextFileError(f"{name} is no file, and matches none. Check the path.")
    return files


def parse_record(path: PathLike, number: int, text: str, max_line_bytes: int) -> Sample:
    """The object in a line that has no white space around it."""
    if len(text) > _MAX_VALUES:
        _check_values(path, number, text, max(_MAX_VALUES, max_line_bytes // _LINE_BYTES_A_VALUE))
    try:
        record, end = _decode(text)
    except json.JSONDecodeError as error:
        problem = f"not JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1})"
    except (ValueError, RecursionError) as error:
        problem = f"JSON that Python cannot hold ({error})"
    else:
        if type(record) is not dict:
            problem = f"{_KINDS.get(type(record), 'a number')}, not an object"
        elif end == len(text):
            return record
        elif text[end] == "\r":
            raise line_error(
                path, number, "lines end in a lone carriage return. Save the file with LF or CRLF."
            )
        else:
            problem = f"an object with more after column {end}"
    raise _no_record(path, number, text, problem)


def _check_values(path: PathLike, number: int, text: str, limit: int) -> None:
    """Refuse a line that would fill the memory, without parsing it."""
    if text.startswith("["):
        raise _no_record(path, number, text, "an array, not an object")
    if _count_values(text) > limit and _count_values(_STRING.sub("", text, limit)) > limit:
        raise bad_line(
            path,
            number,
            f"the line holds more than {limit:,} JSON values. Split the record, or raise "
            f"max_line_bytes (in `tokenize`, --max-line-bytes) to {_LINE_BYTES_A_VALUE} for "
            "each value.",
        )


def _count_values(text: str) -> int:
    """Each value or key inside an object follows one of these characters."""
    return sum(map(text.count, "[{,:"))


def _no_record(path: PathLike, number: int, text: str, problem: str) -> BadRecordError:
    if text.startswith("[") or text == "{":
        cure = "If the file is one JSON document, convert it: `jq -c '.[]'` splits an array."
    else:
        cure = "Mend or remove the line."
    return DamagedRecordError(
        f"{path}, line {number}: the line is {problem}: {text[:60]!r}. Each line must be one JSON "
        f"object. {cure}"
    )
