"""The demo's recipe: over text that every machine has, or over a user's own tokens."""

import os
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

from pipeline_data import Recipe, Source, TokenStream
from pipeline_data.cli.main import main as command_line

SEQ_LEN, BATCH_SIZE = 128, 16


def python_recipe(folder: Path) -> Recipe:
    """The standard library's source and its help topics. A byte is a token, and 256 ends a text."""
    (folder / "topics").mkdir()
    for name, text in topics.items():
        (folder / "topics" / f"{name}.txt").write_text(text, encoding="utf-8")
    inputs = {"code": sorted(Path(os.__file__).parent.glob("*.py")), "help": [folder / "topics"]}
    for name, paths in inputs.items():
        if status := command_line(["tokenize", *map(str, paths), "--out", str(folder / name)]):
            raise SystemExit(status)
    return Recipe(
        [Source("code", folder / "code", weight=3), Source("help", folder / "help", weight=1)],
        seq_len=SEQ_LEN,
        global_batch_size=BATCH_SIZE,
        eot_token_id=256,
        vocab_size=257,
        ignore_boundary_targets=True,
    )


def files_recipe(paths: list[str], dtype: str | None, eot_token_id: int | None) -> Recipe:
    sources = [Source("files", paths, dtype=dtype)]
    return Recipe(sources, seq_len=SEQ_LEN, global_batch_size=BATCH_SIZE, eot_token_id=eot_token_id)


def fit_to_demo(recipe: Recipe, num_steps: int) -> Recipe:
    """The same sources and weights in steps small enough for a CPU, with a known vocabulary."""
    phases = tuple(replace(phase, global_batch_size=None, seq_len=None) for phase in recipe.phases)
    # Documents that fit the recipe's rows may not fit these.
    sources = [
        replace(source, overlong=source.overlong or "split")
        if source.packing == "whole"
        else source
        for source in recipe.sources
    ]
    recipe = replace(
        recipe,
        sources=tuple(sources),
        seq_len=SEQ_LEN,
        max_seq_len=None,
        global_batch_size=BATCH_SIZE,
        batch_size_ramp=None,
        phases=phases,
    )
    stream, largest = TokenStream(recipe), recipe.delimiter or 0
    for step in range(num_steps):  # also finds a bad file before any rank starts
        batch = stream.batch(step)
        assert batch.input_ids is not None and batch.targets is not None
        largest = max(largest, batch.input_ids.max(), batch.targets.max())
    return replace(recipe, vocab_size=recipe.vocab_size or largest + 1)
