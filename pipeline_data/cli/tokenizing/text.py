"""Records of text: each is encoded, and followed by the end-of-text token."""

import argparse
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import _checks
from ...tokens.writer import smallest_dtype
from ..console import CommandError, note
from ..hugging_face import Tokenizer
from ..vocabulary import BYTES_EOT, BYTES_EOT_ID, LearnedVocabulary, load_vocabulary
from .converter import Converter, Part, Record, RecordError, Tokenized, lacking, shown, utf8
from .long_texts import CHUNK_BYTES, cut_at_words, encode_in_windows

_USUAL_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)


class TextConverter(Converter):
    """After `split`, a part's payload is None if it starts a document.

    Otherwise it is the number of its first tokens that belong to the part before.
    """

    kind = "text"

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._key = arguments.text_key or "text"
        self._allows_special = arguments.allow_special
        self.keys = [self._key]
        self.tokenizer_name = arguments.tokenizer or "bytes"
        self.vocabulary = load_vocabulary(self.tokenizer_name)
        self._dtype = smallest_dtype(self.vocabulary.size)
        self._tokenizer: Tokenizer | None = None
        if isinstance(self.vocabulary, LearnedVocabulary):
            self._tokenizer = self.vocabulary.tokenizer
            eot, self._opening = _prepare(self._tokenizer, arguments)
            self.eot_token_id = self._tokenizer.ids[eot]
            if self._tokenizer.is_compiled:
                # It encodes as fast as the input is parsed, so the threads' waits for the GIL show.
                self.batch_bytes, self.cores_for_reading = 2**19, 1
        else:
            _refuse_special_tokens(arguments)
            eot, self.eot_token_id, self._opening = BYTES_EOT, BYTES_EOT_ID, []
        self.settings = {"--add-bos": self._opening, "--allow-special": self._allows_special}
        self.description = f"Documents end with {eot}, id {self.eot_token_id}."
        if self._opening:
            self.description += f" They begin with id {', '.join(map(str, self._opening))}."

    def check_keys(self, keys: Collection[str]) -> None:
        if self._key not in keys:
            raise lacking(self._key, keys, "Name the text's with --text-key.")

    def part(self, record: Record) -> Part | None:
        if isinstance(text := record.get(self._key), str):
            return Part(utf8(text)) if text else None
        self.check_keys(record)
        other = (
            "--records chat or --records ids" if isinstance(text, list) else "another --text-key"
        )
        raise RecordError(
            f"{self._key!r} is {shown(text):.60}, not a string. Mend or remove it, or give {other}."
        )

    def split(self, parts: Iterable[Part]) -> Iterator[Part]:
        rest, context_tokens = b"", None
        for part in parts:
            if (
                part.ends_document
                and context_tokens is None
                and not rest
                and len(part.data) <= CHUNK_BYTES
            ):
                yield part
                continue
            if self._tokenizer:
                chunks = cut_at_words(self._tokenizer, rest + part.data, context_tokens or 0)
            else:
                chunks = [(part.data, 0)] if part.ends_document else [(part.data, 0), (b"", 0)]
            first = Part(chunks[0][0], False, context_tokens)
            *whole, last = first, *(Part(text, False, count) for text, count in chunks[1:])
            yield from whole
            if part.ends_document:
                yield last._replace(ends_document=True)
                rest, context_tokens = b"", None
            else:
                rest, _, context_tokens = last

    def tokenize(self, batch: list[Part]) -> Tokenized:
        each = self._encode([part.data for part in batch])
        dtype = each[0].dtype
        opening, eot = np.array(self._opening, dtype), np.array([self.eot_token_id], dtype)
        arrays, ends, count = [], [], 0
        for ids, (_, ends_document, context_tokens) in zip(each, batch, strict=True):
            # Text that is already rendered may bring its own first and last token.
            if context_tokens is not None:
                ids = ids[context_tokens:]
            elif self._opening and not self._spells(ids[: len(opening)], opening):
                arrays.append(opening.data)
                count += len(opening)
            arrays.append(ids.data)
            count += len(ids)
            if ends_document:
                if not self._spells(ids[-1:], eot):
                    arrays.append(eot.data)
                    count += 1
                ends.append(count)
        # `numpy.concatenate` would give up the GIL, and wait to get it back, once for each array.
        tokens = np.frombuffer(b"".join(arrays), dtype)
        return Tokenized(tokens.astype(self._dtype, copy=False), np.array(ends, np.int64))

    def _spells(self, ids: NDArray[Any], special: NDArray[Any]) -> bool:
        return bool(self._allows_special and np.array_equal(ids, special))

    def _encode(self, texts: list[bytes]) -> list[NDArray[Any]]:
        """The ids of each text, all in one dtype."""
        if not self._tokenizer:
            return [np.frombuffer(text, np.uint8).astype(np.uint16) for text in texts]
        if max(map(len, texts)) <= 2 * CHUNK_BYTES:
            return self._tokenizer.encode([text.decode() for text in texts])
        each = (encode_in_windows(self._tokenizer, text.decode()) for text in texts)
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
    if opening and not arguments.add_bos:
        names = "".join(token for token, number in tokenizer.ids.items() if number in opening)
        note(
            f"The tokenizer would begin each text with {names}, which is not added. "
            "If the model expects it, give --add-bos."
        )
    return eot, opening if arguments.add_bos else []


def _no_token(tokenizer: Tokenizer, fault: str, option: str, given: str = "") -> CommandError:
    special = tokenizer.special_tokens
    return CommandError(
        f"The tokenizer {tokenizer.name} {fault}. Name one of its tokens with {option}. "
        f"Its special tokens are: {' '.join(special[:12]) or 'none'}"
        f"{' ...' * (len(special) > 12)}{_checks.nearest(given, special)}"
    )
