"""Train a small transformer on PP 2 x DP 2, then resume its checkpoint on PP 4 x DP 1.

Without arguments it trains on the source and the help topics of Python's standard library.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from pipeline_data import PipelineDataError, Recipe

from ..launch import launch
from . import data
from .report import show_comparison, show_reading
from .train import train

NUM_RANKS, RESUMED_STEPS = 4, 5
LARGEST_VOCABULARY = 2**20


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev demo", description=__doc__)
    parser.add_argument("files", nargs="*", help="your own token files, folders or globs")
    parser.add_argument("--dtype", help="of the files that have no header, such as uint16")
    parser.add_argument("--eot-token-id", type=int, help="the token that ends a document in them")
    parser.add_argument("--recipe", help="your own recipe, whose steps are made small for a CPU")
    parser.add_argument(
        "--steps", type=int, help="at least 6 (default: 60, or 10 with a vocabulary above 1,024)"
    )
    args = parser.parse_args()
    if args.files and args.recipe:
        parser.error("give token files or --recipe, not both")
    if not args.files and (args.dtype or args.eot_token_id is not None):
        parser.error("--dtype and --eot-token-id describe token files: name some")
    if args.steps is not None and args.steps <= RESUMED_STEPS:
        parser.error(f"--steps must be above {RESUMED_STEPS}")
    with tempfile.TemporaryDirectory() as folder:
        try:
            recipe = data.fit_to_demo(recipe_of(args, Path(folder)), args.steps or 60)
        except (PipelineDataError, IndexError, ImportError) as error:
            sys.exit(f"{type(error).__name__}: {error}")
        vocab_size = recipe.vocab_size or 0
        if vocab_size > LARGEST_VOCABULARY:
            sys.exit(f"Ids up to {vocab_size:,} are too many to train on. Check the dtype.")
        run(recipe, args.steps or (60 if vocab_size <= 1024 else 10), Path(folder, "checkpoint"))


def recipe_of(args: argparse.Namespace, folder: Path) -> Recipe:
    if args.recipe:
        return Recipe.from_toml(args.recipe)
    if args.files:
        return data.files_recipe(args.files, args.dtype, args.eot_token_id)
    return data.python_recipe(folder)


def run(recipe: Recipe, num_steps: int, checkpoint: Path) -> None:
    checkpoint_step = num_steps - RESUMED_STEPS
    size = f"{num_steps} steps of {recipe.global_batch_size} rows of {recipe.seq_len} tokens"
    print(f"\nTraining on PP 2 x DP 2: {size}", flush=True)
    unbroken = launch(NUM_RANKS, train, recipe, 2, num_steps, checkpoint, checkpoint_step)
    show_reading(unbroken)
    print(
        f"\nResuming on PP 4 x DP 1 from the checkpoint before step {checkpoint_step}", flush=True
    )
    resumed = launch(NUM_RANKS, train, recipe, 4, num_steps, checkpoint, checkpoint_step)
    if not show_comparison(unbroken[0], resumed[0]):
        sys.exit("The resumed run got other batches.")
    first, *_, last = unbroken[0].losses.values()
    print(f"\nThe batches went on unchanged. The loss went from {first:.2f} to {last:.2f}.")


if __name__ == "__main__":
    main()
