"""Refusals that rest on strong evidence and not on proof. A word in `allow` switches each off."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from . import _checks
from .errors import RecipeError, TokenFileError

# docs/reference/limits.md explains them.
WORDS = (
    *("missing_masks", "cut_chats", "mixed_tokenizers", "missing_files", "same_tokens"),
    *("touched_files", "zeros", "short_table", "wrong_dtype", "wrong_delimiter", "large_holdout"),
    *("same_micro_batches", "leaky_model", "mean_of_means"),
)

# It is given each fault after which the work could go on. A stream raises it, and `check` lists it.
Report = Callable[[TokenFileError], None]


def checked(allow: Any) -> tuple[str, ...]:
    is_list = isinstance(allow, Iterable) and not isinstance(allow, str | Mapping)
    words = {
        _checks.one_of("A word of allow", word, WORDS, error=RecipeError)
        for word in (allow if is_list else [allow])
    }
    return tuple(sorted(words))


def way_round(word: str) -> str:
    assert word in WORDS
    return f'If it is meant, add allow=["{word}"].'


def doubt(word: str, message: str) -> TokenFileError:
    """An error for a `Report`."""
    error = TokenFileError(f"{message} {way_round(word)}")
    vars(error)["word"] = word
    return error


def raise_error(error: TokenFileError) -> None:
    raise error


def unless_allowed(allow: Collection[str], report: Report = raise_error) -> Report:
    return lambda error: None if getattr(error, "word", None) in allow else report(error)
