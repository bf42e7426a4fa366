"""Renders a chat, finds the text that has loss, and proves that nothing of the record is missing.

Looking for a message in the text is not enough, since "4" may be anywhere. So the chat's outline
is rendered too: the same chat with a unique label in place of each text, thought, call and tool.
It shows what the template leaves out, and to which message each turn of the text belongs.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from ..converter import RecordError, UnfitChatError, shown, way_round
from .calls import function_of, with_function
from .dialect import Dialect, arguments_of, thoughts_under_keys
from .messages import THOUGHT_KEYS, VERBATIM_KEYS, Chat, Message, split_thought
from .template import ChatTemplate, Span
from .turns import MARKS_CURE, TurnFinder

_LABEL = re.compile(r"q61902(\d+)q")
_NOUNS = {"text": "the text", "thoughts": "the thought", "calls": "a tool call", "tools": "a tool"}
_TOOLS = -1  # in place of a message's index


class _Item(NamedTuple):
    """Something in a chat that must be in its text."""

    kind: str  # a key of _NOUNS
    message: int
    strings: list[str]
    is_labelled: bool = True  # in the outline


class _Outline(NamedTuple):
    present: frozenset[int]  # the numbers of the items that the template writes
    owners: list[set[int]]  # for each span, the answers to which it may belong


class Renderer:
    """For one template with one set of arguments."""

    def __init__(self, template: ChatTemplate, allow: Collection[str]) -> None:
        self._template, self._allow = template, allow
        self.finder = None if template.has_marks else TurnFinder(template)
        self.dialect = Dialect(template)
        self._cached_outline = functools.lru_cache(1024)(self._outline)

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text, and the spans in it that have loss."""
        text, spans, outline, missing = self._rendered(chat)
        if missing:
            raise UnfitChatError(self._why_missing(chat, missing))
        if not self.finder and all(chat.is_trained):
            return text, spans
        is_trained = dict(zip(chat.answers, chat.is_trained, strict=True))
        flags = [{is_trained[answer] for answer in owners} for owners in outline.owners]
        if len(flags) != len(spans) or any(
            len(own) != 1 and start < end  # some templates leave empty marks in the user's turns
            for own, (start, end) in zip(flags, spans, strict=True)
        ):
            raise _untold("the assistant's turns")
        kept: list[Span] = []
        for number, (start, end) in enumerate(spans):
            if flags[number] == {True}:
                # A thought may have a turn of its own. The model writes what opens the next one.
                if self.finder and number and outline.owners[number - 1] == outline.owners[number]:
                    start = kept.pop()[0]
                kept.append((start, end))
        return text, kept

    def _rendered(self, chat: Chat) -> tuple[str, list[Span], _Outline, _Item | None]:
        items: list[_Item] = []
        labelled = _labelled(chat, items)
        try:
            text, spans = self._text_and_spans(chat.messages, chat.tools)
            where = [item.message for item in items]
            outline = self._cached_outline(json.dumps([*labelled, where], default=str))
        except RecordError as error:
            if type(error) is RecordError and any(item.kind != "text" for item in items):
                raise UnfitChatError(f"{error} Give a --chat-template that carries it.") from None
            raise
        trained = {n for n, own in zip(chat.answers, chat.is_trained, strict=True) if own}
        for number, item in enumerate(items):
            is_written = number in outline.present or not item.is_labelled
            is_there = is_written and all(_holds(text, s) for s in item.strings)
            if not is_there and self._is_needed(item, chat, trained):
                return text, spans, outline, item
        return text, spans, outline, None

    def _is_needed(self, item: _Item, chat: Chat, trained: Collection[int]) -> bool:
        """Of an answer without loss, the model need not see what it only said to itself."""
        if item.message != _TOOLS and item.message not in trained:
            is_aside = item.kind == "text" and "tool_calls" in chat.messages[item.message]
            if item.kind == "thoughts" or is_aside:
                return False
        return f"dropped_{item.kind}" not in self._allow

    def _text_and_spans(
        self, messages: list[Message], tools: list[Any] | None
    ) -> tuple[str, list[Span]]:
        text, spans = self._template.render(messages, tools)
        if self.finder:
            return text, self.finder.spans(text)
        if any(a[1] > b[0] for a, b in itertools.pairwise(spans)):
            raise UnfitChatError(f"the chat template's marks overlap. {MARKS_CURE}")
        return text, spans

    def _outline(self, labelled: str) -> _Outline:
        messages, tools, message_of = json.loads(labelled)
        text, spans = self._text_and_spans(messages, tools)
        labels = [(found.start(), int(found[1])) for found in _LABEL.finditer(text)]
        labels = [(at, number) for at, number in labels if number < len(message_of)]
        answers = {n for n, message in enumerate(messages) if message["role"] == "assistant"}
        owners, outside = [], dict(labels)
        for start, end in spans:
            own = {message_of[outside.pop(at)] for at in [*outside] if start <= at < end}
            if self.finder and not own <= answers:
                roles = {messages[n]["role"] for n in own - answers - {_TOOLS}}
                raise _untold("a tool's result" if roles & {"tool", "ipython"} else "the turns")
            if not own and not self.finder:  # such as an end token that is marked by itself
                before = [message_of[number] for at, number in labels if at < start]
                after = [message_of[number] for at, number in labels if at >= end]
                own = {*before[-1:], *after[:1]}
            owners.append(own & answers)
        if self.finder and answers.intersection(message_of[n] for n in outside.values()):
            raise _untold("the assistant's turns")
        return _Outline(frozenset(number for _, number in labels), owners)

    def _why_missing(self, chat: Chat, item: _Item) -> str:
        what = f"{_NOUNS[item.kind]} ({shown(item.strings[0])})"
        if item.message != _TOOLS:
            role = chat.messages[item.message]["role"]
            what += f" of message {item.message + 1}, which has the role {role}"
        cure = "Give a --chat-template that writes it."
        if item.kind == "thoughts" and (switch := self._switch_for_thoughts()):
            cure = f"Give --template-arg {switch}=true, with which it writes thoughts."
        if sum(chat.is_trained) > 1 or chat.answers[-1] + 1 < len(chat.messages):
            with contextlib.suppress(RecordError):
                alone = (c for c in chat.each_answer() if len(c.messages) == item.message + 1)
                if any(not self._rendered(own)[-1] for own in alone):
                    cure = (
                        "It writes that only in the last turn. Give --turns each, for a document "
                        "of every answer with the past as the model will see it, or --turns last, "
                        "to train on last answers alone."
                    )
        is_thought = item.kind == "thoughts"
        condition = "To train without thoughts" if is_thought else "If it only writes it otherwise"
        choice = way_round(f"dropped_{item.kind}", condition)
        return f"the chat template would leave out {what}. {cure} {choice}"

    def _switch_for_thoughts(self) -> str | None:
        def writes_thoughts(template: ChatTemplate) -> bool:
            answers = ({"content": "!", key: "q61902"} for key in THOUGHT_KEYS)
            return any("q61902" in template.try_answer(answer) for answer in answers)

        switches = () if writes_thoughts(self._template) else ("enable_thinking", "thinking")
        turned_on = ((name, self._template.with_arguments({name: True})) for name in switches)
        return next((name for name, template in turned_on if writes_thoughts(template)), None)


def _labelled(chat: Chat, items: list[_Item]) -> tuple[list[Message], list[Any] | None]:
    """The messages and tools of the outline. Label `n` stands for `items[n]`, which this fills."""

    def label(kind: str, message: int, *strings: str) -> str:
        items.append(_Item(kind, message, list(strings)))
        return f"q61902{len(items) - 1}q"

    def labelled_call(index: int, call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        arguments = {"key": label("calls", index, function["name"], *_strings(arguments_of(call)))}
        is_string = isinstance(function["arguments"], str)
        return with_function(call, arguments=json.dumps(arguments) if is_string else arguments)

    def labelled_message(index: int, message: Message) -> Message:
        is_answer = message["role"] == "assistant"
        content = message["content"] or ""
        thought, text = split_thought(content) if is_answer else ("", content)
        own = message | {"content": message["content"] and ""}
        if is_answer and "</think>" in content:
            inner = label("thoughts", index, thought) if thought.strip() else ""
            opening = "<think>\n" if content.lstrip().startswith("<think>") else ""
            own["content"] = f"{opening}{inner}\n</think>\n\n"
        for thought in filter(str.strip, thoughts_under_keys(message)):
            keys = [key for key in THOUGHT_KEYS if message.get(key) == thought]
            own |= dict.fromkeys(keys, label("thoughts", index, thought))
        if text.strip() or (is_answer and "tool_calls" not in message):
            own["content"] += label("text", index, text)
        for key, kind in VERBATIM_KEYS.items():
            if isinstance(value := message.get(key), str) and value.strip():
                own[key] = label(kind, index, value)
            elif value and not isinstance(value, str):
                entries = value if isinstance(value, list) else [value]
                names = [str(function_of(entry).get("name", entry)) for entry in entries]
                items.append(_Item(kind, index, names, is_labelled=False))
        if "tool_calls" in message:
            own["tool_calls"] = [labelled_call(index, call) for call in message["tool_calls"]]
        return own

    def labelled_tool(tool: Any) -> Any:
        name = function_of(tool).get("name")
        return (
            with_function(tool, name=label("tools", _TOOLS, name))
            if isinstance(name, str)
            else tool
        )

    messages = [labelled_message(*each) for each in enumerate(chat.messages)]
    return messages, chat.tools and list(map(labelled_tool, chat.tools))


def _strings(value: Any) -> Iterator[str]:
    """Those in a call's arguments. Templates have their own ways to write numbers and the like."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from () if inner is None else _strings([key, inner])
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(inner)
    elif not isinstance(value, int | float | None):
        yield str(value)


def _holds(text: str, string: str) -> bool:
    """As it is or as JSON. A template may change white space."""
    if (string := string.strip()) in text:
        return True
    forms = [json.dumps(string, ensure_ascii=each)[1:-1] for each in (False, True)]
    forms += [forms[0].replace("/", "\\/"), forms[1].replace("/", "\\/"), repr(string)[1:-1]]
    return any(form in text for form in forms) or "".join(string.split()) in "".join(text.split())


def _untold(what: str) -> UnfitChatError:
    return UnfitChatError(f"{what} cannot be told apart in this chat's text. {MARKS_CURE}")
