"""Chooses between text, chats and ids."""

import argparse
from collections.abc import Collection

from ..console import CommandError, note
from .chats.converter import ChatConverter
from .chats.messages import CHAT_KEYS, MAIN_KEYS, holds_chat
from .converter import ANSWER_KEYS, QUESTION_KEYS, Converter, Record, way_round
from .ids import IDS_KEYS, IdsConverter, has_mask
from .text import TextConverter

TELLING_KEYS = ("text", "input_ids", *MAIN_KEYS)  # a file that has one holds records
KEYS = frozenset([*TELLING_KEYS, *CHAT_KEYS, *IDS_KEYS])
FIRST_RECORD_KEYS = KEYS.union(QUESTION_KEYS, ANSWER_KEYS)  # the columns that decide its kind

_CHAT_OPTIONS = ("chat_template", "template_arg", "turns", "date", "prompt_key", "completion_key")
_KINDS_OF_OPTION = {
    **{name: ["text"] for name in ("eot_token", "add_bos", "no_bos", "bos_token")},
    **{name: ["chat"] for name in (*_CHAT_OPTIONS, "skip_unfit_chats")},
    "allow_special": ["text", "chat"],
}


def kinds_of(keys: Collection[str]) -> list[str]:
    """What a record with these keys can be read as, the default first."""
    kinds = {"text": "text" in keys, "ids": "input_ids" in keys, "chat": holds_chat(keys)}
    return [kind for kind, fits in kinds.items() if fits]


def choose_kind(arguments: argparse.Namespace, first_record: Record) -> str:
    if bool(arguments.prompt_key) != bool(arguments.completion_key):
        raise CommandError("Give --prompt-key and --completion-key together.")
    kind = arguments.records or ("chat" if arguments.prompt_key else arguments.text_key and "text")
    if not kind:
        kind, *others = kinds_of(first_record) or ["text"]
        if "chat" in others and any(getattr(arguments, name) for name in _CHAT_OPTIONS):
            kind = "chat"
        elif "ids" in others and has_mask(first_record):
            raise CommandError(
                "The records have a text, and also ids with a loss mask, which reading the text "
                "would drop. Give --records ids to apply it, or --records text for loss on all."
            )
        elif others:
            note(
                f"The records are read as {kind}. "
                f"To read their {others[0]}, give --records {others[0]}."
            )
    for name, kinds in _KINDS_OF_OPTION.items():
        if getattr(arguments, name) not in (None, False, []) and kind not in kinds:
            raise CommandError(
                f"--{name.replace('_', '-')} is for {' and '.join(kinds)}, but the input is read "
                f"as {kind}. Leave it out, or say what the records hold with --records."
            )
    if kind == "text" and "dropped_keys" not in arguments.allow:
        _refuse_half_a_chat(arguments, first_record)
    return str(kind)


def _refuse_half_a_chat(arguments: argparse.Namespace, record: Record) -> None:
    """The text may be a question whose answer has a key of its own, or the reverse."""
    key = arguments.text_key or "text"
    text, is_answer = record.get(key), key in ANSWER_KEYS
    is_named = arguments.text_key or arguments.records
    if not isinstance(text, str) or (is_named and not is_answer):
        return
    for other in QUESTION_KEYS if is_answer else ANSWER_KEYS:
        if isinstance(half := record.get(other), str) and half.strip() not in text:
            question, answer = (other, key) if is_answer else (key, other)
            raise CommandError(
                f"The records have {other!r} beside {key!r}, and it would be dropped. For "
                f"questions and answers, give --prompt-key {question} --completion-key {answer}. "
                + way_round("dropped_keys", f"To train on {key!r} alone")
            )


def make_converter(kind: str, arguments: argparse.Namespace, first_record: Record) -> Converter:
    if kind == "ids":
        return IdsConverter(arguments, first_record)
    return ChatConverter(arguments) if kind == "chat" else TextConverter(arguments)
