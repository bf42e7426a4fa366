"""Records of text: each is encoded, and followed by the end-of-text token."""

import argparse
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import _checks
from ...formats.tokenizer import Tokenizer
from ...tokens.writer import smallest_dtype
from ..console import CommandError
from ..vocabulary import BYTES_EOT, BYTES_EOT_ID, LearnedVocabulary, load_vocabulary
from .chats.messages import holds_chat
from .converter import (
    Converter,
    DamageError,
    Part,
    Record,
    RecordError,
    Tokenized,
    WrongInputError,
    lacking,
    shown,
    utf8,
)
from .long_texts import CHUNK_BYTES, Context, cut_at_words, encode_in_windows

_USUAL_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)


class TextConverter(Converter):
    """A part's payload is a text, and None if that starts a document.

    Otherwise it is the text, and the number of its first tokens that belong to the part before.
    """

    kind = "text"
    left_out = "without text"

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._key = arguments.text_key or "text"
        self._allows_special = arguments.allow_special
        self.tokenizer_name = arguments.tokenizer or "bytes"
        self.vocabulary = load_vocabulary(self.tokenizer_name)
        self._dtype = smallest_dtype(self.vocabulary.size)
        self._tokenizer: Tokenizer | None = None
        if isinstance(self.vocabulary, LearnedVocabulary):
            self._tokenizer = self.vocabulary.tokenizer
            eot, self._opening = _prepare(self._tokenizer, arguments)
            self.eot_token_id = self._tokenizer.ids[eot]
        else:
            _refuse_special_tokens(arguments)
            eot, self.eot_token_id, self._opening = BYTES_EOT, BYTES_EOT_ID, []
        if not self._tokenizer or self._tokenizer.is_compiled:
            self.chunk_bytes = 2**20
        self.settings = {"--add-bos": self._opening, "--allow-special": self._allows_special}
        self.description = f"Documents end with {eot}, id {self.eot_token_id}."
        if self._opening:
            self.description += f" They begin with id {', '.join(map(str, self._opening))}."

    def wants(self, key: str, is_list: bool) -> bool:
        return key == self._key

    def check_keys(self, keys: Collection[str]) -> None:
        if self._key not in keys and self._key == "text" and holds_chat(keys):
            raise WrongInputError(
                "it holds a chat, but the input is read as text. Give chats an --out of their own."
            )
        if self._key not in keys:
            raise lacking(
                self._key, keys, "If one key has the whole text, name it with --text-key."
            )

    def parts(self, record: Record) -> list[Part]:
        if isinstance(text := record.get(self._key), str):
            if len(data := utf8(text)) <= CHUNK_BYTES:
                return [Part(data, (text if self._tokenizer else data, None))] if data else []
            # So that what a later run recognizes does not depend on where the text is cut.
            first, *others = self.split([data])
            return [first._replace(data=data), *(part._replace(data=b"") for part in others)]
        self.check_keys(record)
        fault = f"{self._key!r} is {shown(text):.60}, not a string."
        if isinstance(text, list):
            raise RecordError(f"{fault} For messages or ids, give --records chat or --records ids.")
        raise (DamageError if text is None else RecordError)(f"{fault} Mend or remove the record.")

    def split(self, blocks: Iterable[bytes]) -> Iterator[Part]:
        """The parts of one document, each of which can be encoded alone."""

        def part(text: bytes, context: Context | None, ends_document: bool) -> Part:
            payload = text.decode() if self._tokenizer else text, context and context.num_tokens
            return Part(text[context.num_bytes if context else 0 :], payload, ends_document)

        rest, context = b"", None
        for block in filter(None, blocks):
            if self._tokenizer:
                chunks = cut_at_words(self._tokenizer, rest + block, context)
            else:
                chunks = [(rest, context), (block, Context(0, 0))] if rest else [(block, None)]
            *whole, (rest, context) = chunks
            yield from (part(*chunk, ends_document=False) for chunk in whole)
        if rest:
            yield part(rest, context, ends_document=True)

    def tokenize(self, batch: list[Part]) -> Tokenized:
        each = self._encode([part.payload[0] for part in batch])
        opening, eot = np.array(self._opening, self._dtype), np.array([self.eot_token_id])
        arrays, ends, count = [], [], 0
        for ids, (_, (_, context_tokens), ends_document) in zip(each, batch, strict=True):
            # Text that is already rendered may bring its own first and last token.
            if context_tokens is not None:
                ids = ids[context_tokens:]
            elif self._opening and not self._spells(ids[: len(opening)], opening):
                arrays.append(opening)
                count += len(opening)
            arrays.append(ids)
            count += len(ids)
            if ends_document:
                if not self._spells(ids[-1:], eot):
                    arrays.append(eot)
                    count += 1
                ends.append(count)
        tokens = np.concatenate(arrays, dtype=self._dtype, casting="unsafe")
        return Tokenized(tokens, np.array(ends, np.int64))

    def _spells(self, ids: NDArray[Any], special: NDArray[Any]) -> bool:
        return bool(self._allows_special and np.array_equal(ids, special))

    def _encode(self, texts: list[Any]) -> list[NDArray[Any]]:
        """The ids of each text. Without a tokenizer, the texts are bytes."""
        if not self._tokenizer:
            return [np.frombuffer(text, np.uint8) for text in texts]
        lengths = list(map(len, texts))
        if max(lengths) <= 2 * CHUNK_BYTES and sum(lengths) <= 4 * self.chunk_bytes:
            return self._tokenizer.encode(texts)
        each = (encode_in_windows(self._tokenizer, text) for text in texts)
        return [np.concatenate([ids.astype(self._dtype) for ids in windows]) for windows in each]


def _refuse_special_tokens(arguments: argparse.Namespace) -> None:
    if arguments.tokenizer == "none":
        raise CommandError("Text needs a tokenizer. Give another --tokenizer than `none`.")
    for name in ("eot_token", "bos_token", "add_bos", "allow_special"):
        if getattr(arguments, name) not in (None, False):
            raise CommandError(
                "The `bytes` tokenizer ends documents with the id 256, and has no other special "
                f"token. Leave --{name.replace('_', '-')} out, or give a --tokenizer."
            )


def _prepare(tokenizer: Tokenizer, arguments: argparse.Namespace) -> tuple[str, list[int]]:
    """Returns the token that ends documents, and the ids that begin them."""
    eot, bos = arguments.eot_token, arguments.bos_token
    if arguments.no_bos and (arguments.add_bos or bos is not None):
        raise CommandError("--no-bos contradicts --add-bos and --bos-token. Give one of them.")
    usual = [name for name in _USUAL_ENDINGS if name in tokenizer.ids]
    usual = [name for name in usual if name in tokenizer.special_tokens] or usual
    if eot is None and len(usual) != 1:
        raise _no_token(tokenizer, "has no obvious end-of-text token", "--eot-token")
    eot = usual[0] if eot is None else eot
    for option, token in {"--eot-token": eot, "--bos-token": bos}.items():
        if token is not None and token not in tokenizer.ids:
            raise _no_token(tokenizer, f"has no {token!r}", option, token)
    hidden = {*tokenizer.special_tokens, eot, bos or eot}
    tokenizer.prepare(
        () if arguments.allow_special else hidden, allow_special=arguments.allow_special
    )
    if bos is not None:
        return eot, [tokenizer.ids[bos]]
    opening = tokenizer.opening_ids()
    if arguments.add_bos and not opening:
        raise _no_token(tokenizer, "puts no token before a text", "--bos-token")
    return eot, [] if arguments.no_bos else opening


def _no_token(tokenizer: Tokenizer, fault: str, option: str, given: str = "") -> CommandError:
    special = tokenizer.special_tokens
    return CommandError(
        f"The tokenizer {tokenizer.name} {fault}. Name one of its tokens with {option}. "
        f"Its special tokens are: {' '.join(special[:12]) or 'none'}"
        f"{' ...' * (len(special) > 12)}{_checks.nearest(given, special)}"
    )
