"""The manual's examples, and a recipe for them to train on."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from pipeline_data import Recipe, Source, TokenStream, TokenWriter
from tests.corpora import documents, write_npy
from tests.test_docs import BLOCK, ROOT

VOCAB_SIZE, SEQ_LEN = 50, 16
WIDTH, NUM_LAYERS = 8, 4


class Weights(nn.Module):
    """Of one layer of a small pipeline. They follow from its number."""

    def __init__(self, number):
        super().__init__()
        torch.manual_seed(number)
        self.is_last = number == NUM_LAYERS - 1
        self.tokens = nn.Embedding(VOCAB_SIZE, WIDTH) if number == 0 else nn.Identity()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB_SIZE) if self.is_last else nn.Identity()


def example(page, name="train.py", most_lines=10):
    """The code of that file on the page. Empty lines aside, it must be short."""
    blocks = dict(BLOCK.findall((ROOT / "docs" / page).read_text()))
    code = blocks[f"py file={name}"]
    assert len([line for line in code.splitlines() if line]) <= most_lines
    return code


def write_recipe(folder, **options):
    web = write_npy(folder / "web.npy", documents(5000, 1, VOCAB_SIZE))
    code = write_npy(folder / "code.npy", documents(900, 2, VOCAB_SIZE))
    recipe = Recipe(
        [Source("web", web, weight=3, validation_tokens=177), Source("code", code, weight=1)],
        **{"seq_len": SEQ_LEN, "global_batch_size": 8, "eot_token_id": 0, **options},
        ignore_boundary_targets=True,
    )
    (folder / "recipe.toml").write_text(recipe.to_toml())
    return TokenStream(recipe)


def torchrun(folder, module, *arguments, num_ranks=2, timeout=280):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={num_ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [*command, "-m", module, *map(str, arguments)],
        cwd=folder,
        env=environment | {"HF_HUB_OFFLINE": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1"},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    (folder / "torchrun.log").write_text(result.stdout + result.stderr)
    of_ranks = [line for line in result.stderr.splitlines() if line.startswith("[rank")]
    assert result.returncode == 0, "\n".join(of_ranks[-60:]) or result.stderr[-6000:]


def write_chats(folder, max_passes=None, num_rows=None, **options):
    """Packed documents with loss masks. Some more are held out. It may end after `num_rows`."""
    random = np.random.default_rng(0)
    for name, count in ("train", 90), ("held", 23):
        with TokenWriter(folder / name, vocab_size=VOCAB_SIZE) as writer:
            for length in random.integers(3, 11, count):
                prompt = random.integers(1, length)
                tokens = random.integers(1, VOCAB_SIZE, length)
                writer.add(tokens, loss_mask=np.arange(length) >= prompt)
    paths = {"paths": folder / "train.bin", "validation_paths": folder / "held.bin"}
    source = Source("a", **paths, packing="whole", max_passes=max_passes)
    recipe = Recipe([source], **{"seq_len": SEQ_LEN, "global_batch_size": 8, **options})
    if num_rows:
        passes = (num_rows + 0.5) / TokenStream(recipe).num_windows["a"]
        recipe = replace(recipe, sources=[replace(source, passes=passes)])
    (folder / "recipe.toml").write_text(recipe.to_toml())
    return TokenStream(recipe)


def documents_of(stream, steps):
    """The inputs and the targets of each segment of those steps."""
    for batch in map(stream.batch, steps):
        firsts = np.flatnonzero(batch.position_ids == 0)[1:]
        fields = (np.split(field.ravel(), firsts) for field in (batch.input_ids, batch.targets))
        for inputs, targets in zip(*fields, strict=True):
            yield torch.tensor(inputs), torch.tensor(targets)


def loss_one_by_one(logits_of, stream, steps):
    """The mean over all targets of those steps, with each document run alone."""
    total, count = 0, 0
    for inputs, targets in documents_of(stream, steps):
        total += F.cross_entropy(logits_of(inputs), targets, reduction="sum")
        count += (targets != -100).sum()
    return total / count
