"""What `tokenize.json` and datatrove's metadata know is asked."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers

from pipeline_data import FillInTheMiddle, ReadOnceDataset, Source, TokenFileError
from tests.cli.support import texts, write_bpe, write_jsonl
from tests.corpora import documents, stream_of, write_datatrove

from .support import chats, copy, targets_of, tokenize_chats


def tokenize_text(cli, out, tokenizer, seed):
    write_jsonl(f"{out}.jsonl", texts(20, seed=seed))
    eot = ["--eot-token", "</s>"] if tokenizer != "bytes" else []
    cli.ok("tokenize", f"{out}.jsonl", "--out", out, "--tokenizer", tokenizer, *eot)


def swap_two_ids(path):
    definition = json.loads(Path(path).read_text())
    vocab = definition["model"]["vocab"]
    vocab["a"], vocab["t"] = vocab["t"], vocab["a"]
    Path(path).write_text(json.dumps(definition))


@pytest.mark.parametrize("other", ["bytes", "swapped.json"])
def test_two_tokenizers_do_not_mix(cli, other):
    write_bpe("base.json")
    write_bpe("swapped.json")
    swap_two_ids("swapped.json")
    tokenize_text(cli, "a", "base.json", 0)
    tokenize_text(cli, "b", other, 1)
    for make in (
        lambda: stream_of(Source("a", ["a", "b"])),
        lambda: stream_of(Source("a", "a"), Source("b", "b")),
        lambda: stream_of(Source("a", "a", validation_paths="b")),
        lambda: ReadOnceDataset(["a/shard-000000", "b/shard-000000"], 8, [1, 1], 0, 1, 0),
    ):
        with pytest.raises(TokenFileError, match="two tokenizers. The id .* is .* in one and"):
            make()
    assert "two tokenizers" in cli.run("check", "a", "b").out
    assert len(stream_of(Source("a", ["a", "b"]), allow="mixed_tokenizers").files) == 2
    tokenize_text(cli, "c", "base.json", 1)
    assert len(stream_of(Source("a", ["a", "c"])).files) == 2


def test_fill_in_the_middle_needs_the_tokenizer_that_wrote_the_files(cli):
    def filling(tokenizer, **options):
        transform = FillInTheMiddle(901, 902, 903, tokenizer=tokenizer)
        return stream_of(Source("a", "a", transforms=[transform]), eot_token_id=0, **options)

    base = tokenizers.ByteLevelBPETokenizer()
    base.train_from_iterator(texts(20), 275, show_progress=False, special_tokens=["</s>"])
    for name in ("base.json", "swapped.json"):
        base.save(name)
    swap_two_ids("swapped.json")
    tokenize_text(cli, "a", "base.json", 0)
    base.add_special_tokens(["<pre>", "<mid>", "<suf>"])
    assert filling("base.json").files and filling(base).files
    with pytest.raises(TokenFileError, match="would garble .* is 'a' there, but 't' for the"):
        filling("swapped.json")
    assert filling("swapped.json", allow="mixed_tokenizers").files


def test_a_base_models_and_its_chat_models_tokenizer_mix(cli):
    write_bpe("base.json", special=("</s>", "<reserved>"))
    write_bpe("chat.json", special=("</s>", "<|turn|>", "<|tool|>"))
    tokenize_text(cli, "a", "base.json", 0)
    tokenize_text(cli, "b", "chat.json", 1)
    assert len(stream_of(Source("a", "a"), Source("b", "b")).files) == 2
    Path("b/tokenizer.json").unlink()
    with pytest.raises(TokenFileError, match="put its tokenizer.json into .*/b"):
        stream_of(Source("a", "a"), Source("b", "b"))


def test_datatroves_names_are_compared_by_their_definitions(cli):
    for seed, name in enumerate(["base", "chat", "base"]):
        path = write_datatrove(f"{name}/{seed}.ds", documents(500, seed))
        Path(f"{path}.metadata").write_text(f"org/{name}|2\n500\n")
    assert len(stream_of(Source("a", "base")).files) == 2
    with pytest.raises(TokenFileError, match="two tokenizers.*put its tokenizer.json into"):
        stream_of(Source("a", ["base", "chat"]))
    write_bpe("base/tokenizer.json")
    write_bpe("chat/tokenizer.json", special=("</s>", "<|turn|>"))
    assert len(stream_of(Source("a", ["base", "chat"])).files) == 3
    copy("chat/*.ds*", "base")
    with pytest.raises(TokenFileError, match="a folder of their own"):
        stream_of(Source("a", "base"))
    for path in Path("base").glob("1.ds*"):
        path.unlink()
    swap_two_ids("chat/tokenizer.json")
    with pytest.raises(TokenFileError, match="'a' in one and 't' in the other"):
        stream_of(Source("a", ["base", "chat"]))


@pytest.mark.parametrize(
    "paths", ["a [1]", "a [1]/*.bin", "a*", "*/shard-00000?", ".", "a [1]/**/*.bin"]
)
def test_a_folder_that_has_lost_shards(cli, paths):
    answers = tokenize_chats(cli, "a [1]")
    shutil.rmtree("in-0")
    Path(".away").mkdir()
    for path in Path("a [1]").glob("shard-00000[12].*"):
        path.rename(".away" / Path(path.name))
    with pytest.raises(TokenFileError, match="lost 2 of .*000001.bin, shard-000002.bin. Copy"):
        chats(paths)
    assert len(chats("a [1]/shard-00000[03].bin").files) == 2  # this asks for no lost one
    assert set(targets_of(chats(paths, "missing_files"))) < set(answers)
    copy(".away/*", "a [1]")
    assert targets_of(chats(paths)) == answers


@pytest.mark.parametrize("paths", ["out", "out/*.bin", "out/in-*", "*/in-0-00000?"])
def test_an_unfinished_run_with_a_source_for_each_folder(cli, paths):
    tokenize_chats(cli, "first")
    shutil.copytree("in-0", "sources/in-0")
    command = ["tokenize", "sources", "--out", "out", "--shard-bytes", 600, "--source-per-folder"]
    cli.ok(*command)
    shutil.rmtree("in-0")
    expected, manifest = targets_of(chats(paths)), Path("out/tokenize.json")
    text = manifest.read_text().replace('"finished": true', '"finished": false')
    for content, message in (("{", "is damaged"), (text, "has not finished .* Run it again")):
        manifest.write_text(content)
        with pytest.raises(TokenFileError, match=message):
            chats(paths)
    cli.ok(*command)
    assert targets_of(chats(paths)) == expected != []


def test_another_shard_under_a_known_name(cli):
    tokenize_chats(cli)
    for ending in (".bin", ".idx", ".bin.loss"):
        shutil.copy(f"out/shard-000003{ending}", f"out/shard-000000{ending}")
    with pytest.raises(TokenFileError, match="000000.bin has .* but `tokenize` wrote"):
        chats("out")


@pytest.mark.parametrize("ending", [".bin", ".idx", ".bin.loss"])
def test_a_full_check_finds_one_flipped_bit(cli, ending):
    tokenize_chats(cli)
    path = Path(f"out/shard-000001{ending}")
    data = bytearray(sound := path.read_bytes())
    data[34 if ending == ".idx" else len(data) // 2 & ~1] ^= 1
    path.write_bytes(data)
    [problem] = cli.json("check", "out/recipe.toml", "--full", status=1)["problems"]
    assert problem["kind"] == "checksum" and str(path) in problem["message"]
    path.write_bytes(sound)
    assert cli.json("check", "out/recipe.toml", "--full")["ok"]
