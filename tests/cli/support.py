"""Inputs for the commands, and plain readers of what they write."""

import gzip
import json
import os
import random
import sys
import tomllib
from pathlib import Path

import numpy as np

COMMAND = [sys.executable, "-m", "pipeline_data"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
WORDS = ["the", "cat", "sat", "on", "a", "café", "雪", "mat.\n", "  ", "🙂"]


def texts(count, num_words=30, seed=0):
    choices = random.Random(seed).choices
    return [" ".join([*choices(WORDS, k=num_words), str(number)]) for number in range(count)]


def write_jsonl(path, documents, key="text"):
    write_records(path, [{key: text} for text in documents])


def write_records(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_table(path, records):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, row_group_size=7)


def write_tokenizer(path, model, special=("</s>",), **settings):
    ids = model["vocab"]
    ids = ids if isinstance(ids, dict) else {token: n for n, (token, _) in enumerate(ids)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": ids[token], "content": token, "special": True, **flags} for token in special]
    definition = {"version": "1.0", "added_tokens": added, "model": model, **settings}
    Path(path).write_text(json.dumps(definition))


def write_bpe(path, special=("</s>",), **settings):
    """A tokenizer that puts a space before the text, and has merges that spell "</s>"."""
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("a", "t"), ("<", "/"), ("s", ">")]
    merges += [("</", "s>"), ("▁", "▁"), ("e", "▁")]
    characters = sorted(set("".join(WORDS) + "0123456789</s>▁") - {" "})
    tokens = dict.fromkeys([*characters, *map("".join, merges), *special])
    model = {"type": "BPE", "vocab": {token: n for n, token in enumerate(tokens)}, "merges": merges}
    space = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}
    write_tokenizer(path, model, special, pre_tokenizer=space, decoder=space, **settings)


def documents_in(folder):
    """The ids of each document, read by the index as Megatron-Core does."""
    documents = []
    for path in sorted(Path(folder).glob("*.idx")):
        index, data = path.read_bytes(), path.with_suffix(".bin").read_bytes()
        dtype, count = (
            {1: "u1", 8: "<u2", 4: "<i4"}[index[17]],
            int.from_bytes(index[18:26], "little"),
        )
        lengths = np.frombuffer(index, "<i4", count, 34)
        offsets = np.frombuffer(index, "<i8", count, 34 + 4 * count)
        places = zip(lengths, offsets, strict=True)
        documents += [np.frombuffer(data, dtype, *place).tolist() for place in places]
    return documents


def masks_in(folder):
    """The loss mask of each document."""
    mask = iter(b"".join(path.read_bytes() for path in sorted(Path(folder).glob("*.bin.loss"))))
    masks = [[next(mask) for _ in document] for document in documents_in(folder)]
    assert next(mask, None) is None
    return masks


def origins_in(folder):
    """For each document, the name of its file, its record's number and its id."""
    paths = sorted(Path(folder).glob("*.origins.jsonl.gz"))
    lines = (line for path in paths for line in gzip.decompress(path.read_bytes()).splitlines())
    return [(Path(o["file"]).name, o["record"], o.get("id")) for o in map(json.loads, lines)]


def recipe_in(folder):
    return tomllib.loads(Path(folder, "recipe.toml").read_text())


def as_bytes(documents):
    return [[*text.encode(), 256] for text in documents]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
