import gzip
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import JsonlSourceAdapter, SourceContext, StateError, TextFileError

from .sources import ALONE, assert_resumes_anywhere, contexts, ids, write_files

RECORDS = [{"text": "café\u2028\x85ਊ😀"}, {"text": "two\r\nlines"}, {}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
CLEAN = "".join(line + "\n" for line in LINES)
SAVED_FORMS = {
    "clean": CLEAN.encode(),
    "mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "blank lines": ("\n" + CLEAN.replace("\n", " \n\t\r\n\n ")).encode(),
    "no last newline": CLEAN[:-1].encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "marked files joined": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "gzip members": b"".join(gzip.compress(f"{line}\n".encode()) for line in LINES),
    "zstd frames": b"".join(zstandard.compress(f"{line}\n".encode()) for line in LINES),
}
sizes = st.lists(st.integers(0, 5), min_size=1, max_size=5)


@pytest.mark.parametrize("content", SAVED_FORMS.values(), ids=SAVED_FORMS)
def test_a_file_as_people_save_it_gives_the_records_of_a_clean_one(tmp_path, content):
    path = tmp_path / "a.jsonl"
    path.write_bytes(content)
    samples = list(JsonlSourceAdapter(path).iter_samples(ALONE))
    for sample in samples:
        del sample["_adapter_state"]
    assert samples == RECORDS
    assert_resumes_anywhere(JsonlSourceAdapter(path), ALONE)


def test_line_numbers_count_blank_lines(tmp_path):
    (tmp_path / "a").write_text('\n{"id": 0}\n\n{"id": 1}')
    samples = JsonlSourceAdapter(tmp_path / "a").iter_samples(ALONE)
    assert [(s["_adapter_state"]["line"], s["id"]) for s in samples] == [(2, 0), (4, 1)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": ', "not JSON"),
        (b"[1]", "an array, not an object.*jq"),
        (b"{", "one JSON document"),
        (b"null", "null, not an object"),
        (b"7", "a number, not an object"),
        (b"{}{}", "more after column 2"),
        (b"{}\r{}", "lone carriage return"),
        (b'{"a": "caf\xe9"}', "not UTF-8"),
        (b"\0\0\0", "not JSON"),
        (b"[" * 100_000, "cannot hold"),
        (b" " * 200_001, "max_line_bytes"),
    ],
    ids=lambda value: repr(value[:12]),
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_bad_line_is_reported_with_file_and_line_even_after_a_resume(tmp_path, pack, line, cause):
    (tmp_path / "a.jsonl").write_bytes(pack(b"{}\n\n" + line + b"\n{}\n"))
    adapter = JsonlSourceAdapter(tmp_path / "a.jsonl", max_line_bytes=200_000)
    for state in (None, next(adapter.iter_samples(ALONE))["_adapter_state"]):
        with pytest.raises(ValueError, match=rf"a\.jsonl, line 3: .*{cause}"):
            list(adapter.iter_samples(ALONE, state=state))


@given(sizes, st.integers(1, 3), st.integers(0, 2), st.booleans())
def test_shares_are_disjoint_complete_and_kept_in_every_cycle_and_epoch(
    tmp_path, sizes, world_size, num_workers, shuffle
):
    adapter = JsonlSourceAdapter(write_files(tmp_path, sizes), shuffle=shuffle)
    seen = []
    for context in contexts(world_size, num_workers):
        share = sorted(ids(adapter.iter_samples(context)))
        later = adapter.iter_samples(replace(context, epoch=1), state=adapter.advance_cycle(None))
        assert sorted(ids(later)) == share
        seen += share
    assert sorted(seen) == list(range(sum(sizes)))


def test_files_are_shared_out_unless_they_are_fewer_than_the_workers(tmp_path):
    adapter = JsonlSourceAdapter(write_files(tmp_path, [4, 2]))
    assert [ids(adapter.iter_samples(c)) for c in contexts(2, 0)] == [[0, 1, 2, 3], [4, 5]]
    assert [ids(adapter.iter_samples(c)) for c in contexts(3, 0)] == [[0, 3], [1, 4], [2, 5]]


def test_the_shuffled_order_is_pinned_and_new_for_each_seed_epoch_and_cycle(tmp_path):
    adapter = JsonlSourceAdapter(write_files(tmp_path, [1] * 8), shuffle=True)
    orders = [
        ids(adapter.iter_samples(ALONE)),
        ids(adapter.iter_samples(replace(ALONE, seed=1))),
        ids(adapter.iter_samples(replace(ALONE, epoch=1))),
        ids(adapter.iter_samples(ALONE, state=adapter.advance_cycle(None))),
    ]
    assert orders == [
        [3, 7, 5, 1, 0, 4, 2, 6],
        [5, 6, 2, 1, 4, 3, 0, 7],
        [4, 1, 2, 5, 0, 3, 7, 6],
        [7, 3, 0, 6, 2, 4, 5, 1],
    ]


@given(sizes, st.integers(1, 3), st.booleans(), st.sampled_from([bytes, zstandard.compress]))
def test_every_sample_holds_the_state_that_follows_it(tmp_path, sizes, world_size, shuffle, pack):
    adapter = JsonlSourceAdapter(write_files(tmp_path, sizes, pack), shuffle=shuffle)
    assert_resumes_anywhere(adapter, contexts(world_size, 0)[-1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_resume_in_a_plain_file_does_not_read_what_came_before(tmp_path, encoding):
    path = tmp_path / "a.jsonl"
    path.write_text(("\n" * 999 + " " * 999_999) + '{"id": 0}\n{"id": 1}\n', encoding)
    adapter = JsonlSourceAdapter(path)
    state = next(adapter.iter_samples(ALONE))["_adapter_state"]

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = bytes_read()
    assert ids(adapter.iter_samples(ALONE, state=state)) == [1]
    assert bytes_read() - before < 200_000


def test_only_the_start_of_a_pass_is_a_cycle_start(tmp_path):
    adapter = JsonlSourceAdapter(write_files(tmp_path, [1, 1]))
    states = [sample["_adapter_state"] for sample in adapter.iter_samples(ALONE)]
    states += [None, adapter.advance_cycle(states[-1])]
    assert list(map(adapter.is_cycle_start_state, states)) == [False, False, True, True]


def test_a_stored_state_fits_moved_files_but_no_others(tmp_path):
    state = {
        "version": 1,
        "files_digest": "465364b2199eaf39",
        "shuffle": False,
        "cycle": 0,
        "files_done": 1,
        "offset": 10,
        "line": 1,
        "records": 1,
    }
    paths = write_files(tmp_path, [2, 2])
    assert ids(JsonlSourceAdapter(paths).iter_samples(ALONE, state=state)) == [3]
    with pytest.raises(StateError, match="Update pipeline_data"):
        JsonlSourceAdapter(paths).iter_samples(ALONE, state=state | {"version": 2})
    for other in (
        JsonlSourceAdapter(paths[::-1]),
        JsonlSourceAdapter(paths, shuffle=True),
        JsonlSourceAdapter(write_files(tmp_path, [2, 3])),
    ):
        with pytest.raises(StateError, match="is now"):
            other.iter_samples(ALONE, state=state)


def test_a_list_keeps_its_order_and_patterns_and_sets_are_sorted(tmp_path):
    paths = list(map(str, write_files(tmp_path, [1] * 6)))
    assert JsonlSourceAdapter(paths[::-1]).paths == paths[::-1]
    for unordered in (tmp_path / "*.jsonl", set(paths), tmp_path.glob("*")):
        assert JsonlSourceAdapter(unordered).paths == paths


def test_a_folder_that_exists_is_no_pattern_and_matches_are_sorted_as_strings(tmp_path):
    names = ["run[2]/a-b/0.jsonl", "run[2]/a/0.jsonl", "run2/a/0.jsonl"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("{}")
    found = JsonlSourceAdapter(tmp_path / "run[2]/*/*.jsonl").paths
    assert found == [str(tmp_path / name) for name in names[:2]]


def test_bad_paths_are_refused_at_once(tmp_path):
    [path] = write_files(tmp_path, [1])
    for paths, cause in [
        ([], "at least one file"),
        (tmp_path / "missing", "missing is no file"),
        (tmp_path, "is a folder"),
        ([path, tmp_path / "*"], "named 2 times"),
        (3, "must be a path"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            JsonlSourceAdapter(paths)


def test_the_adapters_do_not_import_torch():
    code = (
        "import sys; from pipeline_data import JsonlSourceAdapter, WeightedSourceAdapter;"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("records_before", [0, 1])
def test_a_file_cut_at_the_end_of_a_line_under_an_adapter_is_an_error(tmp_path, records_before):
    path = tmp_path / "a.jsonl"
    path.write_text("{}\n" * 100)
    samples = JsonlSourceAdapter(path).iter_samples(ALONE)
    for _ in range(records_before):
        next(samples)
    path.write_text("{}\n" * 10)
    with pytest.raises(TextFileError, match="a.jsonl had 300 bytes .* now has 30"):
        list(samples)


@pytest.mark.slow
def test_a_line_with_too_many_values_is_refused_before_it_is_parsed(tmp_path):
    path, context = tmp_path / "a.jsonl", SourceContext(0, 0, 1, 0, 0, 0)

    def first(line, **options):
        path.write_text(line)
        return next(JsonlSourceAdapter(path, **options).iter_samples(context))

    zeros = "0," * 2**23 + "0"
    with pytest.raises(TextFileError, match="an array, not an object"):
        first("[" + "[]," * 2**23)
    with pytest.raises(TextFileError, match="more than 8,388,608 JSON values.*max_line_bytes"):
        first(f'{{"a": [{zeros}]}}')
    assert len(first(f'{{"a": [{zeros}]}}', max_line_bytes=2**29)["a"]) == 2**23 + 1
    assert first(f'{{"a": "\\"{zeros}"}}')["a"] == f'"{zeros}'
