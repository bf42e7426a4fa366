"""What each rank must get. It runs none of the package's code, and reads no file of tokens.

The order comes from the program in docs/order.md, and the tokens from the scenario's memory.
"""

import functools
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline_data import Phase, StepBatch, Topology

from .scenario import Scenario

_NO_TARGET = -100


class WrongBatch(Exception):
    pass


class Row(NamedTuple):
    source: int
    input_ids: NDArray[np.int64]
    targets: NDArray[np.int64]
    opens: NDArray[np.bool_]  # a segment starts at this position


@functools.cache
def specification() -> SimpleNamespace:
    """The functions that docs/order.md defines."""
    page = (Path(__file__).parents[2] / "docs" / "order.md").read_text()
    names: dict[str, Any] = {}
    for block in re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        if "pipeline_data" not in block:
            exec(block, names)
    names["hashed"] = functools.lru_cache(names["hashed"])
    return SimpleNamespace(**names)


class Reference:
    def __init__(self, scenario: Scenario, split: str) -> None:
        self._recipe = recipe = scenario.recipe
        self._windows = {
            name: [
                file.tokens[start : start + recipe.seq_len + 1]
                for file in files
                for start in range(0, len(file.tokens) - recipe.seq_len, recipe.seq_len)
            ]
            for name, files in scenario.files[split].items()
        }
        self._counts = {name: len(windows) for name, windows in self._windows.items()}
        self._order = SimpleNamespace(**vars(recipe))  # the recipe, as the specification takes it
        self.num_steps: int | None = None
        self._is_validation = split == "validation"
        if self._is_validation:
            last, rest = divmod(sum(self._counts.values()) - 1, recipe.global_batch_size)
            self._order.sources = [SimpleNamespace(name=name, weight=None) for name in self._counts]
            self._order.phases = [_resize(last, rest + 1)]
            self.num_steps = last + 1
        elif recipe.batch_size_ramp:
            self._order.global_batch_size = recipe.batch_size_ramp["start"]
            self._order.phases = [*self._ramp(**recipe.batch_size_ramp), *recipe.phases]

    def batch_size(self, step: int) -> int:
        return self._recipe.global_batch_size if self._is_validation else self._num_samples(step)

    def check(
        self,
        batch: StepBatch,
        step: int,
        micros: range,
        topology: Topology,
        options: dict[str, Any],
    ) -> None:
        """`batch` must be these micro-batches of the step, for a loader with these `options`."""
        size = options["micro_batch_size"]
        firsts = [(m * topology.dp_size + topology.dp_rank) * size for m in micros]
        rows = [self._row(step, first + i) for first in firsts for i in range(size)]
        sources, input_ids, targets, opens = map(np.array, zip(*rows, strict=True))
        positions = np.arange(seq_len := opens.shape[1])
        fields = {
            "input_ids": input_ids,
            "targets": targets,
            "segment_ids": opens.cumsum(axis=1) - 1,
            "position_ids": positions - np.maximum.accumulate(opens * positions, axis=1),
        }
        kept = _columns(positions, options["context_layout"], topology)
        bounds = [[*np.flatnonzero(m), size * seq_len] for m in opens.reshape(len(micros), -1)]
        width = options["max_segments"] + 1 if options["max_segments"] else max(map(len, bounds))
        expected = {
            "step": step,
            **{
                name: a[:, kept] if name in options["fields"] else None
                for name, a in fields.items()
            },
            "source_ids": sources,
            "num_targets": np.sum(targets[:, kept] != _NO_TARGET),
            "max_seqlen": seq_len if options["max_segments"] else fields["position_ids"].max() + 1,
            "cu_seqlens": [row + row[-1:] * (width - len(row)) for row in bounds],
        }
        for name, value in expected.items():
            found = getattr(batch, name)
            if not np.array_equal(np.atleast_2d(found), np.atleast_2d(value)):
                raise WrongBatch(f"{name} of step {step}, {micros}, is\n{found}\nand not\n{value}")

    def _row(self, step: int, row: int) -> Row:
        recipe = self._recipe
        opens = np.arange(recipe.seq_len) == 0
        if row >= self._num_samples(step):
            padding = np.zeros(recipe.seq_len, np.int64)
            return Row(-1, padding, padding + _NO_TARGET, opens)
        name, number = specification().place(self._order, self._counts, step, row)
        inputs, targets = self._windows[name][number][:-1], self._windows[name][number][1:]
        ends = (inputs == recipe.eot_token_id) | (targets == recipe.bos_token_id)
        opens[1:] = ends[:-1]
        targets = np.where(ends & recipe.ignore_boundary_targets, _NO_TARGET, targets)
        return Row([source.name for source in recipe.sources].index(name), inputs, targets, opens)

    def _num_samples(self, step: int) -> int:
        sizes = [p.global_batch_size for p in self._order.phases if p.start_step <= step]
        return int([self._order.global_batch_size, *filter(None, sizes)][-1])

    def _ramp(self, start: int, increment: int, samples: int) -> list[Any]:
        """Megatron's rule, step by step."""
        final = self._recipe.global_batch_size
        phases, step, trained, size = [], 0, 0, start
        while size < final:
            step, trained = step + 1, trained + size
            done = int(trained / (samples / ((final - start) // increment)))
            if (grown := min(final, start + done * increment)) != size:
                phases.append(_resize(step, size := grown))
        return phases


def _resize(step: int, size: int) -> SimpleNamespace:
    return SimpleNamespace(**vars(Phase(1, global_batch_size=size)) | {"start_step": step})


def _columns(positions: NDArray[Any], layout: str, topology: Topology) -> NDArray[Any]:
    if layout == "whole":
        return positions
    if layout == "contiguous":
        return np.split(positions, topology.cp_size)[topology.cp_rank]
    chunks = np.split(positions, 2 * topology.cp_size)
    return np.concatenate([chunks[topology.cp_rank], chunks[-1 - topology.cp_rank]])
