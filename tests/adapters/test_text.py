import gzip
import io
import lzma
import sys
import tarfile
import tracemalloc

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import TextFileError
from pipeline_data.adapters.text import read_lines

PACKERS = {"plain": bytes, "gzip": gzip.compress, "zstd": zstandard.compress}
ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
every_packer = pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
every_archive = pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress])


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "file"
        path.write_bytes(content)
        return path

    return save


def texts(path, **options):
    return [text for _, _, text in read_lines(path, **options)]


@pytest.mark.parametrize("encoding", ENCODINGS)
@given(
    # Side by side, U+0A00 and U+0100 hold the bytes of a line feed in UTF-16.
    lines=st.lists(st.text("a é\u0a00\u0100\u010a\u0a0a\u2028\x85\x0c😀", max_size=5), max_size=4),
    ending=st.sampled_from(["\n", "\r\n"]),
    packer=st.sampled_from(list(PACKERS)),
)
def test_any_saved_form_gives_the_same_lines_from_any_line_on(
    save, encoding, lines, ending, packer
):
    saved = "\ufeff" + "".join(line + ending for line in lines) + "last"
    path = save(PACKERS[packer](saved.encode(encoding)))
    read = list(read_lines(path))
    assert [text for _, _, text in read] == [line + "\n" for line in lines] + ["last"]
    for number, offset, _ in read:
        assert list(read_lines(path, offset=offset, lines_before=number)) == read[number:]


@every_archive
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_members_are_joined_wherever_they_were_cut(save, pack, encoding):
    content = "\ufeffone\ntwo\n".encode(encoding)
    for cut in range(len(content)):
        path = save(pack(content[:cut]) + pack(b"") + pack(content[cut:]) + bytes(9))
        assert texts(path) == ["one\n", "two\n"]


def test_zstd_may_start_with_a_skippable_frame_and_ask_for_a_long_window(save):
    options = zstandard.ZstdCompressionParameters(window_log=28)
    packer = zstandard.ZstdCompressor(compression_params=options).compressobj()
    frame = packer.compress(b"one\n") + packer.flush()
    assert texts(save(b"\x50\x2a\x4d\x18\x02\0\0\0hi" + frame)) == ["one\n"]


@every_archive
def test_an_archive_cut_anywhere_is_an_error_after_its_last_whole_line(save, pack):
    first, second = pack(b"one\n"), pack(b"two\nthree\n")
    for cut in [*range(4, len(first)), *range(len(first) + 1, len(first + second))]:
        path, read = save((first + second)[:cut]), []
        with pytest.raises(TextFileError, match="truncated") as error:
            read.extend(read_lines(path))
        assert f"{path}, line {len(read) + 1}:" in str(error.value)


@every_archive
def test_rubbish_after_an_archive_is_an_error(save, pack):
    with pytest.raises(TextFileError, match=r"line 3: the archive is damaged"):
        texts(save(pack(b"one\ntwo\n") + b"appended without packing\n"))


def test_a_legacy_code_page_is_named_with_its_line_and_the_cure(save):
    with pytest.raises(TextFileError, match=r"file, line 2: byte 4 \(0xE9\).*code page.*iconv"):
        texts(save("tea\ncafé\n".encode("cp1252")))


@pytest.mark.parametrize("rest", [b"a", b"\x00\xd8a\x00\n\x00"])
def test_damaged_utf_16_is_named_with_its_line(save, rest):
    with pytest.raises(TextFileError, match=r"line 2: byte 1 .* is not UTF-16"):
        texts(save("\ufeffone\n".encode("utf-16-le") + rest))


def tar_of_nothing():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.jsonl"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (lzma.compress(b"one\n", preset=0), "xz"),
        (tar_of_nothing(), "tar archive"),
        ("one\n".encode("utf-16-le"), "without a byte-order mark"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
    ids=["xz", "tar", "utf-16", "lfs"],
)
def test_a_foreign_file_is_called_what_it_is(save, content, kind):
    with pytest.raises(TextFileError, match=kind):
        texts(save(content))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_the_limit_counts_neither_mark_nor_ending(save, encoding, ending):
    path, size = save(f"\ufeff12345{ending}".encode(encoding)), len("12345".encode(encoding))
    assert texts(path, max_line_bytes=size) == ["12345" + ending[-1:]]
    with pytest.raises(TextFileError, match=r"line 1: .* max_line_bytes"):
        texts(path, max_line_bytes=size - 1)


@every_packer
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_long_line_is_refused_without_being_held(save, pack, encoding):
    path = save(pack("\ufeffone\n".encode(encoding) + b"x" * 40_000_000))
    tracemalloc.start()
    try:
        with pytest.raises(TextFileError, match=r"line 2: .* max_line_bytes"):
            texts(path, max_line_bytes=1000)
        assert tracemalloc.get_traced_memory()[1] < 25_000_000
    finally:
        tracemalloc.stop()


def test_zstd_without_its_package_says_what_to_install(save, monkeypatch):
    path = save(zstandard.compress(b"one\n"))
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(ImportError, match="pip install zstandard"):
        texts(path)
