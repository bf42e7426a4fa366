"""A recipe under Megatron's `pretrain`, or its schedules alone. See docs/reference/trainers.md."""

from .flags import recipe_from_args
from .iterators import DataIterators, packed_seq_params, topology
from .pretrain import provider

__all__ = ["DataIterators", "packed_seq_params", "provider", "recipe_from_args", "topology"]
