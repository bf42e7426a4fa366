"""Finds the assistant's turns in the text of a chat template that does not mark them.

A sample chat shows the text that opens a turn of the assistant, and the token that ends one:

    <|im_start|>user\\nQ1<|im_end|>\\n<|im_start|>assistant\\nA1<|im_end|>\\n<|im_start|>user\\nQ2...
                                    `------ opening ------'  `- ending -'

Real chats are searched for these. Comparing a chat's text with that of its first messages would not
do, because some templates render a turn differently once another follows it.
"""

import itertools
import json
import re
from collections.abc import Collection

from ...console import CommandError, note
from ..converter import RecordError, UnfitChatError
from .messages import THOUGHT_KEYS
from .template import ChatTemplate, Span, sample_call

MARKS_CURE = (
    "Give a --chat-template with {% generation %} and {% endgeneration %} around what the "
    "assistant writes. TRL publishes such templates for many models, as *_training.jinja in "
    "https://github.com/huggingface/trl/tree/main/trl/chat_templates"
)

_SAMPLE = [
    {"role": role, "content": f"{role[0]}8{number}6190275"}
    for number, role in enumerate(["user", "assistant"] * 2)
]
_CONTENTS = [message["content"] for message in _SAMPLE]


def any_of(strings: Collection[str]) -> str:
    """A pattern for the longest of `strings` that fits."""
    return "|".join(map(re.escape, sorted(strings, key=lambda s: (-len(s), s)))) or "(?!)"


def check_marks(template: ChatTemplate) -> None:
    """For a template that marks the turns itself."""
    text, spans = _render_sample(template, 2)
    marked = "".join(text[start:end] for start, end in spans).partition(_CONTENTS[1])
    if not marked[1]:
        raise CommandError(f"{template.name} does not mark the assistant's answer. {MARKS_CURE}")
    if not any(token in marked[2] for token in _added_tokens(template)):
        note(
            f"{template.name} marks no token that ends the assistant's turn, so the model will "
            "not learn to stop. Put {% endgeneration %} after that token."
        )


class TurnFinder:
    """Its `landmarks` must be kept out of the messages while they are rendered and searched."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._token = any_of(_added_tokens(template))
        text = _render_sample(template, 4)[0]
        gaps = re.split(any_of(_CONTENTS), text)
        if re.findall(any_of(_CONTENTS), text) != _CONTENTS:
            raise self._error("it does not write each message once and in order")
        _, before_first, between, before_last, after_last = gaps
        after_question, prompt = (
            _render_sample(template, 1, prompt=prompt)[0].partition(_CONTENTS[0])[2]
            for prompt in (False, True)
        )
        opening = self._common_start(before_first, before_last, prompt)
        # What closes a question is left out, because the assistant may also follow a tool.
        closing = self._common_start(opening, after_question)
        if opening.removeprefix(closing).strip():
            opening, prompt = opening.removeprefix(closing), prompt.removeprefix(closing)
        if not opening.strip():
            raise self._error("nothing shows where a turn of the assistant begins")
        endings = {self._ending(between, after_last), self._ending(after_last, between)}
        endings |= self._call_ending(endings) | self._thought_ending(opening)
        # Whatever the prompt has beyond the opening, such as "<think>", is given and not learnt.
        self._opening = re.compile(any_of({opening, prompt}))
        self._turn = re.compile(f"(?:{self._opening.pattern})(.*?(?:{any_of(endings)}))", re.DOTALL)
        self.control_tokens = {
            *endings,
            *re.findall(self._token, between),
            *re.findall(self._token, opening)[:1],
        }
        self.landmarks = {opening.strip(), *endings}
        found = [re.findall(any_of(_CONTENTS), turn) for turn in self._turn.findall(text)]
        if found != [[_CONTENTS[1]], [_CONTENTS[3]]]:
            raise self._error("the assistant's turns look like the user's")

    def spans(self, text: str) -> list[Span]:
        """Each turn of the assistant, from after its opening to after the token that ends it."""
        turns = list(self._turn.finditer(text))
        if any(self._opening.search(turn[1]) for turn in turns):
            raise UnfitChatError(f"a turn of the assistant has no end in its text. {MARKS_CURE}")
        return [turn.span(1) for turn in turns]

    def _call_ending(self, endings: Collection[str]) -> set[str]:
        """Some templates end a turn that calls a tool with a token of its own."""
        for arguments in ({"key": _CONTENTS[1]}, json.dumps({"key": _CONTENTS[1]})):
            after = self._template.try_answer(sample_call(arguments)).partition(_CONTENTS[1])[2]
            if tokens := re.findall(self._token, after):
                return set() if any(ending in after for ending in endings) else {tokens[-1]}
        return set()

    def _thought_ending(self, opening: str) -> set[str]:
        """For a thought that has a turn of its own."""
        answer = {"content": _CONTENTS[3], **dict.fromkeys(THOUGHT_KEYS, _CONTENTS[1])}
        after = self._template.try_answer(answer).partition(_CONTENTS[1])[2]
        closing, has_own_turn, _ = after.partition(opening)
        return set(re.findall(self._token, closing)[:1]) if has_own_turn else set()

    def _ending(self, after_answer: str, after_other_answer: str) -> str:
        tokens: list[str] = re.findall(self._token, after_answer)
        if not tokens:
            raise self._error("no token ends a turn of the assistant")
        # Some templates close the answer with one token, and then the turn with the model's own.
        eos = self._template.arguments.get("eos_token")
        shared = re.findall(self._token, self._common_start(after_answer, after_other_answer))
        return str(eos) if eos in shared else tokens[0]

    def _common_start(self, *texts: str) -> str:
        """It never ends inside an added token."""
        pieces = [re.findall(f"{self._token}|.", text, re.DOTALL) for text in texts]
        equal = itertools.takewhile(lambda each: len(set(each)) == 1, zip(*pieces, strict=False))
        return "".join(each[0] for each in equal)

    def _error(self, cause: str) -> CommandError:
        return CommandError(
            f"{self._template.name} has turns that cannot be told apart: {cause}. {MARKS_CURE}"
        )


def _added_tokens(template: ChatTemplate) -> list[str]:
    """Without the runs of white space that some tokenizers have among them."""
    return [token for token in template.added_tokens if token.strip()]


def _render_sample(
    template: ChatTemplate, length: int, *, prompt: bool = False
) -> tuple[str, list[Span]]:
    try:
        return template.render(_SAMPLE[:length], prompt=prompt)
    except RecordError as error:
        raise CommandError(
            f"{template.name} cannot render a plain chat: {error} Give another --chat-template."
        ) from None
