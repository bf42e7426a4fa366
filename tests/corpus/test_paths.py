import os

import numpy as np
import pytest

from pipeline_data import Source, TokenFileError
from tests.corpora import stream_of, write_datatrove, write_megatron, write_npy, write_raw


def write(folder, *names):
    for number, name in enumerate(names):
        write_npy(folder / name, np.arange(20) + number)


def found(folder, *patterns, **options):
    stream = stream_of(Source("a", [folder / pattern for pattern in patterns], **options))
    return [str(file.path.relative_to(folder)) for file in stream.files]


def test_files_are_sorted_by_the_bytes_of_their_components(tmp_path):
    names = ["B", "a/10", "a/9", "a/z/1", "a-b/1", "a.b", "é"]
    write(tmp_path, *names)
    assert found(tmp_path, ".") == found(tmp_path, *names[::-1]) == names


def test_a_folder_passes_over_side_files_hidden_files_and_companions(tmp_path):
    write_megatron(tmp_path / "deep/a", np.arange(20))
    write(tmp_path, ".hidden", ".cache/b", "a_doc_idx.npy", "cache/9f-sample_index.npy")
    for name in [
        "a.json",
        "README.md",
        "a.txt",
        "recipe.toml",
        "a.csv.gz",
        "meta.pkl",
        "_SUCCESS",
        "x.ds.metadata",
    ]:
        (tmp_path / name).write_text("no tokens")
    assert found(tmp_path, ".") == found(tmp_path, "*") == found(tmp_path, "**/*") == ["deep/a.bin"]


def test_a_glob_matches_files_folders_and_megatron_prefixes(tmp_path):
    for number, name in enumerate(["p-1_text", "p-2_text", "q/p-3_text"]):
        write_megatron(tmp_path / name, np.arange(20) + number)
    assert found(tmp_path, "p-?_text") == found(tmp_path, "p-*") == ["p-1_text.bin", "p-2_text.bin"]
    assert found(tmp_path, "[q]") == found(tmp_path, "**/p-3*.bin") == ["q/p-3_text.bin"]


def test_a_path_that_exists_is_never_a_pattern(tmp_path):
    write(tmp_path, "run[1]/a[0]", "run[1]/a0", "run1/a0")
    assert found(tmp_path, "run[1]/a[0]") == ["run[1]/a[0]"]
    assert found(tmp_path, "run[1]/a?") == ["run[1]/a0"]


def test_links_are_followed_but_not_resolved(tmp_path):
    write(tmp_path, "disk/z", "disk/y", "corpus/b")
    (tmp_path / "corpus/a").symlink_to(tmp_path / "disk/z")
    (tmp_path / "corpus/circle").symlink_to(tmp_path / "corpus")
    (tmp_path / "corpus/up").symlink_to(tmp_path / "disk")
    assert found(tmp_path, "corpus/?") == ["corpus/a", "corpus/b"]
    assert found(tmp_path, "corpus/up/../disk/y") == ["disk/y"]
    (tmp_path / "corpus/a").unlink()
    assert found(tmp_path, "corpus") == ["corpus/b", "corpus/up/y", "corpus/up/z"]


def test_a_relative_path_is_fixed_when_the_source_is_made(tmp_path, monkeypatch):
    write(tmp_path, "a")
    monkeypatch.chdir(tmp_path)
    source = Source("a", "a")
    monkeypatch.chdir(os.sep)
    assert stream_of(source).files[0].path == tmp_path / "a"


@pytest.mark.parametrize("pattern", ["*.bin", "empty", "nowhere/*", "*.json"])
def test_a_pattern_that_matches_nothing_is_an_error_even_beside_one_that_does(tmp_path, pattern):
    write(tmp_path, "a.npy", "a.json")
    (tmp_path / "empty").mkdir()
    with pytest.raises(TokenFileError, match="matches no token file"):
        found(tmp_path, "a.npy", pattern)


@pytest.mark.parametrize("patterns", [("a.bin", "a.bin"), ("a", "a.idx"), ("a", "*"), ("a", "l/a")])
def test_a_file_named_twice_is_an_error(tmp_path, patterns):
    write_megatron(tmp_path / "corpus/a", np.arange(20))
    if "l/a" in patterns:
        (tmp_path / "corpus/l").symlink_to(tmp_path / "corpus")
    with pytest.raises(TokenFileError, match=r"a\.bin (is named twice|has the same tokens)"):
        found(tmp_path / "corpus", *patterns)


def test_a_hard_link_is_the_same_file(tmp_path):
    write(tmp_path, "a")
    (tmp_path / "b").hardlink_to(tmp_path / "a")
    with pytest.raises(TokenFileError, match="b has the same tokens as .*a"):
        found(tmp_path, ".")


def test_a_search_may_not_mix_formats_but_a_list_may(tmp_path):
    write_megatron(tmp_path / "a", np.arange(20))
    write_raw(tmp_path / "b.bin", np.arange(1, 21))
    with pytest.raises(TokenFileError, match=r"a\.bin is megatron, and .*b\.bin is raw"):
        found(tmp_path, ".", dtype="uint32")
    assert found(tmp_path, "a", "b.bin", dtype="uint32") == ["a.bin", "b.bin"]


def test_a_dtype_contradicts_a_header_only_where_no_file_is_headerless(tmp_path):
    write_megatron(tmp_path / "a", np.arange(20))
    with pytest.raises(TokenFileError, match="of uint16 tokens, but dtype is uint32"):
        found(tmp_path, "a", dtype="uint32")


@pytest.mark.parametrize(
    "names",
    [
        ("train.bin", "val.bin"),
        ("web_train_001", "web_valid_000"),
        ("train/0", "Validation/0"),
        ("train_data_0", "train_data_test"),
        ("webTrain", "webVal"),
        ("train_test_split/train", "train_test_split/test"),
    ],
)
def test_a_search_may_not_mix_training_and_held_out_names(tmp_path, names):
    write(tmp_path, *names)
    with pytest.raises(TokenFileError, match="training data .* beside held-out data"):
        found(tmp_path, ".")
    assert len(found(tmp_path, *names)) == 2


@pytest.mark.parametrize(
    "names", [("train_0", "latest_1"), ("test_run/train_0", "test_run/train_1"), ("val", "test")]
)
def test_names_that_only_look_alike_pass(tmp_path, names):
    write(tmp_path / "train", *names)
    assert len(found(tmp_path / "train", ".")) == 2


@pytest.mark.parametrize(("writer", "name"), [(write_megatron, ""), (write_datatrove, ".ds")])
def test_an_index_whose_tokens_were_not_copied_is_an_error(tmp_path, writer, name):
    writer(tmp_path / f"a{name}", np.arange(20))
    writer(tmp_path / f"b{name}", np.arange(20)).unlink()
    with pytest.raises(TokenFileError, match="index whose tokens are missing"):
        found(tmp_path, ".")


def test_a_name_that_is_both_a_folder_and_a_prefix_is_an_error(tmp_path):
    write_megatron(tmp_path / "web", np.arange(20))
    write(tmp_path, "web/a")
    with pytest.raises(TokenFileError, match="both a folder and a Megatron prefix"):
        found(tmp_path, "web")
    assert found(tmp_path, "web/*") == ["web/a"]


def test_a_prefix_that_megatron_has_trained_on_is_still_a_prefix(tmp_path):
    write_megatron(tmp_path / "a_text", np.arange(20))
    write_megatron(tmp_path / "b_text", np.arange(21))
    write(tmp_path, "a_text/cache/GPTDataset_indices/9f-GPTDataset-train-sample_index.npy")
    (tmp_path / "a_text/cache/GPTDataset_indices/9f-GPTDataset-train-description.txt").touch()
    assert found(tmp_path, "a_text") == ["a_text.bin"]
    assert found(tmp_path, "*_text") == found(tmp_path, ".") == ["a_text.bin", "b_text.bin"]


def test_an_empty_headerless_shard_is_not_passed_over(tmp_path):
    write_raw(tmp_path / "0.bin", np.arange(20))
    (tmp_path / "1.bin").touch()
    with pytest.raises(TokenFileError, match=r"1\.bin is empty"):
        found(tmp_path, ".", dtype="uint32")


@pytest.mark.parametrize("stray", ["stats.pkl", "0.offsets", "1.bin.part", "0.bin.lock", "DONE"])
def test_a_stray_file_beside_headerless_ones_is_not_taken_for_tokens(tmp_path, stray):
    for name in ("0.bin", stray):
        write_raw(tmp_path / name, np.arange(20))
    with pytest.raises(TokenFileError, match="headerless files of different kinds"):
        found(tmp_path, ".", dtype="uint32")
    assert found(tmp_path, "*.bin", dtype="uint32") == ["0.bin"]


def test_headerless_shards_may_be_numbered_in_their_extension(tmp_path):
    for name in ("tokens.000", "tokens.001"):
        write_raw(tmp_path / name, np.arange(20) + int(name[-1]))
    assert len(found(tmp_path, ".", dtype="uint32")) == 2
