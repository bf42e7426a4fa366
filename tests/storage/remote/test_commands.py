"""The commands and the demo, on a corpus in a bucket."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from pipeline_data import (
    Phase,
    PipelineLoader,
    Recipe,
    RecipeError,
    Source,
    TokenFileError,
    TokenStream,
    TokenWriter,
)
from pipeline_data.corpus import source_files
from tests import corpora
from tests.cli.conftest import cli  # noqa: F401
from tests.cli.support import (
    documents_in,
    origins_in,
    texts,
    write_bpe,
    write_jsonl,
    write_records,
    write_table,
)
from tests.storage.remote.support import NO_HEDGES, all_that_shows
from tools.servers.messages import error

# ruff: noqa: F811
pytestmark = pytest.mark.slow


def write_recipe(*sources, **options):
    recipe = Recipe(sources, seq_len=16, global_batch_size=8, eot_token_id=0, **options)
    Path("recipe.toml").write_text(recipe.to_toml())
    return recipe


def requests_of_a_run(folder, recipe, steps):
    stream = TokenStream(recipe)
    folder.proxy.take_records()
    assert len(list(PipelineLoader(stream, micro_batch_size=4, end_step=steps))) == steps
    return len(folder.proxy.take_records())


@pytest.mark.parametrize("tokenizer", [[], ["--tokenizer", "bpe.json", "--eot-token", "</s>"]])
def test_a_folder_of_tokenize_is_the_same_in_a_bucket(cli, folder, tokenizer):
    write_jsonl("texts.jsonl", texts(300))
    write_bpe("bpe.json")
    cli.ok("tokenize", "texts.jsonl", "--out", folder.path / "web", *tokenizer)
    for command, end, *options in [
        ("check", "/recipe.toml"),
        ("check", "", "--full"),
        ("show", "/recipe.toml", "--step", 1, "--rows", 0),
    ]:
        local = json.dumps(cli.json(command, f"{folder.path}/web{end}", *options))
        remote = json.dumps(cli.json(command, f"{folder.url}/web{end}", *options))
        assert remote == local.replace(str(folder.path), folder.url)
    assert "sat" in remote


def test_inputs_in_a_bucket_give_the_documents_of_local_ones(cli, folder):
    records = [{"text": text} for text in texts(3000)]
    write_records(folder.path / "in/a.jsonl", records)
    packed = gzip.compress((folder.path / "in/a.jsonl").read_bytes())
    (folder.path / "in/b.jsonl.gz").write_bytes(packed)
    (folder.path / "in/c.json").write_text(json.dumps(records))
    write_table(folder.path / "in/d.parquet", records[:50])
    (folder.path / "in/e.csv").write_text("text\na\n")
    (folder.path / "in/f.txt").write_text("b")
    cli.ok("tokenize", folder.path / "in", "--out", "local")
    folder.proxy.take_records()
    cli.ok("tokenize", f"{folder.url}/in", "--out", "remote", "--storage-option", "max_requests=4")
    assert len(folder.proxy.take_records()) < 50
    for task in range(5):
        cli.ok("tokenize", f"{folder.url}/in/*.*", "--out", "tasks", "--task", f"{task}/5")
    for out in ("remote", "tasks"):
        assert (documents_in(out), origins_in(out)) == (documents_in("local"), origins_in("local"))
    cli.ok("tokenize", f"{folder.web_url}/in/a.jsonl?sig=hush", "--out", "web")
    assert documents_in("web") == documents_in("local")[:3000]
    assert b"hush" not in gzip.decompress(Path("web/shard-000000.origins.jsonl.gz").read_bytes())
    assert "in/none.jsonl" in cli.error("tokenize", f"{folder.url}/in/none.jsonl", "--out", "no")


def test_a_recipe_in_a_bucket_has_paths_relative_to_it(folder):
    text = (
        'seq_len = 4\nglobal_batch_size = 4\n[[sources]]\nname = "a"\npaths = [".", "../b", "/c"]'
    )
    recipe = Recipe.from_toml(folder.put("web/recipe.toml", text.encode()))
    assert recipe.sources[0].paths == ("s3://bucket/web", "s3://bucket/b", "/c")
    with pytest.raises(RecipeError, match="^s3://bucket/no.toml: It does not exist"):
        Recipe.from_toml("s3://bucket/no.toml")


def test_plan_counts_the_requests_of_windows_exactly(cli, folder):
    for name in ("web", "code", "disk"):
        corpora.write_npy(folder.path / f"{name}.npy", corpora.documents(9000, 0))
    corpora.write_npy(folder.path / "code.npy.loss", np.ones(9000), "bool")
    recipe = write_recipe(
        Source("web", f"{folder.url}/web.npy", weight=2, storage_options=NO_HEDGES),
        Source("code", f"{folder.url}/code.npy", weight=1, storage_options=NO_HEDGES),
        Source("disk", folder.path / "disk.npy", weight=1),
        phases=[Phase(5, global_batch_size=16, seq_len=8, skip_steps=2, weights={"code": 1})],
    )
    report = cli.json("plan", "recipe.toml", "--steps", 8)["requests"]
    assert (report["total"], report["is_exact"]) == (requests_of_a_run(folder, recipe, 8), True)
    assert [phase["per_step"] for phase in report["phases"]] == [8, 32]
    assert "Object storage gets 136 requests" in cli.ok("plan", "recipe.toml", "--steps", 8)
    write_recipe(recipe.sources[2])
    assert cli.json("plan", "recipe.toml")["requests"] is None


def test_plan_estimates_the_requests_of_packed_rows(cli, folder):
    tokens = corpora.documents(400_000, 0)
    corpora.write_datatrove(folder.path / "a.ds", tokens, index=False)
    ends = np.union1d(np.flatnonzero(tokens == 0) + 1, [len(tokens)])
    corpora.write_raw(folder.path / "a.ds.index", ends, "<u8")
    recipe = write_recipe(Source("web", folder.url, packing="best_fit", storage_options=NO_HEDGES))
    report = cli.json("plan", "recipe.toml", "--steps", 30)["requests"]
    assert not report["is_exact"]
    assert report["total"] == pytest.approx(requests_of_a_run(folder, recipe, 30), rel=0.15)


@pytest.mark.parametrize("index_dir", [None, "{bucket}/ends", "ends"])
def test_index_writes_into_a_bucket_or_onto_a_disk(cli, bucket, monkeypatch, index_dir):
    path = corpora.write_npy("web/a.npy", corpora.documents(9000, 0))
    local = TokenStream(write_recipe(Source("web", path, packing="best_fit")))
    options = {"endpoint": bucket.client.meta.endpoint_url}  # the proxy takes no uploads
    index_dir = index_dir and index_dir.format(bucket=bucket.url)
    url = bucket.upload(path.parent)
    recipe = write_recipe(
        Source("web", url, packing="best_fit", index_dir=index_dir, storage_options=options)
    )
    monkeypatch.setattr(source_files, "MOST_SCANNED_BYTES", 0)
    with pytest.raises(TokenFileError, match="index RECIPE"):
        TokenStream(recipe)
    assert [len(cli.json("index", "recipe.toml")["written"]) for _ in range(2)] == [1, 0]
    stream = TokenStream(recipe)
    assert np.array_equal(stream.batch(3).targets, local.batch(3).targets)
    assert stream.state_at(3) == local.state_at(3)


def test_index_without_permission_to_write(cli, folder):
    corpora.write_npy(folder.path / "a.npy", corpora.documents(900, 0))
    write_recipe(Source("web", folder.url, packing="best_fit"))
    folder.proxy.configure(lambda r: error(403, "AccessDenied") if r.method == "PUT" else None)
    message = cli.error("index", "recipe.toml")
    assert "permission is denied" in message and "an index_dir that you can write to" in message


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", "{}/a.bin?sig=hush"],
        ["check", "{}/a.toml?sig=hush", "--dtype", "uint16"],
        ["plan", "{}/a.toml?sig=hush"],
        ["plan", "a.toml", "{}/a.toml?sig=hush"],
        ["tokenize", "{}/a.jsonl?sig=hush", "--out", "out"],
        ["tokenize", "a.jsonl", "--out", "{}/out?sig=hush"],
    ],
)
def test_no_command_shows_a_signature(cli, folder, arguments):
    result = cli.run(*(argument.format(folder.web_url) for argument in arguments))
    assert result.status and folder.web_url in result.out + result.err
    assert "hush" not in result.out + result.err


@pytest.mark.parametrize(
    "source", ["{0}", {"name": "a", "paths": ["{0}", 3]}, {"name": "a", "index_dir": ["{0}"]}]
)
def test_a_malformed_recipe_shows_no_signature(source):
    source = json.loads(json.dumps(source).replace("{0}", "https://host/a?sig=hush"))
    source = {"paths": "a"} | source if isinstance(source, dict) else source
    with pytest.raises(RecipeError, match=r"https://\.\.\.") as caught:
        Recipe.from_dict({"seq_len": 4, "global_batch_size": 4, "sources": [source]})
    assert "hush" not in all_that_shows(caught.value)


def test_a_writer_does_not_take_a_url_for_a_folder(cli):
    with pytest.raises(TokenFileError, match="must be a local path"):
        TokenWriter("s3://bucket/web", vocab_size=10)
