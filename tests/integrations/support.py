"""The manual's examples, and a recipe for them to train on."""

import os
import subprocess
import sys

from pipeline_data import Recipe, Source, TokenStream
from tests.corpora import documents, write_npy
from tests.test_docs import BLOCK, ROOT

VOCAB_SIZE, SEQ_LEN = 50, 16


def example(page):
    """The code of the page's train.py. Empty lines aside, it must have at most ten lines."""
    blocks = dict(BLOCK.findall((ROOT / "docs" / page).read_text()))
    code = blocks["py file=train.py"]
    assert len([line for line in code.splitlines() if line]) <= 10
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


def torchrun(folder, module, *arguments, num_ranks=2):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={num_ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [*command, "-m", module, *map(str, arguments)],
        cwd=folder,
        env=environment | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
