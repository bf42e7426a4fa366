"""The folder that `tokenize` writes: whether it may be used, its settings, and its last files."""

import argparse
import contextlib
import datetime
import fcntl
import glob
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from ...formats.manifest import MANIFEST_NAME, RECIPE_NAME, TOKENIZER_NAME, Manifest
from ...storage.atomic import write_text
from ..console import CommandError
from ..vocabulary import LearnedVocabulary
from .converter import Converter
from .recipe import recipe_text

_NEW_IN_VERSION_3 = ("--date", "tool_use template")


def manifest_of(out: Path) -> Manifest | None:
    """None for a folder that is new or empty."""
    if out.exists() and not out.is_dir():
        raise CommandError(f"{out} is a file. Give --out a new or empty folder.")
    names = sorted(set(glob.glob("*", root_dir=out)) - {"lost+found"})
    found = Manifest.read(out)
    if names and not found:
        raise CommandError(
            f"{out} holds other data, such as {names[0]}, and no {MANIFEST_NAME}. "
            "Give --out a new or empty folder."
        )
    return found


def with_own_defaults(
    arguments: argparse.Namespace, out: Path, found: Manifest | None
) -> argparse.Namespace:
    """Where the command says nothing, a folder goes on as it was begun, by whatever release."""
    own = argparse.Namespace(**vars(arguments), reads_csv=True)
    if not found:
        return own
    is_text = "--records" not in found.settings
    if is_text and not (found.settings.get("--add-bos") or own.add_bos or own.bos_token):
        own.no_bos = True
    if date := found.settings.get("--date"):
        own.date = own.date or datetime.date.fromisoformat(date)
    if found.is_of_earlier_release:
        own.reads_csv = False
        own.allow = [*own.allow, "mixed_splits", "dropped_thoughts"]
        if is_text:
            own.allow.append("dropped_keys")
        shards = [path for path in found.shard_paths(str(out)) if os.path.exists(path)]
        if shards and found.settings.get("--records") == "chat":
            own.date = own.date or datetime.date.fromtimestamp(os.path.getmtime(shards[0]))
    return own


@contextlib.contextmanager
def locked(folder: Path, *, is_shared: bool = False) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / ".lock", "a+b") as lock:
        try:
            fcntl.flock(lock, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(
                f"Another `tokenize` is writing into {folder}. Wait for it, or give another --out."
            ) from None
        except OSError:
            pass  # some cluster file systems have no locks
        yield


def new_manifest(arguments: argparse.Namespace, converter: Converter) -> Manifest:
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


def difference(found: Manifest, wanted: Manifest) -> str | None:
    """The first option in which they differ."""
    before, now = _options(found), _options(wanted)
    unknown = _NEW_IN_VERSION_3 if found.is_of_earlier_release else ()
    options = (name for name in before | now if before.get(name) != now.get(name))
    return next((name for name in options if name not in unknown), None)


def resumed(folder: Path, wanted: Manifest) -> Manifest:
    found = Manifest.read(folder)
    if found and (option := difference(found, wanted)):
        raise CommandError(
            f"The shards in {folder} were written with another {option}, and are not "
            "overwritten. Give the same one to go on, or another --out."
        )
    return found or wanted


def finish(out: Path, manifest: Manifest, converter: Converter) -> None:
    """Several tasks may do this at once. They write the same, and the recipe last."""
    is_shared = bool(manifest.tasks)
    if manifest.settings:
        delimiters = {shard["eot_token_id"] for shard in manifest.shards}
        manifest.eot_token_id = delimiters.pop() if len(delimiters) == 1 else None
    if isinstance(vocabulary := converter.vocabulary, LearnedVocabulary):
        write_text(out / TOKENIZER_NAME, vocabulary.tokenizer.definition, is_shared=is_shared)
    manifest.finished = True
    manifest.write(out)
    if not os.path.lexists(out / RECIPE_NAME):  # it is the user's to edit
        write_text(out / RECIPE_NAME, recipe_text(manifest), is_shared=is_shared)


def _options(manifest: Manifest) -> dict[str, object]:
    return {
        "--tokenizer": manifest.tokenizer,
        "--eot-token": manifest.eot_token_id,
        "--shard-bytes": manifest.shard_bytes,
        **manifest.settings,
        "number of tasks": manifest.tasks.get("count"),
        **manifest.tasks.get("reading", {}),
        "size of the inputs": manifest.tasks.get("cuts"),
    }
