"""Writes the shards that a folder lacks.

Where a shard ends depends on the input alone. So a later run can read the input of a finished
shard, see that it is the same, and go on without tokenizing it.
"""

import bisect
import contextlib
import gzip
import hashlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...formats.manifest import ORIGINS_ENDING, Manifest, checksum
from ...storage import atomic
from ...storage.paths import LOCAL
from ...tokens.writer import MegatronWriter, smallest_dtype
from ..console import CommandError
from .batches import Documents
from .converter import Converter, Tokenized
from .workers import DocumentQueue

Shard = dict[str, Any]


class ShardWriter:
    """`manifest` lists the shards, and lies in `own_folder`, which is `out` unless for a task."""

    def __init__(
        self, out: Path, own_folder: Path, manifest: Manifest, converter: Converter
    ) -> None:
        self.num_kept = 0
        self._out, self._own_folder = out, own_folder
        self._manifest, self._kind = manifest, converter.kind
        self._dtype = smallest_dtype(converter.vocabulary.size)
        self._num_shards = 0
        # Earlier releases read some chats otherwise, so theirs are made again and compared.
        self._knows_input = not (manifest.is_of_earlier_release and converter.kind == "chat")

    def write(self, source: str | None, infix: str, queue: DocumentQueue) -> int:
        """Write a source's shards, unless they are there, and return their number."""
        shards = self._manifest.shards
        for number in itertools.count():
            name = f"{source or 'shard'}{infix}-{number:06}"
            known = shards[self._num_shards] if self._num_shards < len(shards) else None
            is_whole = bool(known and self._is_whole(known))
            is_kept = is_whole and self._knows_input
            if queue.peek(with_tokens=not is_kept) is None:
                break
            self._num_shards += 1
            if not known and self._manifest.finished:
                raise self._other_input("goes on after the last")
            if known and known["name"] != name:
                raise self._other_input(f"differs in {known['name']}")
            with _origins_file(self._out / f"{name}{ORIGINS_ENDING}") as add_origins:
                own = _ShardInput(queue, self._manifest.shard_bytes, known, add_origins)
                if known and is_kept:
                    deque(own.documents(with_tokens=False), maxlen=0)
                    if own.digest.hexdigest() != known["text_sha256"]:
                        raise self._other_input(f"differs in {name}")
                else:
                    self._write_shard(name, source, own, known)
            self.num_kept += is_whole
        if not number and not infix:
            self.refuse_early_end()
        return number

    def refuse_early_end(self) -> None:
        if rest := self._manifest.shards[self._num_shards :]:
            raise self._other_input(f"ends before {rest[0]['name']}")

    def _write_shard(
        self, name: str, source: str | None, own: "_ShardInput", known: Shard | None
    ) -> None:
        stats = _ShardStats() if self._manifest.settings else None
        with MegatronWriter(self._out / name, self._dtype) as writer:
            for documents in own.documents(with_tokens=True):
                assert documents.tokenized
                writer.add(*documents.tokenized)
                if stats:
                    stats.add(documents.tokenized)
            digest = own.digest.hexdigest()
            if known and not self._knows_input:
                digest = known["text_sha256"]
            shard = {
                "name": name,
                "documents": writer.num_documents,
                "tokens": writer.num_tokens,
                "text_sha256": digest,
            }
            if stats:
                shard |= {"source": source or self._kind, **stats.findings()}
            checksums = writer.finish()
            if not known or "crc32" in known:
                shard["crc32"] = checksums
            if not known:
                # Before the shard appears, so that every shard in the folder is accounted for.
                self._manifest.shards.append(shard)
                self._manifest.write(self._own_folder)
            elif shard != known or (self._is_whole(known) and checksums != self._checksums(known)):
                raise self._other_input(f"differs in {name}")
            writer.publish()

    def _sizes(self, shard: Shard) -> dict[str, int]:
        sizes = {
            ".bin": shard["tokens"] * self._dtype.itemsize,
            ".idx": 42 + 20 * shard["documents"],
        }
        return sizes | {".bin.loss": shard["tokens"]} if "targets" in shard else sizes

    def _is_whole(self, shard: Shard) -> bool:
        paths = {self._out / f"{shard['name']}{end}": n for end, n in self._sizes(shard).items()}
        return all(path.is_file() and os.path.getsize(path) == n for path, n in paths.items())

    def _checksums(self, shard: Shard) -> dict[str, int]:
        return {
            end: checksum(LOCAL, f"{self._out / shard['name']}{end}") for end in self._sizes(shard)
        }

    def _other_input(self, difference: str) -> CommandError:
        message = (
            f"The shards in {self._out} were made from other text (this input {difference}), and "
            "are not overwritten. Give the same inputs in the same order to go on, or another "
            "--out."
        )
        if not self._knows_input:
            message += (
                " An earlier release wrote them. If the input is the same, that release misread "
                "its tool calls, thoughts or flags, and it needs another --out. Or the template "
                "writes the date: then give that of the first run with --date."
            )
        return CommandError(message)


class _ShardInput:
    """The documents of one shard, taken from those of the whole input as they are asked for."""

    def __init__(
        self,
        queue: DocumentQueue,
        shard_bytes: int,
        known: Shard | None,
        add_origins: Callable[[bytes], object],
    ) -> None:
        self._queue, self._add_origins = queue, add_origins
        self._bytes_left = shard_bytes
        self._documents_left: int | None = known["documents"] if known else None
        self.digest = hashlib.sha256()

    def documents(self, with_tokens: bool) -> Iterator[Documents]:
        count = None
        while count is None and (ahead := self._queue.peek(with_tokens)) is not None:
            count = self._count_to_end(ahead)
            own = self._queue.take(count)
            self.digest.update(b"".join(own.fingerprints))
            self._add_origins(b"".join(own.origins))
            yield own

    def _count_to_end(self, ahead: Documents) -> int | None:
        """How many of them end the shard. None if it takes all, and goes on."""
        if self._documents_left is not None:
            count = self._documents_left
            self._documents_left -= ahead.count
        else:
            totals = list(itertools.accumulate(ahead.sizes))
            count = bisect.bisect_left(totals, self._bytes_left) + 1
            self._bytes_left -= totals[-1]
        return count if count <= ahead.count else None


@contextlib.contextmanager
def _origins_file(path: Path) -> Iterator[Callable[[bytes], object]]:
    """Each run writes it again, since a document's line may have moved while its text has not."""
    try:
        with open(atomic.hidden(path), "wb") as file:
            with gzip.GzipFile("", "wb", 1, file, mtime=0) as archive:
                yield archive.write
            atomic.sync(file)
        atomic.publish(path, replace=True)
    finally:
        atomic.hidden(path).unlink(missing_ok=True)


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
