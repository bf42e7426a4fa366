"""`tokenize.json`: what `tokenize` has written into a folder, and with which tokenizer."""

import dataclasses
import json
import zlib
from functools import cached_property
from pathlib import Path
from posixpath import join
from typing import Any, Self

from ..errors import TokenFileError
from ..storage.atomic import write_text
from ..storage.paths import read_whole
from ..storage.store import Store

MANIFEST_NAME = "tokenize.json"
TOKENIZER_NAME = "tokenizer.json"

_VERSION = 2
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
    # The other options that shape the shards. Plain text has none, and is written as version 1.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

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
            if (version := fields.pop("version")) > _VERSION:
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
        kinds: dict[type, list[Any]]
        kinds = {str: names, int: numbers, list: [self.shards], dict: [self.settings]}
        kinds[list].append(self.settings.get("--add-bos", []))
        kinds[bool] = [self.finished]
        if any(type(value) is not kind for kind, values in kinds.items() for value in values):
            raise TypeError

    def write(self, folder: Path) -> None:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields = {"version": _VERSION if self.settings else 1, **values}
        if not self.settings:
            del fields["settings"]
        text = json.dumps(fields, indent=1)
        write_text(folder / MANIFEST_NAME, text + "\n", replace=True)

    def shard_paths(self, folder: str) -> list[str]:
        return [join(folder, f"{shard['name']}.bin") for shard in self.shards]

    @cached_property
    def by_name(self) -> dict[str, dict[str, Any]]:
        return {f"{shard['name']}.bin": shard for shard in self.shards}

    @cached_property
    def by_size(self) -> dict[int | None, dict[str, Any]]:
        return {shard["tokens"]: shard for shard in self.shards}


def checksum(store: Store, path: str) -> int:
    total = 0
    with store.open(path) as file:
        for offset in range(0, file.size_bytes, _BLOCK_BYTES):
            total = zlib.crc32(file.read(offset, _BLOCK_BYTES), total)
    return total
