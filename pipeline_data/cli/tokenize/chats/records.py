"""Reads a record as a chat, and refuses one that holds more than a chat can."""

import argparse
import re
from collections.abc import Collection

from ..converter import (
    ANSWER_KEYS,
    QUESTION_KEYS,
    Record,
    WrongInputError,
    is_rejected,
    lacking,
    parsed,
    preferences,
    shown,
    way_round,
)
from .flags import FLAGS, as_flag, has_loss, unknown_flag
from .messages import CHAT_KEYS, LIST_KEYS, Chat, history_of, holds_chat, joined_text, read_chat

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
        return key in (*CHAT_KEYS, *QUESTION_KEYS, *ANSWER_KEYS, *self._named) or bool(is_refused)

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
            record = self._with_usual_keys(record)
        chat = read_chat(record, self._list_keys)
        if "dropped_keys" not in self._allow:
            _refuse_lost_keys(record, chat, self._list_keys)
        if "dropped_text" not in self._allow:
            _refuse_second_system(record, chat)
        if not self._record_has_loss(record):
            return chat._replace(is_trained=[False] * len(chat.is_trained))
        return chat

    def _with_usual_keys(self, record: Record) -> Record:
        """The named columns as "prompt" and "completion". Either may be a list of messages."""
        prompt, completion = (
            record[keys[0]]
            if not keys[1:] and isinstance(record[keys[0]], list)
            else joined_text(record, keys)
            for keys in (self._prompt_keys, [self._completion_key])
        )
        if isinstance(completion, list) and _begins_with_question(record, self._completion_key):
            raise WrongInputError(
                f"{self._completion_key!r} has the question too. Read it as the whole chat: "
                f"--records chat --text-key {self._completion_key}."
            )
        others = record.keys() - {"output", *LIST_KEYS, *self._named}
        return {key: record[key] for key in others} | {"prompt": prompt, "completion": completion}

    def _refuse_preferences(self, record: Record) -> None:
        for key, value in record.items():
            is_label = key in ("label", "kto_tag") and key not in self._named
            if is_label and as_flag(value) is not None:
                if str(value).lower() in ("true", "false"):
                    raise preferences(key)
                if "dropped_keys" not in self._allow:
                    other = way_round("dropped_keys", "If it does not say which answers are good")
                    raise WrongInputError(f"{preferences(key)} {other}")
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


def _begins_with_question(record: Record, key: str) -> bool:
    roles = (message["role"] for message in read_chat({key: record[key]}, [key]).messages)
    return next((role for role in roles if role != "system"), None) == "user"


def _refuse_lost_keys(record: Record, chat: Chat, list_keys: Collection[str]) -> None:
    """A part of the record that belongs to its chat, but that its layout has no place for."""
    for number in chat.answers:
        if key := unknown_flag(chat.messages[number]):
            raise _dropped(
                f"message {number + 1} has {key!r}, which may say that it has no loss. Give such "
                'answers "weight": 0, and remove that key.'
            )
    if isinstance(documents := parsed(record.get("documents")), list) and documents:
        raise _dropped(
            "it has 'documents', which would be dropped. Move them into 'chat_template_kwargs'."
        )
    roles = [message["role"] for message in chat.messages]
    keys = []
    if not any(map(record.get, list_keys)):
        keys.append("input")
        if parsed(record.get("history")) and not history_of(record):
            raise _dropped(
                f"its 'history' ({shown(record['history']):.60}) would be dropped. That must be "
                "pairs of question and answer, or messages, before a question that is a string."
            )
    elif "user" not in roles:
        keys += QUESTION_KEYS
    elif roles[-1] != "assistant":
        keys += ANSWER_KEYS
    for key in (key for key in keys if key not in list_keys):
        text = str(record.get(key) or "").strip()
        if text and not any(text in message["content"] for message in chat.messages):
            raise _dropped(
                f"it has {key!r}, which is not a part of its chat and would be dropped. Put it "
                "there, or name all columns of a question with --prompt-key, and its answer with "
                "--completion-key."
            )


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
