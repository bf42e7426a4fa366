"""Which source each sample draws, so that every prefix is within 2 samples of each weight.

The sources are the leaves of a Huffman tree, whose nodes split their samples in proportion to the
weights below them. Why the error is small: each node rounds by at most 1/2 a sample, and a source
inherits that error times its share of the branch. On the way from a leaf to the root, weights grow
at least as 1, 1, 2, 3, 5, so the inherited errors add up to less than 1.68.
"""

import heapq
import math
from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .. import _checks
from .._native import kernels

_SCALE = 2**62


class Mixture:
    """An exact, endless interleaving of named sources, which are numbered as `weights` lists them.

    Weights 2 for "a" and 1 for "b" give a b a, a b a, and so on. The order of listing changes
    only the numbers.
    """

    def __init__(self, weights: Mapping[str, float]) -> None:
        self.weights = _whole_weights(weights)
        self.tree = _huffman_tree(self.weights)

    def draws(self, first_sample: int, count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each of `count` samples: its source, and how many earlier samples drew that."""
        count = _checks.integer("count", count)
        first_sample = _checks.integer("first_sample", first_sample, 0, _checks.INT64_MAX - count)
        sources, earlier = np.empty((2, count), np.int64)
        kernels.mixture_draws(self.tree, first_sample, len(self.weights), sources, earlier)
        return sources, earlier

    def counts(self, num_samples: int) -> NDArray[np.int64]:
        """How many of the first `num_samples` samples draw each source."""
        num_samples = _checks.integer("num_samples", num_samples, 0, _checks.INT64_MAX)
        counts = np.empty(len(self.weights), np.int64)
        kernels.mixture_counts(self.tree, num_samples, counts, np.empty(len(self.tree), np.int64))
        return counts

    def sample_of(self, source: int, earlier: int) -> int:
        """The sample that draws `source` for the `earlier + 1`th time: the reverse of `draws`."""
        count, child = earlier + 1, ~source  # the samples that must have reached the child
        while child in self._parents:
            child, is_left, left_weight, weight = self._parents[child]
            if is_left:
                count = -((weight // 2 - count * weight) // left_weight)
            else:
                count = ((count - 1) * weight + weight // 2) // (weight - left_weight) + 1
        return count - 1

    def count_of(self, source: int, num_samples: int) -> int:
        """`counts(num_samples)[source]`, at a cost that does not grow with the other sources."""
        path, child = [], ~source
        while child in self._parents:
            path.append(self._parents[child])
            child = path[-1][0]
        for _, is_left, left_weight, weight in reversed(path):
            to_left = (num_samples * left_weight + weight // 2) // weight
            num_samples = to_left if is_left else num_samples - to_left
        return num_samples

    @cached_property
    def _parents(self) -> dict[int, tuple[int, bool, int, int]]:
        return {
            child: (node, child == left, left_weight, weight)
            for node, (left, right, left_weight, weight) in enumerate(self.tree.tolist())
            for child in (left, right)
        }


def _whole_weights(weights: Mapping[str, float]) -> dict[str, int]:
    """Whole numbers in lowest terms. A common factor has no effect on the order."""
    checked = [_checks.amount(f"the weight of {name!r}", w) for name, w in weights.items()]
    if not any(checked):
        raise ValueError("At least one weight must be above 0.")
    whole = [int(weight) for weight in checked]
    if whole != checked or sum(whole) // math.gcd(*whole) > _checks.INT64_MAX:
        exact = [Fraction(weight) for weight in checked]
        total = sum(exact)
        whole = [max(1, weight * _SCALE // total) if weight else 0 for weight in exact]
    divisor = math.gcd(*whole)
    return {name: weight // divisor for name, weight in zip(weights, whole, strict=True)}


def _huffman_tree(weights: dict[str, int]) -> NDArray[np.int64]:
    """Rows of (left, right, left weight, weight), the root last; source `s` is the child `~s`."""
    heap = [
        (weight, name, ~source) for source, (name, weight) in enumerate(weights.items()) if weight
    ]
    if len(heap) == 1:
        weight, _, leaf = heap[0]
        return np.array([(leaf, leaf, weight, weight)], np.int64)
    heapq.heapify(heap)
    nodes: list[tuple[int, int, int, int]] = []
    while len(heap) > 1:
        left_weight, left_name, left = heapq.heappop(heap)
        right_weight, right_name, right = heapq.heappop(heap)
        weight = left_weight + right_weight
        heapq.heappush(heap, (weight, min(left_name, right_name), len(nodes)))
        nodes.append((left, right, left_weight, weight))
    return np.array(nodes, np.int64)
