"""Random corpora, recipes and layouts. A new feature gets a line here, and one in rows.py."""

import itertools
import math
import struct
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline_data import Exclude, FillInTheMiddle, MaskRepeats, Phase, Recipe, Source

from .mixtures import GROUP, planned

FIELDS = ("input_ids", "targets", "segment_ids", "position_ids")
ROWS = 24  # every batch size is a multiple, so that every layout divides it

Delimiters = tuple[int | None, int | None]  # eot_token_id and bos_token_id

_DELIMITERS: list[Delimiters] = [(0, None), (0, None), (None, 0), (0, 1), (0, 0), (None, None)]
_MOST_RANKS = 4
_SEQ_LENS = (24, 48, 72, 96)  # every CP size cuts these
_MAX_SEQ_LEN = 288  # a multiple of all of them


class File(NamedTuple):
    """What was written, kept in memory for the reference."""

    tokens: NDArray[np.int64]
    ends: list[int]  # of its documents
    mask: NDArray[np.bool_] | None  # true where a token is a target


@dataclass(frozen=True)
class Scenario:
    recipe: Recipe
    files: dict[str, dict[str, list[File]]]  # by split and source
    folder: Path
    is_remote: bool  # the folder is read as a bucket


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
    shares_stream: bool


def random_scenario(random: Random, folder: Path, *, is_remote: bool) -> Scenario:
    settings = _random_settings(random)
    delimiters = settings["eot_token_id"], settings["bos_token_id"]
    has_delimiter = delimiters != (None, None)
    names = random.sample(["web", "code", "math", "книги"], random.randint(1, 3))
    if is_planned := random.random() < 0.2 and "batch_size_ramp" not in settings:
        names = ["code", f"{GROUP}/web", f"{GROUP}/книги"]
    has_weights = random.random() < 0.7
    root = f"s3://{folder.name}" if is_remote else str(folder)
    sources, files = [], dict[str, dict[str, list[File]]](train={}, validation={})
    for name in names:
        own = name.rpartition("/")[2]  # its folder
        kind, is_masked = random.choice(["npy", "raw", "megatron"]), random.random() < 0.3
        options = _random_rows(random) if has_delimiter or kind == "megatron" else {}
        if (has_delimiter or kind == "megatron") and random.random() < 0.3:
            options["shuffle"] = "documents"
        options["dtype"] = random.choice(["uint16", "uint32"])
        options["weight"] = random.choice([1, 2, 7, 0.3]) if has_weights else None
        for split, key, count in [
            ("train", "", random.randint(1, 3)),
            ("validation", "validation_", 1),
        ]:
            files[split][name] = [
                _random_file(
                    random, split == "train" and "shuffle" not in options, delimiters, is_masked
                )
                for _ in range(count)
            ]
            for number, file in enumerate(files[split][name]):
                _write(folder / split / own / str(number), file, kind, options["dtype"])
                _write_mask(folder / f"{split}-masks" / own / f"{number}.npy", file)
            options[f"{key}paths"] = f"{root}/{split}/{own}/"
            if is_masked:
                masks = [f"{root}/{split}-masks/{own}/{number}.npy" for number in range(count)]
                options[f"{key}loss_mask_paths"] = masks
        if "shuffle" in options and random.random() < 0.5:
            count = sum(len(file.ends) for file in files["train"][name])
            options["select"] = [0, *random.sample(range(count), count - count // 4)]
        if "packing" in options or "shuffle" in options:
            count = sum(len(file.ends) for file in files["train"][name])
            options["transforms"] = _random_transforms(random, count, is_masked)
        elif random.random() < 0.3:
            options["transforms"] = [drop_targets]
        options["fraction"] = random.choice([1, 1, 1, 0.6]) if "select" not in options else 1
        sources.append(Source(name, **options))
    if is_planned:
        return Scenario(planned(random, sources, settings), files, folder, is_remote)
    first_start = 50 if "batch_size_ramp" in settings else 1  # a ramp must be over by then
    starts = sorted(random.sample(range(first_start, 100), random.randint(0, 5)))
    phases = [_random_phase(random, start, names) for start in starts]
    return Scenario(Recipe(sources, phases=phases, **settings), files, folder, is_remote)


def random_layout(random: Random) -> Layout:
    layouts = map(Layout._make, itertools.product([1, 2, 3, 4], [1, 2, 3, 4], [1, 2], [1, 2]))
    possible = [layout for layout in layouts if layout.size <= _MOST_RANKS]
    # Most that can go wrong lies between the stages of a pipeline.
    weights = [(3 if layout.pp > 1 else 1) / layout.size for layout in possible]
    return random.choices(possible, weights)[0]


def random_setups(random: Random, recipe: Recipe, layout: Layout, timeout: float) -> list[Setup]:
    """One for each rank. PP is the outermost dimension."""
    sizes = [size for size in (1, 2, 3, 4, 6) if ROWS % (size * layout.dp) == 0]
    shared: dict[str, Any] = {
        "micro_batch_size": random.choice(sizes),
        "ownership": random.choice(["full", "full", "min", "replicated"]),
        "context_layout": random.choice(["zigzag", "contiguous", "whole"]),
        "max_segments": random.choice([None, None, 700]),
        "balance": random.random() < 0.3 and recipe.delimiter is not None,
        "timeout": timeout,
    }
    way = random.choice(["steps", "micro_batches"])
    may_serve = way == "micro_batches" and random.random() < 0.5
    prefetches = random.choice([[0, 1, 2, 4], [2, 4]])  # below 2, no round has several steps
    shares_stream, setups = random.random() < 0.3, []
    for rank in range(layout.size):
        own = {
            "prefetch": random.choice(prefetches),
            "read_threads": random.choice([1, 4]),
            "fields": random.choice([FIELDS, FIELDS, random.sample(FIELDS, 2)]),
        }
        serves = may_serve and rank * layout.pp // layout.size == 1
        setups.append(Setup(shared | own, "serve" if serves else way, shares_stream))
    return setups


def _random_settings(random: Random) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "seq_len": random.choice(_SEQ_LENS),
        "max_seq_len": random.choice([None, None, _MAX_SEQ_LEN]),
        "global_batch_size": ROWS,
        "seed": random.getrandbits(32),
        "allow": ["touched_files", "cut_chats"],  # by chance a random mask may look like a chat
    }
    settings["eot_token_id"], settings["bos_token_id"] = delimiters = random.choice(_DELIMITERS)
    if delimiters != (None, None):
        settings["ignore_boundary_targets"] = random.random() < 0.5
    if random.random() < 0.2:
        ramp = {"start": ROWS, "increment": ROWS, "samples": random.randint(100, 1000)}
        settings |= {"global_batch_size": 2 * ROWS, "batch_size_ramp": ramp}
    return settings


def _random_rows(random: Random) -> dict[str, Any]:
    """How a source whose documents can be found is cut into rows."""
    whole = {
        "packing": "whole",
        "overlong": random.choice(["split", "truncate", "drop"]),
        "pad_to_multiple": random.choice([1, 1, 4]),
    }
    kinds: list[dict[str, Any]] = [{}, {}, {"boundaries": "index"}, {"packing": "best_fit"}, whole]
    return random.choice(kinds)


def drop_targets(row: Any) -> None:
    row.is_target &= row.tokens[1:] % 7 != row.step % 7


def _random_transforms(random: Random, num_documents: int, is_masked: bool) -> list[Any]:
    """For a source whose segments are documents. The reference moves no mask."""
    listed = random.sample(range(num_documents), num_documents // 5)
    transforms: list[Any] = [Exclude(listed, start_step=random.randrange(50))]
    if not is_masked:
        transforms.append(FillInTheMiddle(50_001, 50_002, 50_003, start_step=random.randrange(50)))
    transforms += [MaskRepeats(min_count=2, max_period=40), drop_targets]
    return [transform for transform in transforms if random.random() < 0.3]


def _random_phase(random: Random, start_step: int, names: list[str]) -> Phase:
    drawn = random.sample(names, random.randint(1, len(names)))
    changes: list[tuple[str, Any]] = [
        ("weights", {name: random.randint(1, 9) for name in drawn}),
        ("global_batch_size", ROWS * random.randint(1, 2)),
        ("seq_len", random.choice(_SEQ_LENS)),
        ("skip_steps", random.randint(1, 5)),
    ]
    chosen = dict(random.sample(changes, random.randint(1, len(changes))))
    if "weights" in chosen:
        chosen["transition_steps"] = random.choice([0, 0, 3, 25])
    return Phase(start_step, **chosen)


def _random_file(
    random: Random, may_be_large: bool, delimiters: Delimiters, is_masked: bool
) -> File:
    generator = np.random.default_rng(random.getrandbits(32))
    # Small files are read many times over, and large ones have several groups to pack.
    sizes = [(1000, 4), (1000, 30), (4000, 10), (4000, 150), (20_000, 30), (60_000, 150)]
    size, mean_length = random.choice(sizes if may_be_large else sizes[:2])
    ends = np.cumsum([5, *2 + generator.geometric(1 / mean_length, size // mean_length)])
    tokens, starts = generator.integers(2, 50_000, ends[-1]), np.array([0, *ends[:-1]])
    for places, token in zip((ends - 1, starts), delimiters, strict=True):
        if token is not None:
            tokens[places] = token
    if delimiters == (0, 1):  # either alone ends no document
        tokens[starts + 1] = generator.integers(0, 3, len(starts))
    return File(tokens, ends.tolist(), generator.random(len(tokens)) < 0.7 if is_masked else None)


def _write_mask(path: Path, file: File) -> None:
    if file.mask is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, file.mask)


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
