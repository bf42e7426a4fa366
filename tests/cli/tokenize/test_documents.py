import errno
import gzip
import json
import os
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard

from pipeline_data import Recipe, TokenStream

from ..support import as_bytes, contents, documents_in, recipe_in, texts, write_jsonl

TEXT = "Café one\n\nsnow 雪\n"
RECORDS = "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in (TEXT, "a\r\nb"))
SAVINGS = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: zstandard.compress(text.encode()),
}


def write_parquet(path, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path, row_group_size=100)


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
def test_files_as_people_save_them_give_the_tokens_of_clean_ones(cli, save):
    files = {"a.txt": TEXT, "b.jsonl": RECORDS, "c.jsonl.txt": RECORDS}
    for name, text in files.items():
        Path(name).write_bytes(save(text))
    cli.ok("tokenize", *files, "--out", "out")
    assert documents_in("out") == as_bytes([TEXT, *[TEXT, "a\r\nb"] * 2])


def test_carriage_returns_alone_end_the_lines_of_a_text(cli):
    Path("a.txt").write_bytes(TEXT.replace("\n", "\r").encode())
    cli.ok("tokenize", "a.txt", "--out", "out")
    assert documents_in("out") == as_bytes([TEXT])


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", "one\ncafé au lait".encode("cp1252"), "line 2: byte 4 (0xE9) is not UTF-8"),
        ("a.txt", "one two".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("a.txt", "да да".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("a.jsonl", b'{"text": "a"}\n\n{"id": 1, "Text": ""}', "line 3: the record has no key"),
        ("a.jsonl", b'{"id": 1, "Text": ""}', "It has 'id', 'Text'."),
        ("a.data", b'{"body": "a"}\n{"body": "b"}', "line 1: the record has no key 'text'"),
        ("a.data", b'{"text": "a"}\r{"text": "b"}\r', "lone carriage return"),
        ("a.jsonl", b'{"text": null}', "line 1: 'text' is null, not a string"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: the text holds '\\ud83d'"),
        ("a.json", b'["a"]', "record 1: it is 'a', not an object"),
        ("a.json", b'[{"text": "a"}, {"text": "b', "record 2: the file is cut off"),
        ("a.json", b'[{"text": "\\ud83d"}]', "record 1: the text holds '\\ud83d'"),
        ("a.json", b'[{"text": "a"}', "record 2: the file is cut off"),
        ("a.json", b'[{"text": "a"},', "record 2: the file is cut off"),
        ("a.json", b'[{"text": "\xe9s"}]', "Windows-1252"),
        ("a.jsonl", b'[1]\n{"text": "a"}', "an array, not an object"),
        ("a.parquet", b"PAR1 and no more", "cannot be read as Parquet"),
        ("a.arrow", b"\xff\xff\xff\xff and no more", "cannot be read as Arrow"),
        ("a.parquet", b"version https://git-lfs", "git lfs pull"),
        ("shard.00000.mds", b"\1\0\0\0", "Other containers"),
        pytest.param(
            "a.jsonl", b'{"text": ' + b"[" * 500 + b"]" * 500 + b"}", "not a string", id="deep"
        ),
        pytest.param("a.jsonl", b'{"text": ' + b"[" * 10**5, "Python cannot hold", id="deeper"),
    ],
)
def test_a_bad_input_is_named_with_its_cause(cli, name, data, cause):
    Path(name).write_bytes(data)
    error = cli.error("tokenize", name, "--out", "out")
    assert name in error
    assert cause in error
    assert not list(Path("out").glob("[!.]*"))


def test_parquet_is_read_by_column_under_any_name(cli):
    documents = texts(600, 2)
    write_parquet("part-0", id=range(601), body=[*documents, ""])
    assert "It has 'id', 'body'" in cli.error("tokenize", "part-0", "--out", "out")
    cli.ok("tokenize", "part-0", "--out", "out", "--text-key", "body")
    assert documents_in("out") == as_bytes(documents)
    write_parquet("b.parquet", text=["a", None])
    assert "row 2: 'text' is null" in cli.error("tokenize", "b.parquet", "--out", "other")


def test_inputs_keep_their_order_and_folders_are_sorted(cli):
    for name in ("z.py", "in/b", "in/a/x.md", "in/.git/x", "in/Thumbs.db", "in/README", "g1.c"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    Path("in/empty.py").touch()
    for _ in range(2):  # the second run must not take the first one's output for input
        cli.ok("tokenize", "z.py", "in", "g*.c", "--out", "in/out")
    assert documents_in("in/out") == as_bytes(["z.py", "in/README", "in/a/x.md", "in/b", "g1.c"])


def test_the_readme_of_a_dataset_is_no_document(cli):
    write_jsonl("in/a.jsonl", ["one", ""])
    Path("in/README.md").write_text("About")
    Path("in/dataset_info.json").write_text("{\n}")
    assert "Passing over 2 companions" in cli.run("tokenize", "in", "--out", "out").err
    assert documents_in("out") == as_bytes(["one"])


def test_format_overrides_the_name(cli):
    Path("package.json").write_text("{\n}")
    cli.ok("tokenize", "package.json", "--out", "out", "--format", "text")
    assert documents_in("out") == as_bytes(["{\n}"])


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (["empty.tx"], "Did you mean empty.txt?"),
        (["*.md"], "holds no file"),
        (["empty.txt", "./empty.txt"], "named 2 times"),
        (["empty.txt"], "holds no text"),
    ],
)
def test_inputs_without_text_or_with_the_same_twice_are_errors(cli, inputs, cause):
    Path("empty.txt").write_bytes(b"\xef\xbb\xbf")
    assert cause in cli.error("tokenize", *inputs, "--out", "out")


def write_stream(path, batches):
    with open(path, "wb") as file:
        writer = pyarrow.ipc.new_stream(file, pyarrow.schema({"text": pyarrow.string()}))
        for batch in batches:
            writer.write_batch(pyarrow.record_batch({"text": batch}))
        writer.close()


def test_arrow_is_read_in_both_layouts_and_a_cut_stream_is_refused(cli):
    documents = texts(600, 2)
    write_stream("stream", [documents[:500], documents[500:]])
    pyarrow.feather.write_feather(pyarrow.table({"id": range(600), "text": documents}), "file")
    cli.ok("tokenize", "stream", "file", "--out", "out")
    assert documents_in("out") == as_bytes(documents * 2)
    Path("cut").write_bytes(Path("stream").read_bytes()[:-8])
    assert "its end is missing" in cli.error("tokenize", "cut", "--out", "other")


@pytest.mark.slow
def test_a_saved_dataset_gives_its_rows_once_and_its_splits_apart(cli):
    datasets = pytest.importorskip("datasets")
    datasets.disable_progress_bars()
    documents = texts(9, 2)
    train, test = (datasets.Dataset.from_dict({"text": t}) for t in (documents, ["a", "b", "c"]))
    datasets.DatasetDict(train=train, test=test).save_to_disk("in", num_shards={"train": 3})
    datasets.load_from_disk("in/train").map(lambda row: {"more": 1})
    assert list(Path("in/train").glob("cache-*.arrow"))
    assert "the splits test, train" in cli.error("tokenize", "in", "--out", "out")
    cli.ok("tokenize", "in/train", "--out", "out")
    assert documents_in("out") == as_bytes(documents)
    both = ["tokenize", "in", "--out", "both", "--source-per-folder"]
    assert "beside held-out data (test/data" in cli.run(*both).err
    cli.ok(*both, "--allow", "mixed_splits")
    assert [source["name"] for source in recipe_in("both")["sources"]] == ["test", "train"]
    Path("in/train/data-00001-of-00003.arrow").unlink()
    assert "00003.arrow is missing" in cli.error("tokenize", "in/train", "--out", "other")


def test_bad_records_are_skipped_on_request_and_listed(cli):
    bad = [
        b'{"text": null}',
        b'{"text": "\\ud83d"}',
        b"{",
        b'{"text": "\xe9"}',
        b"{}",
        b"x" * 10**5,
    ]
    lines = [line for n, each in enumerate(bad) for line in (b'{"text": "%d"}' % n, each)]
    Path("a\x1b.jsonl").write_bytes(b"\n".join(lines))
    Path("b.txt").write_bytes(b"good\n" * 300_000 + b"\xe9")
    strings = pyarrow.array([None, b"\xe9", b"6"]).view(pyarrow.string())
    write_parquet("c.parquet", text=strings)
    arguments = ["tokenize", "a\x1b.jsonl", "b.txt", "c.parquet", "--out", "out"]
    arguments += ["--max-line-bytes", "99", "--shard-bytes", "1"]
    error = cli.error(*arguments)
    assert "a\\x1b.jsonl, line 2" in error and "give --skip-bad-records" in error
    assert "Skipped 9 bad records" in cli.ok(*arguments, "--skip-bad-records")
    assert documents_in("out") == as_bytes("0123456")
    places = [line.partition(":")[0] for line in Path("out/skipped.txt").read_text().splitlines()]
    assert list(map(os.path.basename, places)) == [
        *(f"a\\x1b.jsonl, line {number}" for number in range(2, 13, 2)),
        *("b.txt, line 300001", "c.parquet, row 1", "c.parquet, row 2"),
    ]


def test_skipping_hides_neither_a_damaged_file_nor_a_wrong_key(cli):
    Path("a.jsonl.gz").write_bytes(gzip.compress(RECORDS.encode())[:-5])
    arguments = ["--out", "out", "--skip-bad-records"]
    assert "damaged or truncated" in cli.error("tokenize", "a.jsonl.gz", *arguments)
    write_jsonl("b.jsonl", ["a", "b"], key="body")
    result = cli.run("tokenize", "b.jsonl", *arguments)
    assert result.status == 1 and "holds no good record" in result.err
    assert "Every record of a file was skipped" in result.err


def test_a_limit_has_an_option_and_an_option_has_a_limit(cli):
    write_jsonl("in.jsonl", ["a" * 100])
    arguments = ["tokenize", "in.jsonl", "--out", "out"]
    assert "--max-line-bytes" in cli.error(*arguments, "--max-line-bytes", "100")
    for option in ("--workers", "--shard-bytes", "--max-line-bytes"):
        result = cli.run(*arguments, option, "1e30")
        assert result.status == 2 and "must be at most" in result.err


@pytest.mark.parametrize("pattern", ["in", "in/*/*.jsonl", "in/**/*.jsonl"])
def test_a_folder_that_cannot_be_listed_is_an_error(cli, monkeypatch, pattern):
    for folder in "ab":
        write_jsonl(f"in/{folder}/x.jsonl", [folder])
    scandir = os.scandir

    def failing(path):
        if str(path).endswith("in/b"):
            raise OSError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", failing)
    assert "in/b cannot be read" in cli.error("tokenize", pattern, "--out", "out")


def test_each_sub_folder_becomes_a_source(cli):
    documents = {"code": ["short"], 'web "2"': texts(20)}
    for name, own in documents.items():
        write_jsonl(f"in/{name}/deep/a.jsonl", own)
    arguments = ["tokenize", "in", "--out", "out", "--source-per-folder", "--shard-bytes", "999"]
    cli.ok(*arguments)
    recipe = Recipe.from_toml("out/recipe.toml")
    assert [source.name for source in recipe.sources] == list(documents)
    for source in recipe.sources:
        tokens = b"".join(Path(path).read_bytes() for path in source.paths)
        assert tokens.decode("utf-16-le").encode("latin-1", "ignore").decode() == "".join(
            documents[source.name]
        )
    assert TokenStream(recipe).recipe.eot_token_id == 256
    whole = contents("out")
    Path("out/code-000000.bin").unlink()
    cli.ok(*arguments)
    assert contents("out") == whole
    os.rename("in/code", "in/books")
    assert "differs in code-000000" in cli.error(*arguments)
    Path("in/loose.txt").write_text("a")
    assert "loose.txt is in none" in cli.error(*arguments)


def test_a_url_is_not_taken_for_a_local_path(cli):
    write_jsonl("in", ["a"])
    for given, out in [("in", "xyz://bucket/out"), ("xyz://bucket/in", "out")]:
        assert "xyz://bucket" in cli.error("tokenize", given, "--out", out)
    assert os.listdir() == ["in"]
