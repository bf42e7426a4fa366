"""What a source's `transforms` may be. Nothing is read here; changes.py does the work."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from .. import _checks
from ..corpus.document_lists import DocumentList, GivenList, checked_list
from ..errors import RecipeError
from ..formats.dtypes import ID_LIMIT


@dataclass(frozen=True, init=False)
class Exclude:
    """Blanks out some documents: their tokens become 0, and none is a target or has one.

    All else in a step stays as it was, so it can be added at any resume.

    Args:
        documents: Their numbers, or the path of a `.npy` or a text file that has them.
        start_step: The first step that it changes.

    Example:
        >>> source = Source("web", "web.npy", transforms=[Exclude([1])])
        >>> recipe = Recipe([source], seq_len=8, global_batch_size=4, eot_token_id=2)
        >>> int(TokenStream(recipe).batch(0).input_ids.max())
        0
    """

    documents: str | DocumentList
    start_step: int

    def __init__(self, documents: GivenList, *, start_step: int = 0) -> None:
        documents = checked_list("The documents of Exclude", documents)
        vars(self).update(documents=documents, start_step=_step(start_step))


@dataclass(frozen=True, init=False)
class FillInTheMiddle:
    """Cuts segments into a prefix P, a middle M and a suffix S, and puts the middle last.

    A segment becomes `<pre> P <suf> S <mid> M`. It keeps its length: S gives up its last tokens.

    Args:
        prefix_id, middle_id, suffix_id: The tokens `<pre>`, `<mid>` and `<suf>`.
        rate: The share of the segments that are rearranged.
        spm_rate: The share of those that become `<pre> <suf> S <mid> P M` instead.
        tokenizer: That of the source's files, to cut between characters and not only between
            tokens: a tokenizer.json, its folder, its Hugging Face name, or the tokenizer itself.
        start_step: The first step that it changes.

    Example:
        >>> transform = FillInTheMiddle(1001, 1002, 1003, rate=1)
        >>> source = Source("web", "web.npy", transforms=[transform])
        >>> stream = TokenStream(Recipe([source], seq_len=8, global_batch_size=2))
        >>> stream.batch(0).input_ids[:, 0].tolist()
        [1001, 1001]
    """

    prefix_id: int
    middle_id: int
    suffix_id: int
    rate: float
    spm_rate: float
    tokenizer: str | None = field(repr=False)  # a path, a name, or the text of a tokenizer.json
    start_step: int

    def __init__(
        self,
        prefix_id: int,
        middle_id: int,
        suffix_id: int,
        *,
        rate: float = 0.5,
        spm_rate: float = 0.5,
        tokenizer: Any = None,
        start_step: int = 0,
    ) -> None:
        ids = {"prefix_id": prefix_id, "middle_id": middle_id, "suffix_id": suffix_id}
        ids = {name: _checks.index(name, n, ID_LIMIT, error=RecipeError) for name, n in ids.items()}
        if len(set(ids.values())) < len(ids):
            raise RecipeError(
                f"FillInTheMiddle needs three different ids, not {prefix_id}, {middle_id} and "
                f"{suffix_id}. A tokenizer that lacks these tokens may give its unknown id for all."
            )
        vars(self).update(
            ids,
            rate=_share("rate", rate),
            spm_rate=_share("spm_rate", spm_rate),
            tokenizer=None if tokenizer is None else checked_tokenizer(tokenizer),
            start_step=_step(start_step),
        )


@dataclass(frozen=True, init=False)
class MaskRepeats:
    """Takes all targets from a segment in which a short run of tokens repeats many times.

    Args:
        min_count: How often a run must come, one after the other.
        max_period: The most tokens of a run.
        start_step: The first step that it changes.

    Example:
        >>> np.save("junk.npy", np.tile([5, 6, 7], 100))
        >>> source = Source("junk", "junk.npy", transforms=[MaskRepeats()])
        >>> stream = TokenStream(Recipe([source], seq_len=99, global_batch_size=1))
        >>> int(stream.batch(0).targets.max())
        -100
    """

    min_count: int
    max_period: int
    start_step: int

    def __init__(self, *, min_count: int = 32, max_period: int = 13, start_step: int = 0) -> None:
        vars(self).update(
            min_count=_checks.integer("min_count", min_count, 2, 2**31, error=RecipeError),
            max_period=_checks.integer("max_period", max_period, 1, 2**31, error=RecipeError),
            start_step=_step(start_step),
        )


Transform = Exclude | FillInTheMiddle | MaskRepeats | Callable[[Any], None]

# By their `kind` in a recipe's file.
KINDS = {"exclude": Exclude, "fill_in_the_middle": FillInTheMiddle, "mask_repeats": MaskRepeats}


def kind_of(transform: Transform) -> str:
    """For a function, its name."""
    known = (name for name, kind in KINDS.items() if isinstance(transform, kind))
    return next(known, None) or getattr(transform, "__name__", type(transform).__name__)


def checked_transforms(name: str, given: Any) -> tuple[Transform, ...]:
    transforms = tuple(given) if isinstance(given, Iterable) else (given,)
    for each in transforms:
        if isinstance(each, type) or not (callable(each) or isinstance(each, (*KINDS.values(),))):
            raise TypeError(
                f"{name} must be a list of Exclude(...), FillInTheMiddle(...), MaskRepeats() and "
                f"functions, but has {_checks.shown(each)}."
            )
    return transforms


def _step(value: Any) -> int:
    return _checks.integer("start_step of a transform", value, error=RecipeError)


def _share(name: str, value: Any) -> float:
    if (share := _checks.amount(name, value, error=RecipeError)) > 1:
        raise RecipeError(f"{name} must be from 0 to 1, not {share}. For 50%, write 0.5.")
    return share


def checked_tokenizer(given: Any) -> str:
    if isinstance(given, str | os.PathLike):
        path = os.path.expanduser(given := os.fspath(given))
        return str(os.path.abspath(path) if os.path.exists(path) else given)
    if not hasattr(given := getattr(given, "backend_tokenizer", given), "to_str"):
        raise TypeError(
            "tokenizer must be a path, a name, or a tokenizer of `tokenizers` or `transformers`, "
            f"not a {type(given).__name__}."
        )
    return str(given.to_str())
