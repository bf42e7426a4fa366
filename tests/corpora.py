"""Writes token files in every format, and recipes over them."""

import gzip
import struct
from pathlib import Path

import numpy as np

from pipeline_data import Recipe, Source, TokenStream

MEGATRON_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6}
MEGATRON_CODES |= {"float32": 7, "uint16": 8, "uint32": 9, "uint64": 10}


def write_raw(path, tokens, dtype="uint32"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.asarray(tokens).astype(dtype).tofile(path)
    return Path(path)


def write_npy(path, tokens, dtype="uint32", version=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        np.lib.format.write_array(file, np.asarray(tokens).astype(dtype), version)
    return Path(path)


def lengths_by_delimiter(tokens):
    """Of the documents that 0 ends."""
    ends = np.flatnonzero(np.equal(tokens, 0)) + 1
    return np.diff(np.unique([0, *ends, len(tokens)]))


def write_megatron(
    prefix, tokens, dtype="uint16", *, lengths=None, firsts=None, fairseq=False, modes=False
):
    """`lengths` are those of the sequences, and `firsts` the first sequence of each document."""
    lengths = np.array(lengths_by_delimiter(tokens) if lengths is None else lengths, "<i4")
    firsts = np.array([*(range(len(lengths)) if firsts is None else firsts), len(lengths)], "<i8")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    count = len(lengths)
    index = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, MEGATRON_CODES[dtype], count)
    index += b"" if fairseq else struct.pack("<Q", len(firsts))
    index += lengths.tobytes() + offsets.tobytes()
    index += b"" if fairseq else firsts.tobytes()
    path = write_raw(f"{prefix}.bin", tokens, dtype)
    Path(f"{prefix}.idx").write_bytes(index + bytes(count * modes))
    return path


def write_llmc(path, tokens, dtype="uint16"):
    header = np.zeros(256, "<i4")
    header[:3] = *{"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype], len(tokens)
    Path(path).write_bytes(header.tobytes() + np.asarray(tokens).astype(dtype).tobytes())
    return Path(path)


def write_datatrove(path, tokens, dtype="uint16", *, metadata=True, index=True, lengths=None):
    write_raw(path, tokens, dtype)
    if metadata:
        width = np.dtype(dtype).itemsize
        Path(f"{path}.metadata").write_text(f"org/a|b|{width}\n{len(tokens)}\n1.00 kT")
    if index:
        lengths = lengths_by_delimiter(tokens) if lengths is None else lengths
        np.cumsum(lengths, dtype="<u8").tofile(f"{path}.index")
    return Path(path)


def write_olmo(path, tokens, dtype="uint32", *, lengths):
    """Headerless tokens named .npy, with their table of documents."""
    ends = np.cumsum(lengths)
    lines = [
        f'{end - n},{end},"id, {end}",a.json,1\n' for n, end in zip(lengths, ends, strict=True)
    ]
    write_raw(path, tokens, dtype).with_suffix(".csv.gz").write_bytes(
        gzip.compress("".join(lines).encode())
    )
    return Path(path)


def counting_source(folder, name, lengths, first=0, **options):
    """A source in whose files each token is one more than the last, so that any slip shows."""
    for number, length in enumerate(lengths):
        write_npy(Path(folder, name, f"{number:04}.npy"), first + np.arange(length))
        first += length
    return Source(name, Path(folder, name), **options)


def documents(num_tokens, seed, vocab_size=50, mean_length=6):
    """Random tokens, with 0 as the delimiter."""
    random = np.random.default_rng(seed)
    tokens = random.integers(1, vocab_size, num_tokens)
    return tokens * (random.random(num_tokens) > 1 / mean_length)


def stream_of(*sources, split="train", seq_len=4, global_batch_size=8, **options):
    recipe = Recipe(sources, seq_len=seq_len, global_batch_size=global_batch_size, **options)
    return TokenStream(recipe, split=split)


def first_tokens(stream, steps):
    """The first token of every row: in counting sources, it names the window."""
    return [int(token) for step in steps for token in stream.batch(step).input_ids[:, 0]]
