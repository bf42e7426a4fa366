"""`tokenize`: from text, chats or ids to Megatron shards and a recipe.

reading/     finds the files, and cuts them into chunks of records
tasks.py     with --task, which part of the input is this command's
workers.py   sends chunks to processes, where batches.py runs the converter for the kind of record:
             text.py, ids.py or chats/
shards.py    writes what comes back, and folder.py the manifest and the recipe
"""

import argparse
import contextlib
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ...formats.manifest import RECIPE_NAME, SKIPPED_NAME, Manifest, named_tasks
from ...storage.paths import LOCAL, local
from ...tokens.writer import smallest_dtype
from ..console import Advance, CommandError, counted, progress, say
from ..vocabulary import LearnedVocabulary
from . import folder
from .batches import BatchMaker
from .converter import Converter, Record
from .kinds import choose_kind, make_converter
from .launchers import Task, own_cores, task_of_launcher
from .reading.chunks import Chunk, Stretch, grouped
from .reading.inputs import find_sources
from .reading.reader import Reader
from .shards import ShardWriter
from .skipped import SkippedRecords
from .tasks import Share
from .workers import DocumentQueue, running_workers

_SMALL_INPUT_BYTES = 2**16  # it is done before workers have started


def run(arguments: argparse.Namespace) -> int:
    out = Path(local(arguments.out, error=CommandError))
    found = folder.manifest_of(out)
    task = _task(arguments, out, found)
    arguments = folder.with_own_defaults(arguments, out, found)
    sources = find_sources(arguments, out)
    files = [file for source in sources.values() for file in source]
    reader = Reader(arguments)
    converter = _converter(arguments, reader.first_record(files))
    manifest = folder.new_manifest(arguments, converter)

    is_small = sum(file.size_bytes for file in files) < _SMALL_INPUT_BYTES
    num_workers = arguments.workers or (1 if is_small else own_cores(bool(task)))
    hashes_records = not (found and found.is_of_earlier_release)
    with contextlib.ExitStack() as stack:
        if isinstance(converter.vocabulary, LearnedVocabulary):
            stack.enter_context(converter.vocabulary.tokenizer.one_thread_a_call())
        make_batch = BatchMaker(converter, arguments, hashes_records=hashes_records)
        workers = stack.enter_context(running_workers(make_batch, num_workers))
        stack.enter_context(folder.locked(out, is_shared=bool(task)))
        share = Share(task, out, sources, arguments, manifest) if task else None
        if share:
            stack.enter_context(folder.locked(share.folder))
        own_folder = share.folder if share else out
        manifest = folder.resumed(own_folder, share.manifest if share else manifest)
        stretches = {
            name: [*share.stretches(own)] if share else [Stretch(f, 0, f.size_bytes) for f in own]
            for name, own in sources.items()
        }
        shards = ShardWriter(out, own_folder, manifest, converter)
        skipped = stack.enter_context(SkippedRecords(own_folder))
        num_bytes = sum(each.stop - each.start for own in stretches.values() for each in own)
        with progress(num_bytes, "B") as advance:
            for name, own in stretches.items():
                chunks = _chunks(reader, converter, own, advance)
                jobs = grouped(chunks, lambda chunk: chunk.num_bytes + 64, converter.chunk_bytes)
                queue = DocumentQueue(jobs, workers, skipped.add)
                if not shards.write(name, share.infix if share else "", queue) and not share:
                    skipped.note_lost_files()
                    raise _nothing_to_write(name, converter, skipped)
        shards.refuse_early_end()
        skipped.note_lost_files()
        skipped.publish()
        lines = [_summary(manifest, converter, sum(map(len, stretches.values())), shards.num_kept)]
        lines += _not_written(converter, skipped, os.path.relpath(own_folder, out), arguments.out)
        if task and share:
            manifest.finished = True
            manifest.write(own_folder)
            say(f"Task {task.number} of {task.total}: {lines[0]}", *lines[1:])
            if missing := share.mark_done():
                say(f"The recipe appears when all have finished: {named_tasks(missing)} missing.")
                return 0
            manifest = share.joined()
            _refuse_empty_sources(manifest, sources, converter)
            lines = [f"All tasks: {_summary(manifest, converter, len(files), 0)}"]
        folder.finish(out, manifest, converter)
    say(*lines, f"The recipe is {os.path.join(arguments.out, RECIPE_NAME)}")
    return 0


def _task(arguments: argparse.Namespace, out: Path, found: Manifest | None) -> Task | None:
    """None for the one task that does everything."""
    task = task_of_launcher() if arguments.task == "auto" else Task(*arguments.task)
    if task.total > 1:
        return task
    if found and found.tasks:
        if not found.finished:
            raise CommandError(found.why_unfinished(LOCAL, str(out)))
        count = found.tasks["count"]
        raise CommandError(f"{count:,} tasks have finished {out}. Only --task I/{count} checks it.")
    return None


def _converter(arguments: argparse.Namespace, first_record: Record | None) -> Converter:
    first_record = first_record or {}
    if arguments.id_key and arguments.id_key not in first_record:
        has = ", ".join(map(repr, first_record)) or "none"
        raise CommandError(
            f"The first record has no key {arguments.id_key!r}. It has {has:.300}. Check --id-key."
        )
    return make_converter(choose_kind(arguments, first_record), arguments, first_record)


def _chunks(
    reader: Reader, converter: Converter, stretches: Iterable[Stretch], advance: Advance
) -> Iterator[Chunk]:
    """`advance` is told of the stretches' bytes, roughly."""
    for stretch in stretches:
        bytes_left = stretch.stop - stretch.start
        for chunk in reader.chunks(stretch, converter):
            advance(done := min(chunk.num_bytes, bytes_left))
            bytes_left -= done
            yield chunk
        advance(bytes_left)


def _refuse_empty_sources(
    manifest: Manifest, sources: Collection[str | None], converter: Converter
) -> None:
    written = {shard.get("source") for shard in manifest.shards}
    for name in sources:
        if not written or (name and name not in written):
            raise CommandError(
                f"{_subject(name)} gave no task a document: its records are {converter.left_out}, "
                "or were skipped. Mend it or leave it out, and give all tasks another --out."
            )


def _subject(source: str | None) -> str:
    return f"The folder {source}" if source else "The input"


def _nothing_to_write(
    source: str | None, converter: Converter, skipped: SkippedRecords
) -> CommandError:
    subject = _subject(source)
    if skipped.num_left_out and converter.kind != "text":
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
    summary = (
        f"{counted(documents, 'document')} from {counted(num_files, 'file')}: {tokens:,} tokens "
        f"of {dtype.name} in {counted(len(manifest.shards), 'shard')}"
    )
    if num_kept:
        summary += f" ({num_kept:,} kept from an earlier run)"
    summary += f". {converter.description}"
    if targets:
        summary += f" The loss is on {targets:,} tokens ({targets / tokens:.0%})."
    return summary


def _not_written(
    converter: Converter, skipped: SkippedRecords, own_folder: str, out: str
) -> Iterator[str]:
    if skipped.num_left_out:
        yield f"Left out {counted(skipped.num_left_out, 'record')} {converter.left_out}."
    if skipped.count:
        listing = os.path.normpath(os.path.join(out, own_folder, SKIPPED_NAME))
        yield f"Skipped {counted(skipped.count, 'bad record')}, listed in {listing}"
