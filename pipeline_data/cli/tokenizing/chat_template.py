"""A model's tokenizer and chat template, loaded and rendered by `transformers`."""

import json
import os
import re
from typing import Any

from ...adapters.text import read_lines
from ..console import CommandError, import_extra
from ..hugging_face import Tokenizer, explained, read_definition
from .converter import RecordError
from .messages import Message

Span = tuple[int, int]  # of characters

_CONFIG_NAME = "tokenizer_config.json"


class ChatTemplate:
    def __init__(self, tokenizer_name: str, template_path: str | None) -> None:
        loaded = _load_tokenizer(tokenizer_name)
        # As `transformers` has set it up, which is what the model will see when it is served.
        self.tokenizer = Tokenizer(tokenizer_name, loaded.backend_tokenizer.to_str())
        self.named_tokens: dict[str, Any] = dict(loaded.special_tokens_map)
        self.name = f"The chat template {template_path or f'of {tokenizer_name}'}"
        own = loaded.chat_template
        own = own.get("default") if isinstance(own, dict) else own
        if not template_path and not own:
            raise CommandError(
                f"The tokenizer {tokenizer_name} has no chat template. Give --tokenizer the name "
                "or the folder of a chat model, or give a --chat-template."
            )
        self.source: str = _read_template(template_path) if template_path else str(own)
        self.has_marks = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.source))
        if not self.named_tokens and (used := re.search(r"\b[be]os_token\b", self.source)):
            raise CommandError(
                f"{self.name} uses {used[0]}, but {tokenizer_name} does not say which token that "
                f"is. Give --tokenizer the model's name, or a folder with its {_CONFIG_NAME}."
            )
        import_extra("jinja2", "A chat template")
        self._library = import_extra("transformers.utils.chat_template_utils", "A chat template")

    def render(
        self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False
    ) -> tuple[str, list[Span]]:
        """The text, and what the template marks in it. `prompt` opens a turn of the assistant."""
        try:
            [text], spans = self._library.render_jinja_template(
                conversations=[messages],
                tools=tools,
                chat_template=self.source,
                return_assistant_tokens_mask=self.has_marks,
                add_generation_prompt=prompt,
                **self.named_tokens,
            )
        except ImportError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            line = f" in its line {error.lineno}" if hasattr(error, "lineno") else ""
            cause = " ".join(str(error).split()).rstrip(".")
            raise RecordError(f"the chat template fails{line}: {cause:.300}.") from None
        return text, spans[0] if self.has_marks else []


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
