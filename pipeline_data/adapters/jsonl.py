"""JSON Lines: one object a line."""

import glob
import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from .. import _checks
from .._states import State
from ..errors import TextFileError
from ..order.permutation import Permutation
from .base import STATE_KEY, CheckedAdapter, Sample, ShardableSourceAdapter, SourceContext
from .text import MAX_LINE_BYTES, Path, line_error, read_lines

_decode = json.JSONDecoder().raw_decode
_KINDS = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}


def read_records(
    path: Path, *, max_line_bytes: int = MAX_LINE_BYTES
) -> Iterator[tuple[int, Sample]]:
    """All records of one file, each after its line number."""
    for number, _, text in read_lines(path, max_line_bytes=max_line_bytes):
        if text := text.strip():
            yield number, _parse(path, number, text)


class JsonlSourceAdapter(CheckedAdapter, ShardableSourceAdapter):
    """The records of plain, gzip or zstd files.

    Workers share out the files or, if those are fewer than the workers, the records of each file.
    `shuffle` orders a worker's files anew for each epoch and cycle; it never changes the share.
    """

    _settings = ("files_digest", "shuffle")
    _counts = ("cycle", "files_done", "offset", "line", "records")
    _cure = "Give it the same shuffle, and files of the same names and sizes in the same order."

    def __init__(
        self,
        paths: Path | Iterable[Path],
        *,
        shuffle: bool = False,
        max_line_bytes: int = MAX_LINE_BYTES,
    ) -> None:
        self.shuffle = _checks.flag("shuffle", shuffle)
        self.max_line_bytes = _checks.integer("max_line_bytes", max_line_bytes, 1, 2**62)
        self.paths = find_files(paths)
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
        state = self._checked(state)
        return not state["files_done"] and not state["offset"]

    def advance_cycle(self, state: State | None) -> State:
        return {**self.initial_state(), "cycle": self._checked(state)["cycle"] + 1}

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
                # Each file starts at another worker, so that the odd records are spread.
                if not by_record or (file + records - 1) % num_workers == worker:
                    sample = _parse(path, number, text)
                    sample[STATE_KEY] = dict(state, offset=offset, line=number, records=records)
                    yield sample
            self._refuse_changed(path)
            state = dict(state, files_done=state["files_done"] + 1, offset=0, line=0, records=0)

    def _refuse_changed(self, path: str) -> None:
        """A file that is cut at the end of a line would read as a sound one."""
        if os.path.exists(path) and (size := os.path.getsize(path)) != self._sizes[path]:
            raise TextFileError(
                f"{path} had {self._sizes[path]:,} bytes when the adapter was made, and now has "
                f"{size:,}. Restore it, or make the adapter after the file is complete."
            )


def find_files(paths: Path | Iterable[Path]) -> list[str]:
    """Absolute paths. A list keeps its order; what may differ between machines is sorted."""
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
    files = [os.path.abspath(file) for name in names for file in _matches(name)]
    [(commonest, times)] = Counter(files).most_common(1)
    if times > 1:
        raise TextFileError(f"{commonest} is named {times} times. Name each file once.")
    return files


def _matches(name: str) -> list[str]:
    if os.path.isfile(name):
        return [name]
    if os.path.isdir(name):
        example = os.path.join(name, "*.jsonl")
        raise TextFileError(f"{name} is a folder. Name its files, or a pattern such as {example}.")
    matches = sorted(filter(os.path.isfile, glob.glob(os.path.expanduser(name), recursive=True)))
    if not matches:
        raise TextFileError(f"{name} is no file, and matches none. Check the path.")
    return matches


def _parse(path: Path, number: int, text: str) -> Sample:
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
    if text.startswith("[") or text == "{":
        cure = "If the file is one JSON document, convert it: `jq -c '.[]'` splits an array."
    else:
        cure = "Mend or remove the line."
    raise line_error(
        path,
        number,
        f"the line is {problem}: {text[:60]!r}. Each line must be one JSON object. {cure}",
    )
