"""`tokenize`: from text, chats or ids to Megatron shards and a recipe.

inputs.py finds the files, and records.py reads them. A converter for the kind of record (text.py,
chats.py or ids.py) makes tokens on the threads of workers.py, and shards.py writes them.
"""

import argparse
import contextlib
import fcntl
import glob
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from ..adapters.text import MAX_LINE_BYTES
from ..formats.manifest import MANIFEST_NAME, TOKENIZER_NAME, Manifest
from ..storage.atomic import write_text
from ..storage.paths import local
from ..tokens.writer import smallest_dtype
from .console import CommandError, counted, progress, say
from .tokenizing.converter import Converter
from .tokenizing.inputs import find_sources
from .tokenizing.kinds import choose_converter
from .tokenizing.recipe import recipe_text
from .tokenizing.records import RecordReader
from .tokenizing.shards import ShardWriter
from .tokenizing.skipped import SKIPPED_NAME, SkippedRecords
from .vocabulary import LearnedVocabulary


def run(arguments: argparse.Namespace) -> int:
    out = Path(local(arguments.out, error=CommandError))
    _refuse_other_data(out)
    sources = find_sources(arguments.inputs, out, arguments.source_per_folder)
    files = [file for source in sources.values() for file in source]
    reader = RecordReader(
        arguments.format, arguments.text_key, arguments.max_line_bytes or MAX_LINE_BYTES
    )
    converter = choose_converter(arguments, reader.first_keys(files))
    with (
        _locked(out),
        progress(sum(map(os.path.getsize, files)), "B") as advance,
        SkippedRecords(out, arguments.skip_bad_records) as skipped,
    ):
        manifest = _resumed(out, _new_manifest(arguments, converter))
        num_workers = arguments.workers or max(1, _cores() - converter.cores_for_reading)
        shards = ShardWriter(out, manifest, converter, num_workers)
        for name, paths in sources.items():
            if not shards.write(name, reader.parts(paths, converter, skipped, advance)):
                raise _nothing_to_write(name, converter, skipped)
        shards.finish()
        skipped.publish()
        if isinstance(converter.vocabulary, LearnedVocabulary):
            write_text(out / TOKENIZER_NAME, converter.vocabulary.tokenizer.definition)
        manifest.finished = True
        manifest.write(out)
        if not os.path.lexists(out / "recipe.toml"):  # it is the user's to edit
            write_text(out / "recipe.toml", recipe_text(manifest))
    say(_summary(manifest, converter, len(files), shards.num_kept))
    if converter.num_without_target:
        say(f"Left out {counted(converter.num_without_target, 'record')} without a target.")
    if skipped.count:
        listing = os.path.join(arguments.out, SKIPPED_NAME)
        say(f"Skipped {counted(skipped.count, 'bad record')}, listed in {listing}")
    say(f"The recipe is {os.path.join(arguments.out, 'recipe.toml')}")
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


def _new_manifest(arguments: argparse.Namespace, converter: Converter) -> Manifest:
    vocabulary, tokenizer = converter.vocabulary, converter.tokenizer_name
    if isinstance(vocabulary, LearnedVocabulary):
        tokenizer = hashlib.sha256(vocabulary.tokenizer.definition.encode()).hexdigest()
    settings = converter.settings | {"--source-per-folder": arguments.source_per_folder}
    settings = {option: value for option, value in settings.items() if value}
    eot_token_id = converter.eot_token_id
    if settings:  # only the shards will tell whether this token marks the documents' ends
        settings["--eot-token"], eot_token_id = eot_token_id, None
    vocab_size = None if tokenizer == "none" else vocabulary.size
    return Manifest(tokenizer, vocab_size, eot_token_id, arguments.shard_bytes, settings=settings)


def _resumed(out: Path, wanted: Manifest) -> Manifest:
    found = Manifest.read(out)
    if not found:
        return wanted
    before, now = _options(found), _options(wanted)
    for option in before | now:
        if before.get(option) != now.get(option):
            raise CommandError(
                f"The shards in {out} were written with another {option}, and are not "
                "overwritten. Give the same one to go on, or another --out."
            )
    return found


def _options(manifest: Manifest) -> dict[str, object]:
    return {
        "--tokenizer": manifest.tokenizer,
        "--eot-token": manifest.eot_token_id,
        "--shard-bytes": manifest.shard_bytes,
    } | manifest.settings


def _nothing_to_write(
    source: str | None, converter: Converter, skipped: SkippedRecords
) -> CommandError:
    subject = f"The folder {source}" if source else "The input"
    if converter.num_without_target:
        return CommandError(
            f"{subject} has no target, so there is nothing to learn. A chat needs a turn of the "
            "assistant, and ids need a mask that is not all 0, or labels that are not all -100."
        )
    if skipped.count:
        return CommandError(f"{subject} holds no good record. The last bad one: {skipped.last}")
    return CommandError(f"{subject} holds no text: every document in it is empty.")


def _summary(manifest: Manifest, converter: Converter, num_files: int, num_kept: int) -> str:
    documents, tokens, targets = (
        sum(shard.get(key, 0) for shard in manifest.shards)
        for key in ("documents", "tokens", "targets")
    )
    dtype = smallest_dtype(converter.vocabulary.size)
    return (
        f"{counted(documents, 'document')} from {counted(num_files, 'file')}: {tokens:,} tokens "
        f"of {dtype.name} in {counted(len(manifest.shards), 'shard')}"
        + f" ({num_kept:,} kept from an earlier run)" * bool(num_kept)
        + f". {converter.description}"
        + f" The loss is on {targets:,} tokens ({targets / tokens:.0%})." * bool(targets)
    )
