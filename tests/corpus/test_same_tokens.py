"""No token comes twice in a pass, or in both splits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import RecipeError, Source, TokenFile, TokenFileError
from pipeline_data.corpus import file_sets
from tests.corpora import documents, first_tokens, stream_of, write_megatron, write_npy

TOKENS = np.arange(1, 20_002)


@pytest.mark.parametrize("held_out", [TOKENS, TOKENS[:500]])
def test_validation_data_that_is_a_copy_of_a_training_file(tmp_path, held_out):
    write_npy(tmp_path / "a/1.npy", TOKENS)
    write_npy(tmp_path / "a/2.npy", TOKENS + 30_000)
    copy = write_megatron(tmp_path / "v", held_out)
    for sources in (
        [Source("a", tmp_path / "a", validation_paths=copy)],
        [Source("a", tmp_path / "a"), Source("v", validation_paths=copy)],
    ):
        with pytest.raises(RecipeError, match="trains on tokens of .*1.npy.*Narrow.*same_tokens"):
            stream_of(*sources)
        assert len(stream_of(*sources, allow="same_tokens").files) == 2
    cured = stream_of(Source("a", tmp_path / "a/2.npy", validation_paths=copy))
    assert min(first_tokens(cured, range(100))) > TOKENS.max()


def test_a_tail_that_is_held_out_is_not_in_a_copy_of_the_start(tmp_path):
    whole = Source("a", write_npy(tmp_path / "a", TOKENS), validation_tokens=100)
    assert stream_of(whole, Source("b", write_npy(tmp_path / "b", TOKENS[:-100]))).files
    with pytest.raises(RecipeError, match="'b' trains on tokens of"):
        stream_of(whole, Source("b", write_npy(tmp_path / "b", TOKENS[:-99])))


def test_megatrons_partitions_beside_their_merged_file(tmp_path):
    for number, part in enumerate(np.array_split(TOKENS, 3)):
        write_megatron(tmp_path / f"x_{number}_text_document", part)
    merged = write_megatron(tmp_path / "x_text_document", TOKENS)
    with pytest.raises(TokenFileError, match=f"{merged} begins with all of .*x_0_text.*merged"):
        stream_of(Source("a", tmp_path))
    assert sorted(first_tokens(stream_of(Source("a", merged)), range(625))) == [*TOKENS[:-1:4]]


def test_chats_that_share_a_long_system_prompt_open_with_one_more_read_each(tmp_path, monkeypatch):
    for number in range(50):
        write_npy(tmp_path / f"{number}.npy", [*TOKENS, *documents(100 + number % 7, number)])
    reads, read = [], TokenFile.read
    monkeypatch.setattr(TokenFile, "read", lambda *given: reads.append(1) or read(*given))
    assert len(stream_of(Source("a", tmp_path)).files) == len(reads) == 50


@given(st.lists(st.lists(st.integers(0, 1), max_size=3), max_size=6))
def test_copies_are_the_files_that_begin_with_another(tmp_path_factory, endings):
    folder = tmp_path_factory.mktemp("copies")
    contents = [[*range(64), *np.repeat(ending, 70)] for ending in endings]
    files = [TokenFile(write_npy(folder / str(n), own)) for n, own in enumerate(contents)]
    found = [pair for group in file_sets.same_starts(files) for pair in file_sets.copies(group)]
    assert {frozenset(int(file.path.name) for file in pair) for pair in found} == {
        frozenset([n, m])
        for n, short in enumerate(contents)
        for m, long in enumerate(contents)
        if n != m and long[: len(short)] == short
    }
