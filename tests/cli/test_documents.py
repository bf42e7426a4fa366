import gzip
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from .support import as_bytes, documents_in, texts, write_jsonl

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
        ("a.json", b'[{"text": "a"}]', "an array, not an object"),
        ("a.parquet", b"PAR1 and no more", "cannot be read as Parquet"),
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
