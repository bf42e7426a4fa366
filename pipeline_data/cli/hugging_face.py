"""The `tokenizers` library, in the versions before and after its interface changed at 1.0."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .console import CommandError, import_extra


class Tokenizer:
    """A tokenizer that encodes all of a text as text, and adds nothing."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._library = import_extra("tokenizers", f"The tokenizer {name}")
        self._is_compiled = hasattr(self._library, "CompiledTokenizer")
        # As it was saved: version 1 would write it back in a form that earlier ones cannot read.
        self.definition = _read_definition(name)
        with self._blaming(
            f"is no tokenizer.json that tokenizers {self._library.__version__} reads"
        ):
            settings = json.loads(self._library.Tokenizer.from_str(self.definition).to_str())
            model, added = settings["model"], settings["added_tokens"]
            self.special_tokens = [entry["content"] for entry in added if entry["special"]]
            vocab = model["vocab"]
            if not isinstance(vocab, dict):
                vocab = {token: number for number, (token, _) in enumerate(vocab)}
            self.ids: dict[str, int] = vocab | {entry["content"]: entry["id"] for entry in added}
        # Truncation would drop text, padding would add tokens, and dropout is random.
        settings["truncation"] = settings["padding"] = None
        model.pop("dropout", None)
        self._settings: dict[str, Any] = settings
        self._built: Any = None

    def hide(self, tokens: set[str]) -> None:
        """Make sure that no text is encoded as one of `tokens`. Afterwards `decode` is wrong."""
        _respell(self._settings, tokens)
        self._built = self._build()

    def encode(self, texts: list[str]) -> list[NDArray[Any]]:
        """The ids of each text, as int64. Call `hide` first."""
        with self._blaming("fails on the text"):
            if self._is_compiled:
                encodings = self._built.encode_batch(
                    texts, add_special_tokens=False, encode_special_tokens=True
                )
                return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
            encodings = self._built.encode_batch_fast(texts, add_special_tokens=False)
            return [np.fromiter(encoding.ids, np.int64, len(encoding)) for encoding in encodings]

    def decode(self, ids: list[int]) -> str:
        self._built = self._built or self._build()
        with self._blaming("fails on the ids"):
            return str(self._built.decode(ids, skip_special_tokens=False))

    @contextlib.contextmanager
    def one_thread_a_call(self) -> Iterator[None]:
        """Keep the library's own pool of threads out of it, so that --workers decides."""
        with contextlib.ExitStack() as undo:
            if self._is_compiled:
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
            if self._is_compiled:
                return built.compile()
            built.encode_special_tokens = True
            return built

    def _blaming(self, fault: str) -> contextlib.AbstractContextManager[None]:
        return _explained(f"The tokenizer {self.name} {fault}")


@contextlib.contextmanager
def _explained(fault: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library raises nothing narrower
        raise CommandError(f"{fault}: {' '.join(str(error).split())}") from None


def _read_definition(name: str) -> str:
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        path = os.path.join(path, "tokenizer.json")
    elif not os.path.exists(path) and not path.endswith(".json"):
        hub = import_extra("huggingface_hub", f"The tokenizer {name}")
        with _explained(f"{name} is no file, and Hugging Face gave no tokenizer.json of that name"):
            path = hub.hf_hub_download(name, "tokenizer.json")
    with _explained(f"{path} cannot be read as a tokenizer.json"), open(path, "rb") as file:
        data = file.read()
        return data.decode(json.detect_encoding(data))


def _respell(settings: dict[str, Any], tokens: set[str]) -> None:
    """Give `tokens` spellings that no text has, and keep all ids.

    `encode_special_tokens` is not enough: a model such as T5's has "</s>" among its own pieces.
    Single characters and fallback bytes stay, because text could not be encoded without them.
    """
    model = settings["model"]
    names = {
        token: f"\U0010ffff{token}\U0010fffe"
        for token in tokens
        if not re.fullmatch(r"(?s).|<0x[0-9A-F]{2}>", token)
    }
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
