"""Writes the shards that a folder lacks.

Where a shard ends depends on the input alone. So a later run can read the input of a finished
shard, see that it is the same, and go on without tokenizing it.
"""

import contextlib
import hashlib
import itertools
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...formats.manifest import Manifest, checksum
from ...storage.paths import LOCAL
from ...tokens.writer import MegatronWriter, smallest_dtype
from ..console import CommandError
from .converter import Converter, Part, Tokenized
from .workers import tokenize_parts

_HASH_BYTES = 2**19


class ShardWriter:
    def __init__(
        self, out: Path, manifest: Manifest, converter: Converter, num_workers: int
    ) -> None:
        self.num_kept = 0
        self._out, self._manifest = out, manifest
        self._converter, self._num_workers = converter, num_workers
        self._dtype = smallest_dtype(converter.vocabulary.size)
        self._num_shards = 0

    def write(self, source: str | None, parts: Iterator[Part]) -> int:
        """Write a source's shards, unless they are there, and return their number."""
        first, shards = self._num_shards, self._manifest.shards
        for number, first_part in enumerate(parts):
            name = f"{source or 'shard'}-{number:06}"
            own = _ShardInput(itertools.chain([first_part], parts), self._manifest.shard_bytes)
            known = shards[self._num_shards] if self._num_shards < len(shards) else None
            self._num_shards += 1
            if not known and self._manifest.finished:
                raise self._other_input("goes on after the last")
            if known and known["name"] != name:
                raise self._other_input(f"differs in {known['name']}")
            if known and self._is_whole(known):
                deque(own, maxlen=0)
                if own.digest.hexdigest() != known["text_sha256"]:
                    raise self._other_input(f"differs in {name}")
                self.num_kept += 1
            else:
                self._write_shard(name, source, own, known)
        if self._num_shards == first:
            self._refuse_early_end()
        return self._num_shards - first

    def finish(self) -> None:
        self._refuse_early_end()
        if self._manifest.settings:
            delimiters = {shard["eot_token_id"] for shard in self._manifest.shards}
            self._manifest.eot_token_id = delimiters.pop() if len(delimiters) == 1 else None

    def _write_shard(
        self, name: str, source: str | None, parts: "_ShardInput", known: dict[str, Any] | None
    ) -> None:
        stats = _ShardStats() if self._manifest.settings else None
        batches = tokenize_parts(parts, self._converter, self._num_workers)
        with MegatronWriter(self._out / name, self._dtype) as writer, contextlib.closing(batches):
            for batch in batches:
                writer.add(*batch)
                if stats:
                    stats.add(batch)
            shard = {
                "name": name,
                "documents": writer.num_documents,
                "tokens": writer.num_tokens,
                "text_sha256": parts.digest.hexdigest(),
            }
            if stats:
                shard |= {"source": source or self._converter.kind, **stats.findings()}
            written = writer.finish()
            if not known or "crc32" in known:
                shard["crc32"] = {end: checksum(LOCAL, str(path)) for end, path in written.items()}
            if not known:
                # Before the shard appears, so that every shard in the folder is accounted for.
                self._manifest.shards.append(shard)
                self._manifest.write(self._out)
            elif shard != known:
                raise self._other_input(f"differs in {name}")
            writer.publish()

    def _is_whole(self, shard: dict[str, Any]) -> bool:
        sizes = {
            ".bin": shard["tokens"] * self._dtype.itemsize,
            ".idx": 42 + 20 * shard["documents"],
        }
        if "targets" in shard:
            sizes[".bin.loss"] = shard["tokens"]
        paths = {self._out / f"{shard['name']}{ending}": size for ending, size in sizes.items()}
        return all(path.is_file() and os.path.getsize(path) == n for path, n in paths.items())

    def _refuse_early_end(self) -> None:
        if rest := self._manifest.shards[self._num_shards :]:
            raise self._other_input(f"ends before {rest[0]['name']}")

    def _other_input(self, difference: str) -> CommandError:
        return CommandError(
            f"The shards in {self._out} were made from other text (this input {difference}), and "
            "are not overwritten. Give the same inputs in the same order to go on, or another "
            "--out."
        )


class _ShardInput:
    """The parts of one shard, taken from those of the whole input as they are asked for."""

    def __init__(self, parts: Iterator[Part], shard_bytes: int) -> None:
        self._parts, self._bytes_left = parts, shard_bytes
        self.digest = hashlib.sha256()

    def __iter__(self) -> Iterator[Part]:
        # Hashing gives up the GIL and must wait to get it back, so many parts are hashed at once.
        unhashed: list[bytes] = []
        hash_at = self._bytes_left - _HASH_BYTES
        for part in self._parts:
            data, ends_document, _ = part
            unhashed += data, b"\xff" * ends_document  # a byte that UTF-8 never has
            self._bytes_left -= len(data)
            yield part
            if ends_document and self._bytes_left <= 0:
                break
            if self._bytes_left <= hash_at:
                self.digest.update(b"".join(unhashed))
                unhashed, hash_at = [], self._bytes_left - _HASH_BYTES
        self.digest.update(b"".join(unhashed))


class _ShardStats:
    """A shard's longest document, its targets, and whether one token marks its documents' ends."""

    def __init__(self) -> None:
        self._longest = self._open_length = 0
        self._targets: int | None = None
        self._last_tokens: set[int] = set()
        self._has_inner_delimiter = False
        self._open_tokens: set[int] = set()  # of a first document that spans several batches

    def add(self, batch: Tokenized) -> None:
        tokens, ends, mask = batch
        lengths = np.diff(ends, prepend=-self._open_length)
        self._longest = max(self._longest, int(lengths.max(initial=0)))
        self._open_length += len(tokens) - int(lengths.sum())
        if mask is not None:
            self._targets = (self._targets or 0) + int(np.count_nonzero(mask))
        self._last_tokens.update(tokens[ends - 1].tolist())
        if not self._last_tokens:
            self._open_tokens.update(np.unique(tokens).tolist())
        elif len(self._last_tokens) == 1:
            [last] = self._last_tokens
            if last in self._open_tokens or np.count_nonzero(tokens == last) > len(ends):
                self._has_inner_delimiter = True

    def findings(self) -> dict[str, Any]:
        is_delimited = len(self._last_tokens) == 1 and not self._has_inner_delimiter
        findings = {
            "longest": self._longest,
            "eot_token_id": min(self._last_tokens) if is_delimited else None,
        }
        return findings if self._targets is None else findings | {"targets": self._targets}
