"""JSON arrays and CSV as people save them, the origins of documents, and inputs that clash."""

import csv
import gzip
import io
import json
import tracemalloc
from pathlib import Path

import pytest

from ..support import as_bytes, documents_in, origins_in, write_jsonl, write_records, write_table

TEXTS = ['Café, "one"; two\tthree', "snow\n雪", "007", "=1+1", " null "]
RECORDS = [{"id": f"r{n}", "text": text} for n, text in enumerate(TEXTS)]
TOKENIZE = ["tokenize", "in", "--out", "out"]


def as_csv(delimiter=",", **options):
    writer = csv.DictWriter(text := io.StringIO(), ["id", "text"], delimiter=delimiter, **options)
    writer.writeheader()
    writer.writerows(RECORDS)
    return text.getvalue()


INDENTED = json.dumps(RECORDS, indent=2, ensure_ascii=False)
FILES = {
    "one line.json": json.dumps(RECORDS).encode(),
    "indented.json": INDENTED.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.json": INDENTED.encode("utf-16"),
    "packed.json.gz": gzip.compress(INDENTED.encode()),
    "misnamed.jsonl": INDENTED.encode(),
    "no name": INDENTED.encode(),
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    "excel.csv": as_csv().encode("utf-8-sig"),
    "semicolons.csv": f"sep=;\r\n{as_csv(';')};\r\n".encode(),
    "title.csv": f"My texts,\r\n,\r\n{as_csv().replace('id,text', ' ID , Text ')}".encode(),
    "unicode.tsv": as_csv("\t").encode("utf-16"),
    "mac.csv": as_csv(lineterminator="\r", quoting=csv.QUOTE_ALL).encode(),
    "packed.CSV.gz": gzip.compress(as_csv().encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_gives_its_records_and_their_origins(cli, name):
    Path(name).write_bytes(FILES[name])
    cli.ok("tokenize", name, "--out", "out")
    assert documents_in("out") == as_bytes(TEXTS)
    assert origins_in("out") == [(name, n + 1, f"r{n}") for n in range(len(TEXTS))]


def test_one_indented_object_is_a_record_and_other_json_under_another_name_is_text(cli):
    Path("a.json").write_text('{"meta": {\n  "a": 1},\n "text": "one"}')
    Path("b.lock").write_text(other := '{\n "name": "x"\n}\n')
    Path("c.md").write_text(link := '[{"a"}](b)')
    cli.ok("tokenize", "a.json", "b.lock", "c.md", "--out", "out")
    assert documents_in("out") == as_bytes(["one", other, link])


def test_a_single_column_keeps_its_commas_and_a_long_cell_is_read(cli):
    Path("a.csv").write_text(f'text\none, two\n"a ""b"""\n{"x" * 200_000}\n')
    cli.ok("tokenize", "a.csv", "--out", "out")
    assert documents_in("out") == as_bytes(["one, two", 'a "b"', "x" * 200_000])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'id,text\n1,"a\nb"\n2,one, two\n', "line 4: the row has 3 cells, but the header has 2"),
        (b"id,text\n1,a\n2", "line 3: the row has 1 cells"),
        (b'id,text\n1,"a\n2,b\n', "line 2: the row's quotes do not match"),
        (b"text,Text\na,b\n", "two columns named 'text'"),
        (b"id,text\n1,caf\xe9s\n", "Windows-1252"),
        (b"prompt\nWhat is 2 + 2?\n", "row 1: the record has no key 'text'. It has 'prompt'"),
        (b"1,a\n2,text\n3,b\n", "It has '1', 'a'"),
    ],
)
def test_a_csv_that_is_ambiguous_is_refused_without_the_advice_to_skip(cli, data, cause):
    Path("a.csv").write_bytes(data)
    error = cli.error("tokenize", "a.csv", "--out", "out")
    assert cause in error and "--skip" not in error


@pytest.mark.parametrize(("header", "text"), [("id, text", "a"), ("id,text", " a")])
def test_a_space_after_the_delimiter_is_text_unless_the_header_has_it_too(cli, header, text):
    Path("a.csv").write_text(f'{header}\n1, a\n2," b, c"\n')
    cli.ok("tokenize", "a.csv", "--out", "out")
    assert documents_in("out") == [[*text.encode(), 256], [*b" b, c", 256]]


def test_a_quote_that_is_only_text_does_not_join_the_rows_of_a_tsv(cli):
    Path("a.tsv").write_text('id\ttext\n1\t"Hello, he said.\n2\tSecond\n3\tHe is 5ft 11"\n')
    assert "line 2: a cell begins with a double quote" in cli.error("tokenize", "a.tsv", "--out", 1)
    Path("a.tsv").write_text('id\ttext\n1\t"if a:\n\tb"\n')
    assert "1 document" in cli.ok("tokenize", "a.tsv", "--out", 2)


def test_ids_in_a_csv_are_lists_in_json(cli):
    Path("a.csv").write_text('input_ids,labels\n"[1, 2]","[-100, 2]"\n')
    cli.ok("tokenize", "a.csv", "--out", "out")
    assert documents_in("out") == [[1, 2]] and Path("out/shard-000000.bin.loss").exists()


@pytest.mark.slow
def test_an_array_is_not_held_whole(cli):
    Path("a.json").write_text(json.dumps([{"text": "word " * 2000}] * 4000))
    tracemalloc.start()
    try:
        cli.ok("tokenize", "a.json", "--out", "out", "--workers", 1)
        assert tracemalloc.get_traced_memory()[1] < Path("a.json").stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_origins_do_not_shift_after_records_that_give_no_document(cli):
    Path("in").mkdir()
    Path("in/a.jsonl").write_text('{"text": ""}\n\n{"text": "a", "id": 0}\nbad\n{"text": "b"}\n')
    write_table("in/b.parquet", [{"text": "", "id": "x"}, {"text": "c", "id": "y"}])
    Path("in/c.txt").write_text("de" * 1_500_000)
    summary = cli.ok(*TOKENIZE, "--skip-bad-records", "--shard-bytes", 2)
    assert "Left out 2 records without text" in summary
    right = [("a.jsonl", 3, 0), ("a.jsonl", 5, None), ("b.parquet", 2, "y"), ("c.txt", 1, None)]
    assert origins_in("out") == right
    cli.ok("check", "out")  # the side files are not taken for tokens


def test_another_key_can_be_the_id_also_afterwards(cli):
    write_records("in", [{"text": "a", "id": 1, "url": "u"}])
    cli.ok(*TOKENIZE)
    assert "has no key 'URL'. It has 'text', 'id', 'url'" in cli.error(*TOKENIZE, "--id-key", "URL")
    assert "(1 kept" in cli.ok(*TOKENIZE, "--id-key", "url")
    assert origins_in("out") == [("in", 1, "u")]


@pytest.mark.parametrize(
    ("names", "word"),
    [
        (["train.jsonl", "test.jsonl"], "mixed_splits"),
        (["train/0.jsonl", "validation/0.jsonl"], "mixed_splits"),
        (["wiki.train.raw", "wiki.valid.raw"], "mixed_splits"),
        (["0.jsonl", "0.jsonl.gz"], "copies"),
        (["0.json", "0.jsonl"], "copies"),
        (["train.py", "test.py", "train.jsonl"], None),
        (["a/0.jsonl", "b/0.jsonl.gz"], None),
    ],
)
@pytest.mark.parametrize("is_expanded_by_shell", [False, True])
def test_held_out_data_and_copies_are_refused(cli, names, word, is_expanded_by_shell):
    for name in names:
        write_jsonl(f"in/{name}", ["a"])
    inputs = [f"in/{name}" for name in names] if is_expanded_by_shell else ["in"]
    arguments = ["tokenize", *inputs, "--out", "out"]
    if word:
        assert f"--allow {word}" in cli.error(*arguments)
        arguments += ["--allow", word]
    assert f"{len(names)} documents" in cli.ok(*arguments)
