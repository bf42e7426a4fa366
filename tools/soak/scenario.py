"""Random corpora, recipes and layouts. A new feature gets a line here, and one in reference.py."""

import itertools
import math
import struct
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline_data import Phase, Recipe, Source

DELIMITER = 0
FIELDS = ("input_ids", "targets", "segment_ids", "position_ids")
ROWS = 24  # every batch size is a multiple, so that every layout divides it

_MOST_RANKS = 4


class File(NamedTuple):
    """What was written, kept in memory for the reference."""

    tokens: NDArray[np.int64]
    ends: list[int]  # of its documents


@dataclass(frozen=True)
class Scenario:
    recipe: Recipe
    files: dict[str, dict[str, list[File]]]  # by split and source


class Layout(NamedTuple):
    pp: int
    dp: int
    cp: int
    tp: int

    @property
    def size(self) -> int:
        return math.prod(self)


class Setup(NamedTuple):
    """How one rank makes and uses its loader."""

    options: dict[str, Any]  # of `PipelineLoader`
    way: str  # "steps", "micro_batches" or "serve"


def random_scenario(random: Random, folder: Path) -> Scenario:
    seq_len = random.choice([24, 48, 96])  # every CP size cuts these
    opens = random.random() < 0.25  # the delimiter opens documents
    names = random.sample(["web", "code", "math", "книги"], random.randint(1, 3))
    has_weights = random.random() < 0.7
    sources, files = [], dict[str, dict[str, list[File]]](train={}, validation={})
    for name in names:
        options: dict[str, Any] = {"dtype": random.choice(["uint16", "uint32"])}
        kind = random.choice(["npy", "raw", "megatron"])
        for split, count in {"train": random.randint(1, 4), "validation": 1}.items():
            files[split][name] = [_random_file(random, seq_len, opens) for _ in range(count)]
            for number, file in enumerate(files[split][name]):
                _write(folder / split / name / str(number), file, kind, options["dtype"])
        options["weight"] = random.choice([1, 2, 7, 0.3]) if has_weights else None
        options["validation_paths"] = folder / "validation" / name
        sources.append(Source(name, folder / "train" / name, **options))
    settings: dict[str, Any] = {"global_batch_size": ROWS * random.randint(1, 2)}
    if random.random() < 0.8:
        settings["bos_token_id" if opens else "eot_token_id"] = DELIMITER
        settings["ignore_boundary_targets"] = random.random() < 0.5
    if has_ramp := random.random() < 0.25:
        ramp = {"start": ROWS, "increment": ROWS, "samples": random.randint(100, 2000)}
        settings |= {"global_batch_size": 3 * ROWS, "batch_size_ramp": ramp}
    starts = sorted(random.sample(range(100 if has_ramp else 1, 200), random.randint(0, 4)))
    phases = [_random_phase(random, start, names) for start in starts]
    recipe = Recipe(
        sources, seq_len=seq_len, seed=random.getrandbits(32), phases=phases, **settings
    )
    return Scenario(recipe, files)


def random_layout(random: Random) -> Layout:
    layouts = map(Layout._make, itertools.product([1, 2, 3, 4], [1, 2, 3, 4], [1, 2], [1, 2]))
    possible = [layout for layout in layouts if layout.size <= _MOST_RANKS]
    # Most that can go wrong lies between the stages of a pipeline.
    weights = [(3 if layout.pp > 1 else 1) / layout.size for layout in possible]
    return random.choices(possible, weights)[0]


def random_setups(random: Random, layout: Layout, timeout: float) -> list[Setup]:
    """One for each rank. PP is the outermost dimension."""
    sizes = [size for size in (1, 2, 3, 4, 6) if ROWS % (size * layout.dp) == 0]
    shared: dict[str, Any] = {
        "micro_batch_size": random.choice(sizes),
        "ownership": random.choice(["full", "full", "min", "replicated"]),
        "context_layout": random.choice(["zigzag", "contiguous", "whole"]),
        "max_segments": random.choice([None, None, 700]),
        "timeout": timeout,
    }
    way = random.choice(["steps", "micro_batches"])
    may_serve = way == "micro_batches" and random.random() < 0.5
    setups = []
    for rank in range(layout.size):
        own = {
            "prefetch": random.choice([0, 1, 2, 2, 4]),
            "read_threads": random.choice([1, 4]),
            "fields": random.choice([FIELDS, FIELDS, random.sample(FIELDS, 2)]),
        }
        serves = may_serve and rank * layout.pp // layout.size == 1
        setups.append(Setup(shared | own, "serve" if serves else way))
    return setups


def _random_phase(random: Random, start_step: int, names: list[str]) -> Phase:
    drawn = random.sample(names, random.randint(1, len(names)))
    changes: list[tuple[str, Any]] = [
        ("weights", {name: random.randint(1, 9) for name in drawn}),
        ("global_batch_size", ROWS * random.randint(1, 3)),
        ("skip_steps", random.randint(1, 5)),
    ]
    return Phase(start_step, **dict(random.sample(changes, random.randint(1, len(changes)))))


def _random_file(random: Random, seq_len: int, opens: bool) -> File:
    generator = np.random.default_rng(random.getrandbits(32))
    mean_length, size = random.choice([4, 30, 150]), seq_len * random.choice([10, 40, 600])
    ends = np.cumsum(1 + generator.geometric(1 / mean_length, size // mean_length + 5))
    tokens = generator.integers(1, 50_000, ends[-1])
    tokens[[0, *ends[:-1]] if opens else ends - 1] = DELIMITER
    return File(tokens, ends.tolist())


def _write(prefix: Path, file: File, kind: str, dtype: str) -> None:
    prefix.parent.mkdir(parents=True, exist_ok=True)
    tokens = file.tokens.astype(dtype)
    if kind == "npy":
        np.save(prefix.with_suffix(".npy"), tokens)
        return
    tokens.tofile(prefix.with_suffix(".bin"))
    if kind == "megatron":
        starts, count = np.array([0, *file.ends], "<i8"), len(file.ends)
        code = {"uint16": 8, "uint32": 9}[dtype]
        tables = np.diff(starts).astype("<i4"), starts[:-1] * tokens.itemsize, np.arange(count + 1)
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, count + 1)
        prefix.with_suffix(".idx").write_bytes(header + b"".join(t.tobytes() for t in tables))
