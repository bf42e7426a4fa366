"""`tokenize`: from documents to Megatron shards and a recipe.

Where a shard ends depends on the text alone. So a later run can read the text of a finished
shard, see that it is the same, and go on without tokenizing it.
"""

import argparse
import contextlib
import fcntl
import glob
import hashlib
import itertools
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ..storage.atomic import write_text
from ..storage.paths import absolute
from ..tokens.writer import MegatronWriter, smallest_dtype
from .console import CommandError, counted, progress, say
from .documents import Part, find_inputs, read_parts
from .manifest import MANIFEST_NAME, TOKENIZER_NAME, Manifest
from .vocabulary import Vocabulary, load_vocabulary
from .workers import tokenize_parts

_SEQ_LEN = 1024
_BATCH_SIZE = 32
_SETTINGS = {
    "tokenizer": "--tokenizer",
    "eot_token_id": "--eot-token",
    "shard_bytes": "--shard-bytes",
}


def run(arguments: argparse.Namespace) -> int:
    out = Path(absolute(arguments.out))
    _refuse_other_data(out)
    files = find_inputs(arguments.inputs, out)
    vocabulary = load_vocabulary(arguments.tokenizer)
    definition = vocabulary.definition
    eot_token, eot_token_id = vocabulary.choose_eot(arguments.eot_token)
    wanted = Manifest(
        hashlib.sha256(definition.encode()).hexdigest() if definition else "bytes",
        vocabulary.size,
        eot_token_id,
        arguments.shard_bytes,
    )
    with _locked(out), progress(sum(map(os.path.getsize, files)), "B") as advance:
        manifest = _resumed(out, wanted)
        parts = read_parts(files, arguments.text_key, arguments.format, advance)
        num_kept = _write_shards(out, manifest, parts, vocabulary, arguments.workers or _cores())
        if definition:
            write_text(out / TOKENIZER_NAME, definition)
        manifest.finished = True
        manifest.write(out)
        if not os.path.lexists(out / "recipe.toml"):  # it is the user's to edit
            write_text(out / "recipe.toml", _recipe(manifest))
    documents, tokens = (sum(s[key] for s in manifest.shards) for key in ("documents", "tokens"))
    say(
        f"{counted(documents, 'document')} from {counted(len(files), 'file')}: {tokens:,} tokens "
        f"of {smallest_dtype(vocabulary.size).name} in {counted(len(manifest.shards), 'shard')}"
        + f" ({num_kept:,} kept from an earlier run)" * bool(num_kept)
        + f". Documents end with {eot_token}, id {eot_token_id}.",
        f"The recipe is {os.path.join(arguments.out, 'recipe.toml')}",
    )
    return 0


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _refuse_other_data(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise CommandError(f"{out} is a file. Give --out a new or empty folder.")
    names = sorted(set(glob.glob("*", root_dir=out)) - {"lost+found"})
    if names and not Manifest.read(out):
        raise CommandError(
            f"{out} holds other data, such as {names[0]}, and no {MANIFEST_NAME}. "
            "Give --out a new or empty folder."
        )


@contextlib.contextmanager
def _locked(out: Path) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    with open(out / ".lock", "ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(
                f"Another `tokenize` is writing into {out}. Wait for it, or give another --out."
            ) from None
        except OSError:
            pass  # some cluster file systems have no locks
        yield


def _resumed(out: Path, wanted: Manifest) -> Manifest:
    found = Manifest.read(out)
    if not found:
        return wanted
    for field, option in _SETTINGS.items():
        if getattr(found, field) != getattr(wanted, field):
            raise CommandError(
                f"The shards in {out} were written with another {option}, and are not "
                "overwritten. Give the same one to go on, or another --out."
            )
    return found


class _ShardText:
    """The parts of one shard, taken from those of the whole input as they are asked for."""

    def __init__(self, parts: Iterator[Part], shard_bytes: int) -> None:
        self._parts, self._bytes_left = parts, shard_bytes
        self.digest = hashlib.sha256()

    def __iter__(self) -> Iterator[Part]:
        for text, ends_document in self._parts:
            self.digest.update(text + b"\xff" * ends_document)  # a byte that UTF-8 never has
            self._bytes_left -= len(text)
            yield text, ends_document
            if ends_document and self._bytes_left <= 0:
                return


def _write_shards(
    out: Path, manifest: Manifest, parts: Iterator[Part], vocabulary: Vocabulary, num_workers: int
) -> int:
    """Write the shards that are missing, and return the number of the others."""
    dtype = smallest_dtype(vocabulary.size)
    num_shards = num_kept = 0
    for first_part in parts:
        name = f"shard-{num_shards:06}"
        text = _ShardText(itertools.chain([first_part], parts), manifest.shard_bytes)
        known = manifest.shards[num_shards] if num_shards < len(manifest.shards) else None
        num_shards += 1
        if not known and manifest.finished:
            raise _other_input(out, "goes on after the last")
        if known and _is_whole(out / name, known["tokens"] * dtype.itemsize, known["documents"]):
            deque(text, maxlen=0)
            if text.digest.hexdigest() != known["text_sha256"]:
                raise _other_input(out, f"differs in {name}")
            num_kept += 1
            continue
        with MegatronWriter(out / name, dtype) as writer:
            with contextlib.closing(
                tokenize_parts(text, vocabulary, manifest.eot_token_id, num_workers)
            ) as batches:
                for batch in batches:
                    writer.add(*batch)
            shard = {
                "name": name,
                "documents": writer.num_documents,
                "tokens": writer.num_tokens,
                "text_sha256": text.digest.hexdigest(),
            }
            if not known:
                # Before the shard appears, so that every shard in the folder is accounted for.
                manifest.shards.append(shard)
                manifest.write(out)
            elif shard != known:
                raise _other_input(out, f"differs in {name}")
            writer.publish()
    if num_shards < len(manifest.shards):
        raise _other_input(out, f"ends before {manifest.shards[num_shards]['name']}")
    if not num_shards:
        raise CommandError("The input holds no text: every document in it is empty.")
    return num_kept


def _is_whole(prefix: Path, data_bytes: int, num_documents: int) -> bool:
    sizes = {f"{prefix}.bin": data_bytes, f"{prefix}.idx": 42 + 20 * num_documents}
    return all(os.path.isfile(path) and os.path.getsize(path) == n for path, n in sizes.items())


def _other_input(out: Path, difference: str) -> CommandError:
    return CommandError(
        f"The shards in {out} were made from other text (this input {difference}), and are not "
        "overwritten. Give the same inputs in the same order to go on, or another --out."
    )


def _recipe(manifest: Manifest) -> str:
    """It lists the shards and uses no glob, so that a shard lost in a copy is an error."""
    seq_len = _SEQ_LEN
    while seq_len > 1 and sum((s["tokens"] - 1) // seq_len for s in manifest.shards) < _BATCH_SIZE:
        seq_len //= 2
    listing = "".join(f'    "{shard["name"]}.bin",\n' for shard in manifest.shards)
    return (
        "# Set seq_len and global_batch_size for your model. Paths are relative to this file.\n"
        f"seq_len = {seq_len}\n"
        f"global_batch_size = {_BATCH_SIZE}\n"
        f"eot_token_id = {manifest.eot_token_id}\n"
        f"vocab_size = {manifest.vocab_size}\n"
        f'\n[[sources]]\nname = "text"\npaths = [\n{listing}]\n'
    )
