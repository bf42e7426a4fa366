"""Records of chats: each is rendered by a chat template, with loss on the assistant's turns."""

import argparse
import hashlib
import itertools
import json
import re
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...tokens.writer import smallest_dtype
from ..console import CommandError
from ..hugging_face import unguessable
from ..vocabulary import LearnedVocabulary
from .chat_template import ChatTemplate, Span
from .converter import Converter, Part, Record, RecordError, Tokenized, joined, lacking, utf8
from .messages import LIST_KEYS, OTHER_KEYS, Chat, holds_chat, read_chat
from .turns import MARKS_CURE, TurnFinder, any_of, check_marks


class ChatConverter(Converter):
    """A part's payload is the text for the tokenizer, and the spans in it that have loss.

    Special tokens that a message spells must stay text, and those of the template must not. So the
    former are replaced by placeholders while the chat is rendered. Afterwards they are put back,
    and the template's own get the secret spellings under which alone the tokenizer knows them.
    """

    kind = "chat"
    description = "Chats are rendered by the chat template."

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.tokenizer_name = arguments.tokenizer or "bytes"
        if self.tokenizer_name in ("bytes", "none"):
            raise CommandError(
                "The input holds chats, which need a chat model's tokenizer and template. "
                "Give --tokenizer the model's name or folder."
            )
        self._given_key = arguments.text_key
        self._list_keys = [arguments.text_key] if arguments.text_key else LIST_KEYS
        self.keys = [*self._list_keys, *OTHER_KEYS]
        self._template = ChatTemplate(self.tokenizer_name, arguments.chat_template)
        self._tokenizer = self._template.tokenizer
        self.vocabulary = LearnedVocabulary(self._tokenizer)
        rendering = json.dumps([self._template.source, self._template.named_tokens], sort_keys=True)
        self.settings = {
            "--records": self.kind,
            "--chat-template": hashlib.sha256(rendering.encode()).hexdigest(),
            "--allow-special": arguments.allow_special,
        }

        self._finder = None if self._template.has_marks else TurnFinder(self._template)
        if not self._finder:
            check_marks(self._template)
        hidden = {
            *self._tokenizer.special_tokens,
            *(self._finder.control_tokens if self._finder else ()),
        }
        hidden = set() if arguments.allow_special else hidden
        spellings = self._tokenizer.prepare(hidden, allow_special=True)
        guarded = sorted(hidden | (self._finder.landmarks if self._finder else set()))
        secret = unguessable()
        self._placeholders = {text: f"{secret}{number:07}" for number, text in enumerate(guarded)}
        self._final = spellings | {mark: text for text, mark in self._placeholders.items()}
        self._guarded = re.compile(any_of(guarded))
        self._provisional = re.compile(rf"{secret}\d{{7}}|{any_of(spellings)}")

    def check_keys(self, keys: Collection[str]) -> None:
        if not (self._given_key in keys if self._given_key else holds_chat(keys)):
            cure = "Name that of the messages with --records chat --text-key."
            raise lacking(self._list_keys[0], keys, cure)

    def part(self, record: Record) -> Part | None:
        self.check_keys(record)
        try:
            chat = read_chat(record, self._list_keys)
            # The record and not its text, which may hold the date of the day.
            data = utf8(json.dumps(chat, ensure_ascii=False, default=str))
            chat = Chat(*map(self._with_placeholders, chat))
        except RecursionError:
            raise RecordError("it is nested too deeply. Mend or remove it.") from None
        text, spans = self._render(chat) if any(chat.is_trained) else ("", [])
        if not any(start < end for start, end in spans):
            self.num_without_target += 1
            return None
        bounds = [0, *itertools.chain.from_iterable(spans), len(text)]
        pieces = [
            self._provisional.sub(lambda found: self._final[found[0]], text[start:end])
            for start, end in itertools.pairwise(bounds)
        ]
        return Part(
            data, payload=("".join(pieces), np.cumsum([*map(len, pieces[:-1])]).reshape(-1, 2))
        )

    def tokenize(self, batch: list[Part]) -> Tokenized:
        texts, spans = zip(*(part.payload for part in batch), strict=True)
        ids, offsets = zip(*self._tokenizer.encode_with_offsets(list(texts)), strict=True)
        dtype = smallest_dtype(self.vocabulary.size)
        return joined([np.array(each, dtype) for each in ids], list(map(_mask, offsets, spans)))

    def _with_placeholders(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._guarded.sub(lambda found: self._placeholders[found[0]], value)
        if isinstance(value, dict):
            return dict(map(self._with_placeholders, value.items()))
        if isinstance(value, list | tuple):
            return list(map(self._with_placeholders, value))
        return value

    def _render(self, chat: Chat) -> tuple[str, list[Span]]:
        messages, tools, is_trained = chat
        if "tool_calls" not in self._template.source and any("tool_calls" in m for m in messages):
            raise RecordError(
                "it has tool_calls, which the chat template would leave out. "
                "Give a --chat-template that renders them."
            )
        text, spans = self._template.render(messages, tools)
        if self._finder:
            spans = self._finder.spans(text, len(is_trained))
            if any(message["role"] in ("tool", "ipython") for message in messages):
                self._check_tool_results(chat, self._finder)
        elif any(a[1] > b[0] for a, b in itertools.pairwise(spans)):
            raise RecordError(f"the chat template's marks overlap. {MARKS_CURE}")
        if all(is_trained):
            return text, spans
        if len(spans) != len(is_trained):
            raise RecordError(
                f"only some of its {len(is_trained)} answers have loss, but the chat template "
                f"marks {len(spans)}. Give a --chat-template that marks each answer once."
            )
        return text, list(itertools.compress(spans, is_trained))

    def _check_tool_results(self, chat: Chat, finder: TurnFinder) -> None:
        """Some templates put a tool's result inside the turn that called it."""
        mark = unguessable()
        marked = [m if m["role"] == "assistant" else m | {"content": mark} for m in chat.messages]
        text, _ = self._template.render(marked, chat.tools)
        if any(mark in text[start:end] for start, end in finder.spans(text, len(chat.is_trained))):
            raise RecordError(
                f"a tool's result cannot be told apart from the assistant's turn. {MARKS_CURE}"
            )


def _mask(offsets: list[Span], spans: NDArray[np.int64]) -> NDArray[np.bool_]:
    """As in `transformers`, a token has loss if any of its characters is in a span."""
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    num_begun = np.searchsorted(spans[:, 0], ends, "left")
    return np.asarray(num_begun > np.searchsorted(spans[:, 1], starts, "right"))
