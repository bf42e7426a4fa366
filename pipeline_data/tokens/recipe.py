"""What a run reads: a recipe, with its sources and phases. No token file is touched."""

import itertools
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from .. import _allow, _checks
from ..errors import RecipeError
from ..formats.document_ends import Delimiters
from ..formats.dtypes import ID_LIMIT
from ..storage.paths import PathLike, absolute
from . import recipe_file
from .source import Source as Source  # pickles of the first release look for it here

MAX_SEQ_LEN = 2**31 - 2
_MAX_BATCH_SIZE = 2**24
_MAX_RAMP_INCREMENTS = 10_000
_RAMP_KEYS = ("start", "increment", "samples")


@dataclass(frozen=True, init=False)
class Phase:
    """A change to a run, from one step on. What is left as None stays as it was.

    Args:
        start_step: The first step with the change.
        start_tokens: Or the first step before which so many tokens have been trained on.
        weights: By the name of a source or a group. A source that is left out gets 0.
        transition_steps: The weights move there from the earlier ones over so many steps.
        global_batch_size: The rows of a step.
        seq_len: The tokens of a row.
        skip_steps: First jump over the data of this many steps, as after a loss spike. They have
            the earlier weights and sizes. Step numbers do not jump.

    Example:
        >>> sources, phases = [Source("web", "web.npy")], [Phase(100, global_batch_size=32)]
        >>> recipe = Recipe(sources, seq_len=8, global_batch_size=4, phases=phases)
        >>> TokenStream(recipe).batch_size(100)
        32
    """

    start_step: int | None
    weights: dict[str, float] | None = field(hash=False)
    global_batch_size: int | None
    skip_steps: int
    seq_len: int | None = None
    start_tokens: int | None = None
    transition_steps: int = 0

    def __init__(
        self,
        start_step: int | None = None,
        *,
        weights: Mapping[str, float] | None = None,
        global_batch_size: int | None = None,
        skip_steps: int = 0,
        seq_len: int | None = None,
        start_tokens: int | None = None,
        transition_steps: int = 0,
    ) -> None:
        if (start_step is None) == (start_tokens is None):
            raise RecipeError("A phase must have either the key 'start_step' or 'start_tokens'.")
        if start_step is not None:
            start_step = _integer("start_step of a phase", start_step, 0)
        else:
            start_tokens = _integer("start_tokens of a phase", start_tokens, 0)
        of = f"the {_in_words(start_step, start_tokens)}"
        if weights is not None:
            weights = _weights(of, weights)
        elif transition_steps:
            raise RecipeError(f"transition_steps of {of} needs weights to move to. Add them.")
        if global_batch_size is not None:
            name = f"global_batch_size of {of}"
            global_batch_size = _integer(name, global_batch_size, 1, _MAX_BATCH_SIZE)
        if seq_len is not None:
            seq_len = _integer(f"seq_len of {of}", seq_len, 1, MAX_SEQ_LEN)
        vars(self).update(
            start_step=start_step,
            start_tokens=start_tokens,
            transition_steps=_integer(f"transition_steps of {of}", transition_steps, 0),
            seq_len=seq_len,
            weights=weights,
            global_batch_size=global_batch_size,
            skip_steps=_integer(f"skip_steps of {of}", skip_steps, 0),
        )


@dataclass(frozen=True, init=False)
class Recipe:
    """What a run reads. With the step number, it decides every batch.

    Args:
        sources: The `Source`s to mix.
        seq_len: The tokens of a row, until a phase changes that.
        global_batch_size: The rows of a step, over all DP ranks.
        weights: The first weights, written as a phase's are. By default the sources' own.
        seed: Decides the order.
        eot_token_id: The token that ends a document.
        bos_token_id: The token that starts one. With both, a document ends only where the first is
            followed by the second. With neither, a window is one segment.
        vocab_size: An id from here on is an error.
        ignore_boundary_targets: Do not train to predict a document from the one before it.
        phases: The `Phase`s that change weights or sizes later in the run.
        batch_size_ramp: A dict of `start`, `increment` and `samples`. The batch grows from `start`
            to `global_batch_size` within that many samples, as in Megatron's `--rampup-batch-size`.
        max_seq_len: A multiple of every `seq_len` that the run will have. Windows are then shuffled
            in units of this length, so that a longer `seq_len` repeats no token.
        allow: Words that each switch off one refusal. The error that refuses names its word.

    Example:
        >>> sources = [Source("web", "web.npy", weight=3), Source("code", "code.npy", weight=1)]
        >>> recipe = Recipe(sources, seq_len=8, global_batch_size=4, eot_token_id=0)
        >>> TokenStream(recipe).samples_before(step=10)
        {'web': 30, 'code': 10}
    """

    sources: tuple[Source, ...]
    seq_len: int
    global_batch_size: int
    seed: int
    eot_token_id: int | None
    bos_token_id: int | None
    vocab_size: int | None
    ignore_boundary_targets: bool
    phases: tuple[Phase, ...]
    batch_size_ramp: dict[str, int] | None = field(default=None, hash=False)
    max_seq_len: int | None = None
    allow: tuple[str, ...] = ()
    weights: dict[str, float] | None = field(default=None, hash=False)

    def __init__(
        self,
        sources: Iterable[Source],
        *,
        seq_len: int,
        global_batch_size: int,
        weights: Mapping[str, float] | None = None,
        seed: int = 0,
        eot_token_id: int | None = None,
        bos_token_id: int | None = None,
        vocab_size: int | None = None,
        ignore_boundary_targets: bool = False,
        phases: Iterable[Phase] = (),
        batch_size_ramp: Mapping[str, int] | None = None,
        max_seq_len: int | None = None,
        allow: str | Iterable[str] = (),
    ) -> None:
        if max_seq_len is not None:
            max_seq_len = _integer("max_seq_len", max_seq_len, 1, MAX_SEQ_LEN)
        if vocab_size is not None:
            vocab_size = _integer("vocab_size", vocab_size, 1, ID_LIMIT)
        vars(self).update(
            sources=_all_of("sources", sources, Source),
            seq_len=_integer("seq_len", seq_len, 1, MAX_SEQ_LEN),
            global_batch_size=_integer("global_batch_size", global_batch_size, 1, _MAX_BATCH_SIZE),
            max_seq_len=max_seq_len,
            seed=_checks.integer("seed", seed, None, error=RecipeError),
            eot_token_id=_token_id("eot_token_id", eot_token_id, vocab_size),
            bos_token_id=_token_id("bos_token_id", bos_token_id, vocab_size),
            vocab_size=vocab_size,
            ignore_boundary_targets=_checks.flag(
                "ignore_boundary_targets", ignore_boundary_targets
            ),
            phases=tuple(sorted(_all_of("phases", phases, Phase), key=_place_of)),
            weights=None if weights is None else _weights("the recipe", weights),
            batch_size_ramp=None if batch_size_ramp is None else _ramp(batch_size_ramp),
            allow=_allow.checked(allow),
        )
        if self.ignore_boundary_targets and not has_segments(self):
            warnings.warn(
                "ignore_boundary_targets has no effect without eot_token_id or bos_token_id.",
                stacklevel=2,
            )
        self._check_sources()
        self._check_phases()
        self._check_weights()
        self._check_ramp()
        self._check_seq_lens()

    @property
    def delimiter(self) -> int | None:
        """`eot_token_id`, or without one `bos_token_id`."""
        return self.bos_token_id if self.eot_token_id is None else self.eot_token_id

    @property
    def delimiters(self) -> Delimiters:
        """`eot_token_id` and `bos_token_id`."""
        return Delimiters(self.eot_token_id, self.bos_token_id)

    @property
    def seq_lens(self) -> tuple[int, ...]:
        """Each `seq_len` that the run has, the first one first."""
        return tuple(dict.fromkeys([self.seq_len, *(p.seq_len for p in self.phases if p.seq_len)]))

    @classmethod
    def from_toml(cls, path: PathLike) -> Self:
        """Read a recipe. Its paths are relative to the file."""
        path = absolute(path, error=RecipeError)
        with recipe_file.blaming(path):
            return cls.from_dict(recipe_file.read_toml(path), base_dir=os.path.dirname(path))

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any], *, base_dir: PathLike | None = None) -> Self:
        """A recipe from the tables of a configuration. Paths are relative to `base_dir`."""
        base = absolute(os.curdir if base_dir is None else base_dir, error=RecipeError)
        return recipe_file.build(cls, {"sources": Source, "phases": Phase}, mapping, base)

    def to_toml(self) -> str:
        """The text of a file from which `from_toml` reads this recipe. Its paths are absolute."""
        return recipe_file.as_toml(self, ("sources", "phases"))

    def _check_seq_lens(self) -> None:
        for seq_len in self.seq_lens:
            if self.max_seq_len and self.max_seq_len % seq_len:
                raise RecipeError(
                    f"Every seq_len must divide max_seq_len, but {seq_len:,} does not divide "
                    f"{self.max_seq_len:,}. Choose a length that does, or, if the run has not "
                    "begun, another max_seq_len."
                )

    def _check_ramp(self) -> None:
        if not self.batch_size_ramp:
            return
        start, increment = self.batch_size_ramp["start"], self.batch_size_ramp["increment"]
        count, rest = divmod(self.global_batch_size - start, increment)
        if count < 0 or rest:
            raise RecipeError(
                f"batch_size_ramp cannot get from {start:,} to the global_batch_size, "
                f"{self.global_batch_size:,}, in increments of {increment:,}. Change one of them."
            )
        if count > _MAX_RAMP_INCREMENTS:
            raise RecipeError(
                f"batch_size_ramp has {count:,} increments, but at most {_MAX_RAMP_INCREMENTS:,} "
                "are allowed. Make them larger."
            )

    def _check_sources(self) -> None:
        if not self.sources:
            raise RecipeError("A recipe needs at least one source.")
        names = sorted(source.name for source in self.sources)
        for name, next_name in itertools.pairwise(names):
            if name == next_name:
                raise RecipeError(f"Two sources are named {name!r}. Give each its own name.")
        if any(source.passes is not None for source in self.sources):
            self._check_passes()
        elif not self.weights:
            _refuse_some_weights(self.sources, "source")
            starts = (
                p for p in self.phases if not (p.start_step or p.start_tokens or p.skip_steps)
            )
            is_replaced = any(phase.weights and not phase.transition_steps for phase in starts)
            if all(source.weight == 0 for source in self.sources) and not is_replaced:
                raise RecipeError("All weights are 0. Give a source a weight above 0.")

    def _check_passes(self) -> None:
        counted = next(source.name for source in self.sources if source.passes is not None)
        weighted = [f"{s.name!r} has a weight" for s in self.sources if s.weight]
        if weighted or self.weights:
            other = weighted[0] if weighted else "the recipe has weights"
            raise RecipeError(
                f"Source {counted!r} has passes, and {other}. "
                "passes take the place of weights: leave those out, or use max_passes as a limit."
            )
        for source in self.sources:
            if source.passes is None and source.weight is None:
                raise RecipeError(
                    f"Source {counted!r} has passes, but {source.name!r} has none. Give every "
                    "source its passes, which may be 0."
                )
        if not any(source.passes for source in self.sources):
            raise RecipeError("All passes are 0. Give a source passes above 0.")

    def _check_phases(self) -> None:
        for phase, next_phase in itertools.pairwise(self.phases):
            if _place_of(phase) == _place_of(next_phase):
                where = _in_words(phase.start_step, phase.start_tokens).removeprefix("phase ")
                raise RecipeError(f"Two phases start {where}. Merge them.")

    def _check_weights(self) -> None:
        given = {f"The {_in_words(p.start_step, p.start_tokens)}": p.weights for p in self.phases}
        by_name, grouped = {source.name: source for source in self.sources}, set[str]()
        for who, weights in ({"The recipe": self.weights} | given).items():
            keys_of: dict[str, str] = {}
            for key, weight in (weights or {}).items():
                where = f"{who} has a weight for {_checks.shown(key)}"
                members = [by_name[key]] if key in by_name else self._members(where, key)
                grouped.update(source.name for source in members if key not in by_name)
                if weight and not any(source.paths for source in members):
                    raise RecipeError(f"{where}, which has no paths to train on.")
                if weight and key not in by_name and all(s.weight == 0 for s in members):
                    raise RecipeError(f"{where}, but all its members have the weight 0. Raise one.")
                for source in members:
                    if (other := keys_of.setdefault(source.name, key)) != key:
                        raise RecipeError(
                            f"{where} and for {other!r}, which both have source {source.name!r}. "
                            "Name either the group, with weights on its sources, or its parts."
                        )
        for source in self.sources if self.weights else ():
            if source.weight and source.name not in grouped:
                raise RecipeError(
                    f"Source {source.name!r} has a weight that would not count, because the "
                    "recipe's weights name no group of it. Give it its share there alone."
                )

    def _members(self, where: str, group: Any) -> list[Source]:
        if not (members := [source for _, source in members_of(self, group)]):
            known = {name for s in self.sources for name in (s.name, *groups_of(s.name))}
            raise RecipeError(
                f"{where}, which is no source of the recipe, nor a group with a member such as "
                f"{_checks.shown(f'{group}/a')}.{_checks.nearest(group, known)}"
            )
        _refuse_some_weights(members, f"source of the group {group!r}")
        return members


def groups_of(name: str) -> list[str]:
    """Those that a source lies in: "a" and "a/b" for "a/b/c"."""
    return [name[:place] for place, character in enumerate(name) if character == "/" and place]


def members_of(recipe: Recipe, group: str) -> list[tuple[int, Source]]:
    return [(n, s) for n, s in enumerate(recipe.sources) if s.name.startswith(f"{group}/")]


def _refuse_some_weights(sources: Sequence[Source], kind: str) -> None:
    weighted = [source.name for source in sources if source.weight]
    unweighted = [source.name for source in sources if source.weight is None]
    if weighted and unweighted:
        raise RecipeError(
            f"Source {weighted[0]!r} has a weight, but {unweighted[0]!r} has none. Give every "
            f"{kind} a weight, or none: then the weights follow the sizes."
        )


def _place_of(phase: Phase) -> tuple[bool, int]:
    return phase.start_step is None, phase.start_step or phase.start_tokens or 0


def _in_words(start_step: int | None, start_tokens: int | None) -> str:
    return (
        f"phase at {start_tokens:,} tokens" if start_step is None else f"phase at step {start_step}"
    )


def _weights(of: str, weights: Any) -> dict[str, float]:
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"The weights of {of} must map names to numbers, not {_checks.shown(weights)}."
        )
    checked = {
        name: _checks.amount(f"The weight of {_checks.shown(name)} in {of}", w, error=RecipeError)
        for name, w in weights.items()
    }
    if not any(checked.values()):
        raise RecipeError(f"All weights of {of} are 0. Give a source a weight above 0.")
    return checked


def _integer(name: str, value: Any, minimum: int, maximum: int = _checks.INT64_MAX) -> int:
    return _checks.integer(name, value, minimum, maximum, error=RecipeError)


def _ramp(ramp: Any) -> dict[str, int]:
    if not isinstance(ramp, Mapping) or set(ramp) != set(_RAMP_KEYS):
        raise RecipeError(
            f"batch_size_ramp must have the keys start, increment and samples, not "
            f"{_checks.shown(ramp)}. "
            "Megatron's --rampup-batch-size gives them in that order."
        )
    return {key: _integer(f"{key} of batch_size_ramp", ramp[key], 1, 2**53) for key in _RAMP_KEYS}


def has_segments(recipe: Recipe) -> bool:
    """Whether a row can hold more than one segment."""
    return recipe.delimiter is not None or any(source.needs_ends for source in recipe.sources)


def _token_id(name: str, value: Any, vocab_size: int | None) -> int | None:
    if value is None:
        return None
    name += f", with a vocab_size of {vocab_size}," if vocab_size else ""
    return _checks.index(name, value, vocab_size or ID_LIMIT, error=RecipeError)


def _all_of(name: str, values: Any, kind: type) -> tuple[Any, ...]:
    items = tuple(values) if isinstance(values, Iterable) else None
    if items is None or not all(isinstance(item, kind) for item in items):
        raise TypeError(
            f"{name} must be a list of {kind.__name__} objects, not {_checks.shown(values)}."
        )
    return items
