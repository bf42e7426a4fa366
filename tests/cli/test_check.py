import itertools
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data.cli.check.scan import LongRuns

from ..corpora import documents, write_datatrove, write_megatron, write_npy, write_raw
from .support import texts, write_jsonl

GOOD = documents(5000, 0, vocab_size=50000, mean_length=100)
RECIPE = """
seq_len = 8
global_batch_size = 4
eot_token_id = 0
vocab_size = 50000
[[sources]]
name = "a"
paths = "a"
"""


def faults(cli, *arguments):
    result = cli.json("check", *arguments, status=1)
    assert not result["ok"]
    return sorted((p["kind"], os.path.basename(p["file"] or "")) for p in result["problems"])


def test_every_bad_file_is_reported(cli):
    write_megatron("a/good", GOOD)
    os.truncate(write_megatron("a/short", GOOD), 100)
    write_megatron("a/lone1", GOOD).unlink()
    write_megatron("a/lone2", GOOD).unlink()
    write_megatron("a/ids", [*GOOD, 50000, 50001])
    write_megatron("a/joined", GOOD + 1 - (GOOD == 49999))
    write_megatron("a/hole", [*GOOD, *[7] * 1001, *GOOD])
    write_megatron("a/almost", [*GOOD, *[7] * 1000, *GOOD])
    write_npy("b/negative.npy", [*GOOD, -1], "int32")
    Path("b/text.bin").write_text("Some words that are no tokens at all.")
    other = '[[sources]]\nname = "b"\npaths = ["missing/*", "b"]\n'
    Path("r.toml").write_text('allow = ["same_tokens"]' + RECIPE + other)
    assert faults(cli, "r.toml") == [
        ("delimiter", "joined.bin"),
        ("format", "short.bin"),
        ("format", "text.bin"),
        ("ids", "ids.bin"),
        ("ids", "negative.npy"),
        *[("paths", "")] * 3,
        ("run", "hole.bin"),
    ]
    out = cli.run("check", "r.toml").out
    assert "2 in its 5,002 tokens, the first 50,000 at offset 5,000" in out
    assert "1,001 times the id 7 from offset 5,000" in out
    assert out.endswith("Found 9 problems.\n")


@pytest.mark.parametrize(
    ("written", "vocab_size", "claimed", "advice"),
    [
        ("uint16", 50000, "uint32", "uint16"),
        ("uint16", 65, "uint32", "uint16"),
        ("uint32", 50000, "uint16", "uint32"),
        ("uint32", 256000, "uint16", "uint32"),
        ("uint32", 5, "uint16", "uint32"),
        ("int64", 50000, "uint32", "int64"),
        (">u4", 50000, "uint32", ">u4"),
    ],
)
def test_a_wrong_dtype_is_found_and_the_right_one_passes(cli, written, vocab_size, claimed, advice):
    write_raw("a.bin", documents(5000, 0, vocab_size, mean_length=100), written)
    assert f"Try {advice}." in cli.run("check", "a.bin", "--dtype", claimed).out
    assert cli.json("check", "a.bin", "--dtype", written)["ok"]


def test_a_sample_covers_both_ends_and_full_reads_everything(cli):
    tokens = np.tile(GOOD, 1000)  # more than one block, also with --full
    for place in (0, 100_000, 4_999_999):
        write_npy(f"a/{place}.npy", np.where(np.arange(len(tokens)) == place, 60000, tokens), "u2")
    arguments = ["a", "--vocab-size", 50000]
    assert faults(cli, *arguments) == [("ids", "0.npy"), ("ids", "4999999.npy")]
    assert "--full reads everything" in cli.run("check", *arguments).out
    assert len(faults(cli, *arguments, "--full")) == 3
    assert cli.json("check", "a", "--full")["files"][0]["tokens_read"] == 5_000_000


@given(st.lists(st.integers(0, 1), min_size=1, max_size=60), st.integers(1, 9), st.integers(1, 4))
def test_runs_are_found_across_blocks(tokens, block, max_run):
    runs = LongRuns(max_run)
    for start in range(0, len(tokens), block):
        runs.add(np.array(tokens[start : start + block]), start)
    runs.end()
    lengths = [len(list(run)) for _, run in itertools.groupby(tokens)]
    assert runs.count == sum(length > max_run for length in lengths)
    if runs.count:
        offset = sum(lengths[: lengths.index(max(lengths))])
        assert runs.longest == (max(lengths), offset, tokens[offset])


def test_a_sound_corpus_passes_and_what_was_not_checked_is_said(cli):
    write_datatrove("a/0.ds", GOOD)
    write_datatrove("a/1.ds", [])
    Path("r.toml").write_text(RECIPE)
    assert "Not checked" not in cli.ok("check", "r.toml")
    assert "Not checked in 2 files: the delimiter" in cli.ok("check", "a")
    assert faults(cli, "a", "--delimiter", 50001) == [("delimiter", "0.ds")]
    assert faults(cli, write_raw("b.bin", []), "--dtype", "uint16") == [("format", "b.bin")]


def test_what_tokenize_wrote_is_checked_against_its_own_vocabulary(cli):
    write_jsonl("in", texts(5))
    cli.ok("tokenize", "in", "--out", "out")
    assert "Not checked" not in cli.ok("check", "out")
    with open("out/shard-000000.bin", "r+b") as file:
        file.write(b"\1\1")
    assert faults(cli, "out") == [("ids", "shard-000000.bin")]


def test_what_would_stop_the_stream_is_a_problem_too(cli):
    write_npy("a/0.npy", GOOD)
    Path("r.toml").write_text(RECIPE + "validation_tokens = 3")
    assert "recipe: The validation split is empty" in cli.run("check", "r.toml").out
    assert "Set it in r.toml" in cli.error("check", "r.toml", "--dtype", "uint16")
    assert "Name one recipe" in cli.error("check", "r.toml", "a")
    assert faults(cli, "a", "--dtype", "uint16") == [("dtype", "")]


def test_a_file_that_is_meant_to_have_no_delimiter_can_pass(cli):
    write_npy("a/book.npy", GOOD + 1 - (GOOD == 49999))
    Path("r.toml").write_text(RECIPE)
    assert 'allow=["wrong_delimiter"]' in cli.run("check", "r.toml").out
    Path("r.toml").write_text('allow = ["wrong_delimiter"]' + RECIPE)
    assert cli.json("check", "r.toml")["ok"]
