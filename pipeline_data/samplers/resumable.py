"""A distributed sampler that starts at any sample of any epoch."""

from collections.abc import Iterator, Sized

import torch

from .. import _checks
from .._states import State
from ..errors import StateError
from ..order.permutation import Permutation
from .seekable import EpochOrder, IndexStream, SeekableSampler, size_of


class StatelessResumableDistributedSampler(SeekableSampler):
    """A distributed sampler that can start at any sample of any epoch, from a count alone.

    An epoch is the first `total_size` entries of a permutation of the dataset, and a rank takes
    every `num_replicas`th of them. `set_epoch` moves the start to that epoch's, but never before
    the offset.

    Args:
        dataset: Only its length is used.
        num_replicas, rank: The DP size and rank.
        total_size: The samples of an epoch over all ranks: a multiple of `num_replicas`.
        seed: With the epoch, it decides the permutation.
        start_global_offset_samples: Where to start. In spite of its name, it counts this rank's
            samples, over all epochs.
        num_samples: How many to yield, across epochs; then `set_epoch` has no effect. By default,
            the rest of the epoch.
        permutation: "torch" is `torch.randperm`. "keyed" is another order, which starts at once
            and takes no memory per item.

    Example:
        >>> sampler = StatelessResumableDistributedSampler(range(100), 4, 0, total_size=100)
        >>> resumed = StatelessResumableDistributedSampler(range(100), 4, 0, 100, 42, 10)
        >>> list(resumed) == list(sampler)[10:]
        True
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int,
        rank: int,
        total_size: int,
        seed: int = 42,
        start_global_offset_samples: int = 0,
        num_samples: int | None = None,
        *,
        permutation: str = "torch",
    ) -> None:
        self.dataset = dataset
        self.dataset_size = size_of("dataset", dataset)
        self.num_replicas = _checks.integer("num_replicas", num_replicas, 1)
        self.rank = _checks.index("rank", rank, self.num_replicas)
        self.total_size = _checks.integer("total_size", total_size, 1)
        if self.total_size > self.dataset_size or self.total_size % self.num_replicas:
            raise ValueError(
                f"total_size must be a multiple of num_replicas, {self.num_replicas}, and at most "
                f"len(dataset), {self.dataset_size}, not {self.total_size}."
            )
        self.seed = _checks.integer("seed", seed, None)
        self.start_global_offset_samples = _checks.integer(
            "start_global_offset_samples", start_global_offset_samples
        )
        if num_samples is not None:
            num_samples = _checks.integer("num_samples", num_samples, 0, _checks.INT64_MAX)
        self.num_samples = num_samples
        self.permutation = _checks.one_of("permutation", permutation, ("torch", "keyed"))
        self.per_rank_len_per_epoch = self.total_size // self.num_replicas
        settings = ("dataset_size", "num_replicas", "total_size", "seed", "permutation")
        stream = IndexStream(
            self.per_rank_len_per_epoch,
            self._order,
            self._positions,
            first_epoch=self.start_global_offset_samples // self.per_rank_len_per_epoch,
            has_epochs=num_samples is None,
        )
        super().__init__(stream, {name: getattr(self, name) for name in settings})
        self._has_given_tail = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next iteration yields."""
        super().set_epoch(epoch)
        self._has_given_tail = False

    def load_state_dict(self, state: State) -> None:
        """Make the next iteration go on from `state`, unless `set_epoch` names a later epoch."""
        super().load_state_dict(state)
        self._has_given_tail = False

    def __iter__(self) -> Iterator[int]:
        indices = super().__iter__()
        is_tail = self.num_samples is None and len(self) < self.per_rank_len_per_epoch
        return self._tail(indices) if is_tail else indices

    def _tail(self, indices: Iterator[int]) -> Iterator[int]:
        """The rest of the epoch in which the offset lies."""
        if self._has_given_tail:
            raise StateError(
                f"This sampler is looped over again without set_epoch, so it would repeat only the "
                f"last {len(self):,} of its epoch's {self.per_rank_len_per_epoch:,} samples, those "
                f"from start_global_offset_samples on. Call set_epoch({self.epoch + 1}) before "
                "this loop, or pass num_samples to run across epochs."
            )
        # A loop that counts its steps never asks beyond the last index, so note it at that one.
        left = self._positions(self.epoch).stop - self.state_dict()["position"]
        for index in indices:
            left -= 1
            self._has_given_tail = left == 0
            yield index

    def _positions(self, epoch: int) -> range:
        offset, length = self.start_global_offset_samples, self.per_rank_len_per_epoch
        if self.num_samples is not None:
            return range(offset, offset + self.num_samples)
        start = max(offset, epoch * length)
        return range(start, (start // length + 1) * length)

    def _order(self, epoch: int) -> EpochOrder:
        rank, stride = self.rank, self.num_replicas
        if self.permutation == "keyed":
            keyed = Permutation(self.dataset_size, (self.seed, epoch))
            return lambda start, stop: keyed[start * stride + rank : stop * stride : stride]
        generator = torch.Generator().manual_seed((self.seed + epoch) % 2**64)
        # The order is the same in either dtype.
        dtype = torch.int32 if self.dataset_size < 2**31 else torch.int64
        table = torch.randperm(self.dataset_size, generator=generator, dtype=dtype, device="cpu")
        share = table[rank : self.total_size : stride].contiguous().numpy()
        return lambda start, stop: share[start:stop]
