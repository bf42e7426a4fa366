"""The arguments of `tokenize`."""

import argparse

from .argument_types import TOKENIZER, up_to


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Turn text, chats or token ids into Megatron shards and DIR/recipe.toml. They may be in "
        "text files (one document each), JSON Lines, Parquet, Arrow or a folder from "
        "save_to_disk. After an interruption, the same command keeps the finished shards."
    )
    parser.epilog = "Example: %(prog)s texts/ --out corpus --tokenizer openai-community/gpt2"
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a file, a folder or a glob; gzip or zstd too")
    add("--out", required=True, metavar="DIR", help="a new or empty folder")
    add("--tokenizer", metavar="NAME", help=f"{TOKENIZER} (the default for text)")
    add(
        "--source-per-folder",
        action="store_true",
        help="make a source of each sub-folder of the inputs",
    )
    add("--workers", type=up_to(1024), metavar="N", help="tokenizing threads (default: one a core)")
    add(
        "--shard-bytes",
        type=up_to(10**15),
        default=10**9,
        metavar="N",
        help="the bytes of input after which a shard ends with its document (default: 1e9)",
    )

    add = parser.add_argument_group("reading").add_argument
    add(
        "--format",
        choices=("text", "jsonl", "parquet", "arrow"),
        help="of all inputs (default: told from each one's name and content)",
    )
    add(
        "--records",
        choices=("text", "chat", "ids"),
        help="what the records hold (default: told from the first one's keys)",
    )
    add(
        "--text-key",
        metavar="KEY",
        help="the key or column of the text (default: text) or, with --records, of the chat or ids",
    )
    add(
        "--skip-bad-records",
        action="store_true",
        help="count them and list them in DIR/skipped.txt, instead of stopping",
    )
    add(
        "--max-line-bytes",
        type=up_to(2**40),
        metavar="N",
        help="the longest line that is read (default: 256 MiB)",
    )

    add = parser.add_argument_group("special tokens").add_argument
    add("--eot-token", metavar="TOKEN", help="ends each text (default: the tokenizer's own)")
    add("--add-bos", action="store_true", help="begin each text as the tokenizer itself would")
    add("--bos-token", metavar="TOKEN", help="begin each text with this token")
    add(
        "--allow-special",
        action="store_true",
        help="encode text that spells a special token as that token",
    )
    add("--chat-template", metavar="FILE", help="a Jinja template (default: the tokenizer's own)")
