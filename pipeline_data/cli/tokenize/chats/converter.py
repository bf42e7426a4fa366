"""Records of chats: each is rendered by a chat template, with loss on the assistant's turns."""

import argparse
import datetime
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....formats.tokenizer import unguessable
from ....tokens.writer import smallest_dtype
from ...console import CommandError
from ...vocabulary import LearnedVocabulary
from ..converter import (
    Converter,
    DamageError,
    Part,
    Record,
    RecordError,
    Tokenized,
    UnfitChatError,
    joined,
    utf8,
    way_round,
)
from .messages import Chat
from .records import ChatRecords
from .rendering import Renderer
from .template import RESERVED_ARGUMENTS, ChatTemplate, Span, load_model
from .turns import any_of, check_marks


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
        self._records = ChatRecords(arguments)
        self._turns, self._allow = arguments.turns or "all", arguments.allow
        date = arguments.date or datetime.date.today()
        self._tokenizer, *templates = load_model(self.tokenizer_name, arguments.chat_template, date)
        self.vocabulary = LearnedVocabulary(self._tokenizer)
        plain, for_tools = templates
        given = _checked_arguments(dict(arguments.template_arg), templates)
        self.settings = {
            "--records": self.kind,
            "--chat-template": _digest(plain),
            "--allow-special": arguments.allow_special,
            "--turns": self._turns != "all" and self._turns,
            "--template-arg": given,
            "tool_use template": for_tools != plain and _digest(for_tools),
            "--date": any(t.reads("strftime_now") for t in templates) and date.isoformat(),
        }
        # By whether a chat has tools.
        self._templates = [template.with_arguments(given) for template in templates]
        self._renderer = functools.lru_cache(256)(self._make_renderer)
        if plain.has_marks:
            check_marks(self._templates[False])

        finders = [f for has in (False, True) if (f := self._renderer(has, "{}").finder)]
        hidden = {*self._tokenizer.special_tokens, *(t for f in finders for t in f.control_tokens)}
        hidden = set() if arguments.allow_special else hidden
        spellings = self._tokenizer.prepare(hidden, allow_special=True)
        guarded = sorted(hidden.union(*(finder.landmarks for finder in finders)))
        secret = unguessable()
        self._placeholders = {text: f"{secret}{number:07}" for number, text in enumerate(guarded)}
        self._final = spellings | {mark: text for text, mark in self._placeholders.items()}
        self._guarded = re.compile(any_of(guarded))
        self._provisional = re.compile(rf"{secret}\d{{7}}|{any_of(spellings)}")

    def wants(self, key: str, is_list: bool) -> bool:
        return self._records.wants(key)

    def check_keys(self, keys: Collection[str]) -> None:
        self._records.check_keys(keys)

    def parts(self, record: Record) -> list[Part]:
        try:
            chat = self._records.read(record)
            chats = [chat] if self._turns == "all" else list(chat.each_answer())
            chats = chats[-1:] if self._turns == "last" else chats
            return [part for own in chats if any(own.is_trained) if (part := self._part(own))]
        except RecursionError:
            raise DamageError("it is nested too deeply. Mend or remove it.") from None

    def tokenize(self, batch: list[Part]) -> Tokenized:
        texts, spans = zip(*(part.payload for part in batch), strict=True)
        ids, offsets = zip(*self._tokenizer.encode_with_offsets(list(texts)), strict=True)
        dtype = smallest_dtype(self.vocabulary.size)
        return joined([np.array(each, dtype) for each in ids], list(map(_mask, offsets, spans)))

    def _part(self, chat: Chat) -> Part | None:
        data = utf8(
            json.dumps(chat if chat.arguments else chat[:3], ensure_ascii=False, default=str)
        )
        has_tools = bool(chat.tools)
        self._check_arguments(chat.arguments, self._templates[has_tools])
        arguments = json.dumps(self._with_placeholders(chat.arguments), default=str)
        renderer = self._renderer(has_tools, arguments)
        chat = chat._replace(messages=list(map(renderer.dialect.translated, chat.messages)))
        text, spans = renderer.render(Chat(*map(self._with_placeholders, chat)))
        if not any(start < end for start, end in spans):
            return None
        bounds = [0, *itertools.chain.from_iterable(spans), len(text)]
        pieces = [
            self._provisional.sub(lambda found: self._final[found[0]], text[start:end])
            for start, end in itertools.pairwise(bounds)
        ]
        return Part(data, ("".join(pieces), np.cumsum([*map(len, pieces[:-1])]).reshape(-1, 2)))

    def _make_renderer(self, has_tools: bool, arguments: str) -> Renderer:
        template = self._templates[has_tools].with_arguments(json.loads(arguments))
        return Renderer(template, self._allow)

    def _check_arguments(self, arguments: dict[str, Any], template: ChatTemplate) -> None:
        """A switch that the template lacks does no harm, but a text would be lost."""
        for name, value in arguments.items():
            if name in RESERVED_ARGUMENTS:
                raise RecordError(f"its 'chat_template_kwargs' must not have {name!r}.")
            is_lost = value and isinstance(value, str | list | dict) and not template.reads(name)
            if is_lost and "dropped_keys" not in self._allow:
                raise UnfitChatError(
                    f"the chat template does not read {name!r} of its 'chat_template_kwargs'. Give "
                    f"a --chat-template that does. {way_round('dropped_keys', 'To go without it')}"
                )

    def _with_placeholders(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._guarded.sub(lambda found: self._placeholders[found[0]], value)
        if isinstance(value, dict):
            return dict(map(self._with_placeholders, value.items()))
        if isinstance(value, list | tuple):
            return list(map(self._with_placeholders, value))
        return value


def _checked_arguments(arguments: dict[str, Any], templates: list[ChatTemplate]) -> dict[str, Any]:
    for name in arguments:
        if name in RESERVED_ARGUMENTS or not any(template.reads(name) for template in templates):
            raise CommandError(
                f"{templates[0].name} takes no argument {name!r}. Check --template-arg."
            )
    return arguments


def _digest(template: ChatTemplate) -> str:
    text = json.dumps([template.source, template.arguments], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _mask(offsets: list[Span], spans: NDArray[np.int64]) -> NDArray[np.bool_]:
    """As in `transformers`, a token has loss if any of its characters is in a span."""
    flat = np.fromiter(itertools.chain.from_iterable(offsets), np.int64, 2 * len(offsets))
    starts, ends = flat.reshape(-1, 2).T
    num_begun = np.searchsorted(spans[:, 0], ends, "left")
    return np.asarray(num_begun > np.searchsorted(spans[:, 1], starts, "right"))
