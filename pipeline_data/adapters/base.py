"""What a source adapter is, and how its items are shared among workers."""

import copy
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from .. import _checks, _states
from .._states import State

Sample = dict[str, Any]
Item = TypeVar("Item")

STATE_KEY = "_adapter_state"


@dataclass(frozen=True)
class SourceContext:
    """Tells an adapter which worker is reading, so that it can yield that worker's share.

    Args:
        epoch, seed: For adapters that shuffle.
        rank, world_size: The DP rank and size.
        worker_id, num_workers: Of the rank's `DataLoader`. `num_workers=0`, which loads in the
            main process, counts as one worker.

    Example:
        >>> context = SourceContext(0, rank=1, world_size=4, worker_id=1, num_workers=2, seed=0)
        >>> context.global_worker_id, context.global_worker_count
        (3, 8)
    """

    epoch: int
    rank: int
    world_size: int
    worker_id: int
    num_workers: int
    seed: int

    def __post_init__(self) -> None:
        world_size = _checks.integer("world_size", self.world_size, 1)
        num_workers = _checks.integer("num_workers", self.num_workers)
        # Plain ints, because `random.Random` and JSON refuse NumPy's.
        vars(self).update(
            epoch=_checks.integer("epoch", self.epoch),
            rank=_checks.index("rank", self.rank, world_size),
            world_size=world_size,
            worker_id=_checks.index("worker_id", self.worker_id, max(1, num_workers)),
            num_workers=num_workers,
            seed=_checks.integer("seed", self.seed, None),
        )

    @property
    def global_worker_count(self) -> int:
        return self.world_size * max(1, self.num_workers)

    @property
    def global_worker_id(self) -> int:
        return self.rank * max(1, self.num_workers) + self.worker_id


class BaseSourceAdapter(ABC):
    """The base class for a stream of samples that can be resumed after any of them.

    An adapter does not remember where it is. Instead, each sample carries the state from which
    iteration goes on after it. A subclass defines the three abstract methods.

    Example:
        >>> class Count(BaseSourceAdapter):
        ...     def initial_state(self):
        ...         return {"next": 0}
        ...
        ...     def is_cycle_start_state(self, state):
        ...         return self.normalize_state(state)["next"] == 0
        ...
        ...     def iter_samples(self, context, *, state=None):
        ...         for n in range(self.normalize_state(state)["next"], 3):
        ...             yield {"n": n, "_adapter_state": {"next": n + 1}}
        >>> [sample["n"] for sample in Count().iter_samples(context, state={"next": 1})]
        [1, 2]
    """

    @abstractmethod
    def initial_state(self) -> State:
        """Where a new worker starts."""

    @abstractmethod
    def iter_samples(
        self, context: SourceContext, *, state: State | None = None
    ) -> Iterable[Sample]:
        """This worker's samples. Each has, under "_adapter_state", the state that follows it."""

    @abstractmethod
    def is_cycle_start_state(self, state: State | None) -> bool:
        """Whether `state` is the start of a pass over the source."""

    def normalize_state(self, state: State | None) -> State:
        """The initial state, overlaid with `state`. It shares nothing with either."""
        if state is not None and not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict or None, not {state!r}.")
        return copy.deepcopy({**self.initial_state(), **(state or {})})

    def clone_state(self, state: State | None) -> State:
        return copy.deepcopy(self.normalize_state(state))

    def advance_cycle(self, state: State | None) -> State:
        """The start of the pass after the one that `state` is in."""
        raise RuntimeError(
            f"{type(self).__name__} cannot start another pass. Give it an advance_cycle method."
        )


class ShardableSourceAdapter(BaseSourceAdapter):
    """A base class with helpers that deal items round-robin to the workers of all ranks.

    Example:
        >>> second_of_three = SourceContext(0, 1, world_size=3, worker_id=0, num_workers=0, seed=0)
        >>> ShardableSourceAdapter.shard_items(range(8), second_of_three)
        [1, 4, 7]
    """

    @staticmethod
    def is_assigned_index(index: int, context: SourceContext) -> bool:
        index = _checks.integer("index", index)
        return index % context.global_worker_count == context.global_worker_id

    @staticmethod
    def shard_items(
        items: Iterable[Item],
        context: SourceContext,
        *,
        shuffle: bool = False,
        seed_offset: int = 0,
    ) -> list[Item]:
        """This worker's items. With `shuffle`, all workers first shuffle a copy alike."""
        if isinstance(items, set | frozenset):
            raise TypeError("items must not be a set, whose order differs by process. Sort it.")
        seed_offset = _checks.integer("seed_offset", seed_offset, None)
        ordered = list(items)
        if _checks.flag("shuffle", shuffle):
            random.Random(context.seed + context.epoch + seed_offset).shuffle(ordered)
        return ordered[context.global_worker_id :: context.global_worker_count]


class StateRules(NamedTuple):
    """What an adapter of this package demands of a state."""

    settings: tuple[str, ...]  # these keys must have the values of the initial state
    counts: tuple[str, ...]  # these must be whole numbers that are not negative
    cure: str  # for a state with other settings

    def checked(self, adapter: BaseSourceAdapter, state: State | None) -> State:
        state = adapter.normalize_state(state)
        _states.check(adapter, state, adapter.initial_state(), same=self.settings, cure=self.cure)
        return state | {key: _states.count(state, key) for key in self.counts}


def check_context(context: Any) -> SourceContext:
    if not isinstance(context, SourceContext):
        raise TypeError(f"context must be a SourceContext, not {context!r}.")
    return context


def check_adapter(name: str, value: Any) -> BaseSourceAdapter:
    if not isinstance(value, BaseSourceAdapter):
        raise TypeError(f"{name} must be a BaseSourceAdapter, not {value!r}.")
    return value


def state_after(sample: Sample, adapter: BaseSourceAdapter) -> State:
    try:
        state: State = sample[STATE_KEY]
    except (KeyError, TypeError, IndexError):
        raise TypeError(
            f"Every sample of {type(adapter).__name__} must be a dict with the key {STATE_KEY!r}, "
            f"not {sample!r:.200}."
        ) from None
    return state
