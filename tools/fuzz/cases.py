"""One case of each kind. It returns if the outcome is right, and raises if it is not."""

import gzip
import json
import struct
import warnings
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from pipeline_data import PipelineDataError, Recipe, Source, TokenFile, TokenStream

from . import damage

LENGTHS = [3 + n * 7 % 23 for n in range(40)]
ENDS = np.cumsum(LENGTHS)
TOKENS = (np.arange(ENDS[-1]) * 7919 % 50_000 + 1).astype("<u2")
TOKENS[ENDS - 1] = 0

RECIPE = """seq_len = 8
max_seq_len = 16
global_batch_size = 6
seed = 3
eot_token_id = 0
bos_token_id = 1
vocab_size = 60000
ignore_boundary_targets = true
allow = ["same_tokens"]
batch_size_ramp = { start = 2, increment = 2, samples = 10 }
[[sources]]
name = "a"
paths = "a.npy"
weight = 0.7
dtype = "uint16"
max_passes = 40
validation_fraction = 0.1
boundaries = "index"
[[sources]]
name = "b"
paths = ["m.bin"]
weight = 3
packing = "whole"
overlong = "split"
pad_to_multiple = 2
validation_tokens = 30
index_dir = "indexes"
storage_options = { retry_seconds = 0 }
[[phases]]
start_step = 6
skip_steps = 1
seq_len = 16
global_batch_size = 4
weights = { a = 1, b = 2 }
"""


class Misread(Exception):
    pass


def run_case(seed: int, folder: Path) -> tuple[str, str]:
    """The kind of the case, and whether it was "read" or "refused"."""
    random = Random(seed)
    case = random.choice([header, header, index, recipe, state])
    _write_all_formats(folder)
    with warnings.catch_warnings(action="ignore"):
        try:
            case(random, folder)
        except PipelineDataError as error:
            str(error).encode(errors="backslashreplace")
            return case.__name__, "refused"
    return case.__name__, "read"


def header(random: Random, folder: Path) -> None:
    """A file that opens has its own tokens, and nothing else."""
    name, damaged, extent = random.choice(
        [
            *[("a.npy", "a.npy", 128), ("l.bin", "l.bin", 16), ("l.bin", "l.bin", 1016)],
            *[("m.bin", "m.idx", 34), ("m.bin", "m.idx", 999), ("d.ds", "d.ds.metadata", 99)],
        ]
    )
    sound, data = (folder / damaged).read_bytes(), _damage(random, folder / damaged, extent)
    has_lost_both = name == "l.bin" and data[:4] != sound[:4] and data[8:12] != sound[8:12]
    if len(data) < 12 or has_lost_both:  # its magic number and its count
        return  # so little is left of the header that these may be any headerless tokens
    file = TokenFile(folder / name, random.choice([None, "uint16"]), header_wins=True)
    # A damaged dtype may be another sound one of the same width. The bytes must still be the same.
    found = file.read(0, file.num_tokens).astype(file.dtype).tobytes()
    if found != TOKENS.tobytes() or file.num_tokens != len(TOKENS):
        raise Misread(f"{file} has other tokens. Its header is {data[:130]!r}.")


def index(random: Random, folder: Path) -> None:
    """Whatever ends an index gives, a pass that is read has every token once."""
    name, damaged = random.choice(
        [("m.bin", "m.idx"), ("d.ds", "d.ds.index"), ("o.npy", "o.csv.gz")]
    )
    _damage(random, folder / damaged, 10**6)
    source = Source("a", folder / name, dtype="uint16", packing="best_fit")
    stream = TokenStream(Recipe([source], seq_len=8, global_batch_size=-(-len(TOKENS) // 8)))
    _, _, offsets, lengths = stream.pieces(0)
    places = np.concatenate([np.arange(at, at + n) for at, n in zip(offsets, lengths, strict=True)])
    inputs = stream.batch(0).input_ids
    assert inputs is not None
    if sorted(places) != [*range(len(TOKENS))] or inputs.sum() != TOKENS.sum():
        raise Misread(f"A pass over {name} has lost or repeated tokens.")


def recipe(random: Random, folder: Path) -> None:
    """A recipe that is accepted comes back from its own text, and gives batches and states."""
    (folder / "r.toml").write_bytes(damage.of_toml(random, RECIPE))
    read = Recipe.from_toml(folder / "r.toml")
    (folder / "again.toml").write_text(read.to_toml())
    if Recipe.from_toml(folder / "again.toml") != read:
        raise Misread(f"{read} changes when it is written and read again.")
    stream = TokenStream(read, split=random.choice(["train", "train", "validation"]))
    for step in range(min(8, 8 if stream.num_steps is None else stream.num_steps)):
        if stream.seq_len_at(step) < 2**16:
            stream.batch(step, [0])
        if stream.resume_step(stream.state_at(step)) != step:
            raise Misread(f"The state of step {step} does not resume there.")


def state(random: Random, folder: Path) -> None:
    """A state that is accepted has this stream's past."""
    (folder / "r.toml").write_text(RECIPE)
    stream = TokenStream(Recipe.from_toml(folder / "r.toml"))
    saved = stream.state_at(8)
    text = saved["history"]
    damaged: Any = random.choice(
        [
            damage.of_json(random, saved),
            saved | {"step": random.randrange(12)},
            saved | {"history": json.dumps(damage.of_json(random, json.loads(text)))},
            saved
            | {"history": damage.of_bytes(random, text.encode(), len(text)).decode("latin-1")},
        ]
    )
    past = json.loads(stream.state_at(stream.resume_step(damaged))["history"])
    claimed = json.loads(damaged["history"])
    if any(claimed[key] != past[key] for key in ("seed", "seq_len", "split", "phases")):
        raise Misread(f"The state {damaged} was taken for one with the past {past}.")


def _damage(random: Random, path: Path, extent: int) -> bytes:
    path.write_bytes(data := damage.of_bytes(random, path.read_bytes(), extent))
    return data


def _write_all_formats(folder: Path) -> None:
    count, data = len(TOKENS), TOKENS.tobytes()
    np.save(folder / "a.npy", TOKENS)
    lengths = np.array(LENGTHS, "<i4")
    arrays = lengths, 2 * (ENDS - lengths), np.arange(len(lengths) + 1)
    table = "".join(f"{end - n},{end},id\n" for n, end in zip(LENGTHS, ENDS, strict=True))
    contents = {
        "l.bin": struct.pack("<3I", 20240520, 1, count).ljust(1024, b"\0") + data,
        "m.idx": struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(ENDS), len(ENDS) + 1)
        + b"".join(array.tobytes() for array in arrays),
        "d.ds.metadata": f"a/tokenizer|2\n{count}\n{count} T".encode(),
        "d.ds.index": ENDS.tobytes(),
        "o.csv.gz": gzip.compress(table.encode(), mtime=0),
    }
    for name, content in (contents | dict.fromkeys(["m.bin", "d.ds", "o.npy"], data)).items():
        (folder / name).write_bytes(content)
