import gzip
import json
import random
from pathlib import Path

import numpy as np
import pytest

from pipeline_data import Recipe, TokenStream
from pipeline_data.cli.find import texts as find_texts

from .support import texts, write_bpe, write_records, write_table

TEXTS = texts(40, num_words=8)
RECIPE = "out/recipe.toml"


def tokenize(cli, *options):
    records = [{"id": f"id-{number}", "text": text} for number, text in enumerate(TEXTS)]
    write_records("in.jsonl", [{"id": "empty", "text": ""}, *records])
    cli.ok("tokenize", "in.jsonl", "--out", "out", "--shard-bytes", 500, "--workers", 1, *options)


def numbers(report):
    return [document["document"] for document in report["documents"]]


def write_byte_level(path):
    import tokenizers

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(TEXTS, 300, show_progress=False, special_tokens=["</s>"])
    tokenizer.save(path)


@pytest.mark.parametrize("write", [None, write_bpe, write_byte_level])
def test_a_text_is_found_wherever_it_begins_and_ends(cli, monkeypatch, write):
    monkeypatch.setattr(find_texts, "_BLOCK_TOKENS", 50)
    monkeypatch.setattr(find_texts, "_JOB_TOKENS", 150)
    if write:
        write("tokenizer.json")
    tokenize(cli, *["--tokenizer", "tokenizer.json"] * bool(write))
    choose = random.Random(0)
    cuts = [(choose.choice(TEXTS), choose.randrange(20), choose.randint(1, 25)) for _ in range(300)]
    wanted = {text[start : start + size].strip() for text, start, size in cuts} - {""}
    wanted |= {"the 4 the", (TEXTS[0][-3:] + TEXTS[1][:9]).strip()}
    write_records("wanted.jsonl", [{"question": text} for text in wanted])
    report = cli.json("find", RECIPE, "--texts", "wanted.jsonl", "--key", "question", "--steps", 0)
    found = {(own["document"], text) for own in report["documents"] for text in own["matches"]}
    assert found == {(n, text) for n, whole in enumerate(TEXTS) for text in wanted if text in whole}
    assert set(report["not_found"]) == wanted - {text for _, text in found} != set()


def test_a_special_token_is_found_by_its_whole_name_alone(cli):
    tokenize(cli)
    assert numbers(cli.json("find", RECIPE, "--text", "text")) == []
    assert numbers(cli.json("find", RECIPE, "--text", " 17<|endoftext|>")) == [17]


def test_a_text_of_unknown_tokens_does_not_find_other_unknown_ones(cli):
    import tokenizers

    model = tokenizers.models.WordLevel({"</s>": 0, "<unk>": 1, "the": 2}, unk_token="<unk>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    tokenize(cli, "--tokenizer", "tokenizer.json")
    assert "leaves nothing of 'zebra'" in cli.error("find", RECIPE, "--text", "zebra")


def test_it_gives_the_origin_the_text_and_the_steps(cli):
    tokenize(cli)
    (found,) = cli.json("find", RECIPE, "--text", " 17", "--steps", 9)["documents"]
    assert found["origin"] == {"file": str(Path("in.jsonl").resolve()), "record": 19, "id": "id-17"}
    steps = TokenStream(Recipe.from_toml(RECIPE)).steps_of("text", 17, end_step=9)
    assert (found["source"], found["document"]) == ("text", 17) and " 17" in found["text"]
    assert found["steps"] == [*map(list, steps)] != []
    step, row = steps[0]
    printed = cli.ok("find", RECIPE, "--document", 17, "--steps", 9)
    assert f"step {step} row {row}" in printed and "record 19 of" in printed
    shown = cli.json("show", RECIPE, "--step", step, "--rows", row)["rows"][0]
    assert (17, found["origin"]) in [(own["document"], own["origin"]) for own in shown["documents"]]
    assert shown["pieces"][0]["document"] == shown["documents"][0]["document"]


@pytest.mark.parametrize("name", ["ids.txt", "ids.csv", "ids.json", "ids.parquet"])
@pytest.mark.parametrize("out", ["list.txt", "list.npy"])
def test_ids_become_a_list(cli, name, out):
    tokenize(cli)
    ids = ["id-30", "empty", "id-2"]
    Path("ids.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(ids)).encode())
    Path("ids.csv").write_text("score;id\n" + "".join(f"0,9;{own}\n" for own in ids))
    Path("ids.json").write_text(json.dumps([{"id": own} for own in ids]))
    write_table("ids.parquet", [{"id": own} for own in ids])
    report = cli.json("find", RECIPE, "--ids", name, "--out", out)
    assert (numbers(report), report["not_found"]) == ([2, 30], ["empty"])
    assert (np.load if out.endswith("npy") else np.loadtxt)(out).tolist() == [2, 30]
    assert "is not overwritten" in cli.error("find", RECIPE, "--id", "id-3", "--out", out)


def test_what_it_cannot_do_is_said(cli):
    tokenize(cli)
    assert "the last is 39" in cli.error("find", RECIPE, "--document", 40)
    assert "is empty" in cli.error("find", RECIPE, "--text", " ")
    assert "Name one with --key" in cli.error("find", RECIPE, "--texts", "in.jsonl", "--key", "q")
    Path("two.toml").write_text(Path(RECIPE).read_text() + '[[sources]]\nname = "b"\npaths = "b"')
    assert "Give --source" in cli.error("find", "two.toml", "--id", "a", "--out", "list")
    origins = Path("out/shard-000001.origins.jsonl.gz")
    origins.write_bytes(gzip.compress(gzip.decompress(origins.read_bytes()).partition(b"\n")[2]))
    assert "belongs to other tokens" in cli.error("find", RECIPE, "--id", "id-2")
    origins.unlink()
    assert "shard-000001.bin has no origins" in cli.error("find", RECIPE, "--id", "id-2")
    Path("out/tokenize.json").unlink()
    assert "Give --tokenizer" in cli.error("find", RECIPE, "--text", "cat")
    assert numbers(cli.json("find", RECIPE, "--text", " 17", "--tokenizer", "bytes")) == [17]
