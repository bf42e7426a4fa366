"""Adapters made of other adapters."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping

from .. import _checks
from .._states import State
from ..order.mixture import Mixture
from .base import (
    STATE_KEY,
    BaseSourceAdapter,
    Sample,
    SourceContext,
    StateRules,
    check_adapter,
    check_context,
    state_after,
)

_DRAW_BLOCK = 1024


class SequentialSourceAdapter(BaseSourceAdapter):
    """Reads several adapters one after the other, and then ends.

    Args:
        adapters: By name, in the order in which they are read.

    Example:
        >>> web, code = JsonlSourceAdapter("web.jsonl"), JsonlSourceAdapter("code.jsonl")
        >>> both = SequentialSourceAdapter({"code": code, "web": web})
        >>> [sample["text"] for sample in both.iter_samples(context)]
        ['c0', 'w0', 'w1', 'w2']
    """

    _RULES = StateRules(
        settings=("names",),
        counts=("children_done",),
        cure="Give it the same adapters in the same order.",
    )

    def __init__(self, adapters: Mapping[str, BaseSourceAdapter]) -> None:
        self.adapters = _check_children(adapters)

    def initial_state(self) -> State:
        return {
            "version": 1,
            "names": list(self.adapters),
            "children_done": 0,
            "children": _initial_states(self.adapters),
        }

    def is_cycle_start_state(self, state: State | None) -> bool:
        state = self._RULES.checked(self, state)
        name, first = next(iter(self.adapters.items()))
        return not state["children_done"] and first.is_cycle_start_state(state["children"][name])

    def advance_cycle(self, state: State | None) -> State:
        state = self._RULES.checked(self, state)
        children = {
            name: child.advance_cycle(state["children"][name])
            for name, child in self.adapters.items()
        }
        return dict(state, children_done=0, children=children)

    def iter_samples(
        self, context: SourceContext, *, state: State | None = None
    ) -> Iterator[Sample]:
        return self._samples(check_context(context), self._RULES.checked(self, state))

    def _samples(self, context: SourceContext, state: State) -> Iterator[Sample]:
        children = state["children"]
        for done, (name, child) in enumerate(self.adapters.items()):
            if done < state["children_done"]:
                continue
            for sample in child.iter_samples(context, state=child.clone_state(children[name])):
                children = {**children, name: state_after(sample, child)}
                yield {**sample, STATE_KEY: dict(state, children_done=done, children=children)}


class WeightedSourceAdapter(BaseSourceAdapter):
    """An endless mix of adapters. One that runs out starts again.

    At every point of a worker's stream, each adapter is within 2 samples of its share. Each sample
    gains the key "source_name".

    Args:
        adapters: By name.
        weights: By the same names.

    Example:
        >>> web, code = JsonlSourceAdapter("web.jsonl"), JsonlSourceAdapter("code.jsonl")
        >>> mix = WeightedSourceAdapter({"web": web, "code": code}, {"web": 2, "code": 1})
        >>> samples = mix.iter_samples(context)
        >>> [next(samples)["text"] for _ in range(6)]
        ['w0', 'c0', 'w1', 'w2', 'c0', 'w0']
    """

    _RULES = StateRules(
        settings=("weights",), counts=("draws",), cure="Give it the same names and weights."
    )

    def __init__(
        self, adapters: Mapping[str, BaseSourceAdapter], weights: Mapping[str, float]
    ) -> None:
        self.adapters = _check_children(adapters)
        if not isinstance(weights, Mapping):
            raise TypeError(f"weights must be a dict of name: weight, not {weights!r}.")
        if weights.keys() != self.adapters.keys():
            hints = "".join(_checks.nearest(name, adapters) for name in weights.keys() - adapters)
            raise ValueError(
                f"weights must have the names of adapters, {list(adapters)}, "
                f"not {list(weights)}.{hints}"
            )
        self.weights = dict(weights)
        self._mixture = Mixture(self.weights)

    def initial_state(self) -> State:
        return {
            "version": 1,
            "weights": dict(self._mixture.weights),
            "draws": 0,
            "children": _initial_states(self.adapters),
            # The children that this worker reads whole, because its share of them is empty.
            "unshared": dict.fromkeys(self.adapters, False),
        }

    def is_cycle_start_state(self, state: State | None) -> bool:
        return not self._RULES.checked(self, state)["draws"]

    def iter_samples(
        self, context: SourceContext, *, state: State | None = None
    ) -> Iterator[Sample]:
        return self._samples(check_context(context), self._RULES.checked(self, state))

    def _samples(self, context: SourceContext, state: State) -> Iterator[Sample]:
        children, unshared, draws = state["children"], state["unshared"], state["draws"]
        streams = {
            name: _cycle(name, self.adapters[name], context, children[name], unshared[name])
            for name, weight in self.weights.items()
            if weight
        }
        if not draws:
            # Read one sample of each, so that an empty child fails now, not hours later.
            streams = {name: itertools.chain([next(s)], s) for name, s in streams.items()}
        names = list(self.weights)
        while True:
            for source in self._mixture.draws(draws, _DRAW_BLOCK)[0].tolist():
                name = names[source]
                sample, child_state, is_unshared = next(streams[name])
                draws += 1
                children = {**children, name: child_state}
                if is_unshared != unshared[name]:
                    unshared = {**unshared, name: is_unshared}
                after = dict(state, draws=draws, children=children, unshared=unshared)
                yield {**sample, "source_name": name, STATE_KEY: after}


def _cycle(
    name: str, child: BaseSourceAdapter, context: SourceContext, state: State, is_unshared: bool
) -> Iterator[tuple[Sample, State, bool]]:
    """Pass after pass of a child: each sample, its state, and whether the child is read whole."""
    alone = dataclasses.replace(context, rank=0, world_size=1, worker_id=0, num_workers=1)
    is_at_start = child.is_cycle_start_state(child.clone_state(state))
    while True:
        reader = alone if is_unshared else context
        for sample in child.iter_samples(reader, state=child.clone_state(state)):
            state, is_at_start = state_after(sample, child), False
            yield sample, state, is_unshared
        if not is_at_start:
            # The state of a child's last sample may already be the start of its next pass.
            if not child.is_cycle_start_state(child.clone_state(state)):
                state = child.advance_cycle(child.clone_state(state))
            is_at_start = True
        elif reader.global_worker_count > 1:
            is_unshared = True
        else:
            raise ValueError(f"The source {name!r} has no samples. Fill it, or give it weight 0.")


def _check_children(adapters: Mapping[str, BaseSourceAdapter]) -> dict[str, BaseSourceAdapter]:
    if not isinstance(adapters, Mapping) or not all(isinstance(name, str) for name in adapters):
        raise TypeError(f"adapters must be a dict of name: adapter, not {adapters!r}.")
    if not adapters:
        raise ValueError("adapters must have at least one adapter, but is empty.")
    return {name: check_adapter(f"adapters[{name!r}]", child) for name, child in adapters.items()}


def _initial_states(adapters: Mapping[str, BaseSourceAdapter]) -> dict[str, State]:
    return {name: child.normalize_state(None) for name, child in adapters.items()}
