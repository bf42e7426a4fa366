import os
from pathlib import Path

import numpy as np
import pytest

from pipeline_data import Recipe, TokenStream

from ..corpora import documents, write_npy
from .support import write_bpe, write_jsonl


def write_recipe(paths, seq_len, top="", source="", batch_size=8):
    Path("r.toml").write_text(
        f"seq_len = {seq_len}\nglobal_batch_size = {batch_size}\n{top}\n"
        f'[[sources]]\nname = "a"\npaths = "{paths}"\n{source}'
    )


@pytest.mark.parametrize("delimiter", ["eot_token_id = 0", "bos_token_id = 0", ""])
def test_rows_and_segments_are_those_of_the_batch(cli, delimiter):
    for seed in range(2):
        write_npy(f"a/{seed}.npy", documents(200, seed, mean_length=3))
    write_recipe("a", 7, delimiter, batch_size=40)
    stream = TokenStream(Recipe.from_toml("r.toml"))
    batch, places = stream.batch(81250), stream.locate(81250)
    rows = cli.json("show", "r.toml", "--step", "81,250", "--rows", "2:")["rows"]
    assert [row["row"] for row in rows] == list(range(2, 40))
    for n, row in enumerate(rows, 2):
        assert row["file"] == str(stream.files[places.file[n]].path)
        assert (row["offset"], row["pass"]) == (places.offset[n], places.pass_index[n])
        assert row["token_ids"] == [*batch.input_ids[n], batch.targets[n, -1]]
        lengths = [segment["length"] for segment in row["segments"]]
        assert lengths == np.bincount(batch.segment_ids[n]).tolist()


def test_the_text_comes_back_without_naming_the_tokenizer(cli):
    write_jsonl("in", originals := ["one", "two words\n", "three " * 9, "four"])
    cli.ok("tokenize", "in", "--out", "out")
    write_recipe("out", 5, "eot_token_id = 256", batch_size=14)
    rows = sorted(cli.json("show", "r.toml", "--step", 0)["rows"], key=lambda row: row["offset"])
    text = "".join(s["text"] + "|" * s["ends_document"] for row in rows for s in row["segments"])
    assert text == "|".join(originals)[:70]


def test_a_moved_corpus_brings_its_tokenizer(cli):
    write_jsonl("in", ["the café sat", "on a mat."])
    write_bpe("t.json")
    cli.ok("tokenize", "in", "--out", "out", "--tokenizer", "t.json")
    os.remove("t.json")
    os.rename("out", "moved")
    write_recipe(
        "moved", 18, f"eot_token_id = {Recipe.from_toml('moved/recipe.toml').eot_token_id}"
    )
    assert "\nthe café sat <end of document>\n" in cli.ok("show", "r.toml", "--step", 0)


def test_control_characters_are_escaped_and_unknown_ids_are_shown(cli):
    tokens = [*"\x1b[2J\r\n\x9b\u202e\\n é".encode(), 9999, 0]
    write_npy("a.npy", tokens)
    write_recipe("a.npy", len(tokens) - 1, "vocab_size = 257")
    arguments = ["show", "r.toml", "--step", 0, "--rows", 3]
    text = cli.ok(*arguments, "--tokenizer", "bytes").splitlines()[-1]
    assert text == r"\x1b[2J\r\n\x9b\u202e\\n é<unknown id 9999>"
    result = cli.run(*arguments)
    assert result.out.splitlines()[-1] == " ".join(map(str, tokens[:-1]))
    assert "Give --tokenizer" in result.err


def test_validation_is_shown_without_its_padding(cli):
    write_npy("a.npy", np.arange(100))
    write_recipe("a.npy", 4, source="validation_tokens = 13")
    arguments = ["show", "r.toml", "--step", 0, "--split", "validation"]
    assert {row["offset"] for row in cli.json(*arguments)["rows"]} == {87, 91, 95, None}
    assert "Padding is not shown: 5 rows" in cli.ok(*arguments)


def test_a_step_or_row_out_of_range_is_an_error(cli):
    write_npy("a.npy", np.arange(100))
    write_recipe("a.npy", 4, source="max_passes = 1")
    assert "the stream has 3 steps" in cli.error("show", "r.toml", "--step", 3)
    for rows in ("8", "8:", "0:9"):
        assert "rows 0 to 7" in cli.error("show", "r.toml", "--step", 0, "--rows", rows)


def test_the_commands_say_what_is_excluded_or_dropped(cli):
    write_npy("a.npy", [*range(1, 8), 0, *range(1, 30), 0])
    excluding = '[[sources.transforms]]\nkind = "exclude"\ndocuments = [0]\nstart_step = 3'
    source = f'packing = "whole"\noverlong = "drop"\n{excluding}'
    write_recipe("a.npy", 8, "eot_token_id = 0", source, batch_size=1)
    assert "target:" not in cli.ok("show", "r.toml", "--step", 3, "--tokenizer", "bytes")
    assert "blanks it from step 3 on" in cli.ok("find", "r.toml", "--document", 0)
    assert "blanks" not in cli.ok("find", "r.toml", "--document", 1)
    assert "50.00% of the documents of 'a' are too long, and dropped" in cli.ok("plan", "r.toml")
