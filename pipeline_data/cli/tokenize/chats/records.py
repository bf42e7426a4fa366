"""Reads a record as a chat, and refuses one that holds more than a chat can."""

import argparse
import re
from collections.abc import Collection

from ..converter import (
    Record,
    WrongInputError,
    is_rejected,
    lacking,
    parsed,
    preferences,
    shown,
    way_round,
)
from .flags import FLAGS, has_loss
from .messages import CHAT_KEYS, LIST_KEYS, Chat, holds_chat, joined_text, read_chat

_MEDIA = re.compile(r"(image|video|audio)s?")
_OF_TOKENS = re.compile(r"labels|loss_(weights|masks?)|(labels?|assistant|completion)_masks?")


class ChatRecords:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._given_key: str | None = arguments.text_key
        self._list_keys = [arguments.text_key] if arguments.text_key else LIST_KEYS
        self._prompt_keys: list[str] = arguments.prompt_key
        self._completion_key: str = arguments.completion_key
        self._named = list(
            filter(None, [self._given_key, *self._prompt_keys, self._completion_key])
        )
        self._allow: Collection[str] = arguments.allow

    def wants(self, key: str) -> bool:
        is_refused = is_rejected(key) or _MEDIA.fullmatch(key) or _OF_TOKENS.fullmatch(key)
        return key in CHAT_KEYS or key in self._named or bool(is_refused)

    def check_keys(self, keys: Collection[str]) -> None:
        if absent := [key for key in self._named if key not in keys]:
            raise lacking(absent[0], keys, "Check the name.")
        if not self._named and not holds_chat(keys):
            cure = "Name that of the messages with --records chat --text-key."
            raise lacking(LIST_KEYS[0], keys, cure)

    def read(self, record: Record) -> Chat:
        self.check_keys(record)
        self._refuse_preferences(record)
        if self._prompt_keys:
            prompt = joined_text(record, self._prompt_keys)
            completion = joined_text(record, [self._completion_key])
            record = {
                key: value for key, value in record.items() if key not in ("output", *LIST_KEYS)
            }
            record |= {"prompt": prompt, "completion": completion}
        chat = read_chat(record, self._list_keys)
        if "dropped_text" not in self._allow:
            _refuse_second_system(record, chat)
        if not self._record_has_loss(record):
            return chat._replace(is_trained=[False] * len(chat.is_trained))
        return chat

    def _refuse_preferences(self, record: Record) -> None:
        for key, value in record.items():
            if key in ("label", "kto_tag") and str(value).lower() in ("true", "false"):
                raise preferences(key)
            # Whoever names the key of the answers has chosen among them.
            if (
                not self._named
                and value
                and isinstance(value, str | list | dict)
                and is_rejected(key)
            ):
                raise preferences(key)

    def _record_has_loss(self, record: Record) -> bool:
        may_drop = "dropped_keys" in self._allow
        for key, value in record.items() if not may_drop else ():
            is_media = _MEDIA.fullmatch(key) and parsed(value)
            if is_media or (_OF_TOKENS.fullmatch(key) and _is_numbers(parsed(value))):
                raise _dropped(
                    f"it has {key!r}, which would be dropped. "
                    + (
                        "Only text can be trained on."
                        if is_media
                        else 'In a chat, give an answer without loss the key "weight": 0. Ids '
                        "with labels are read with --records ids."
                    )
                )
        flags = {key: record[key] for key in FLAGS if key in record}
        try:
            return has_loss(flags, "the record", WrongInputError)
        except WrongInputError as error:
            if may_drop:
                return True
            raise _dropped(str(error)) from None


def _is_numbers(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)


def _dropped(fault: str) -> WrongInputError:
    return WrongInputError(
        f"{fault} {way_round('dropped_keys', 'If it is not meant for training')}"
    )


def _refuse_second_system(record: Record, chat: Chat) -> None:
    system = record.get("system")
    if (
        isinstance(system, str)
        and chat.messages
        and system.strip() not in chat.messages[0]["content"]
    ):
        raise WrongInputError(
            f"it has the key 'system' ({shown(system)}), and also a system message that says "
            f"something else. Keep one. {way_round('dropped_text', 'To use the message')}"
        )
