"""A source adapter as a torch dataset."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from .. import _accelerate, _checks, _states, _world
from .._epochs import Bookmark
from .._states import State
from .base import STATE_KEY, BaseSourceAdapter, Sample, SourceContext, check_adapter, state_after

_NO_EPOCH = -1


class _Place(NamedTuple):
    epoch: int
    state: State  # as `state_dict` gives it; the iterator keeps its "adapter" up to date


class SourceDataset(IterableDataset[Sample]):
    """The samples of `adapter` for this rank and worker, without their "_adapter_state".

    It resumes exactly under torchdata's `StatefulDataLoader`, with any number of workers.

    Args:
        adapter: The source of the samples.
        rank, world_size: By default those of `torch.distributed`. Under pipeline or tensor
            parallelism, give the DP rank and size.
        seed: Passed on in each worker's `SourceContext`.

    Example:
        >>> list(SourceDataset(JsonlSourceAdapter("web.jsonl"), rank=1, world_size=2))
        [{'text': 'w1'}]
    """

    def __init__(
        self,
        adapter: BaseSourceAdapter,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
    ) -> None:
        self.adapter = check_adapter("adapter", adapter)
        if rank is None and world_size is None:
            rank, world_size = _world.rank(", or give rank and world_size"), _world.size()
        elif rank is None or world_size is None:
            raise ValueError(
                f"Give both rank and world_size or neither, not {rank} and {world_size}."
            )
        self.world_size = _checks.integer("world_size", world_size, 1)
        self.rank = _checks.index("rank", rank, self.world_size)
        self.seed = _checks.integer("seed", seed, None)
        # In shared memory, because persistent workers would never see a plain attribute change.
        self._epoch = torch.tensor(_NO_EPOCH, device="cpu").share_memory_()
        self._bookmark: Bookmark[_Place] = Bookmark()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._epoch.share_memory_()  # pickling or copying has made it private again

    @property
    def epoch(self) -> int:
        return self._given_epoch() or 0

    def set_epoch(self, epoch: int) -> None:
        epoch = _checks.integer("epoch", epoch, 0, _checks.INT64_MAX)
        self._epoch.fill_(epoch)
        self._bookmark.set_epoch(epoch)

    def __iter__(self) -> Iterator[Sample]:
        if loaded := self._bookmark.loaded:
            # Again, as it may have been loaded before the workers started.
            self._check(loaded.state)
        _, progress = self._bookmark.begin(self._given_epoch(), _Place(self.epoch, self._start()))
        context = SourceContext(
            progress["epoch"], self.rank, self.world_size, *_worker_and_count(), self.seed
        )
        state = self.adapter.clone_state(progress["adapter"])
        return self._track(self.adapter.iter_samples(context, state=state), progress)

    def state_dict(self) -> State:
        """The place of the calling worker. `StatefulDataLoader` gathers those of all."""
        place = self._bookmark.place
        return self._copy(place.state if place else self._start())

    def load_state_dict(self, state: State) -> None:
        """Make the next iteration go on from `state`, unless `set_epoch` names a later epoch."""
        self._check(state)
        epoch = _states.count(state, "epoch")
        self._bookmark.loaded = _Place(epoch, self._copy(state) | {"epoch": epoch})

    def _track(self, samples: Iterable[Sample], progress: State) -> Iterator[Sample]:
        _accelerate.refuse_second_sharding(self, self.world_size)
        for sample in samples:
            progress["adapter"] = state_after(sample, self.adapter)
            stripped = dict(sample)
            del stripped[STATE_KEY]
            yield stripped

    def _given_epoch(self) -> int | None:
        epoch = int(self._epoch)
        return None if epoch == _NO_EPOCH else epoch

    def _start(self) -> State:
        worker_id, num_workers = _worker_and_count()
        return {
            "version": 1,
            "rank": self.rank,
            "world_size": self.world_size,
            "worker_id": worker_id,
            "num_workers": max(1, num_workers),
            "seed": self.seed,
            "epoch": self.epoch,
            "adapter": self.adapter.initial_state(),
        }

    def _copy(self, state: State) -> State:
        return {**state, "adapter": self.adapter.clone_state(state["adapter"])}

    def _check(self, state: State) -> None:
        _states.check(
            self,
            state,
            self._start(),
            same=("rank", "world_size", "worker_id", "num_workers", "seed"),
            cure="Save one state for each rank, and resume with the same ranks, workers and seed.",
        )


def _worker_and_count() -> tuple[int, int]:
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 0)
