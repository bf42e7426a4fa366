"""The forms in which records hold a chat, brought to the one that chat templates take."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from .converter import Record, RecordError, shown

Message = dict[str, Any]

LIST_KEYS = ("messages", "conversations", "conversation")
OTHER_KEYS = ("prompt", "completion", "system", "tools")

# An unknown role is an error: if it meant the assistant, its turns would silently get no loss.
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "observation": "tool"}
_ROLES |= dict.fromkeys(["gpt", "chatgpt", "model", "bot"], "assistant")


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    is_trained: list[bool]  # for each turn of the assistant


def holds_chat(keys: Collection[str]) -> bool:
    return any(key in keys for key in LIST_KEYS) or ("prompt" in keys and "completion" in keys)


def read_chat(record: Record, list_keys: Collection[str]) -> Chat:
    """`list_keys` are those under which a list of messages may be."""
    keys = [key for key in list_keys if key in record]
    key = next((key for key in keys if record[key] is not None), None)
    if key or not ("prompt" in record and "completion" in record):
        prompt, rest = [], _messages(record, key or keys[0])
    else:
        prompt = _messages(record, "prompt", role_of_string="user")
        rest = _messages(record, "completion", role_of_string="assistant")
    messages = prompt + rest
    is_trained = [
        number >= len(prompt) and message.get("weight") != 0
        for number, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    if record.get("system") and messages and messages[0]["role"] != "system":
        messages = _messages(record, "system", role_of_string="system") + messages
    tools = _parsed(record.get("tools")) or None
    if not isinstance(tools, list | None):
        raise RecordError(f"'tools' is {shown(tools):.60}, not a list. Mend or remove it.")
    return Chat(messages, tools and list(map(_parsed, tools)), is_trained)


def _parsed(value: Any) -> Any:
    """Tables often hold a value of varying shape as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) and value[:1] in "[{" else value
    except ValueError:
        return value


def _messages(record: Record, key: str, role_of_string: str | None = None) -> list[Message]:
    if role_of_string and isinstance(record[key], str):
        return [{"role": role_of_string, "content": record[key]}]
    if not isinstance(entries := _parsed(record[key]), list):
        raise RecordError(
            f"{key!r} is {shown(entries):.60}, not a list of messages. Mend or remove it."
        )
    return [
        _message(_parsed(entry), f"message {n} of {key!r}") for n, entry in enumerate(entries, 1)
    ]


def _message(entry: Any, name: str) -> Message:
    if not isinstance(entry, dict):
        raise RecordError(f"{name} is {shown(entry):.60}, not an object with a role and content.")
    # A table gives each message the keys of all the others, with null.
    message = {key: value for key, value in entry.items() if value not in (None, [])}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise RecordError(f"{name} has the role {shown(role)}. Make it one of {', '.join(_ROLES)}.")
    content = message.pop("content", message.pop("value", "" if "tool_calls" in message else None))
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RecordError(
            f"{name} has the content {shown(content):.60}, not text. Mend or remove it."
        )
    return {"role": _ROLES[role.strip().lower()], "content": content, **message}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
