"""Chooses between text, chats and ids."""

import argparse
from collections.abc import Collection

from ..console import CommandError, note
from .chats import ChatConverter
from .converter import Converter
from .ids import IdsConverter
from .records import kinds_of
from .text import TextConverter

_KINDS_OF_OPTION = {
    "eot_token": ["text"],
    "add_bos": ["text"],
    "bos_token": ["text"],
    "allow_special": ["text", "chat"],
    "chat_template": ["chat"],
}


def choose_converter(arguments: argparse.Namespace, first_keys: Collection[str]) -> Converter:
    """`first_keys` are the keys of the input's first record."""
    kind = arguments.records or ("text" if arguments.text_key else None)
    if not kind:
        kind, *others = kinds_of(first_keys) or ["text"]
        if arguments.chat_template and "chat" in others:
            kind = "chat"
        elif others:
            note(
                f"The records are read as {kind}. "
                f"To read their {others[0]}, give --records {others[0]}."
            )
    for name, kinds in _KINDS_OF_OPTION.items():
        if getattr(arguments, name) not in (None, False) and kind not in kinds:
            raise CommandError(
                f"--{name.replace('_', '-')} is for {' and '.join(kinds)}, but the input is read "
                f"as {kind}. Leave it out, or say what the records hold with --records."
            )
    if kind == "ids":
        return IdsConverter(arguments)
    return ChatConverter(arguments) if kind == "chat" else TextConverter(arguments)
