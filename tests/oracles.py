"""What the kernels compute, said plainly. Nothing here imports the package."""

import functools
import hashlib
import math
from collections import namedtuple
from fractions import Fraction

import numpy as np

WORD = 2**64
GAMMA = 0x9E3779B97F4A7C15
ROUNDS = 12


def mix(x):
    x %= WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % WORD
    return x ^ x >> 31


def key_of(key):
    """The 64 bits that stand for an int, or for a tuple of ints and strings."""
    hashed = 0
    for part in key if isinstance(key, tuple) else (key,):
        if not isinstance(part, str) and 0 <= int(part) < WORD:
            word = int(part)
        else:
            text = ("s" if isinstance(part, str) else "i") + str(part)
            digest = hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()
            word = int.from_bytes(digest[:8], "little")
        hashed = mix(mix(hashed + GAMMA) ^ word)
    return hashed


def permuted(n, key, index):
    """Entry `index` of the permutation of `n` items."""
    n, index = int(n), int(index)
    assert 0 <= index < n
    bits = max(8, (n - 1).bit_length())
    lows, highs = 2 ** (bits // 2), 2 ** (bits - bits // 2)
    hashed = key_of(key)
    round_keys = [mix(hashed + (r + 1) * GAMMA) for r in range(ROUNDS)]
    while True:
        high, low = divmod(index, lows)
        for r in range(0, ROUNDS, 2):
            high = (high + mix(round_keys[r] ^ low)) % highs
            low = (low + mix(round_keys[r + 1] ^ high)) % lows
        index = high * lows + low
        if index < n:
            return index


# `name` is the least name under the node. A leaf has no children.
Node = namedtuple("Node", "weight name left right")


@functools.lru_cache(maxsize=256)
def _tree(named_weights):
    exact = {name: Fraction(np.array(w).item()) for name, w in named_weights if w}
    total = sum(exact.values())
    are_whole = all(w.denominator == 1 for w in exact.values())
    if not are_whole or total / math.gcd(*map(int, exact.values())) >= 2**63:
        exact = {name: max(1, math.floor(w / total * 2**62)) for name, w in exact.items()}
    nodes = [Node(int(w), name, None, None) for name, w in exact.items()]
    while len(nodes) > 1:
        left, right, *nodes = sorted(nodes)
        nodes.append(Node(left.weight + right.weight, min(left.name, right.name), left, right))
    return nodes[0]


def _left_count(node, k):
    return (k * node.left.weight + node.weight // 2) // node.weight


def mixture_draw(weights, sample):
    """The name of the source that `sample` draws, and how many earlier samples drew it."""
    node, k = _tree(tuple(weights.items())), int(sample)
    while node.left:
        left = _left_count(node, k)
        node, k = (node.left, left) if _left_count(node, k + 1) > left else (node.right, k - left)
    return node.name, k


def mixture_counts(weights, num_samples):
    """How many of the first `num_samples` samples draw each source."""
    counts = dict.fromkeys(weights, 0)
    reached = [(_tree(tuple(weights.items())), int(num_samples))]
    while reached:
        node, k = reached.pop()
        if node.left:
            left = _left_count(node, k)
            reached += [(node.left, left), (node.right, k - left)]
        else:
            counts[node.name] = k
    return counts


def fields(windows, *, eot=None, bos=None, ignore_boundary_targets=False):
    """The four fields of windows `[rows, seq_len + 1]`."""
    assert eot is None or bos is None
    windows = np.asarray(windows).astype(np.int64)
    ends = np.zeros(windows[:, 1:].shape, bool)  # the next token belongs to another document
    if eot is not None:
        ends = windows[:, :-1] == eot
    if bos is not None:
        ends = windows[:, 1:] == bos
    return marked_fields(windows, ends, ends & ignore_boundary_targets)


def marked_fields(tokens, ends, no_target):
    """The four fields, given the positions that end a segment and those without a target."""
    tokens = np.asarray(tokens).astype(np.int64)
    opens = np.zeros(ends.shape, bool)
    opens[:, 1:] = ends[:, :-1]
    columns = np.arange(ends.shape[1], dtype=np.int64)
    return {
        "input_ids": tokens[:, :-1].copy(),
        "targets": np.where(no_target, -100, tokens[:, 1:]),
        "segment_ids": opens.cumsum(axis=1, dtype=np.int32),
        "position_ids": columns - np.maximum.accumulate(opens * columns, axis=1),
    }
