"""A recipe for each feature that shapes rows. Records rest on them, so they must not change."""

import contextlib
import gzip
import hashlib
import io
import itertools
import json
import os
from pathlib import Path

import numpy as np

from pipeline_data import Phase, PipelineLoader, Recipe, Source, TokenStream
from pipeline_data.cli.main import main
from tests.cli.support import write_bpe, write_records
from tests.corpora import write_datatrove, write_megatron, write_npy, write_olmo, write_raw

STEPS_BEFORE, STEPS_AFTER = 5, 12
PICKLED_FOLDER = Path("/corpus")
LENGTHS = [1 + number * number % 23 for number in range(400)]

WHOLE = {"packing": "whole", "overlong": "split"}
LONGER = [Phase(3, seq_len=32), Phase(9, seq_len=64, global_batch_size=2)]
# The file of the recipe's one source, the source's options, and the recipe's.
FEATURES = {
    "best fit": ("pair.bin", {"packing": "best_fit"}, {}),
    "best fit, held out": ("pair.bin", {"packing": "best_fit", "validation_fraction": 0.1}, {}),
    "whole, split": ("pair.bin", WHOLE, {}),
    "whole, truncated": ("pair.bin", WHOLE | {"overlong": "truncate"}, {}),
    "whole, dropped": ("pair.bin", WHOLE | {"overlong": "drop"}, {}),
    "whole, padded": ("pair.bin", WHOLE | {"pad_to_multiple": 4}, {}),
    "windows with the index's segments": ("trove.ds", {"boundaries": "index"}, {}),
    "scanned for the last token": ("plain.npy", WHOLE, {"eot_token_id": 0}),
    "scanned for the first token": ("plain.npy", WHOLE, {"bos_token_id": 0}),
    "ends from a table": ("olmo.npy", WHOLE | {"dtype": "uint32"}, {}),
    "a mask beside the tokens": ("chats.bin", WHOLE, {}),
    "a named mask": ("plain.npy", {"loss_mask_paths": "mask.npy"}, {}),
    "a change of length": ("plain.npy", {}, {"phases": LONGER}),
    "a change of length in units": ("plain.npy", {}, {"phases": LONGER, "max_seq_len": 64}),
    "a change of length, packed": ("pair.bin", {"packing": "best_fit"}, {"phases": LONGER}),
    "a ramp, packed": (
        "pair.bin",
        WHOLE,
        {"batch_size_ramp": {"start": 1, "increment": 1, "samples": 18}},
    ),
}
SCANNED = ["scanned for the last token", "scanned for the first token", "ends from a table"]


def write_files(folder):
    tokens = 1 + np.arange(sum(LENGTHS)) % 997
    tokens[np.cumsum(LENGTHS) - 1] = 0
    write_npy(folder / "plain.npy", tokens)
    write_npy(folder / "mask.npy", tokens % 3 > 0, "bool")
    write_megatron(folder / "pair", tokens)
    write_megatron(folder / "chats", tokens)
    write_raw(folder / "chats.bin.loss", tokens % 5 > 1, "uint8")
    write_datatrove(folder / "trove.ds", tokens)
    write_olmo(folder / "olmo.npy", tokens, lengths=LENGTHS)
    # A side file holds the table's checksum, so the table has no date and no compression.
    table = folder / "olmo.csv.gz"
    table.write_bytes(gzip.compress(gzip.decompress(table.read_bytes()), 0, mtime=0))


def recipe(feature, folder):
    file, of_source, of_recipe = FEATURES[feature]
    of_source = {k: folder / v if k.endswith("paths") else v for k, v in of_source.items()}
    source = Source("a", folder / file, **of_source)
    return Recipe([source], seq_len=16, global_batch_size=4, seed=5, **of_recipe)


def steps_and_state(recipe, count, state=None):
    """A digest of all fields for each of the next `count` steps, and the state after them."""
    with PipelineLoader(TokenStream(recipe), micro_batch_size=1, prefetch=0) as loader:
        if state:
            loader.load_state_dict(state)
        return [_digest(batch) for batch in itertools.islice(loader, count)], loader.state_dict()


def _digest(batch):
    fields = (batch.input_ids, batch.targets, batch.segment_ids, batch.position_ids)
    return hashlib.sha256(str([field.tolist() for field in fields]).encode()).hexdigest()[:12]


def index(feature, folder):
    """Run the command, and return the names of the side files that it has written."""
    (folder / "recipe.toml").write_text(recipe(feature, folder).to_toml())
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["index", folder / "recipe.toml", "--json"]) == 0
    return [os.path.basename(file["path"]) for file in json.loads(output.getvalue())["written"]]


TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}1{{ m.content }}</s>{% else %}"
    "2{% generation %}{{ m.content }}</s>{% endgeneration %}{% endif %}{% endfor %}"
)
CHATS = [
    {
        "messages": [
            {"role": "user", "content": f"the cat {number}"},
            {"role": "assistant", "content": "sat on a mat. " * (1 + number)},
        ]
    }
    for number in range(6)
]
IDS = [{"input_ids": [5, 6, 7] * n, "labels": [-100, 6, 7] * n} for n in range(5, 11)]
# The records of a folder that `tokenize` writes, and the command's options.
FOLDERS = {
    "chats": (CHATS, ["--tokenizer", "model", "--chat-template", "template.jinja"]),
    "ids with labels": (IDS, ["--tokenizer", "model"]),
}


def tokenize(kind, folder, *, stops=False):
    """Run the command, and return its status and the files of its folder, in hexadecimal."""
    records, options = FOLDERS[kind]
    with contextlib.chdir(folder):
        Path("model").mkdir()
        write_bpe("model/tokenizer.json")
        Path("model/tokenizer_config.json").write_text('{"eos_token": "</s>"}')
        Path("template.jinja").write_text(TEMPLATE)
        write_records("in.jsonl", [*records[:4], None] if stops else records)
        status = main(["tokenize", "in.jsonl", "--out", "out", "--shard-bytes", "100", *options])
    return status, {path.name: path.read_bytes().hex() for path in sorted(folder.glob("out/[!.]*"))}
