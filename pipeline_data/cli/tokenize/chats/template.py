"""A model's tokenizer and chat templates, loaded and rendered by `transformers`."""

import dataclasses
import datetime
import functools
import json
import os
import re
import string
from typing import Any

from ...._extras import import_extra
from ....adapters.text import read_lines
from ....formats.tokenizer import Tokenizer, explained, read_definition
from ...console import CommandError
from ..converter import RecordError
from .messages import Message

Span = tuple[int, int]  # of characters

# What `transformers` itself passes to a template, or takes as an option.
RESERVED_ARGUMENTS = (
    *("messages", "conversations", "tools", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "return_assistant_tokens_mask"),
)

_CONFIG_NAME = "tokenizer_config.json"
# It hides the library's function of this name, which reads the clock. Only data can be passed in.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set found = namespace(text=format) %}"
    "{% for code, value in fixed_date %}{% set found.text = found.text.replace(code, value) %}"
    "{% endfor %}{{ found.text }}{% endmacro %}\n"
)


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    name: str
    source: str
    added_tokens: list[str]
    arguments: dict[str, Any]  # the tokenizer's named tokens, and the user's
    date: datetime.date
    is_for_tools: bool = False  # such a one may need a list of tools, even for a sample

    @functools.cached_property
    def has_marks(self) -> bool:
        return bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.source))

    def reads(self, name: str) -> bool:
        return name in self.source and bool(re.search(rf"\b{re.escape(name)}\b", self.source))

    def with_arguments(self, arguments: dict[str, Any]) -> "ChatTemplate":
        return dataclasses.replace(self, arguments=self.arguments | arguments)

    def render(
        self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False
    ) -> tuple[str, list[Span]]:
        """The text, and what the template marks in it. `prompt` opens a turn of the assistant."""
        library = import_extra("transformers.utils.chat_template_utils", "A chat template")
        try:
            [text], spans = library.render_jinja_template(
                conversations=[messages],
                tools=tools or ([] if self.is_for_tools else None),
                return_assistant_tokens_mask=self.has_marks,
                add_generation_prompt=prompt,
                **self._source_and_arguments,
            )
        except ImportError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            number = getattr(error, "lineno", None)
            line = f" in its line {number - self.reads('strftime_now')}" if number else ""
            cause = " ".join(str(error).split()).rstrip(".!")
            raise RecordError(f"the chat template fails{line}: {cause:.300}.") from None
        return text, spans[0] if self.has_marks else []

    def try_answer(self, answer: Message) -> str:
        """The text of a question and this answer, or nothing if the template fails on it."""
        try:
            question = {"role": "user", "content": "?"}
            return self.render([question, {"role": "assistant", "content": "", **answer}])[0]
        except RecordError:
            return ""

    @functools.cached_property
    def _source_and_arguments(self) -> dict[str, Any]:
        if not self.reads("strftime_now"):
            return {"chat_template": self.source, **self.arguments}
        codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters]
        fixed_date = [(code, self.date.strftime(code)) for code in codes if code in self.source]
        source = _FIXED_CLOCK + self.source
        return {"chat_template": source, "fixed_date": fixed_date, **self.arguments}


def sample_call(arguments: Any) -> Message:
    function = {"name": "sample", "arguments": arguments}
    return {"tool_calls": [{"id": "call00001", "type": "function", "function": function}]}


def load_model(
    name: str, template_path: str | None, date: datetime.date
) -> tuple[Tokenizer, ChatTemplate, ChatTemplate]:
    """The tokenizer, its template, and the one for chats with tools, which is mostly the same."""
    loaded = _load_tokenizer(name)
    import_extra("jinja2", "A chat template")
    # As `transformers` has set it up, which is what the model will see when it is served.
    tokenizer = Tokenizer(name, loaded.backend_tokenizer.to_str())
    sources = _read_template(template_path) if template_path else loaded.chat_template
    sources = sources if isinstance(sources, dict) else {"default": sources}
    if not template_path and not sources.get("default"):
        raise CommandError(
            f"The tokenizer {name} has no chat template. Give --tokenizer the name "
            "or the folder of a chat model, or give a --chat-template."
        )
    template = ChatTemplate(
        f"The chat template {template_path or f'of {name}'}",
        str(sources["default"]),
        tokenizer.added_tokens,
        dict(loaded.special_tokens_map),
        date,
    )
    if not template.arguments and (used := re.search(r"\b[be]os_token\b", template.source)):
        raise CommandError(
            f"{template.name} uses {used[0]}, but {name} does not say which token that "
            f"is. Give --tokenizer the model's name, or a folder with its {_CONFIG_NAME}."
        )
    if for_tools := sources.get("tool_use"):
        return (
            tokenizer,
            template,
            dataclasses.replace(template, source=for_tools, is_for_tools=True),
        )
    return tokenizer, template, template


def _load_tokenizer(name: str) -> Any:
    transformers = import_extra("transformers", "Tokenizing chats")
    path = os.path.expanduser(name)
    is_local = os.path.exists(path) or path.endswith(".json")
    folder = os.path.dirname(path) or "." if os.path.basename(path) == "tokenizer.json" else path
    has_config = os.path.exists(os.path.join(folder, _CONFIG_NAME))
    definition = read_definition(name) if is_local and not has_config else None
    with explained(f"transformers cannot load the tokenizer {name}"):
        if definition:
            backend = import_extra("tokenizers", name).Tokenizer.from_str(definition)
            return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not hasattr(loaded, "backend_tokenizer"):
        raise CommandError(f"The tokenizer {name} has no tokenizer.json. Give one that has.")
    return loaded


def _read_template(path: str) -> str:
    """From a file of Jinja, or from the key `chat_template` of a JSON file."""
    text = "".join(line for _, _, line in read_lines(os.path.expanduser(path)))
    if not path.lower().endswith(".json"):
        return text
    with explained(f"{path} is no JSON object with a string under 'chat_template'"):
        return "".join([json.loads(text)["chat_template"]])
