import json
import os
import re
from dataclasses import replace
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from pipeline_data import Recipe, RecipeError, TokenFile, TokenStream
from pipeline_data.formats.manifest import Manifest

from ..support import (
    contents,
    documents_in,
    masks_in,
    recipe_in,
    write_bpe,
    write_records,
    write_table,
)

TOKENIZE = ["tokenize", "in", "--out", "out"]
IDS = [[5, 6, 70_000], [8, 9, 3]]
MASKS = [[0, 1, 1], [0, 1, 0]]
LABELS = [[-100, 6, 70_000], [-100, 9, -100]]


def rows(**columns):
    return pyarrow.table(columns).to_pylist()


@pytest.mark.parametrize(
    "masks",
    [
        {"labels": LABELS},
        {"assistant_masks": MASKS},
        {"assistant_masks": [list(map(float, mask)) for mask in MASKS]},
        {"completion_mask": [list(map(bool, mask)) for mask in MASKS]},
        {"assistant_masks": [[1, 1, 1], [0, 1, 0]], "completion_mask": [[0, 1, 1], [1, 1, 1]]},
    ],
)
def test_ids_and_masks_are_written_as_they_are(cli, masks):
    write_records("in", rows(input_ids=IDS, **masks))
    assert "The loss is on 3 tokens" in cli.ok(*TOKENIZE)
    assert (documents_in("out"), masks_in("out")) == (IDS, MASKS)
    recipe = recipe_in("out")
    assert recipe["sources"] == [
        {"name": "ids", "packing": "whole", "shuffle": "documents", "paths": ["shard-000000.bin"]}
    ]
    assert recipe["seq_len"] == 4 and not {"eot_token_id", "vocab_size"} & recipe.keys()


@pytest.mark.parametrize("write", [pyarrow.parquet.write_table, pyarrow.feather.write_feather])
@pytest.mark.parametrize(
    "kind", [pyarrow.list_, pyarrow.large_list, lambda item: pyarrow.list_(item, 3)]
)
def test_tables_may_hold_any_kind_of_list(cli, write, kind):
    columns = [pyarrow.array(values, kind(pyarrow.int32())) for values in (IDS, LABELS)]
    write(pyarrow.table(columns, ["input_ids", "labels"]), "in")
    cli.ok(*TOKENIZE)
    assert (documents_in("out"), masks_in("out")) == (IDS, MASKS)


def test_padding_and_records_without_a_target_are_left_out(cli):
    padded = {"input_ids": [0, 1, 2, 0], "labels": [0, -100, 2, 0], "attention_mask": [0, 1, 1, 0]}
    aimless = rows(input_ids=[[1, 2]] * 2, labels=[[-100, -100], [1, -100]])
    write_records("in", aimless)
    assert "has no target" in cli.error(*TOKENIZE)
    write_records("in", [*aimless, padded])
    assert "Left out 2 records without a target" in cli.ok(*TOKENIZE)
    assert (documents_in("out"), masks_in("out")) == ([[1, 2]], [[0, 1]])


@pytest.mark.parametrize(
    ("documents", "eot"),
    [([[1, 2], [3, 2]], 2), ([[1, 2], [2, 3, 2]], None), ([[1, 2], [3, 4]], None)],
)
@pytest.mark.parametrize("shard_bytes", [1, 1000])
def test_the_recipe_names_a_delimiter_only_if_it_marks_just_the_ends(
    cli, documents, eot, shard_bytes
):
    write_records("in", rows(tokens=documents))
    cli.ok(*TOKENIZE, "--records", "ids", "--text-key", "tokens", "--shard-bytes", shard_bytes)
    assert documents_in("out") == documents and not list(Path("out").glob("*.loss"))
    recipe = recipe_in("out")
    assert recipe.get("eot_token_id") == Manifest.read(Path("out")).eot_token_id == eot
    assert recipe["sources"][0].get("boundaries") == (None if eot else "index")


def test_the_recipe_splits_no_document_however_long(cli):
    write_records("in", rows(input_ids=[[1] * 40_000], labels=[[1] * 40_000]))
    cli.ok(*TOKENIZE)
    recipe = recipe_in("out")
    assert recipe["seq_len"] == 65536 and "overlong" not in recipe["sources"][0]
    with pytest.raises(RecipeError, match="Do not split chats"):
        TokenStream(replace(Recipe.from_toml("out/recipe.toml"), seq_len=32768))


@pytest.mark.parametrize(("seq_len", "num_lost"), [(16, 6), (35, 6), (36, 0)])
def test_check_counts_the_documents_that_truncating_leaves_without_a_target(cli, seq_len, num_lost):
    ids = list(range(1, 41))
    late, early = [0] * 36 + [1] * 4, [0] * 4 + [1] * 36
    write_records(
        "in", rows(input_ids=[ids] * 8, completion_mask=[late] * 5 + [early] * 2 + [late])
    )
    cli.ok(*TOKENIZE)
    recipe = Path("out/recipe.toml").read_text().replace("seq_len = 64", f"seq_len = {seq_len}")
    Path("out/cut.toml").write_text(recipe.replace('# overlong = "drop"', 'overlong = "truncate"'))
    stream = TokenStream(replace(Recipe.from_toml("out/cut.toml"), global_batch_size=8))
    assert (stream.batch(0).targets == -100).all(axis=1).sum() == num_lost
    problems = cli.json("check", "out/cut.toml", status=int(num_lost > 0))["problems"]
    assert [p["message"][:16] for p in problems] == ["6 of 8 documents"] * (num_lost > 0)


@pytest.mark.parametrize("save", [write_records, write_table])
def test_a_column_with_a_number_for_each_token_is_not_dropped_in_silence(cli, save):
    record = {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "token_type_ids": [0, 0, 0]}
    save("in", [record | {"loss_mask": [0, 1, 1], "tags": ["a", "b", "c"], "scores": [0.5]}])
    cli.ok(*TOKENIZE, "--out", "agreeing")
    for key in ("loss_weights", "advantages"):
        save("in", [record | {key: [0, 0.5, 2]}])
        assert f"{key!r}, with a number for each" in cli.error(*TOKENIZE, "--skip-bad-records")
    cli.ok(*TOKENIZE, "--allow", "dropped_keys")
    save("in", [record | {"text": "a"}])
    assert "Give --records ids to apply it" in cli.error(*TOKENIZE, "--out", "other")


def test_a_tokenizer_gives_the_dtype_and_the_largest_id(cli):
    write_bpe("t.json")
    write_records("in", rows(input_ids=IDS))
    assert "line 1: it has the id 70,000" in cli.error(*TOKENIZE, "--tokenizer", "t.json")
    write_records("in", rows(input_ids=IDS[1:]))
    cli.ok(*TOKENIZE, "--tokenizer", "t.json")
    assert TokenFile("out/shard-000000").dtype == "uint8"


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"labels": [2, 3, -100]}, "label 0 is 2, but the id there is 1"),
        ({"labels": [1, 2]}, "'labels' has 2 values for 3 ids"),
        ({"assistant_masks": [0, 1, 2]}, "only 0 and 1"),
        ({}, "no loss mask, unlike the first"),
        ({"input_ids": [1, -1]}, "the id -1"),
        *(
            ({"input_ids": ids}, "not a list of integers")
            for ids in ([1.5], [[1]], "1", [2**70], None)
        ),
    ],
)
def test_a_bad_record_is_named_with_its_cause(cli, record, cause):
    write_records("in", [*rows(input_ids=IDS, labels=LABELS), {"input_ids": [1, 2, 3]} | record])
    error = cli.error(*TOKENIZE)
    assert "line 3" in error and cause in error


def test_text_comes_first_and_options_must_fit_the_records(cli):
    write_records("in", rows(text=["a"], input_ids=[[1]]))
    assert "give --records ids" in cli.run(*TOKENIZE).err
    assert documents_in("out") == [[97, 256]]
    assert "--add-bos is for text" in cli.error(*TOKENIZE, "--records", "ids", "--add-bos")


def test_a_mask_appears_before_its_tokens_and_a_rerun_restores_it(cli, monkeypatch):
    write_records("in", rows(input_ids=IDS, labels=LABELS))
    published, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda a, b: published.append(b.name) or replace(a, b))
    cli.ok(*TOKENIZE, "--shard-bytes", 1)
    assert published[1:4] == [f"shard-000000.{ending}" for ending in ("idx", "bin.loss", "bin")]
    whole = contents("out")
    Path("out/shard-000001.bin.loss").unlink()
    assert "(1 kept" in cli.ok(*TOKENIZE, "--shard-bytes", 1)
    assert contents("out") == whole
    write_records("in", rows(input_ids=IDS, labels=IDS))
    assert "differs in shard-000000" in cli.error(*TOKENIZE, "--shard-bytes", 1)


def test_the_recipe_gives_whole_documents_with_their_targets(cli):
    write_records("in", rows(input_ids=IDS, labels=LABELS))
    cli.ok(*TOKENIZE)
    batch = TokenStream(Recipe.from_toml("out/recipe.toml")).batch(0)
    pairs = zip(batch.input_ids.tolist(), batch.targets.tolist(), strict=True)
    assert {(*inputs, *targets) for inputs, targets in pairs} == {
        (5, 6, 70_000, 0, 6, 70_000, -100, -100),
        (8, 9, 3, 0, 9, -100, -100, -100),
    }
    cli.ok("check", "out/recipe.toml", "--full")
    assert "70000" in cli.ok("show", "out/recipe.toml", "--step", 0)


def test_without_a_delimiter_the_recipe_takes_segments_from_the_index(cli):
    write_records("in", rows(input_ids=[[1, 2, 3], [1, 4]] * 60))
    cli.ok(*TOKENIZE)
    batch = TokenStream(Recipe.from_toml("out/recipe.toml")).batch(0)
    assert ((batch.position_ids == 0) == (batch.input_ids == 1))[:, 1:].all()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"loss_mask": [0, 0, 1, 1]}, "'loss_mask', which would not be applied.*completion_mask"),
        ({"position_ids": [0, 1, 0, 1]}, "holds several documents"),
        ({"seq_lengths": [2, 2]}, "holds several documents"),
    ],
)
@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_what_a_record_says_is_never_dropped_in_silence(cli, more, message, name):
    records = [{"input_ids": [5, 6, 7, 8], **more}]
    if name == "in.jsonl":
        write_records(name, records)
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), name)
    assert re.search(message, cli.error("tokenize", name, "--out", "out"))


def test_the_positions_of_padding_do_not_look_like_packing(cli):
    more = {"position_ids": [0, 1, 2, 0], "attention_mask": [1, 1, 1, 0], "seq_lengths": [3]}
    write_records("in", [{"input_ids": [5, 6, 7, 0], **more}])
    cli.ok(*TOKENIZE)
    assert documents_in("out") == [[5, 6, 7]]


@pytest.mark.parametrize("damage", [{"shards": [1]}, {"shards": [{}]}, {"vocab_size": "x"}])
def test_a_manifest_with_wrong_types_is_called_damaged(cli, damage):
    write_records("in", rows(input_ids=IDS))
    cli.ok(*TOKENIZE)
    path = Path("out/tokenize.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    assert "tokenize.json is damaged" in cli.error(*TOKENIZE)
    assert "tokenize.json is damaged" in cli.run("check", "out/recipe.toml").out
