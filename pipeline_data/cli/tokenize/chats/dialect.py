"""How a template wants thoughts and the arguments of calls, found by trying it on samples."""

import json
from typing import Any

from ..converter import RecordError, parsed, shown
from .calls import function_of, with_function
from .messages import THOUGHT_KEYS, Message, split_thought
from .template import ChatTemplate, sample_call

_SAMPLE = "s86190275"


class Dialect:
    """What a template takes as it is, stays as it is."""

    def __init__(self, template: ChatTemplate) -> None:
        def text(**answer: Any) -> str:
            return template.try_answer({"content": "!", **answer})

        self._thought_key = next((k for k in THOUGHT_KEYS if _SAMPLE in text(**{k: _SAMPLE})), None)
        in_text = text(content=f"<think>\n{_SAMPLE}\n</think>\n\n!")
        has_own_tags = max(in_text.count("<think>"), in_text.count("</think>")) > 1
        knows_tags = "think>" in template.source
        self._takes_tags = knows_tags and not has_own_tags
        # Tags are moved out of the text if the template has a better place, or would double them.
        self._moves_tags = has_own_tags or bool(self._thought_key and not knows_tags)

        arguments = {"key": _SAMPLE}
        forms = (json.dumps(arguments), arguments)
        # DeepSeek's writes the calls of a message only if its content is null.
        with_text = [text(content="", **sample_call(form)) for form in forms]
        with_null = [text(content=None, **sample_call(form)) for form in forms]
        self._wants_null = _SAMPLE not in "".join(with_text) and _SAMPLE in "".join(with_null)
        as_string, as_object = with_null if self._wants_null else with_text
        takes_objects = _SAMPLE in as_object and str(arguments) not in as_object
        # One that wants an object may also write a string as it is, but in the wrong place.
        writes_json = json.dumps(arguments) in as_object
        takes_strings = json.dumps(arguments) in as_string and (writes_json or not takes_objects)
        self._parses_strings = not takes_strings
        self._dumps_objects = takes_strings and not takes_objects

    def translated(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(self._call, message["tool_calls"]))}
        thoughts = thoughts_under_keys(message)
        content: str = message["content"]
        if self._moves_tags and content.lstrip().startswith("<think>"):
            thought, content = split_thought(content)
            thoughts += [thought] if thought.strip() and thought not in thoughts else []
        message = {k: v for k, v in message.items() if k not in THOUGHT_KEYS or v not in thoughts}
        if len(thoughts) == 1 and self._takes_tags and not self._thought_key:
            if split_thought(content)[0].strip() != thoughts[0].strip():
                content = f"<think>\n{thoughts[0]}\n</think>\n\n{content}"
        else:  # the check after rendering tells of those that the template does not write
            keys = sorted(THOUGHT_KEYS, key=lambda key: key != self._thought_key)
            message |= zip(keys, thoughts, strict=False)
        is_null = self._wants_null and not content and "tool_calls" in message
        return message | {"content": None if is_null else content}

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = function_of(call)["arguments"]
        if isinstance(arguments, str):
            value = arguments_of(call)
            if isinstance(value, str) and self._parses_strings:
                raise RecordError(
                    f"a tool call has the arguments {shown(value):.60}, which are no JSON object. "
                    "Mend the record."
                )
            if self._parses_strings or (value != parsed(arguments) and not isinstance(value, str)):
                arguments = value
        if self._dumps_objects and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return with_function(call, arguments=arguments)


def thoughts_under_keys(message: Message) -> list[str]:
    values = (message.get(key) for key in THOUGHT_KEYS)
    return list(dict.fromkeys(value for value in values if isinstance(value, str)))


def arguments_of(call: dict[str, Any]) -> Any:
    """Parsed, however often they were encoded. A string that is no JSON stays one."""
    value = function_of(call)["arguments"]
    try:
        while isinstance(value, str):
            value = json.loads(value) if value.strip() else {}
    except ValueError:
        pass
    return value
