"""A folder that an earlier release began is finished with the defaults of that release."""

import datetime
import hashlib
import json
import os
from pathlib import Path

import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.cli.support import contents, documents_in, write_jsonl, write_records
from tests.cli.tokenize.test_vocabulary import write_with_bos

# ruff: noqa: F811
TOKENIZE = ["tokenize", "in", "--out", "out", "--shard-bytes", "1", "--tokenizer"]


def as_begun_by(version, first_input):
    """Leave only the first shard, with the manifest that this version had for it."""
    manifest = json.loads(Path("out/tokenize.json").read_text())
    shard = manifest["shards"][0]
    shard["text_sha256"] = hashlib.sha256(first_input + b"\xff").hexdigest()
    del shard["crc32"]
    manifest |= {"version": version, "finished": False, "shards": [shard]}
    if "settings" in manifest:
        manifest["eot_token_id"] = None
        manifest["settings"].pop("--date", None)
    for path in Path("out").iterdir():
        if not path.name.startswith("shard-000000") or "origins" in path.name:
            path.unlink()
    Path("out/tokenize.json").write_text(json.dumps(manifest))


def test_it_gets_no_first_token_and_reads_what_it_read(cli):
    write_jsonl("in/test.jsonl", ["the cat", "sat"])
    Path("in/train.csv").write_text("a mat\n1\n")
    write_with_bos("t.json")
    cli.ok("tokenize", "in/test.jsonl", *TOKENIZE[2:], "t.json", "--no-bos")
    cli.ok(
        "tokenize",
        "in/train.csv",
        "--out",
        "csv",
        "--tokenizer",
        "t.json",
        "--no-bos",
        "--format",
        "text",
    )
    right = documents_in("out") + documents_in("csv")
    as_begun_by(1, b"the cat")
    assert "(1 kept" in cli.ok(*TOKENIZE, "t.json")
    assert documents_in("out") == right
    assert "(3 kept" in cli.ok(*TOKENIZE, "t.json")


@pytest.mark.slow
def test_its_chats_keep_their_date_and_are_refused_if_they_were_misread(cli):
    from tests.cli.tokenize.chat_models import TEMPLATES, chat, write_model

    write_model("{{ strftime_now('%Y-%m-%d') }}" + TEMPLATES["qwen"])
    messages = chat("Q", "<think>a</think>A", "R", "B")
    write_records("in", [{"messages": messages}] * 2)
    cli.ok(*TOKENIZE, "model", "--date", "2001-09-09", "--allow", "dropped_thoughts")
    right = documents_in("out")
    as_begun_by(2, b"not compared")
    os.utime("out/shard-000000.bin", (0, datetime.datetime(2001, 9, 9, 12).timestamp()))
    before = contents("out")
    write_records(
        "in", [{"messages": [messages[0], messages[1] | {"train": False}, *messages[2:]]}]
    )
    assert "that release misread" in cli.error(*TOKENIZE, "model")
    assert before.items() <= contents("out").items()
    write_records("in", [{"messages": messages}] * 2)
    assert "(1 kept" in cli.ok(*TOKENIZE, "model")
    assert documents_in("out") == right
