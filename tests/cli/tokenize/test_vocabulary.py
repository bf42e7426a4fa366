import json
import os
import random
from pathlib import Path

import pytest
import tokenizers

from pipeline_data import Recipe, TokenFile
from pipeline_data.cli.vocabulary import load_vocabulary
from pipeline_data.formats.tokenizer import Tokenizer

from ..support import (
    as_bytes,
    documents_in,
    recipe_in,
    texts,
    write_bpe,
    write_jsonl,
    write_tokenizer,
)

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
    cli.ok(*TOKENIZE, "--no-bos")
    assert documents_in("out") == encoded(documents, "plain.json")
    assert os.environ == environment


@pytest.fixture
def sizes(monkeypatch):
    """The length of each text that the library is given."""
    sizes, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer,
        "encode",
        lambda self, texts: sizes.extend(map(len, texts)) or encode(self, texts),
    )
    return sizes


@pytest.mark.slow
def test_a_long_document_is_encoded_in_chunks_with_the_tokens_of_the_whole(cli, sizes):
    [long] = texts(1, 350_000)  # over a million characters, which a text file gives in parts
    write_jsonl("in/a.jsonl", ["the", long, "cat"])
    Path("in/b.txt").write_text(long, "utf-8")
    write_bpe("t.json")
    cli.ok(*TOKENIZE, "--workers", 1)
    assert documents_in("out") == encoded(["the", long, "cat", long])
    assert max(sizes) < len(long) / 8
    cli.ok("tokenize", "in", "--out", "bytes")
    assert documents_in("bytes") == as_bytes(["the", long, "cat", long])


def write_runs(path):
    """Its tokens for a run of spaces, or of b, depend on where the run starts."""
    merges = [(" ", " "), ("  ", "  "), ("  ", " "), ("雪", "a"), ("a", "a"), ("雪", "雪")]
    tokens = dict.fromkeys([*" 雪ab", *map("".join, merges), "</s>"])
    model = {"type": "BPE", "vocab": {token: n for n, token in enumerate(tokens)}, "merges": merges}
    triples = {
        "type": "Split",
        "pattern": {"Regex": "b{1,3}"},
        "behavior": "Isolated",
        "invert": False,
    }
    model["vocab"] |= {"bb": 20, "bbb": 21}
    model["merges"] += [("b", "b"), ("bb", "b")]
    write_tokenizer(path, model, pre_tokenizer=triples)


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "a" + " " * 300_001 + "a",
        "a" + "b" * 300_000,
        "".join(random.Random(0).choices("雪a", k=300_000)),
    ],
    ids=["spaces", "triples", "no white space"],
)
def test_a_long_document_without_words_is_encoded_in_windows_with_the_same_ids(cli, sizes, text):
    write_jsonl("in", documents := ["a", text, "b"])
    write_runs("t.json")
    cli.ok(*TOKENIZE, "--workers", 1)
    assert documents_in("out") == encoded(documents)
    assert max(sizes) <= 2**16


@pytest.mark.slow
def test_a_run_that_a_unigram_model_divides_from_its_end_keeps_its_ids(cli):
    vocab = [["</s>", 0.0], ["<unk>", 0.0], ["a", -3.0], ["aa", -3.5], ["aaaa", -4.0]]
    write_tokenizer("t.json", {"type": "Unigram", "unk_id": 1, "vocab": vocab})
    write_jsonl("in", documents := ["a" * 270_003])
    cli.ok(*TOKENIZE)
    assert documents_in("out") == encoded(documents)


def write_with_bos(path):
    def entry(kind, name):
        return {kind: {"id": name, "type_id": 0}}

    write_bpe(path, special=["</s>", "<s>"])
    bos = library(path).token_to_id("<s>")
    single = [entry("SpecialToken", "<s>"), entry("Sequence", "A")]
    template = {"single": single, "pair": [*single, entry("Sequence", "B")]}
    template["special_tokens"] = {"<s>": {"id": "<s>", "ids": [bos], "tokens": ["<s>"]}}
    write_bpe(path, ["</s>", "<s>"], post_processor={"type": "TemplateProcessing", **template})


def test_the_tokenizers_first_token_is_added_unless_it_is_declined(cli):
    write_jsonl("in", documents := ["the cat", *texts(1, 40_000), "a"])
    write_with_bos("t.json")
    assert not cli.run(*TOKENIZE).err
    assert documents_in("out") == encoded(documents)
    assert Recipe.from_toml("out/recipe.toml").eot_token_id == library().token_to_id("</s>")
    assert "(1 kept" in cli.ok(*TOKENIZE, "--add-bos")
    assert "another --" in cli.error(*TOKENIZE, "--no-bos")
    assert "contradicts" in cli.error(*TOKENIZE, "--no-bos", "--add-bos")
    cli.ok(*TOKENIZE, "--out", "plain", "--no-bos")
    assert documents_in("plain") == [ids[1:] for ids in encoded(documents)]
    assert "(1 kept" in cli.ok(*TOKENIZE, "--out", "plain")  # the folder keeps its own setting


def test_a_first_token_that_the_tokenizer_would_not_add_must_be_named(cli):
    Path("in").write_text("the cat")
    write_bpe("t.json")
    assert "--bos-token. Its special tokens are: </s>" in cli.error(*TOKENIZE, "--add-bos")
    cli.ok(*TOKENIZE, "--bos-token", "</s>")
    [ids] = encoded(["the cat"])
    assert documents_in("out") == [[ids[-1], *ids]]
    assert "eot_token_id" not in recipe_in("out")  # it no longer tells where documents end


@pytest.mark.parametrize("middle", ["", "</s><s>a"])
def test_rendered_text_keeps_its_special_tokens_and_gets_none_twice(cli, middle):
    write_jsonl("in", [f"<s>the{middle}</s>", "cat"])
    write_with_bos("t.json")
    cli.ok(*TOKENIZE, "--allow-special", "--add-bos")
    assert documents_in("out") == encoded([f"the{middle}", "cat"])
    recipe = recipe_in("out")
    assert ("eot_token_id" in recipe, "boundaries" in recipe["sources"][0]) == (
        not middle,
        bool(middle),
    )


def test_a_vocabulary_names_its_special_tokens(cli):
    write_bpe("t.json")
    assert load_vocabulary("t.json").special_tokens == {library().token_to_id("</s>"): "</s>"}
    assert load_vocabulary("bytes").special_tokens == {256: "<|endoftext|>"}


def test_an_old_library_is_named_with_the_cure(cli, monkeypatch):
    Path("in").write_text("a")
    monkeypatch.setattr(tokenizers, "__version__", "0.19.1")
    assert "0.20 or newer, but 0.19.1 is installed. Run: pip" in cli.error(*TOKENIZE)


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
