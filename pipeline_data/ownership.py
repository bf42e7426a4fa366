"""Which PP rank loads which micro-batches. Needs neither torch nor the extension."""

import copy
import itertools
import math
import numbers
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from . import _checks, _states
from ._epochs import Bookmark
from ._states import State
from .errors import RecipeError, StateError


def mpipe_owned_micros(
    pp_size: int, micro_batch_num: int, pp_rank: int, mode: str = "full"
) -> frozenset[int]:
    """The micro-batches of a step that `pp_rank` loads.

    With 4 ranks and 6 micro-batches, "full" gives {0, 4} {1, 5} {2} {3} and "min" gives
    {0, 4, 5} {1} {2} {3}. Ranks from `micro_batch_num` on own nothing.
    """
    pp_size = _checks.integer("pp_size", pp_size, 1)
    micro_batch_num = _checks.integer("micro_batch_num", micro_batch_num, 1)
    pp_rank = _checks.index("pp_rank", pp_rank, pp_size)
    _checks.one_of("mode", mode, ("full", "min"))
    num_owners = min(pp_size, micro_batch_num)
    if pp_rank >= num_owners:
        return frozenset()
    if mode == "full":
        return frozenset(range(pp_rank, micro_batch_num, num_owners))
    leftovers = range(num_owners, micro_batch_num) if pp_rank == 0 else ()
    return frozenset((pp_rank, *leftovers))


def micro_batches_per_step(batch_size: int, dp_size: int, micro_batch_size: int) -> int:
    """How many micro-batches each DP rank gets of a global batch, which they must divide."""
    micro_batch_num, rest = divmod(batch_size, dp_size * micro_batch_size)
    if not rest:
        return micro_batch_num
    name, total, wanted = "micro_batch_size", batch_size // dp_size, micro_batch_size
    if batch_size % dp_size:
        name, total, wanted = "dp_size", batch_size, dp_size
    small = [size for size in range(1, math.isqrt(total) + 1) if total % size == 0]
    divisors = sorted({*small, *(total // size for size in small)})
    *others, last = sorted(sorted(divisors, key=lambda size: max(size / wanted, wanted / size))[:3])
    choices = f"{', '.join(map(str, others))} or {last}" if others else last
    raise RecipeError(
        f"global_batch_size {batch_size} is not a multiple of dp_size * micro_batch_size = "
        f"{dp_size} * {micro_batch_size}. Use {name} {choices}."
    )


@dataclass
class _Progress:
    """How far an iteration of a `PPRankOwnedSampler` has come."""

    epoch: int | None
    steps_read: int = 0
    last_index: int | None = None  # of those steps, to tell whether a replay repeats them
    pending: deque[Any] = field(default_factory=deque)  # read from the base, not yet yielded
    needs_replay: bool = False


class PPRankOwnedSampler:
    """The indices of this PP rank's own micro-batches, out of a base that all PP ranks share.

    A step is the base's next `pp_micro_batch_num * micro_batch_size` indices, micro-batch after
    micro-batch. A last incomplete step is dropped. To resume, a base without `state_dict` is
    replayed, so it must repeat its order.

    Args:
        base_sampler: Gives every PP rank of one DP rank the same indices.
        owned_micros: The numbers of this rank's micro-batches, from `mpipe_owned_micros`.
        micro_batch_size: The indices of a micro-batch.
        pp_micro_batch_num: The micro-batches of a step, over all PP ranks.

    Example:
        >>> owned = mpipe_owned_micros(pp_size=2, micro_batch_num=2, pp_rank=1)
        >>> list(PPRankOwnedSampler(range(9), owned, micro_batch_size=2, pp_micro_batch_num=2))
        [2, 3, 6, 7]
    """

    def __init__(
        self,
        base_sampler: Iterable[Any],
        owned_micros: Iterable[int],
        micro_batch_size: int,
        pp_micro_batch_num: int,
    ) -> None:
        if not isinstance(base_sampler, Iterable):
            raise TypeError(f"base_sampler must be iterable, not {base_sampler!r}.")
        if not isinstance(owned_micros, Iterable):
            raise TypeError(f"owned_micros must be a set of integers, not {owned_micros!r}.")
        self.base: Any = base_sampler
        self.base_sampler = base_sampler
        self.micro_batch_size = _checks.integer("micro_batch_size", micro_batch_size, 1)
        self.micro_bs = self.micro_batch_size
        self.pp_micro_batch_num = _checks.integer("pp_micro_batch_num", pp_micro_batch_num, 1)
        self.step_size = self.pp_micro_batch_num * self.micro_bs
        self.owned_micros = sorted(
            _checks.index("Each of owned_micros", micro, self.pp_micro_batch_num)
            for micro in owned_micros
        )
        if len(set(self.owned_micros)) < len(self.owned_micros):
            raise ValueError(f"owned_micros must not repeat a number, but is {self.owned_micros}.")
        self._epoch: int | None = None
        self._bookmark: Bookmark[_Progress] = Bookmark()

    @property
    def given_epoch(self) -> int | None:
        """The epoch that `set_epoch` has chosen, if it has."""
        return self._epoch

    def __len__(self) -> int:
        if not self.owned_micros:
            return 0
        return len(self.base) // self.step_size * len(self.owned_micros) * self.micro_bs

    def set_epoch(self, epoch: int) -> None:
        epoch = _checks.integer("epoch", epoch)
        if hasattr(self.base, "set_epoch"):
            before = _int_or(getattr(self.base, "epoch", None), self._epoch)
            self.base.set_epoch(epoch)
            # Ask the base, because one that starts at an offset may stay in a later epoch.
            self._epoch = _int_or(getattr(self.base, "epoch", None), epoch)
            if self._epoch != before:
                self._bookmark.set_epoch(self._epoch)

    def __iter__(self) -> Iterator[Any]:
        progress = self._bookmark.begin(self._epoch, _Progress(self._epoch))
        if self._epoch is not None:
            progress.epoch = self._epoch
        elif progress.epoch is not None and hasattr(self.base, "set_epoch"):
            self.base.set_epoch(progress.epoch)
        # A rank that owns nothing must not read the base: on an endless one it would never return.
        return self._indices(iter(self.base), progress) if self.owned_micros else iter(())

    def state_dict(self) -> State:
        progress = self._bookmark.place or _Progress(self._epoch)
        state = self._describe(progress)
        if hasattr(self.base, "state_dict") and not progress.needs_replay:
            state["base"] = copy.deepcopy(self.base.state_dict())
        return state

    def load_state_dict(self, state: State) -> None:
        """Make the next iteration go on from `state`, unless `set_epoch` names a later epoch."""
        own = self._describe(_Progress(None))
        if isinstance(state, dict) and state.keys() <= {"base"}:
            state = own | state
        _states.check(
            self,
            state,
            own,
            same=("owned_micros", "micro_batch_size", "pp_micro_batch_num", "dp_rank"),
            cure="Save one state for each rank, and resume with the same layout.",
        )
        steps_read = _states.count(state, "steps_read")
        epoch = None if state["epoch"] is None else _states.count(state, "epoch")
        base_state = state.get("base")
        needs_replay = steps_read > 0
        if hasattr(self.base, "load_state_dict") and base_state is not None:
            self.base.load_state_dict(copy.deepcopy(base_state))
            needs_replay = False
        elif base_state:
            raise StateError(
                f"This state holds its base's, but a {type(self.base).__name__} cannot load one. "
                "Resume with the base that it was saved with."
            )
        pending = deque(state["pending"])
        last_index = state["last_index"]
        self._bookmark.loaded = _Progress(epoch, steps_read, last_index, pending, needs_replay)

    def _describe(self, progress: _Progress) -> State:
        return {
            "version": 1,
            "owned_micros": list(self.owned_micros),
            "micro_batch_size": self.micro_bs,
            "pp_micro_batch_num": self.pp_micro_batch_num,
            "dp_rank": _int_or(getattr(self.base, "rank", None), None),
            "epoch": progress.epoch,
            "steps_read": progress.steps_read,
            "last_index": progress.last_index,
            "pending": [_int_or(index, index) for index in progress.pending],
        }

    def _indices(self, base: Iterator[Any], progress: _Progress) -> Iterator[Any]:
        if progress.needs_replay:
            self._replay(base, progress)
        pending, size = progress.pending, self.micro_bs
        while True:
            while pending:
                yield pending.popleft()
            step = list(itertools.islice(base, self.step_size))
            if len(step) < self.step_size:
                return
            progress.steps_read += 1
            progress.last_index = _int_or(step[-1], None)
            for micro in self.owned_micros:
                pending.extend(step[micro * size : (micro + 1) * size])

    def _replay(self, base: Iterator[Any], progress: _Progress) -> None:
        count = progress.steps_read * self.step_size
        found = [_int_or(index, None) for index in itertools.islice(base, count - 1, count)]
        if found != [progress.last_index]:
            raise StateError(
                f"The base sampler has not repeated its first {count:,} indices, so it cannot be "
                "resumed by replay. Give it the same data, seed and epoch, or give it state_dict "
                "and load_state_dict."
            )
        progress.needs_replay = False


def _int_or(value: Any, otherwise: Any) -> Any:
    """NumPy's integers become Python's, because `torch.load` and JSON refuse them."""
    return int(value) if isinstance(value, numbers.Integral) else otherwise
