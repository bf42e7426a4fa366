"""Every way of telling where documents end gives the same rows and the same state."""

import gzip
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from pipeline_data import Source, StateError, TokenFile, TokenFileError
from pipeline_data.corpus import source_files
from tests import corpora
from tests.corpora import stream_of, write_datatrove, write_megatron, write_npy, write_olmo
from tests.specification import rows_of

LENGTHS = [2 + n * 7 % 11 for n in range(2000)]
TOKENS = np.concatenate([[1, *[5 + n % 90] * (length - 2), 0] for n, length in enumerate(LENGTHS)])
OPTIONS = [
    {"packing": "best_fit"},
    {"packing": "whole", "overlong": "split"},
    {"boundaries": "index"},
]


def in_sentences(folder):
    lengths = [part for length in LENGTHS for part in (1, length - 1)]
    return write_megatron(folder / "a", TOKENS, lengths=lengths, firsts=range(0, len(lengths), 2))


def wrap_offsets(path):
    """As a merge in 32 bits leaves them, from the middle on."""
    index = np.fromfile(path.with_suffix(".idx"), np.uint8)
    count = int(index[18:26].view("<u8")[0])
    index[34 + 4 * count : 34 + 12 * count].view("<i8")[count // 2 :] -= 2**32
    index.tofile(path.with_suffix(".idx"))
    return path


WRITERS = {
    "fairseq": lambda folder: write_megatron(folder / "a", TOKENS, "int64", fairseq=True),
    "sentences": in_sentences,
    "wrapped": lambda folder: wrap_offsets(write_megatron(folder / "a", TOKENS)),
    "wrapped sentences": lambda folder: wrap_offsets(in_sentences(folder)),
    "datatrove": lambda folder: write_datatrove(folder / "a.ds", TOKENS),
    "datatrove without index": lambda folder: write_datatrove(folder / "a.ds", TOKENS, index=False),
    "olmo": lambda folder: write_olmo(folder / "a.npy", TOKENS, lengths=LENGTHS),
    "llmc": lambda folder: corpora.write_llmc(folder / "a.bin", TOKENS),
}


def stream_on(path, options, delimiters=None, **more):
    dtype = "uint32" if TokenFile(path, "uint32", header_wins=True).format == "raw" else None
    source = Source("a", path, dtype=dtype, **options, **more)
    return stream_of(source, seq_len=8, global_batch_size=64, **delimiters or {"eot_token_id": 0})


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("layout", WRITERS)
def test_every_layout_gives_the_rows_of_a_megatron_pair_and_takes_its_state(
    tmp_path, layout, options
):
    plain = stream_on(write_megatron(tmp_path / "plain", TOKENS), options, validation_tokens=999)
    other = stream_on(WRITERS[layout](tmp_path), options, validation_tokens=999)
    assert rows_of(other, 3) == rows_of(plain, 3)
    assert other.resume_step(plain.state_at(3)) == plain.resume_step(other.state_at(3)) == 3


@pytest.mark.parametrize(
    "delimiters", [{"bos_token_id": 1}, {"eot_token_id": 0, "bos_token_id": 1}]
)
def test_a_scan_finds_the_documents_by_either_delimiter_or_both(tmp_path, delimiters, monkeypatch):
    monkeypatch.setattr("pipeline_data.formats.indexes._BLOCK_TOKENS", 97)
    plain = stream_on(write_megatron(tmp_path / "plain", TOKENS), OPTIONS[0])
    scanned = stream_on(write_npy(tmp_path / "a.npy", TOKENS), OPTIONS[0], delimiters)
    assert rows_of(scanned, 0) == rows_of(plain, 0)


def test_the_index_gives_the_segments_where_a_delimiter_was_lost(tmp_path):
    tokens = [1, 2, 3, 0, 4, 5, 6, 7, 8, 9, 1, 2, 0, 3, 4, 5, 0]
    path = write_megatron(tmp_path / "cut", tokens, lengths=[4, 6, 3, 4])
    options = {"seq_len": 16, "eot_token_id": 0, "ignore_boundary_targets": True}
    batch = stream_of(Source("a", path, boundaries="index"), **options).batch(0, [0])
    assert "".join(map(str, batch.segment_ids[0])) == "0000111111222333"
    assert np.flatnonzero(batch.targets == -100).tolist() == [3, 9, 12]


def test_both_delimiters_may_be_the_same_token(tmp_path):
    path = write_npy(tmp_path / "both.npy", [9, 1, 2, 9, 9, 3, 4, 9, 9, 5, 9, 9])
    options = {"eot_token_id": 9, "bos_token_id": 9, "ignore_boundary_targets": True}
    batch = stream_of(Source("a", path), seq_len=11, **options).batch(0, [0])
    assert np.bincount(batch.segment_ids[0]).tolist() == [4, 4, 3]
    assert batch.targets[0].tolist() == [1, 2, 9, -100, 3, 4, 9, -100, 5, 9, -100]


def test_tokens_after_the_last_end_of_a_table_are_a_document(tmp_path):
    path = write_olmo(tmp_path / "a.npy", range(1, 9), lengths=[3, 0, 1])
    source = Source("a", path, dtype="uint32", packing="whole")
    assert stream_of(source, seq_len=8, allow="short_table").pieces(0, [0]).length.tolist() == [
        4,
        3,
        1,
    ]


def test_a_packed_source_with_no_way_to_find_its_documents_is_refused(tmp_path):
    path = write_npy(tmp_path / "a.npy", TOKENS)
    with pytest.raises(TokenFileError, match=f"no index of {path}.*eot_token_id"):
        stream_of(Source("a", path, packing="best_fit"))


def test_a_large_source_is_not_scanned_at_every_start(tmp_path, monkeypatch):
    monkeypatch.setattr(source_files, "MOST_SCANNED_BYTES", 1000)
    with pytest.raises(TokenFileError, match="a.npy at every start.*pipeline_data index"):
        stream_on(write_npy(tmp_path / "a.npy", TOKENS), OPTIONS[0])


@pytest.mark.parametrize("value", [-8, 3, 0, 2**40])
@pytest.mark.parametrize("document", [5, 600], ids=["in the sample", "outside it"])
def test_a_damaged_index_is_an_error_that_names_it(tmp_path, document, value):
    path = write_megatron(tmp_path / "a", TOKENS)
    with open(tmp_path / "a.idx", "r+b") as index:
        index.seek(34 + 4 * len(LENGTHS) + 8 * document)
        index.write(value.to_bytes(8, "little", signed=True))
    with pytest.raises(TokenFileError, match=r"a\.idx is damaged.*Copy it again"):
        stream_on(path, OPTIONS[0]).batch(0)


@pytest.mark.parametrize(
    "table",
    [
        b"no gzip",
        gzip.compress(b"0,x\n"),
        gzip.compress(b"0,9\n4,6\n"),
        gzip.compress(b"0,99999\n"),
    ],
)
def test_a_table_that_does_not_fit_is_an_error_that_names_it(tmp_path, table):
    path = write_olmo(tmp_path / "a.npy", TOKENS, lengths=LENGTHS)
    (tmp_path / "a.csv.gz").write_bytes(table)
    with pytest.raises(TokenFileError, match=r"a\.csv\.gz .*Copy it again"):
        stream_on(path, OPTIONS[0])


def test_a_datatrove_index_that_was_cut_short_is_refused(tmp_path):
    path = write_datatrove(tmp_path / "a.ds", TOKENS)
    os.truncate(f"{path}.index", 800)
    with pytest.raises(TokenFileError, match=r"a\.ds\.index is damaged"):
        stream_on(path, OPTIONS[0])


def test_an_index_that_is_overwritten_in_mid_run_is_an_error(tmp_path):
    stream = stream_on(write_megatron(tmp_path / "a", TOKENS), OPTIONS[0])
    stream.batch(0)
    other = write_megatron(tmp_path / "b", TOKENS, lengths=LENGTHS[::-1]).with_suffix(".idx")
    shutil.copyfile(other, tmp_path / "a.idx")
    os.utime(tmp_path / "a.idx", (1, 1))
    with pytest.raises(TokenFileError, match=r"a\.idx has been replaced"):
        stream.batch(1)


def test_a_state_knows_the_packing_the_ends_and_the_delimiter_of_a_scan(tmp_path):
    path = write_megatron(tmp_path / "a", TOKENS)
    whole = {"packing": "whole", "overlong": "split"}
    state = stream_on(path, whole).state_at(2)
    for options, message in [
        (OPTIONS[0], "had the packing 'whole' and now has 'best_fit'"),
        (whole | {"overlong": "drop"}, "had the overlong 'split'"),
        (whole | {"pad_to_multiple": 2}, "had the pad_to_multiple 1"),
    ]:
        with pytest.raises(StateError, match=message):
            stream_on(path, options).resume_step(state)
    write_megatron(tmp_path / "a", TOKENS, lengths=LENGTHS[::-1])
    with pytest.raises(StateError, match="other document ends"):
        stream_on(path, whole).resume_step(state)
    scanned = write_npy(Path(tmp_path, "a.npy"), TOKENS)
    with pytest.raises(StateError, match=r"eot_token_id and bos_token_id \[0, None\]"):
        stream_on(scanned, whole, {"eot_token_id": 1}).resume_step(
            stream_on(scanned, whole).state_at(2)
        )


def test_a_table_that_is_empty_or_ends_early_is_refused(tmp_path):
    path = write_olmo(tmp_path / "a.npy", TOKENS, lengths=LENGTHS[:3])
    source = Source("a", path, dtype="uint32", packing="best_fit")
    with pytest.raises(TokenFileError, match=f"a.csv.gz covers {sum(LENGTHS[:3])} of the"):
        stream_of(source, eot_token_id=0)
    path.with_suffix(".csv.gz").write_bytes(b"")
    with pytest.raises(TokenFileError, match="a.csv.gz covers 0 of the .* Copy it again"):
        stream_of(source, eot_token_id=0)


@pytest.mark.filterwarnings("error")
def test_a_delimiter_that_no_file_has_is_an_error(tmp_path):
    source = Source("a", write_npy(tmp_path / "a.npy", [5, 6, 7, 8, 9, 2]), packing="best_fit")
    stream_of(source, eot_token_id=2)  # one document, which it ends
    with pytest.raises(TokenFileError, match="No file of source 'a' has the delimiter"):
        stream_of(source, eot_token_id=3)
