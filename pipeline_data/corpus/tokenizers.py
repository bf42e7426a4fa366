"""Whether the ids of two files mean the same."""

import itertools
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from posixpath import dirname, join
from typing import Any, NamedTuple

from .._allow import Report, doubt
from ..errors import TokenFileError
from ..formats import datatrove
from ..formats.manifest import TOKENIZER_NAME
from ..formats.token_file import TokenFile
from ..formats.tokenizer import is_definition, read_definition
from ..storage.cached import CachedStore
from ..storage.paths import LOCAL, read_whole
from ..storage.store import Kind
from .shards import Shard

_NUM_BYTE_IDS = 256


class Tokenizer(NamedTuple):
    """The tokenizer of some files, and which of its ids they may have."""

    name: str  # files with the same name have the same tokenizer
    store: CachedStore
    folder: str  # where its definition would be
    special_ids: tuple[int, ...] | None  # that occur beside the ordinary ones; None for all


def tokenizer_of(store: CachedStore, file: TokenFile, shard: Shard | None) -> Tokenizer | None:
    if shard and shard.manifest.tokenizer != "none":
        manifest, settings = shard.manifest, shard.manifest.settings
        added = [manifest.eot_token_id, settings.get("--eot-token"), *settings.get("--add-bos", ())]
        has_all = "--records" in settings or "--allow-special" in settings
        special_ids = None if has_all else tuple(n for n in added if n is not None)
        return Tokenizer(manifest.tokenizer, store, shard.folder, special_ids)
    if file.format == "datatrove" and (name := datatrove.tokenizer_name(store, os.fspath(file))):
        return Tokenizer(name, store, dirname(file), ())
    return None


def compare_tokenizers(files: Iterable[tuple[TokenFile, Tokenizer | None]], report: Report) -> None:
    """Two may mix if every id that both use means the same, as for a base and a chat model."""
    kinds: dict[tuple[Any, ...], list[tuple[TokenFile, Tokenizer]]] = {}
    for file, tokenizer in files:
        if tokenizer:
            kinds.setdefault((tokenizer.name, tokenizer.special_ids), []).append((file, tokenizer))
    if len({name for name, _ in kinds}) < 2:
        return
    # One folder's definition cannot stand for two names.
    places = {(own.folder, own.name) for same in kinds.values() for _, own in same}
    shared = {folder for folder, count in Counter(f for f, _ in places).items() if count > 1}
    known = [(*same[0], _meanings([own for _, own in same], shared)) for same in kinds.values()]
    for (file, own, meanings), (other, theirs, others) in itertools.combinations(known, 2):
        if own.name == theirs.name:
            continue
        if meanings is None or others is None:
            folder = theirs.folder if others is None else own.folder
            fault = f"To have their ids compared, put its {TOKENIZER_NAME} into {folder}."
            if folder in shared:
                fault += " Give each tokenizer's files a folder of their own first."
        elif (n := _first_difference(meanings, others)) is not None:
            fault = (
                f"The id {n:,} is {meanings[n]!r} in one and {others[n]!r} in the other. Tokenize "
                "both with the model's tokenizer."
            )
        else:
            continue
        report(
            doubt("mixed_tokenizers", f"{file.path} and {other.path} have two tokenizers. {fault}")
        )
        return


def compare_with_given(
    given: str, files: Iterable[tuple[TokenFile, Tokenizer | None]], report: Report
) -> None:
    """`FillInTheMiddle` spells and encodes ids again with `given`. It leaves special ones alone."""
    kinds = {own.name: (file, own) for file, own in files if own and own.name != "bytes"}
    if not kinds:
        return
    definition = given if is_definition(given) else read_definition(given)
    others = _parse_meanings("The tokenizer of FillInTheMiddle", definition.encode(), ())
    for file, own in kinds.values():
        meanings = _meanings([own._replace(special_ids=())], shared=()) or {}
        if (n := _first_difference(meanings, others)) is not None:
            message = (
                f"FillInTheMiddle would garble {file.path}: the id {n:,} is {meanings[n]!r} there, "
                f"but {others[n]!r} for the transform. Give it the tokenizer that wrote the file."
            )
            report(doubt("mixed_tokenizers", message))


def _first_difference(meanings: dict[int, str], others: dict[int, str]) -> int | None:
    return min((n for n, token in meanings.items() if others.get(n, token) != token), default=None)


def _meanings(same: Sequence[Tokenizer], shared: Collection[str]) -> dict[int, str] | None:
    """The token of each id that may occur, or None if no folder has the definition."""
    name, _, _, special_ids = same[0]
    if name == "bytes":
        return {n: f"byte {n}" for n in range(_NUM_BYTE_IDS)}
    places: list[tuple[Any, str]] = [
        (t.store, join(t.folder, TOKENIZER_NAME)) for t in same if t.folder not in shared
    ]
    for store, path in dict.fromkeys([*places, (LOCAL, name), (LOCAL, join(name, TOKENIZER_NAME))]):
        if store.kind(path) is Kind.FILE:
            return _parse_meanings(path, read_whole(store, path), special_ids)
    return None


def _parse_meanings(path: str, data: bytes, special_ids: Collection[int] | None) -> dict[int, str]:
    try:
        definition = json.loads(data)
        vocab = definition["model"]["vocab"]  # Unigram's is a list of tokens and scores
        pairs = vocab.items() if isinstance(vocab, dict) else zip(dict(vocab), itertools.count())
        meanings = {number: token for token, number in pairs}
        for added in definition.get("added_tokens") or ():
            meanings[added["id"]] = added["content"]
            if added["special"] and special_ids is not None and added["id"] not in special_ids:
                del meanings[added["id"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise TokenFileError(f"{path} is damaged, or is no tokenizer. Copy it again.") from None
    return meanings
