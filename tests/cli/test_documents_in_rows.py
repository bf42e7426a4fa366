"""What `index`, `check`, `plan` and `show` say of documents, masks and lengths."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pipeline_data import Phase, Recipe, Source, TokenFileError, TokenStream
from pipeline_data.corpus import source_files
from tests import corpora
from tests.cli.support import write_bpe
from tests.corpora import counting_source, documents, write_megatron, write_npy, write_raw
from tests.specification import rows_of

TOKENS = documents(3000, 0)


def save(*sources, **options):
    recipe = Recipe(sources, **{"seq_len": 8, "global_batch_size": 4, "eot_token_id": 0, **options})
    Path("r.toml").write_text(recipe.to_toml())
    return recipe


@pytest.mark.parametrize("index_dir", [None, "indexes"])
def test_index_spares_the_scan_and_changes_neither_rows_nor_state(cli, monkeypatch, index_dir):
    paths = [
        write_npy("x/a.npy", TOKENS),
        write_npy("y/a.npy", TOKENS[::-1]),
        corpora.write_olmo("b.npy", TOKENS + 1, lengths=[1000] * 3),
        write_megatron("c", TOKENS[1:]),
    ]
    recipe = save(
        Source("a", ["x", "y", *paths[2:]], dtype="uint32", packing="best_fit", index_dir=index_dir)
    )
    scanned = TokenStream(recipe)
    written = cli.json("index", "r.toml")["written"]
    assert [Path(file["path"]).parent.name == "indexes" for file in written] == [
        bool(index_dir)
    ] * 3
    assert cli.ok("index", "r.toml") == "Already indexed: 4 files.\n"
    monkeypatch.setattr(source_files, "MOST_SCANNED_BYTES", 0)
    indexed = TokenStream(recipe)
    assert all(rows_of(indexed, step) == rows_of(scanned, step) for step in range(20))
    assert indexed.state_at(9) == scanned.state_at(9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: write_npy("a.npy", np.r_[TOKENS[:-1], 77]), "is stale.*contents"),
        (
            lambda: save(Source("a", "a.npy", packing="best_fit"), eot_token_id=1),
            "is stale.*delimiters",
        ),
        (lambda: os.truncate("a.npy.ends", 100), "is damaged"),
    ],
)
def test_a_side_file_that_does_not_fit_is_an_error_until_it_is_written_again(cli, change, message):
    save(Source("a", write_npy("a.npy", TOKENS), packing="best_fit"))
    cli.ok("index", "r.toml")
    change()
    with pytest.raises(TokenFileError, match=f"a.npy.ends {message}.*pipeline_data index"):
        TokenStream(Recipe.from_toml("r.toml"))
    assert "Wrote the ends of" in cli.ok("index", "r.toml")
    assert TokenStream(Recipe.from_toml("r.toml")).batch(0)


def test_index_leaves_no_part_of_a_file_and_names_its_faults(cli):
    path = corpora.write_olmo("a.npy", TOKENS, lengths=[2000, 2000])
    save(Source("a", path, dtype="uint32"))
    assert "a.csv.gz is damaged" in cli.error("index", "r.toml")
    assert sorted(os.listdir()) == ["a.csv.gz", "a.npy", "r.toml"]
    save(Source("b", write_npy("b.npy", TOKENS), index_dir="a.npy/x"))
    assert "index_dir that you can write to" in cli.error("index", "r.toml")
    assert "one of 'b', not 'c'" in cli.error("index", "r.toml", "--source", "c")
    save(Source("b", "b.npy"), eot_token_id=None)
    assert "Nothing tells the documents" in cli.error("index", "r.toml")


def test_check_finds_an_index_that_disagrees_with_the_delimiters(cli):
    path = write_megatron(
        "cut", [1, 2, 3, 0, 4, 5, 6, 7, 8, 9, 1, 2, 0, 3, 4, 5, 0], lengths=[4, 6, 3, 4]
    )
    for arguments in (["cut", "--delimiter", 0], ["r.toml", "--full"]):
        save(Source("a", path))
        (problem,) = cli.json("check", *arguments, status=1)["problems"]
        assert "has 4 documents" in problem["message"] and "but 3 delimiters" in problem["message"]
    save(Source("a", path, boundaries="index"))
    assert "Its source follows the index" in cli.json("check", "r.toml")["warnings"][0]


@pytest.mark.parametrize(
    ("tokens", "delimiter", "found"),
    [
        ([1, 2, 3, 4, 5, 6], "eot_token_id", "0 delimiters"),
        ([1, 0, 3, 4, 5, 6], "eot_token_id", "1 delimiter"),
        ([1, 2, 3, 4, 5, 0], "eot_token_id", "1 delimiter"),
        ([0, 2, 3, 4, 0, 6], "bos_token_id", "2 delimiters"),
        ([1, 2, 3, 4, 0, 6], "bos_token_id", "1 delimiter"),
    ],
)
def test_check_counts_only_delimiters_that_are_there(cli, tokens, delimiter, found):
    path = write_megatron("a", tokens, lengths=[2, 2, 2])
    save(Source("a", path, packing="whole"), **{"eot_token_id": None, delimiter: 0})
    assert f"but {found} at their ends" in cli.json("check", "r.toml")["warnings"][0]


def test_check_finds_shuffled_chunks_in_a_sample_and_passes_an_opening_delimiter(cli):
    tokens = documents(1_200_000, 0, mean_length=500)
    corpora.write_datatrove("chunks.ds", tokens, lengths=[1000] * 1200)
    out = cli.run("check", "chunks.ds", "--delimiter", 0).out
    assert "index: " in out and "in a sample of" in out and 'boundaries="index"' in out
    write_megatron("opening", [0, 1, 2, 0, 3, 0, 4], lengths=[3, 2, 2])
    assert cli.json("check", "opening", "--delimiter", 0)["warnings"] == []


def test_check_reports_every_mask_that_does_not_fit(cli):
    masks = {"good": TOKENS % 2, "short": TOKENS[1:] % 2, "zero": TOKENS * 0, "odd": TOKENS}
    for name, mask in masks.items():
        write_raw(f"{write_npy(f'a/{name}.npy', TOKENS)}.loss", mask, "uint8")
    problems = cli.json("check", "a", "--allow", "same_tokens", status=1)["problems"]
    assert sorted((p["kind"], Path(p["file"]).name) for p in problems) == [
        ("mask", f"{name}.npy.loss") for name in ("odd", "short", "zero")
    ]


def test_check_warns_of_a_source_that_validation_lacks(cli):
    save(
        *(
            Source(str(n), write_npy(f"{n}.npy", TOKENS + (TOKENS > 0) * n), validation_tokens=n)
            for n in (3, 30)
        )
    )
    assert "warning: Source '3' is missing from validation" in cli.ok("check", "r.toml")


@pytest.mark.parametrize(
    "options", [{}, {"packing": "best_fit"}, {"packing": "whole", "overlong": "truncate"}], ids=str
)
def test_plan_gives_the_padding_cuts_and_targets_that_a_pass_has(cli, options):
    lengths = [5] * 200 + [30] * 3
    path = write_megatron("a", 1 + np.arange(1090), lengths=lengths)
    write_raw("a.bin.loss", np.arange(1090) % 5 > 1, "uint8")
    recipe = save(Source("a", path, boundaries="index", **options))
    (source,) = cli.json("plan", "r.toml")["sources"]
    stream = TokenStream(replace(recipe, global_batch_size=source["windows"]))
    batch, pieces = stream.batch(0), stream.pieces(0)
    assert source["padding"] == pytest.approx(np.mean(batch.input_ids == 0))
    assert source["targets"] == pytest.approx(np.mean(batch.targets != -100))
    cut = {at // 5 for at in pieces.offset if at % 5 and at < 1000}
    assert source["cut_documents"] == pytest.approx(len(cut) / 200, abs=0.01)
    assert ('packing="whole" cuts none' in cli.ok("plan", "r.toml")) == (
        "best_fit" in options.values()
    )


def test_plan_counts_the_tokens_that_a_new_pass_repeats(cli):
    phases = [Phase(5, seq_len=4), Phase(8, seq_len=16)]
    stream = TokenStream(save(counting_source(".", "a", [641]), phases=phases, eot_token_id=None))
    before, new_pass = (
        {token for step in steps for token in stream.batch(step).targets.flat}
        for steps in (range(8), range(8, 18))
    )
    plan = cli.json("plan", "r.toml", "--tokens", 256 + 640)
    assert (plan["steps"], plan["sources"][0]["first_repeat_step"]) == (19, 8)
    assert plan["sources"][0]["repeated_tokens"] == len(before & new_pass) == 208
    assert [phase["seq_len"] for phase in plan["phases"]] == [8, 4, 16]
    assert "will repeat the 208 tokens" in cli.ok("plan", "r.toml")


def test_plan_shows_a_ramp_as_one_line_and_suggests_settings_for_a_layout(cli):
    ramp = {"start": 4, "increment": 4, "samples": 400}
    path = write_megatron("a", documents(50_000, 0, mean_length=20))
    save(
        Source("a", path, packing="best_fit"),
        seq_len=64,
        global_batch_size=32,
        batch_size_ramp=ramp,
    )
    layout = ["--steps", 100, "--dp", 4]
    out = cli.ok("plan", "r.toml", *layout)
    assert out.count("\nSteps ") == 2 and "a ramp from 4 to 28 rows" in out
    assert "with balance=True" in out and "try max_segments=" in out
    (gain,) = cli.json("plan", "r.toml", *layout)["layout"]["balance"]
    assert 1 <= gain["imbalance"] < gain["imbalance_without_balance"] and gain["time_saved"] > 0
    assert "must be at most 4,096" in cli.run("plan", "r.toml", "--pp", "1e9").err


def test_show_marks_pieces_padding_masks_and_special_tokens(cli):
    write_bpe("tokenizer.json")
    Tokenizer = pytest.importorskip("tokenizers").Tokenizer
    t, h, opening, closing, special = map(
        Tokenizer.from_file("tokenizer.json").token_to_id, ["t", "h", "</", "s>", "</s>"]
    )
    path = write_megatron("a", [t, special, opening, closing, h, t, h], lengths=[5, 2])
    write_raw("a.bin.loss", [0, 0, 1, 1, 1, 1, 1], "uint8")
    save(Source("a", path, packing="whole", pad_to_multiple=2), seq_len=10, eot_token_id=None)
    out = cli.ok("show", "r.toml", "--step", 0, "--rows", 0, "--tokenizer", "tokenizer.json")
    assert out.splitlines()[-8:] == [
        "--- row 0, segment 0: 6 tokens from 0, the piece at offset 0, the last 1 padding",
        "--- document 0",
        "masked: t\\special(</s>)",
        "target: </s>h <end of document>",
        "--- row 0, segment 1: 2 tokens from 6, the piece at offset 5",
        "--- document 1",
        "th <end of document>",
        "--- row 0, segment 2: 2 tokens from 8, all padding",
    ]


def test_file_names_reach_the_terminal_escaped(cli):
    write_npy("a/x.npy", TOKENS)
    write_npy("a/\x1b[2J_index.npy", TOKENS)
    save(Source("a", "a"))
    for arguments in (["plan", "r.toml"], ["plan", "r.toml", "\x1b[2J"]):
        err = cli.run(*arguments).err
        assert "\\x1b[2J" in err and "\x1b" not in err
