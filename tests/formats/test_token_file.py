import bz2
import gzip
import json
import lzma
import os
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import TokenFile, TokenFileError
from tests.corpora import write_datatrove, write_llmc, write_megatron, write_npy, write_raw

TOKENS = np.arange(1000) % 120
TEXT = "It was a dark and stormy night; the rain fell in torrents, à verse.\n" * 20
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 2000\n"
INTEGERS = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]

FORMATS = [
    *[("megatron", write_megatron, "a.b", dtype, {}) for dtype in INTEGERS],
    ("megatron", write_megatron, "a", "uint32", {"fairseq": True}),
    ("megatron", write_megatron, "a", "int32", {"modes": True}),
    *[("npy", write_npy, "a.bin", dtype, {}) for dtype in [*INTEGERS, ">u2", ">i8"]],
    *[("npy", write_npy, "a.npy", "uint16", {"version": (v, 0)}) for v in (1, 2, 3)],
    *[("llmc", write_llmc, "a.bin", dtype, {}) for dtype in ("uint16", "uint32")],
    *[
        ("datatrove", write_datatrove, "a.ds", dtype, options)
        for dtype in ("uint16", "uint32")
        for options in ({}, {"metadata": False}, {"index": False})
    ],
]
every_format = pytest.mark.parametrize(("format", "write", "name", "dtype", "options"), FORMATS)


@every_format
def test_a_format_is_told_from_its_content(tmp_path, format, write, name, dtype, options):
    path = write(tmp_path / name, TOKENS, dtype, **options)
    file = TokenFile(path)
    assert (file.path, file.format, file.dtype, file.num_tokens) == (path, format, dtype, 1000)
    assert file.read(0, 1000).tolist() == TOKENS.tolist()
    assert file.read(998, 2).tolist() == [38, 39]
    assert file.read(1000, 0).dtype.isnative


@every_format
@pytest.mark.parametrize(("change", "cause"), [(-8, "incomplete"), (8, "describes")])
def test_a_size_that_is_not_the_promised_one_is_refused(
    tmp_path, format, write, name, dtype, options, change, cause
):
    path = write(tmp_path / name, TOKENS, dtype, **options)
    os.truncate(path, path.stat().st_size + change)
    with pytest.raises(TokenFileError, match=f"{path} has .*{cause}"):
        TokenFile(path)


@every_format
def test_a_dtype_that_contradicts_a_header_is_refused(
    tmp_path, format, write, name, dtype, options
):
    path = write(tmp_path / name, TOKENS, dtype, **options)
    assert TokenFile(path, np.dtype(dtype).name).num_tokens == 1000
    with pytest.raises(TokenFileError, match=f"{path} is a {format} file .* Leave dtype out"):
        TokenFile(path, "int64" if np.dtype(dtype).itemsize < 8 else "uint16")


@pytest.mark.parametrize("name", ["a.v1.2", "a.v1.2.bin", "a.v1.2.idx"])
def test_a_megatron_pair_is_named_by_prefix_bin_or_idx(tmp_path, name):
    path = write_megatron(tmp_path / "a.v1.2", TOKENS)
    assert TokenFile(tmp_path / name).path == path


def test_an_empty_megatron_pair_has_no_tokens(tmp_path):
    assert TokenFile(write_megatron(tmp_path / "a", [])).num_tokens == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda index: index[:-9], "a.idx has .* incomplete"),
        (lambda index: index[:20], "a.idx has 20 bytes"),
        (lambda index: b"", "a.idx has 0 bytes"),
        (lambda index: LFS, "a.idx is a Git LFS pointer"),
        (lambda index: b"TNTIDX\0\0" + index[9:], "a.idx is in the old TNTIDX format"),
        (lambda index: index[:9] + b"\2" + index[10:], "version 2"),
        (lambda index: index[:17] + b"\7" + index[18:], "a.idx describes floats"),
        (lambda index: index[:18] + b"\xff" * 8 + index[26:], "a.idx has .* incomplete"),
    ],
)
def test_a_damaged_megatron_index_is_refused_even_with_a_dtype(tmp_path, damage, message):
    path = write_megatron(tmp_path / "a", TOKENS)
    (tmp_path / "a.idx").write_bytes(damage((tmp_path / "a.idx").read_bytes()))
    with pytest.raises(TokenFileError, match=message):
        TokenFile(path, "uint16")


@pytest.mark.parametrize("name", ["a", "a.idx", "a.bin"])
def test_an_index_without_its_bin_is_refused(tmp_path, name):
    write_megatron(tmp_path / "a", TOKENS).unlink()
    with pytest.raises(TokenFileError, match=r"a\.bin"):
        TokenFile(tmp_path / name)


@pytest.mark.parametrize(
    ("magic", "version", "message"),
    [(20240522, 1, "evaluation"), (20240328, 2, "tokenizer"), (20240520, 3, "unknown version 3")],
)
def test_other_files_of_llmc_are_refused(tmp_path, magic, version, message):
    (tmp_path / "a.bin").write_bytes(struct.pack("<3i", magic, version, 10).ljust(1044, b"\0"))
    with pytest.raises(TokenFileError, match=message):
        TokenFile(tmp_path / "a.bin", "uint16")


@pytest.mark.parametrize("shape", [(1, 1000), (1000, 1), (1, 1000, 1)])
def test_an_npy_of_one_row_or_column_is_flat(tmp_path, shape):
    file = TokenFile(write_npy(tmp_path / "a.npy", TOKENS.reshape(shape)))
    assert file.read(0, 1000).tolist() == TOKENS.tolist()


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (TOKENS.reshape(10, 100), r"shape \(10, 100\).* flatten"),
        (TOKENS.astype("float32"), "floats"),
        (TOKENS.astype(object), "dtype object"),
        (TOKENS.astype(bool), "dtype bool"),
    ],
)
def test_an_npy_that_holds_no_run_of_ids_is_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(TokenFileError, match=message):
        TokenFile(tmp_path / "a.npy")


@pytest.mark.parametrize("size", [6, 9, 40])
def test_an_npy_cut_in_its_header_is_refused(tmp_path, size):
    os.truncate(write_npy(tmp_path / "a.npy", TOKENS), size)
    with pytest.raises(TokenFileError, match=r"damaged \.npy header"):
        TokenFile(tmp_path / "a.npy", "uint8")


@pytest.mark.parametrize(
    "metadata", ["gpt2\n1000\n1 kT", "gpt2|2\r\n1000\r\n", "\ufeffa|b|2\n1000", "|2\n1000\n"]
)
def test_datatrove_metadata_is_read_as_it_is_saved(tmp_path, metadata):
    path = write_datatrove(tmp_path / "a.ds", TOKENS)
    Path(f"{path}.metadata").write_bytes(metadata.encode())
    assert (TokenFile(path).dtype, TokenFile(path).num_tokens) == ("uint16", 1000)


@pytest.mark.parametrize("metadata", ["", "gpt2|3\n1000", "gpt2|2\n", "gpt2|2\nmany"])
def test_damaged_datatrove_metadata_is_refused(tmp_path, metadata):
    path = write_datatrove(tmp_path / "a.ds", TOKENS)
    Path(f"{path}.metadata").write_text(metadata)
    with pytest.raises(TokenFileError, match="metadata must hold"):
        TokenFile(path)


@pytest.mark.parametrize("vocab_size", [5, 65, 257, 400, 50257])
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
def test_a_headerless_file_needs_a_dtype_and_suggests_it(tmp_path, dtype, vocab_size):
    tokens = np.random.default_rng(0).integers(0, vocab_size, 1000)
    path = write_raw(tmp_path / "a.npy", tokens, dtype)
    with pytest.raises(TokenFileError, match=f'suggest dtype="{dtype}"'):
        TokenFile(path)
    assert TokenFile(path, dtype).format == "raw"
    assert TokenFile(path, dtype).read(0, 1000).tolist() == tokens.tolist()


@pytest.mark.parametrize("dtype", ["UInt16", " uint16", "<u2", np.uint16, np.dtype("uint16")])
def test_a_dtype_may_be_spelt_in_several_ways(tmp_path, dtype):
    assert TokenFile(write_raw(tmp_path / "a", TOKENS, "uint16"), dtype).num_tokens == 1000


@pytest.mark.parametrize("dtype", ["float32", np.float16, "u8", "H", "bool", 16, object()])
def test_a_dtype_that_is_not_plainly_an_integer_is_refused(tmp_path, dtype):
    with pytest.raises(TokenFileError, match="must be an integer type"):
        TokenFile(write_raw(tmp_path / "a", TOKENS), dtype)


def test_half_a_token_is_refused(tmp_path):
    os.truncate(write_raw(tmp_path / "a", TOKENS), 3998)
    with pytest.raises(TokenFileError, match="3,998 bytes, which is no whole number of uint32"):
        TokenFile(tmp_path / "a", "uint32")


def parquet(path):
    pyarrow = pytest.importorskip("pyarrow")
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table({"text": [TEXT]}), path)
    return path.read_bytes()


def npz(path):
    with open(path, "wb") as file:
        np.savez(file, tokens=TOKENS)
    return path.read_bytes()


RANDOM_BYTES = np.random.default_rng(0).integers(0, 64, 2_000_000, np.uint8).tobytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda _: LFS, "Git LFS pointer.*git lfs pull"),
        (lambda _: TEXT.encode(), "is text"),
        (lambda _: TEXT.encode("cp1252"), "is text"),
        (lambda _: TEXT.encode("utf-16"), "is text"),
        (lambda _: ("数据管道读取标记文件。" * 200).encode(), "is text"),
        (lambda _: (json.dumps({"text": TEXT}) + "\r\n").encode(), "is text"),
        (lambda _: gzip.compress(TOKENS.tobytes()), "gzip"),
        (lambda _: gzip.compress(RANDOM_BYTES[:100_000])[:5000], "gzip"),
        (lambda _: zstandard.compress(TOKENS.tobytes()), "zstd"),
        (lambda _: zstandard.compress(RANDOM_BYTES), "zstd"),
        (lambda _: zstandard.ZstdCompressor(write_checksum=True).compress(b"ab") * 2, "zstd"),
        (lambda _: lzma.compress(TOKENS.tobytes()), "xz"),
        (lambda _: bz2.compress(TOKENS.tobytes()), "bzip2"),
        (parquet, "Parquet"),
        (npz, "zip archive"),
    ],
)
@pytest.mark.parametrize("dtype", [None, "uint16"])
def test_foreign_content_is_refused_by_name(tmp_path, content, message, dtype):
    path = tmp_path / "tokens.bin"
    path.write_bytes(content(path))
    with pytest.raises(TokenFileError, match=f"{path} .*{message}"):
        TokenFile(path, dtype)


@given(
    start=st.sampled_from(
        [b"\x1f\x8b", b"\x1f\x8b\x08\0", b"\x28\xb5\x2f\xfd", b"PK\3\4", b"PAR1", b"BZh9", b""]
    ),
    ids=st.sampled_from([(0, 50257), (0, 256), (20000, 20090), (12345, 12346), (40000, 40100)]),
    seed=st.integers(0, 10**6),
)
def test_tokens_that_spell_a_magic_number_or_letters_are_tokens(tmp_path, start, ids, seed):
    tokens = np.random.default_rng(seed).integers(*ids, 3000).astype("<u2")
    (tmp_path / "a").write_bytes(start + tokens.tobytes())
    assert TokenFile(tmp_path / "a", "uint16").num_tokens == 3000 + len(start) // 2


def test_without_its_library_a_file_that_starts_like_zstd_is_not_guessed_at(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(zstandard.compress(b"ab") * 2)
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(TokenFileError, match="starts like .* zstd.*pip install zstandard"):
        TokenFile(tmp_path / "a", "uint16")


def test_one_byte_tokens_may_be_text(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    assert TokenFile(tmp_path / "a.txt", "uint8").read(0, 6).tobytes() == b"It was"


def test_a_missing_file_is_named_with_its_nearest_neighbour(tmp_path):
    write_npy(tmp_path / "tokens.npy", TOKENS)
    with pytest.raises(TokenFileError, match=r"token\.npy does not exist.*mean tokens\.npy"):
        TokenFile(tmp_path / "token.npy")


def test_what_is_no_regular_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("gone")
    (tmp_path / "loop").symlink_to("loop")
    for name, message in [
        ("pipe", "not a regular file"),
        (".", "not a regular file"),
        ("link", "link to gone"),
        ("loop", "cannot be read"),
    ]:
        with pytest.raises(TokenFileError, match=message):
            TokenFile(tmp_path / name, "uint16")


@pytest.mark.parametrize(("start", "count"), [(-1, 2), (999, 2), (5, -1), (1001, 0)])
def test_a_read_outside_the_file_is_an_index_error(tmp_path, start, count):
    with pytest.raises(IndexError, match="has 1,000 tokens"):
        TokenFile(write_npy(tmp_path / "a", TOKENS)).read(start, count)


@pytest.mark.parametrize(("tokens", "message"), [(TOKENS + 1, "replaced"), ([1], "truncated")])
def test_a_read_notices_that_the_file_has_changed(tmp_path, tokens, message):
    file = TokenFile(write_npy(tmp_path / "a", TOKENS))
    write_npy(tmp_path / "a", tokens)
    with pytest.raises(TokenFileError, match=f"{tmp_path / 'a'} has been {message}"):
        file.read(0, 1)
