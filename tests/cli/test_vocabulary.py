import json
import os
from pathlib import Path

import pytest
import tokenizers

from pipeline_data import Recipe, TokenFile
from pipeline_data.cli.hugging_face import Tokenizer

from .support import as_bytes, documents_in, texts, write_bpe, write_jsonl, write_tokenizer

TOKENIZE = ["tokenize", "in", "--out", "out", "--tokenizer", "t.json"]


def library(path="t.json"):
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def encoded(documents, path="t.json", eot="</s>"):
    tokenizer = library(path)
    return [[*tokenizer.encode(text).ids, tokenizer.token_to_id(eot)] for text in documents]


def test_the_tokens_are_the_librarys_whatever_was_saved_for_a_models_inputs(cli):
    documents = texts(20)
    write_jsonl("in", documents)
    write_bpe("plain.json")
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    marks = {"type": "BertProcessing", "sep": ["a", 1], "cls": ["t", 2]}
    write_bpe("t.json", truncation=truncation, post_processor=marks)
    Path("t.json").write_bytes(Path("t.json").read_text().encode("utf-16"))
    environment = dict(os.environ)
    cli.ok(*TOKENIZE)
    assert documents_in("out") == encoded(documents, "plain.json")
    assert os.environ == environment


def test_a_long_document_is_encoded_in_chunks_with_the_tokens_of_the_whole(cli, monkeypatch):
    sizes, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer,
        "encode",
        lambda self, texts: sizes.extend(map(len, texts)) or encode(self, texts),
    )
    [long] = texts(1, 350_000)  # over a million characters, which a text file gives in parts
    write_jsonl("in/a.jsonl", ["the", long, "cat"])
    Path("in/b.txt").write_text(long, "utf-8")
    write_bpe("t.json")
    cli.ok(*TOKENIZE)
    assert documents_in("out") == encoded(["the", long, "cat", long])
    assert max(sizes) < len(long) / 8
    cli.ok("tokenize", "in", "--out", "bytes")
    assert documents_in("bytes") == as_bytes(["the", long, "cat", long])


def test_a_long_document_without_a_place_to_cut_is_encoded_whole(cli):
    write_jsonl("in", documents := ["雪" * 50_000, "e " * 75_000])
    write_bpe("t.json")
    cli.ok(*TOKENIZE)
    assert documents_in("out") == encoded(documents)


@pytest.mark.parametrize("kind", ["bpe", "unigram", "not marked special"])
def test_text_that_spells_a_special_token_stays_text(cli, kind):
    Path("in").write_text("a</s>a")
    if kind == "unigram":
        vocab = [["</s>", 0.0], ["<unk>", 0.0], *([character, -5.0] for character in "a</s>")]
        write_tokenizer("t.json", {"type": "Unigram", "unk_id": 1, "vocab": vocab})
    else:
        write_bpe("t.json", special=["</s>"] * (kind == "bpe"))
    cli.ok(*TOKENIZE)
    [tokens] = [list(map(library().id_to_token, ids)) for ids in documents_in("out")]
    assert tokens.index("</s>") == len(tokens) - 1
    assert "".join(tokens[:-1]).lstrip("▁") == "a</s>a"


@pytest.mark.parametrize(("largest", "dtype"), [(255, "uint8"), (256, "uint16"), (65536, "int32")])
def test_the_dtype_follows_the_largest_id(cli, largest, dtype):
    Path("in").write_text("a")
    write_tokenizer("t.json", {"type": "BPE", "vocab": {"</s>": 0, "a": largest}, "merges": []})
    cli.ok(*TOKENIZE)
    assert TokenFile("out/shard-000000").dtype == dtype
    assert documents_in("out") == [[largest, 0]]
    assert Recipe.from_toml("out/recipe.toml").vocab_size == largest + 1


def test_an_end_of_text_token_that_is_not_obvious_must_be_named(cli):
    Path("in").write_text("the cat")
    write_bpe("t.json", special=["</s>", "<eos>"])
    assert "--eot-token. Its special tokens are: </s> <eos>" in cli.error(*TOKENIZE)
    assert "Did you mean '<eos>'" in cli.error(*TOKENIZE, "--eot-token", "<EOS>")
    assert "id 256" in cli.error("tokenize", "in", "--out", "out", "--eot-token", "<eos>")
    cli.ok(*TOKENIZE, "--eot-token", "<eos>")
    assert documents_in("out") == encoded(["the cat"], eot="<eos>")


def test_a_file_that_is_no_tokenizer_is_named(cli):
    Path("in").write_text("a")
    assert "t.json cannot be read" in cli.error(*TOKENIZE)
    Path("t.json").write_text(json.dumps({"a": 1}))
    assert "t.json is no tokenizer.json" in cli.error(*TOKENIZE)


@pytest.mark.slow
def test_gpt2_by_name_gives_the_known_ids_and_show_the_text(cli):
    write_jsonl("in", ["Hello world", "<|endoftext|>"])
    result = cli.run("tokenize", "in", "--out", "out", "--tokenizer", "openai-community/gpt2")
    if "Hugging Face gave no" in result.err:
        pytest.skip("openai-community/gpt2 cannot be downloaded")
    spelt = [27, 91, 437, 1659, 5239, 91, 29]
    assert documents_in("out") == [[15496, 995, 50256], [*spelt, 50256]]
    assert "\n world" in cli.ok("show", "out/recipe.toml", "--step", 0)
