"""The `tokenizers` library, in the versions before and after its interface changed at 1.0."""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._extras import import_extra
from ..errors import PipelineDataError

_OLDEST_VERSION = (0, 20)
# A byte-level vocabulary spells the bytes that print nothing as the characters from 256 on.
_BYTE_OF = dict(enumerate([*range(33), *range(127, 161), 173], 256))


def unguessable() -> str:
    """Digits that no text holds. Normalizers and templates leave digits as they are."""
    return str(10**24 + secrets.randbelow(10**24))


class Tokenizer:
    """A tokenizer that adds nothing to a text. `definition` is a tokenizer.json's content."""

    def __init__(self, name: str, definition: str | None = None) -> None:
        self.name = name
        self._library = import_extra("tokenizers", f"The tokenizer {name}")
        version = self._library.__version__
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_VERSION:
            raise PipelineDataError(
                f"The tokenizer {name} needs tokenizers 0.20 or newer, but {version} is "
                "installed. Run: pip install --upgrade tokenizers"
            )
        self.is_compiled = hasattr(self._library, "CompiledTokenizer")
        # As it was saved: version 1 would write it back in a form that earlier ones cannot read.
        self.definition = definition or read_definition(name)
        with self._blaming(f"is no tokenizer.json that tokenizers {version} reads"):
            settings = json.loads(self._library.Tokenizer.from_str(self.definition).to_str())
            model, added = settings["model"], settings["added_tokens"]
            self.is_unigram: bool = model["type"] == "Unigram"
            self.added_tokens = [entry["content"] for entry in added]
            self.special_tokens = [entry["content"] for entry in added if entry["special"]]
            vocab = model["vocab"]
            if not isinstance(vocab, dict):
                vocab = {token: number for number, (token, _) in enumerate(vocab)}
            self.ids: dict[str, int] = vocab | {entry["content"]: entry["id"] for entry in added}
            self.unknown_id: int | None = model.get("unk_id", self.ids.get(model.get("unk_token")))
        # Truncation would drop text, padding would add tokens, and dropout is random.
        settings["truncation"] = settings["padding"] = None
        model.pop("dropout", None)
        self._settings: dict[str, Any] = settings
        self._built: Any = None
        self._allows_special = False

    def prepare(self, hidden: Collection[str], *, allow_special: bool) -> dict[str, str]:
        """Get ready to encode. Afterwards `decode` is wrong.

        No text is encoded as one of the `hidden` tokens. Each gets a secret spelling, and these are
        returned. With `allow_special`, a special token is found under the spelling that it has.
        """
        secret = unguessable()
        # Single characters and fallback bytes stay, because text could not be encoded without them.
        spellings = {
            token: f"\U0010ffff{secret}{token}\U0010fffe"
            for token in hidden
            if not re.fullmatch(r"(?s).|<0x[0-9A-F]{2}>", token)
        }
        _respell(self._settings, spellings)
        self._allows_special = allow_special
        self._built = self._build()
        return spellings

    def add_no_space(self) -> None:
        """Encode each text as one that goes on from another. Call it before `prepare`."""

        def without_space(step: Any) -> Any:
            if isinstance(step, list):
                return [without_space(each) for each in step if each["type"] != "Prepend"]
            if not isinstance(step, dict) or step.get("type") == "Prepend":
                return None
            off = {"prepend_scheme": "never", "add_prefix_space": False}
            inner = {
                k: without_space(step[k]) for k in ("normalizers", "pretokenizers") if k in step
            }
            return step | {key: off[key] for key in off if key in step} | inner

        for key in ("normalizer", "pre_tokenizer"):
            self._settings[key] = without_space(self._settings[key])

    def opening_ids(self) -> list[int]:
        """The ids that the tokenizer would put before a text, if it were allowed to add any."""
        with self._blaming("fails on the text"):
            plain, framed = (
                self._built.encode("a 1", add_special_tokens=add).ids for add in (False, True)
            )
        starts = (at for at in range(len(framed)) if framed[at : at + len(plain)] == plain)
        return list(framed[: next(starts, 0)])

    def encode(self, texts: list[str]) -> list[NDArray[Any]]:
        """The ids of each text, as int64. Call `prepare` first."""
        with self._blaming("fails on the text"):
            if self.is_compiled:
                encodings = self._built.encode_batch(
                    texts, add_special_tokens=False, encode_special_tokens=not self._allows_special
                )
                return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
            encodings = self._built.encode_batch_fast(texts, add_special_tokens=False)
            return [np.fromiter(encoding.ids, np.int64, len(encoding)) for encoding in encodings]

    def encode_with_offsets(
        self, texts: list[str]
    ) -> list[tuple[list[int], list[tuple[int, int]]]]:
        """The ids of each text, and the characters at which each token starts and ends."""
        if self.is_compiled:
            raise PipelineDataError(
                "Chats need the place of each token in the text, which tokenizers "
                f"{self._library.__version__} does not give. Run: pip install 'tokenizers<1'"
            )
        with self._blaming("fails on the text"):
            encodings = self._built.encode_batch(texts, add_special_tokens=False)
            return [(encoding.ids, encoding.offsets) for encoding in encodings]

    def spellings(self) -> list[bytes]:
        """For each id, the bytes of text that it stands for. An unused id has none."""
        model, added = self._settings["model"], set(self.added_tokens)
        steps = json.dumps([self._settings["decoder"], self._settings["pre_tokenizer"]])
        prefix, suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
        is_byte_level, found = '"ByteLevel"' in steps, [b""] * (max(self.ids.values()) + 1)
        for token, number in self.ids.items():
            if token in added:
                found[number] = token.encode()
            elif model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", token):
                found[number] = bytes.fromhex(token[3:5])
            else:
                if prefix:  # WordPiece marks the tokens that have no space before them
                    token = token.removeprefix(prefix) if token.startswith(prefix) else " " + token
                if suffix and token.endswith(suffix):
                    token = token.removesuffix(suffix) + " "
                if is_byte_level:
                    found[number] = token.translate(_BYTE_OF).encode("latin-1", "replace")
                else:
                    found[number] = token.replace("\u2581", " ").encode()
        return found

    def decode(self, ids: list[int]) -> str:
        self._built = self._built or self._build()
        with self._blaming("fails on the ids"):
            return str(self._built.decode(ids, skip_special_tokens=False))

    @contextlib.contextmanager
    def one_thread_a_call(self) -> Iterator[None]:
        """Keep the library's own pool of threads out of it, so that --workers decides."""
        with contextlib.ExitStack() as undo:
            if self.is_compiled:
                undo.callback(self._library.set_max_threads, self._library.get_max_threads())
                self._library.set_max_threads(1)
            else:
                name = "TOKENIZERS_PARALLELISM"
                if name in os.environ:
                    undo.callback(os.environ.update, {name: os.environ[name]})
                undo.callback(os.environ.pop, name)
                os.environ[name] = "false"
            yield

    def _build(self) -> Any:
        with self._blaming("cannot be built"):
            built = self._library.Tokenizer.from_str(json.dumps(self._settings))
            if self.is_compiled:
                return built.compile()
            built.encode_special_tokens = not self._allows_special
            return built

    def _blaming(self, fault: str) -> contextlib.AbstractContextManager[None]:
        return explained(f"The tokenizer {self.name} {fault}")


def is_definition(given: str) -> bool:
    """Whether it is the text of a tokenizer.json, and not a path or a name."""
    return given.startswith("{")


def load_tokenizer(given: str) -> Tokenizer:
    """From a path, a name, or the text of a tokenizer.json."""
    return Tokenizer("that is given", given) if is_definition(given) else Tokenizer(given)


@contextlib.contextmanager
def explained(fault: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library raises nothing narrower
        raise PipelineDataError(f"{fault}: {' '.join(str(error).split())}") from None


def read_definition(name: str) -> str:
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        path = os.path.join(path, "tokenizer.json")
    elif not os.path.exists(path) and not path.endswith(".json"):
        hub = import_extra("huggingface_hub", f"The tokenizer {name}")
        with explained(f"{name} is no file, and Hugging Face gave no tokenizer.json of that name"):
            path = hub.hf_hub_download(name, "tokenizer.json")
    with explained(f"{path} cannot be read as a tokenizer.json"), open(path, "rb") as file:
        data = file.read()
        return data.decode(json.detect_encoding(data))


def _respell(settings: dict[str, Any], names: Mapping[str, str]) -> None:
    """Give tokens other names, and keep all ids.

    `encode_special_tokens` is not enough: a model such as T5's has "</s>" among its own pieces.
    """
    model = settings["model"]
    for entry in settings["added_tokens"]:
        entry["content"] = names.get(entry["content"], entry["content"])
    if isinstance(vocab := model["vocab"], dict):
        model["vocab"] = {names.get(token, token): number for token, number in vocab.items()}
    else:
        model["vocab"] = [(names.get(token, token), score) for token, score in vocab]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        prefix = model.get("continuing_subword_prefix") or ""
        model["merges"] = [
            (left, right)
            for left, right in model["merges"]
            if names.keys().isdisjoint((left, right, left + right.removeprefix(prefix)))
        ]
