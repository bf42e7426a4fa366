"""Bytes that are not the user's tokens, and tokens that only look as if they were not."""

import errno
import os
import pickle
import struct
import warnings

import numpy as np
import pytest

from pipeline_data import Source, TokenFile, TokenFileError
from tests.corpora import documents, stream_of, write_llmc, write_megatron, write_npy, write_raw

TOKENS = documents(600, 0, vocab_size=50_000, mean_length=50)


def with_offsets(extra=b""):
    """A count, a table of offsets and the records, as MDS and litData write them."""
    records = [part.astype("<u2").tobytes() for part in np.split(TOKENS, 4)]
    offsets = 4 * 6 + len(extra) + np.cumsum([0, *map(len, records)])
    return struct.pack("<6I", 4, *offsets) + extra + b"".join(records)


PBIN = struct.pack("<QI", 1200, 2) + TOKENS.astype("<u2").tobytes() + pickle.dumps([(0, 1200)])


@pytest.mark.parametrize("dtype", [None, "uint8", "uint16", "uint32"])
@pytest.mark.parametrize(
    ("name", "content", "container"),
    [
        ("shard.00000.mds", with_offsets(b'{"version": 2}'), "Mosaic MDS shard"),
        ("cut.mds", with_offsets()[:-100], "Mosaic MDS shard"),
        ("chunk-0-0.bin", with_offsets(), "litData chunk"),
        ("chunk-0-1.bin", with_offsets()[:-100], "litData chunk"),
        ("renamed.bin", with_offsets(b"{}"), "MDS shard or a litData chunk"),
        ("a.pbin", PBIN, "Modalities"),
        ("renamed.dat", PBIN, "Modalities"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_loaders_container_is_refused_by_name(tmp_path, name, content, container, dtype):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "index.json").write_text("{}")
    with pytest.raises(TokenFileError, match=f"{name} is a .*{container}.*TokenWriter") as caught:
        stream_of(Source("a", tmp_path, dtype=dtype))
    assert "dtype" not in str(caught.value).removeprefix(str(tmp_path))


def test_tokens_with_a_containers_name_or_first_numbers_are_tokens(tmp_path):
    assert TokenFile(write_raw(tmp_path / "chunk-0.bin", range(3, 600)), "uint32").num_tokens == 597


@pytest.mark.parametrize(
    ("write", "header", "num_bytes"),
    [(write_npy, "a", 128), (write_llmc, "a", 48), (write_megatron, "a.idx", 34)],
)
def test_no_damaged_bit_lets_a_header_pass_for_tokens(tmp_path, write, header, num_bytes):
    path = write(tmp_path / "a", TOKENS, "uint16")
    sound, formats = (tmp_path / header).read_bytes(), set()
    for bit in [*range(8 * num_bytes), 8 * len(sound[:1024]) - 1][
        : 8 * num_bytes + (write is write_llmc)
    ]:
        damaged = bytearray(sound)
        damaged[bit // 8] ^= 1 << bit % 8
        (tmp_path / header).write_bytes(damaged)
        try:
            file = TokenFile(path, "uint16", header_wins=True)
        except TokenFileError:
            continue
        formats.add(file.format)
        # One bit turns NumPy's "<" into ">", which makes a sound file of the other byte order.
        assert file.read(0, file.num_tokens).tolist() == TOKENS.tolist() or file.dtype == ">u2"
    assert "raw" not in formats


@pytest.mark.parametrize("pattern", ["", "*/*.npy", "**/*.npy", "*/a.npy"])
def test_a_folder_that_cannot_be_searched_is_an_error(tmp_path, monkeypatch, pattern):
    for name in ("open/a.npy", "shut/a.npy"):
        write_npy(tmp_path / name, TOKENS)

    def refusing(real):
        def call(path, *arguments):
            if f"{tmp_path}/shut/" in f"{path}/" and (real.__name__, path[-4:]) != (
                "lstat",
                "shut",
            ):
                raise PermissionError(errno.EACCES, "Permission denied")
            return real(path, *arguments)

        return call

    for name in ("scandir", "lstat"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    with pytest.raises(TokenFileError, match="shut.* cannot be read: Permission denied"):
        stream_of(Source("a", tmp_path / pattern))


def test_what_a_glob_leaves_out_is_said_unless_it_is_megatrons_cache(tmp_path):
    cache = [
        "9f-GPTDataset-train-shuffle_index.npy",
        "a_10ns_doc_idx.npy",
        f"{'ab' * 16}_index.npy",
    ]
    for name in ("web.npy", "lost+found/x.npy", *cache):
        write_npy(tmp_path / name, TOKENS)
    with warnings.catch_warnings(action="error"):
        assert len(stream_of(Source("a", tmp_path)).files) == 1
    index = write_npy(tmp_path / "web_index.npy", TOKENS + 1)
    with pytest.raises(TokenFileError, match=f"leaves out {index}.*name each file in a list"):
        stream_of(Source("a", tmp_path / "*.npy"))
    assert len(stream_of(Source("a", [tmp_path / "web.npy", index])).files) == 2
    assert len(stream_of(Source("a", tmp_path), allow=["missing_files"]).files) == 1


def test_a_link_to_a_folder_that_is_not_mounted_is_an_error(tmp_path):
    write_npy(tmp_path / "disk1/a.npy", TOKENS)
    (tmp_path / "disk2").symlink_to("/nowhere")
    with pytest.raises(TokenFileError, match="leads through .*disk2.*mounted"):
        stream_of(Source("a", tmp_path / "*/a.npy"))


def test_a_list_with_commas_is_not_refused_for_its_small_ids(tmp_path):
    tokens = [token for word in range(3000, 3040) for token in (word, 11)] + TOKENS.tolist()
    source = Source("a", write_raw(tmp_path / "a.bin", tokens, "uint16"), dtype="uint16")
    stream = stream_of(source, seq_len=679, eot_token_id=0)
    assert stream.batch(0).targets[0].tolist() == tokens[1:]


def test_a_whole_file_whose_offsets_wrapped_at_2_to_the_31_is_read(tmp_path):
    lengths = np.array([2**30, 2**30, 7], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i4") - lengths).astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 1, 3, 4)
    arrays = (lengths, offsets, np.arange(4, dtype="<i8"))
    (tmp_path / "a.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    path = write_raw(tmp_path / "a.bin", [])
    os.truncate(path, 2**31 + 7)
    assert offsets[-1] < 0 and TokenFile(path).num_tokens == 2**31 + 7
    os.truncate(path, 2**31)
    with pytest.raises(TokenFileError, match="describes 2,147,483,655. The copy is incomplete"):
        TokenFile(path)
    path.unlink()


def test_a_delimiter_that_a_header_rules_out_is_an_error(tmp_path):
    path = write_npy(tmp_path / "a.npy", range(99), "uint16")
    with pytest.raises(TokenFileError, match="uint16, which cannot hold the delimiter 65,541"):
        stream_of(Source("a", path), eot_token_id=65_541)


def test_a_glob_of_prefixes_notices_an_index_without_its_tokens(tmp_path):
    write_megatron(tmp_path / "a_text_document", range(99))
    write_megatron(tmp_path / "b_text_document", range(99)).unlink()
    with pytest.raises(TokenFileError, match="b_text_document.idx is an index whose tokens"):
        stream_of(Source("a", tmp_path / "*_text_document"))


def test_int64_ids_that_begin_like_safetensors_are_tokens(tmp_path):
    path = write_raw(tmp_path / "a.bin", [80, 8827, 5, 6], "int64")
    assert TokenFile(path, "int64").read(0, 4).tolist() == [80, 8827, 5, 6]
