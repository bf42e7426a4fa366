"""The forms in which records hold a chat, brought to the one that chat templates take."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from ..converter import DamageError, Record, RecordError, parsed, shown
from .calls import read_calls, read_tools
from .flags import FLAGS, has_loss

Message = dict[str, Any]

LIST_KEYS = ("messages", "conversations", "conversation")
MAIN_KEYS = (*LIST_KEYS, "prompt", "completion", "instruction", "output")
CHAT_KEYS = (
    *(*MAIN_KEYS, *FLAGS, "input", "history", "system", "tools", "functions"),
    *("chat_template_kwargs", "label", "kto_tag", "documents"),
)
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
# Some templates, such as OLMo 3's, take these from a message as they are. By their kind:
VERBATIM_KEYS = {"function_calls": "calls", "functions": "tools", "tools": "tools"}

# An unknown role is an error: if it meant the assistant, its turns would silently get no loss.
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user"} | dict.fromkeys(["gpt", "chatgpt", "model", "bot"], "assistant")
_ROLES |= dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool")
_CALLING_ROLES = ("function_call", "tool_call")
_ROLES |= dict.fromkeys(_CALLING_ROLES, "assistant")
_KINDS_OF_PART: dict[str | None, str] = {
    None: "text",
    **dict.fromkeys(["text", "input_text", "output_text"], "text"),
    **dict.fromkeys(["reasoning", "thinking"], "thought"),
    "tool_call": "call",
}


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    is_trained: list[bool]  # for each answer, which is a message of the assistant
    arguments: dict[str, Any]  # for the template

    @property
    def answers(self) -> list[int]:
        return [n for n, message in enumerate(self.messages) if message["role"] == "assistant"]

    def each_answer(self) -> Iterator["Chat"]:
        """For each answer with loss, a chat that ends with it and has loss on no other."""
        for count, index in enumerate(self.answers):
            if self.is_trained[count]:
                is_trained = [False] * count + [True]
                yield self._replace(messages=self.messages[: index + 1], is_trained=is_trained)


def holds_chat(keys: Collection[str]) -> bool:
    return any(key in keys for key in LIST_KEYS) or any(
        question in keys and answer in keys
        for question, answer in (("prompt", "completion"), ("instruction", "output"))
    )


def read_chat(record: Record, list_keys: Collection[str]) -> Chat:
    """`list_keys` are those under which a list of messages may be."""
    prompt, rest = _prompt_and_rest(record, list_keys)
    messages = prompt + rest
    is_trained = [
        has_loss(message, f"message {number + 1}") and number >= len(prompt)
        for number, message in enumerate(messages)
    ]
    is_trained = [own for own, m in zip(is_trained, messages, strict=True) if _is_answer(m)]
    if record.get("system") and messages and messages[0]["role"] != "system":
        messages = _messages(record, "system", role_of_string="system") + messages
    arguments = parsed(record.get("chat_template_kwargs")) or {}
    if not isinstance(arguments, dict):
        raise RecordError(f"'chat_template_kwargs' is {shown(arguments):.60}, not an object.")
    tools = read_tools(record.get("tools") or record.get("functions"))
    return Chat(messages, tools, is_trained, arguments)


def split_thought(text: str) -> tuple[str, str]:
    """The thought with which an answer begins, if it has one, and the rest."""
    thought, tag, rest = text.partition("</think>")
    if not tag:
        return "", text
    return thought.lstrip().removeprefix("<think>").strip("\n"), rest.lstrip("\n")


def _is_answer(message: Message) -> bool:
    return bool(message["role"] == "assistant")


def _prompt_and_rest(
    record: Record, list_keys: Collection[str]
) -> tuple[list[Message], list[Message]]:
    """Answers in the prompt have no loss. A table that joins several layouts has null for some."""
    layouts = [(key, key) for key in list_keys] + [
        ("prompt", "completion"),
        ("instruction", "output"),
    ]
    layouts = [keys for keys in layouts if all(key in record for key in keys)]
    first, last = next((keys for keys in layouts if record[keys[1]] not in (None, "")), layouts[0])
    if first == last:
        return [], _messages(record, last)
    history = history_of(record)
    if first == "prompt" and not history:
        return _messages(record, first, "user"), _messages(record, last, "assistant")
    has_input = first == "instruction" and record.get("input")
    question = joined_text(record, [first, "input"] if has_input else [first])
    answers = record[last] if first == "prompt" else joined_text(record, [last])
    answers = _messages({last: answers}, last, "assistant")
    return [], [*history, {"role": "user", "content": question}, *answers]


def history_of(record: Record) -> list[Message]:
    """The turns before a question that is a string. Nothing, if they have no known form."""
    history = parsed(record.get("history"))
    if not isinstance(history, list) or isinstance(record.get("prompt"), list):
        return []
    if all(isinstance(entry, dict) and _role_of(entry) for entry in history):
        return _messages(record, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return []
    return [
        _message({"role": role, "content": text}, "a text of 'history'")
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def joined_text(record: Record, keys: Collection[str]) -> str:
    """A line for each of these columns that is not empty. A spreadsheet may hold a number."""
    for key in keys:
        if type(record[key]) not in (str, int):
            error = DamageError if record[key] is None else RecordError
            raise error(f"{key!r} is {shown(record[key]):.60}, not text. Mend the record.")
    return "\n".join(filter(None, (str(record[key]) for key in keys)))


def _messages(record: Record, key: str, role_of_string: str | None = None) -> list[Message]:
    if role_of_string and isinstance(record[key], str):
        return [{"role": role_of_string, "content": record[key]}]
    if not isinstance(entries := parsed(record[key]), list):
        error = DamageError if entries is None else RecordError
        raise error(f"{key!r} is {shown(entries):.60}, not a list of messages. Mend the record.")
    messages: list[Message] = []
    for number, entry in enumerate(map(parsed, entries), 1):
        name = f"message {number} of {key!r}"
        message = _message(entry, name)
        # Calls that have a role of their own belong to the turn that the assistant has begun.
        before = messages[-1] if messages and _role_of(entry) in _CALLING_ROLES else None
        if before and _is_answer(before) and _adds_only_calls(message, before, name):
            before["tool_calls"] = before.get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def _adds_only_calls(message: Message, before: Message, name: str) -> bool:
    says_more = any(message.get(key) for key in ("content", *THOUGHT_KEYS))
    return not says_more and has_loss(message, name) == has_loss(before, name)


def _role_of(entry: dict[str, Any]) -> Any:
    role = entry.get("role") or entry.get("from")
    return role.strip().lower() if isinstance(role, str) else role


def _message(entry: Any, name: str) -> Message:
    if not isinstance(entry, dict):
        raise RecordError(f"{name} is {shown(entry):.60}, not an object with a role and content.")
    if not isinstance(role := _role_of(entry), str) or role not in _ROLES:
        raise RecordError(f"{name} has the role {shown(role)}. Make it one of {', '.join(_ROLES)}.")
    # A table that was saved as JSON gives each message the keys of all the others, with null.
    message = {
        key: value
        for key, value in entry.items()
        if value not in (None, []) and key not in ("role", "from")
        if value != "" or key not in ("tool_calls", "function_call", *THOUGHT_KEYS)
        if key not in VERBATIM_KEYS or parsed(value)
    }
    calls = [message.pop(key) for key in ("function_call", "tool_calls") if key in message]
    is_answer_without_text = calls or any(key in message for key in (*THOUGHT_KEYS, *VERBATIM_KEYS))
    content = message.pop("content", message.pop("value", "" if is_answer_without_text else None))
    if role in _CALLING_ROLES and isinstance(content, str) and content:
        has_thought = content.lstrip().startswith("<think>")
        thought, content = split_thought(content) if has_thought else ("", content)
        message |= {THOUGHT_KEYS[0]: thought} if thought else {}
        content, calls = "", [*calls, content]
    elif isinstance(content, list) and (parts := _sorted_parts(content)):
        message |= _part_flags(content, name)
        if thought := message.get(THOUGHT_KEYS[0], "") + "".join(parts["thought"]):
            message[THOUGHT_KEYS[0]] = thought
        content, calls = "".join(parts["text"]), [*calls, *parts["call"]]
    if not isinstance(content, str):
        error = DamageError if content is None else RecordError
        raise error(f"{name} has the content {shown(content):.60}, not text. Mend the record.")
    if calls := [call for value in calls for call in read_calls(value, name)]:
        message["tool_calls"] = calls
    for key in THOUGHT_KEYS:
        if not isinstance(message.get(key, ""), str | bool):
            raise RecordError(f"{name} has the {key} {shown(message[key]):.60}, not text.")
    return {"role": _ROLES[role], "content": content, **message}


def _sorted_parts(parts: list[Any]) -> dict[str, list[Any]] | None:
    """The values of typed parts, by their kind. None if one is of another kind, as an image is."""
    values: dict[str, list[Any]] = {kind: [] for kind in _KINDS_OF_PART.values()}
    for part in parts:
        if not isinstance(part, dict) or not isinstance(part.get("type"), str | None):
            return None
        kind = _KINDS_OF_PART.get(part.get("type"))
        keys = ("text", "value", part.get("type"))
        value = next((part[key] for key in keys if part.get(key) is not None), None)
        if not kind or not isinstance(value, str | dict if kind == "call" else str):
            return None
        values[kind].append(value)
    return values


def _part_flags(parts: list[dict[str, Any]], name: str) -> Message:
    """The flag of the whole message, from those of its parts."""
    flags = {has_loss(part, f"a part of {name}") for part in parts}
    if len(flags) > 1:
        raise RecordError(
            f"only some parts of {name} have loss, but the loss is on whole answers. Give such "
            "records as ids with labels."
        )
    return {} if all(flags) else {"weight": 0}
