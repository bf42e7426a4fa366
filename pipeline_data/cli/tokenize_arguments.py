"""The arguments of `tokenize`."""

import argparse

from .argument_types import TOKENIZER, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Turn text files (one document each), JSON Lines and Parquet into Megatron shards and "
        "DIR/recipe.toml. After an interruption, the same command keeps the finished shards."
    )
    parser.epilog = "Example: %(prog)s texts/ --out corpus --tokenizer openai-community/gpt2"
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a file, a folder or a glob; gzip or zstd too")
    add("--out", required=True, metavar="DIR", help="a new or empty folder")
    add("--tokenizer", default="bytes", metavar="NAME", help=f"{TOKENIZER} (the default)")
    add("--text-key", default="text", metavar="KEY", help="the key or column (default: text)")
    add("--eot-token", metavar="TOKEN", help="ends each document (default: the tokenizer's own)")
    add("--workers", type=positive, metavar="N", help="tokenizing threads (default: one a core)")
    add(
        "--format",
        choices=("text", "jsonl", "parquet"),
        help="of all inputs (default: told from each one's name and content)",
    )
    add(
        "--shard-bytes",
        type=positive,
        default=10**9,
        metavar="N",
        help="the bytes of text after which a shard ends with its document (default: 1e9)",
    )
