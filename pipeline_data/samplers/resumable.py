"""A distributed sampler that starts at any sample of any epoch."""

from collections.abc import Sized

import torch

from .. import _checks
from ..order.permutation import Permutation
from .seekable import EpochOrder, SeekableSampler, size_of


class StatelessResumableDistributedSampler(SeekableSampler):
    """Every `num_replicas`th of the first `total_size` entries of each epoch's permutation.

    In spite of its name, `start_global_offset_samples` counts this rank's samples, over all
    epochs. The sampler yields `num_samples` from there, or with `None` the rest of that epoch.
    `permutation="keyed"` is another order, which starts at once and takes no memory per item.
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
        super().__init__(
            self.per_rank_len_per_epoch,
            {name: getattr(self, name) for name in settings},
            first_epoch=self.start_global_offset_samples // self.per_rank_len_per_epoch,
        )

    def set_epoch(self, epoch: int) -> None:
        """Move the start to that epoch's, but never before the offset, nor with `num_samples`."""
        epoch = max(_checks.integer("epoch", epoch), self._first_epoch)
        super().set_epoch(epoch if self.num_samples is None else self._first_epoch)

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
