"""What a worker does: from chunks of records to a batch of documents."""

import argparse
import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence

from ...adapters.text import BadRecordError, DamagedRecordError
from ...errors import PipelineDataError, TextFileError
from .converter import Converter, DamageError, Part, Record, RecordError, Tokenized
from .reading.chunks import Chunk

_END_OF_DOCUMENT = b"\xff"  # a byte that UTF-8 never has


@dataclasses.dataclass
class Documents:
    """Consecutive documents. A long text may have begun before them, and may go on after them."""

    # For each that ends here, and then for what goes on:
    sizes: list[int]  # of its input, in bytes
    fingerprints: list[bytes]  # of its input
    origins: list[bytes]  # only for those that end here: a line of the side file
    tokenized: Tokenized | None  # if the tokens were asked for

    @property
    def count(self) -> int:
        return len(self.origins)

    @property
    def is_empty(self) -> bool:
        return not self.origins and not self.sizes[0]

    def split(self, count: int) -> tuple["Documents", "Documents"]:
        """The first `count` documents, which is at least one, and the rest."""
        first = Documents(
            [*self.sizes[:count], 0], [*self.fingerprints[:count], b""], self.origins[:count], None
        )
        rest = Documents(self.sizes[count:], self.fingerprints[count:], self.origins[count:], None)
        if self.tokenized:
            tokens, ends, mask = self.tokenized
            end = ends[count - 1]
            masks = (None, None) if mask is None else (mask[:end], mask[end:])
            first.tokenized = Tokenized(tokens[:end], ends[:count], masks[0])
            rest.tokenized = Tokenized(tokens[end:], ends[count:] - end, masks[1])
        return first, rest


@dataclasses.dataclass
class Batch:
    documents: Documents
    num_left_out: int = 0  # records that gave no document
    skipped: list[tuple[str, str]] = dataclasses.field(default_factory=list)  # file and cause
    good_files: set[str] = dataclasses.field(default_factory=set)  # that gave a document
    error: PipelineDataError | None = None  # which came after the documents


class BatchMaker:
    def __init__(
        self, converter: Converter, arguments: argparse.Namespace, *, hashes_records: bool
    ) -> None:
        """Before version 3 of the manifest, a document's fingerprint is its whole input."""
        self._converter, self._arguments = converter, arguments
        self._hashes_records = hashes_records
        self._id_key: str = arguments.id_key or "id"

    def __call__(self, chunks: Sequence[Chunk], with_tokens: bool) -> Batch:
        documents = Documents([0], [b""], [], None)
        batch, parts = Batch(documents), list[Part]()
        sizes, fingerprints = documents.sizes, documents.fingerprints
        try:
            for chunk in chunks:
                file = f'{{"file": {json.dumps(chunk.path)}, "record": '
                for number, record, own in self._converted(chunk, batch):
                    is_hashed = self._hashes_records and record is not None
                    identity = record and record.get(self._id_key)
                    end = "" if identity in (None, "") else f', "id": {_as_json(identity)}'
                    for data, _, ends_document in own:
                        sizes[-1] += len(data)
                        fingerprints[-1] += _hash(data) if is_hashed and data else data
                        if ends_document:
                            fingerprints[-1] += _END_OF_DOCUMENT
                            documents.origins.append(f"{file}{number}{end}}}\n".encode())
                            sizes.append(0)
                            fingerprints.append(b"")
                    parts += own
                    batch.good_files.add(chunk.path)
        except PipelineDataError as error:
            batch.error = error
        if with_tokens and parts:
            documents.tokenized = self._converter.tokenize(parts)
        return batch

    def _converted(
        self, chunk: Chunk, batch: Batch
    ) -> Iterator[tuple[int, Record | None, list[Part]]]:
        for number, entry in chunk.entries:
            if number not in chunk.numbers:
                continue
            if isinstance(entry, Part):
                yield number, None, [entry]
            elif isinstance(entry, BadRecordError):
                self._skip(batch, chunk.path, str(entry), entry)
            else:
                try:
                    parts = self._converter.parts(entry)
                except RecordError as error:
                    message = f"{chunk.path}, {chunk.unit} {number}: {error}"
                    self._skip(batch, chunk.path, message, error)
                    continue
                if parts:
                    yield number, entry, parts
                else:
                    batch.num_left_out += 1

    def _skip(self, batch: Batch, path: str, message: str, error: Exception) -> None:
        option = getattr(error, "skipped_by", RecordError.skipped_by)
        if not option or not getattr(self._arguments, option):
            if isinstance(error, DamageError | DamagedRecordError):
                message += " To go on without it, give --skip-bad-records."
            raise TextFileError(message) from None
        batch.skipped.append((path, message))


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _as_json(value: object) -> str:
    return json.dumps(value) if isinstance(value, str | int) else json.dumps(str(value))
