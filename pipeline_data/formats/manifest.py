"""`tokenize.json`: what `tokenize` has written into a folder, and with which tokenizer."""

import dataclasses
import json
import zlib
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from posixpath import join
from typing import Any, Self

from ..errors import TokenFileError
from ..storage.atomic import write_text
from ..storage.paths import read_whole
from ..storage.store import Store

MANIFEST_NAME = "tokenize.json"
TOKENIZER_NAME = "tokenizer.json"
SKIPPED_NAME = "skipped.txt"
RECIPE_NAME = "recipe.toml"
ORIGINS_ENDING = ".origins.jsonl.gz"
TASKS_NAME = ".tasks"  # a folder: for each task, a folder with its manifest, and a mark when done

_VERSION = 3
_BLOCK_BYTES = 2**23


class ManifestError(TokenFileError):
    """A folder's manifest cannot be read, or says that `tokenize` has not finished."""


@dataclasses.dataclass
class Manifest:
    tokenizer: str  # "bytes", "none", or the SHA-256 of the folder's tokenizer.json
    vocab_size: int | None  # unknown for ids that came without a tokenizer
    eot_token_id: int | None  # if every document ends with it, and it occurs nowhere else
    shard_bytes: int
    finished: bool = False
    # For each: name, documents, tokens, and text_sha256, by which a later run knows its input.
    # It may have crc32, the `checksum` of each of its files by the ending of the name.
    # With `settings`, also: source, longest (document), eot_token_id and, with a mask, targets.
    shards: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    # The other options that shape the shards. Plain text has none.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    # With --task: count; first, the task that began the folder; reading, the options and the digest
    # of the names by which all read the same; cuts, [file, byte, size of the file] for each task.
    tasks: dict[str, Any] = dataclasses.field(default_factory=dict)
    version: int = _VERSION  # a folder is finished in the version in which it was begun

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / MANIFEST_NAME
        return cls._parse(str(path), path.read_bytes()) if path.exists() else None

    @classmethod
    def fetch(cls, store: Store, folder: str) -> Self | None:
        """`read`, for a folder in any store."""
        path = join(folder, MANIFEST_NAME)
        return cls._parse(path, read_whole(store, path)) if store.kind(path) else None

    @classmethod
    def _parse(cls, path: str, data: bytes) -> Self:
        try:
            fields = json.loads(data)
            if (version := fields["version"]) > _VERSION:
                raise ManifestError(
                    f"{path} has version {version}, but this release of pipeline_data knows "
                    f"{_VERSION}. Upgrade it."
                )
            manifest = cls(**fields)
            manifest.check_types()
            return manifest
        except ManifestError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise ManifestError(
                f"{path} is damaged, or `tokenize` did not write it. Copy it again or move it away."
            ) from None

    def check_types(self) -> None:
        """Raises a `TypeError` or a `KeyError` if a field is not as `write` makes it."""
        names = [self.tokenizer]
        numbers = [self.shard_bytes, self.vocab_size or 0, self.eot_token_id or 0]
        for shard in self.shards:
            names += [shard["name"], shard["text_sha256"]]
            numbers += [shard["documents"], shard["tokens"], shard.get("targets", 0)]
            numbers += shard.get("crc32", {}).values()
            if self.settings:
                names.append(shard["source"])
                numbers += [shard["longest"], shard["eot_token_id"] or 0]
        if self.tasks:
            numbers += [self.tasks["count"], self.tasks["first"]]
            numbers += [number for cut in self.tasks["cuts"] for number in cut]
        kinds: dict[type, list[Any]]
        kinds = {str: names, int: numbers, list: [self.shards], dict: [self.settings]}
        kinds[list].append(self.settings.get("--add-bos", []))
        kinds[dict].append(self.tasks["reading"] if self.tasks else {})
        kinds[bool] = [self.finished]
        if any(type(value) is not kind for kind, values in kinds.items() for value in values):
            raise TypeError

    def write(self, folder: Path) -> None:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields = {"version": self.version, **values}
        for name in ("settings", "tasks"):
            if not fields[name]:
                del fields[name]
        text = json.dumps(fields, indent=1)
        write_text(folder / MANIFEST_NAME, text + "\n", replace=True, is_shared=bool(self.tasks))

    @property
    def is_of_earlier_release(self) -> bool:
        return self.version < _VERSION

    def missing_tasks(self, store: Store, folder: str) -> list[int]:
        marks = join(folder, TASKS_NAME)
        names = store.list(marks) if store.kind(marks) else {}
        return [n for n in range(self.tasks.get("count", 0)) if done_name(n) not in names]

    def why_unfinished(self, store: Store, folder: str) -> str:
        if missing := self.missing_tasks(store, folder):
            count = self.tasks["count"]
            return (
                f"`tokenize` has not finished {folder}: of its {count:,} tasks, "
                f"{named_tasks(missing)} missing. Wait for any that still run, and run the others "
                f"again, as with --task {missing[0]}/{count}."
            )
        again = f" with --task 0/{self.tasks['count']}" if self.tasks else ""
        return f"`tokenize` has not finished {folder}. Run it again{again}: it goes on from there."

    def shard_paths(self, folder: str) -> list[str]:
        return [join(folder, f"{shard['name']}.bin") for shard in self.shards]

    @cached_property
    def by_name(self) -> dict[str, dict[str, Any]]:
        return {f"{shard['name']}.bin": shard for shard in self.shards}

    @cached_property
    def by_size(self) -> dict[int | None, dict[str, Any]]:
        return {shard["tokens"]: shard for shard in self.shards}


def done_name(task: int) -> str:
    return f"{task:05}.done"


def named_tasks(tasks: Sequence[int]) -> str:
    """Such as "task 3 is", or "tasks 0-2, 7 are"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(tasks), lambda t: t[1] - t[0])]
    names = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return f"tasks {', '.join(names)} are" if tasks[1:] else f"task {tasks[0]} is"


def checksum(store: Store, path: str) -> int:
    total = 0
    with store.open(path) as file:
        for offset in range(0, file.size_bytes, _BLOCK_BYTES):
            total = zlib.crc32(file.read(offset, _BLOCK_BYTES), total)
    return total
