import struct

import numpy as np
import pytest

from pipeline_data import TokenFile, TokenFileError, TokenWriter
from pipeline_data.storage.atomic import write_text
from pipeline_data.tokens.writer import MegatronWriter, smallest_dtype


def write(prefix, *batches, dtype="<u2"):
    with MegatronWriter(prefix, np.dtype(dtype)) as writer:
        for tokens, ends in batches:
            writer.add(np.array(tokens, dtype), np.array(ends, np.int64))
        writer.finish()
        writer.publish()


@pytest.mark.parametrize(
    ("vocab_size", "name"),
    [(256, "uint8"), (257, "uint16"), (65536, "uint16"), (65537, "int32"), (2**31 + 1, "int64")],
)
def test_the_dtype_is_the_smallest_that_megatron_reads(vocab_size, name):
    assert smallest_dtype(vocab_size).name == name


@pytest.mark.parametrize(("dtype", "code"), [("<u1", 1), ("<u2", 8), ("<i4", 4)])
def test_the_index_is_megatrons_byte_for_byte(tmp_path, dtype, code):
    write(tmp_path / "a.b", ([1, 2, 3], [2]), ([4], []), ([5, 6], [1, 2]), dtype=dtype)
    width = np.dtype(dtype).itemsize
    assert (tmp_path / "a.b.idx").read_bytes() == b"MMIDIDX\0\0" + struct.pack(
        "<QBQQ3i3q4q", 1, code, 3, 4, 2, 3, 1, 0, 2 * width, 5 * width, 0, 1, 2, 3
    )
    assert TokenFile(tmp_path / "a.b").read(0, 6).tolist() == [1, 2, 3, 4, 5, 6]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.b.bin", "a.b.idx"]


@pytest.mark.parametrize("count", [2**17 - 1, 2**17, 200_001])
def test_an_index_too_long_to_finish_in_one_block_is_right_throughout(tmp_path, count):
    lengths = np.random.default_rng(0).integers(1, 4, count)
    write(tmp_path / "a", (np.ones(lengths.sum()), lengths.cumsum()))
    offsets = 2 * (lengths.cumsum() - lengths)
    arrays = [lengths.astype("<i4"), offsets.astype("<i8"), np.arange(count + 1, dtype="<i8")]
    assert (tmp_path / "a.idx").read_bytes()[34:] == b"".join(map(bytes, arrays))


def test_nothing_shows_before_publishing_and_nothing_stays_without_it(tmp_path):
    with MegatronWriter(tmp_path / "a", np.dtype("<u2")) as writer:
        writer.add(np.ones(10**5, "<u2"), np.array([10**5]))
        assert all(path.name.startswith(".") for path in tmp_path.iterdir())
    assert not list(tmp_path.iterdir())


def test_the_same_content_is_accepted_and_other_content_is_not_overwritten(tmp_path):
    for _ in range(2):
        write(tmp_path / "a", ([1, 2], [2]))
        write_text(tmp_path / "note", "one")
    with pytest.raises(TokenFileError, match="a.bin exists with other content"):
        write(tmp_path / "a", ([3, 4], [2]))
    with pytest.raises(TokenFileError, match="note exists with other content"):
        write_text(tmp_path / "note", "two")
    assert TokenFile(tmp_path / "a").read(0, 2).tolist() == [1, 2]
    assert (tmp_path / "note").read_text() == "one"
    assert len(list(tmp_path.iterdir())) == 3


def test_what_the_index_cannot_describe_is_refused(tmp_path):
    with pytest.raises(ValueError, match="has not ended"):
        write(tmp_path / "a", ([1, 2, 3], [2]))
    too_long = pytest.raises(TokenFileError, match="a document of 2,147,483,648 tokens")
    with too_long, MegatronWriter(tmp_path / "a", np.dtype("<u1")) as writer:
        writer.add(np.ones(2, "<u1"), np.array([], np.int64))
        writer.add(np.broadcast_to(np.uint8(1), 2**31 - 2), np.array([2**31 - 2]))


def test_the_token_writer_takes_documents_one_or_several_at_a_time(tmp_path):
    with TokenWriter(tmp_path / "new" / "a.bin", vocab_size=300) as writer:
        writer.add([1, 299], loss_mask=[False, True])
        writer.add([])
        writer.add(np.arange(3, 9)[::2], loss_mask=[0, 1, 1], document_ends=[1, 1])
        writer.add(np.array([4], np.uint64), loss_mask=np.zeros(1, int))
    write(tmp_path / "plain", ([1, 299, 3, 5, 7, 4], [2, 3, 6]))
    for ending in ("bin", "idx"):
        assert (tmp_path / f"new/a.{ending}").read_bytes() == (
            tmp_path / f"plain.{ending}"
        ).read_bytes()
    assert (tmp_path / "new/a.bin.loss").read_bytes() == bytes([0, 1, 0, 1, 1, 0])


@pytest.mark.parametrize(
    ("tokens", "options", "cause"),
    [
        ([300], {}, "from 0 to 299, but one is 300"),
        ([-100], {}, "one is -100"),
        ([1.5], {}, "not float64"),
        ([[1]], {}, r"shape \(1, 1\)"),
        ([1], {"loss_mask": [1]}, "a loss_mask, or none"),
        ([1], {"loss_mask": [1, 1]}, "2 values for 1 tokens"),
        ([1], {"loss_mask": [-100]}, "loss_mask must be from 0 to 1"),
        ([1, 2, 3], {"document_ends": [2, 1]}, "must rise"),
        ([1, 2], {"document_ends": [3]}, "from 0 to 2"),
        ([1, 2], {"document_ends": [1]}, "has not ended"),
    ],
)
def test_the_token_writer_leaves_nothing_after_a_fault(tmp_path, tokens, options, cause):
    with (
        pytest.raises((TypeError, ValueError), match=cause),
        TokenWriter(tmp_path / "a", vocab_size=300) as writer,
    ):
        writer.add([1])
        writer.add(tokens, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("old", "new"), [(None, [1]), ([1], None)])
def test_a_mask_never_ends_up_beside_other_tokens(tmp_path, old, new):
    with TokenWriter(tmp_path / "a", vocab_size=9) as writer:
        writer.add([1], loss_mask=old)
    if old:
        (tmp_path / "a.bin").unlink()
    before = sorted(tmp_path.iterdir())
    with (
        pytest.raises(TokenFileError, match="exists"),
        TokenWriter(tmp_path / "a", vocab_size=9) as writer,
    ):
        writer.add([2], loss_mask=new)
    assert sorted(tmp_path.iterdir()) == before


def test_two_writers_of_one_prefix_never_mix_their_tokens(tmp_path):
    first, second = (TokenWriter(tmp_path / "a", vocab_size=9) for _ in range(2))
    with pytest.raises(TokenFileError, match="exists with other content"), second, first:
        first.add([1] * 20_000)
        second.add([2] * 10_000)
    assert np.fromfile(tmp_path / "a.bin", "uint8").tolist() == [1] * 20_000
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.bin", "a.idx"]
