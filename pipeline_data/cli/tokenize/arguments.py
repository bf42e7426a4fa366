"""The arguments of `tokenize`."""

import argparse
import datetime
import json
import re
from typing import Any

from ..argument_types import TOKENIZER, up_to

# Refusals that rest on strong evidence and not on proof. docs/reference/limits.md lists them.
ALLOW_WORDS = (
    *("mixed_splits", "copies", "dropped_keys"),
    *("dropped_text", "dropped_thoughts", "dropped_calls", "dropped_tools"),
)
_MOST_TASKS = 10**5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Turn text, chats or token ids into Megatron shards and DIR/recipe.toml. They may be in "
        "text files (one document each), JSON, JSON Lines, CSV, Parquet, Arrow or a folder from "
        "save_to_disk. After an interruption, the same command keeps the finished shards."
    )
    parser.epilog = "Example: %(prog)s texts/ --out corpus --tokenizer openai-community/gpt2"
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a file, folder or glob, on disk or in a bucket")
    add("--out", required=True, metavar="DIR", help="a new or empty folder")
    add("--tokenizer", metavar="NAME", help=f"{TOKENIZER} (the default for text)")
    add(
        "--source-per-folder",
        action="store_true",
        help="make a source of each sub-folder of the inputs",
    )
    add("--workers", type=up_to(1024), metavar="N", help="processes (default: one a core)")
    add(
        "--task",
        type=_task,
        default=(0, 1),
        metavar="I/N",
        help="do share I of N, counted from 0; `auto` asks Slurm or torchrun",
    )
    add(
        "--allow",
        action="append",
        default=[],
        choices=ALLOW_WORDS,
        metavar="WORD",
        help="go on despite the refusal that names this word",
    )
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
        choices=("text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"),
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
    add("--id-key", metavar="KEY", help="the key or column of a record's id (default: id)")
    add(
        "--storage-option",
        type=_key_and_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="for inputs in a bucket, as storage_options in a recipe, such as anonymous=true",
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
    add("--add-bos", action="store_true", help="insist on the token that the tokenizer puts first")
    add("--no-bos", action="store_true", help="leave that token out")
    add("--bos-token", metavar="TOKEN", help="begin each text with this token")
    add(
        "--allow-special",
        action="store_true",
        help="encode text that spells a special token as that token",
    )

    add = parser.add_argument_group("chats").add_argument
    add("--chat-template", metavar="FILE", help="a Jinja template (default: the tokenizer's own)")
    add(
        "--turns",
        choices=("all", "last", "each"),
        help="loss on all answers of a chat (default), on the last, or a document for each",
    )
    add(
        "--template-arg",
        type=_key_and_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a variable of the template, such as enable_thinking=false",
    )
    add(
        "--date",
        type=datetime.date.fromisoformat,
        metavar="YYYY-MM-DD",
        help="for templates that write the date (default: the day on which DIR was begun)",
    )
    add(
        "--prompt-key",
        action="append",
        default=[],
        metavar="KEY",
        help="the key or column of a question; several are joined as lines",
    )
    add("--completion-key", metavar="KEY", help="that of its answer")
    add(
        "--skip-unfit-chats",
        action="store_true",
        help="list in DIR/skipped.txt those that the template cannot carry, instead of stopping",
    )


def _task(text: str) -> str | tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if found and int(found[1]) < int(found[2]) <= _MOST_TASKS:
        return int(found[1]), int(found[2])
    if text == "auto":
        return text
    raise argparse.ArgumentTypeError(
        f"must be `auto` or I/N, with I from 0 to N - 1 and N up to {_MOST_TASKS:,}, not {text!r}"
    )


def _key_and_value(text: str) -> tuple[str, Any]:
    """The value is JSON, or else a string."""
    key, equals, value = text.partition("=")
    if not equals or not key.isidentifier():
        raise argparse.ArgumentTypeError("must be KEY=VALUE")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return key, value
