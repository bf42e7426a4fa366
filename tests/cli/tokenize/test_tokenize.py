import fcntl
import os
import subprocess
import time
from pathlib import Path

import pytest

from pipeline_data import Recipe, TokenFileError, TokenStream

from ..support import (
    COMMAND,
    ENVIRONMENT,
    as_bytes,
    contents,
    documents_in,
    texts,
    write_bpe,
    write_jsonl,
)

DOCUMENTS = texts(40)
SHARDED = ["tokenize", "in.jsonl", "--shard-bytes", "1500", "--out"]


@pytest.fixture
def whole(cli):
    """The files of a run that nothing has disturbed."""
    write_jsonl("in.jsonl", DOCUMENTS)
    cli.ok(*SHARDED, "whole")
    assert documents_in("whole") == as_bytes(DOCUMENTS)
    return contents("whole")


@pytest.mark.parametrize("text", ["a", "a few words", "long " * 10000])
def test_the_recipe_runs_as_it_is_after_a_move(cli, text):
    Path("in.txt").write_text(text)
    cli.ok("tokenize", "in.txt", "--out", "out")
    os.rename("out", "moved [1]")
    stream = TokenStream(Recipe.from_toml("moved [1]/recipe.toml"))
    assert (stream.recipe.eot_token_id, stream.recipe.vocab_size) == (256, 257)
    assert stream.files[0].dtype == "uint16"
    assert bytes(stream.batch(100).input_ids[0].tolist()).decode() in text


def test_the_recipe_misses_a_lost_shard(whole):
    for path in Path("whole").glob("shard-000001.*"):
        path.unlink()
    with pytest.raises(TokenFileError, match="shard-000001.bin does not exist"):
        TokenStream(Recipe.from_toml("whole/recipe.toml"))


@pytest.mark.slow
def test_the_output_is_the_same_for_any_number_of_workers(cli):
    write_jsonl("in.jsonl", texts(25_000, 1))  # a dozen batches, so that the workers overtake
    write_bpe("bpe.json")
    for workers in (1, 2, 7):
        cli.ok(
            "tokenize",
            "in.jsonl",
            "--out",
            workers,
            "--workers",
            workers,
            "--tokenizer",
            "bpe.json",
        )
    assert contents("1") == contents("2") == contents("7")


def test_a_stop_at_any_rename_leaves_whole_shards_and_a_rerun_the_same_bytes(
    cli, whole, monkeypatch
):
    replace = os.replace
    num_renames = 4 * sum(name.endswith(".bin") for name in whole) + 2
    for stop in range(num_renames):
        calls, out = iter(range(num_renames)), Path(f"out{stop}")

        def stopping(*paths, calls=calls, stop=stop):
            if next(calls) == stop:
                raise KeyboardInterrupt
            replace(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", stopping)
            assert cli.run(*SHARDED, out).status == 130
        finished = {path: path.stat().st_ino for path in out.glob("*.bin")}
        for path in finished:
            assert path.read_bytes() == whole[path.name]
            assert path.with_suffix(".idx").exists()
        assert not (out / "recipe.toml").exists()
        summary = cli.ok(*SHARDED, out)
        assert (f"({len(finished)} kept" in summary) == bool(finished)
        assert contents(out) == whole
        assert finished == {path: path.stat().st_ino for path in finished}


@pytest.mark.slow
def test_a_killed_run_ends_with_the_same_bytes(cli):
    write_jsonl("in.jsonl", texts(20000))
    write_bpe("bpe.json")
    arguments = ["tokenize", "in.jsonl", "--tokenizer", "bpe.json", "--shard-bytes", "1e5", "--out"]
    with subprocess.Popen([*COMMAND, *arguments, "out"], env=ENVIRONMENT) as process:
        while process.poll() is None and not Path("out/shard-000001.bin").exists():
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -9
    assert "has not finished" in cli.run("check", "out").out
    assert "kept from an earlier run" in cli.ok(*arguments, "out")
    cli.ok(*arguments, "whole")
    assert contents("out") == contents("whole")


def test_mending_a_bad_line_keeps_the_shards_before_it(cli, whole):
    write_jsonl("in.jsonl", [*DOCUMENTS[:-1], None])
    assert "line 40" in cli.error(*SHARDED, "out")
    write_jsonl("in.jsonl", DOCUMENTS)
    assert "(3 kept" in cli.ok(*SHARDED, "out")
    assert contents("out") == whole


def test_a_rerun_restores_a_lost_shard_and_leaves_an_edited_recipe(cli, whole):
    Path("whole/shard-000001.bin").unlink()
    Path("whole/recipe.toml").write_text("mine")
    cli.ok(*SHARDED, "whole")
    assert contents("whole") == whole | {"recipe.toml": b"mine"}


@pytest.mark.parametrize(
    ("documents", "options", "cause"),
    [
        ([DOCUMENTS[0].swapcase(), *DOCUMENTS[1:]], [], "differs in shard-000000"),
        ([*DOCUMENTS, "more"], [], "goes on after the last"),
        ([""], [], "ends before shard-000000"),
        (DOCUMENTS, ["--shard-bytes", "9"], "another --shard-bytes"),
        (DOCUMENTS, ["--tokenizer", "bpe.json"], "another --tokenizer"),
    ],
)
def test_another_corpus_is_not_overwritten(cli, whole, documents, options, cause):
    write_jsonl("in.jsonl", documents)
    write_bpe("bpe.json")
    assert cause in cli.error(*SHARDED, "whole", *options)
    assert contents("whole") == whole


def test_a_finished_corpus_does_not_grow_behind_its_recipe(cli):
    arguments = ["tokenize", "in.jsonl", "--shard-bytes", "1", "--out", "out"]
    write_jsonl("in.jsonl", ["a"])
    cli.ok(*arguments)
    write_jsonl("in.jsonl", ["a", "b"])
    assert "goes on after the last" in cli.error(*arguments)


def test_a_folder_with_other_data_or_in_use_is_refused(cli, whole):
    assert "holds other data, such as in.jsonl" in cli.error(*SHARDED, ".")
    assert "is a file" in cli.error(*SHARDED, "in.jsonl")
    with open("whole/.lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "Another `tokenize`" in cli.error(*SHARDED, "whole")
    Path("whole/tokenize.json").write_text('{"version": 4}')
    assert "has version 4" in cli.error(*SHARDED, "whole")
    Path("whole/tokenize.json").write_text("[]")
    assert "is damaged" in cli.error(*SHARDED, "whole")
