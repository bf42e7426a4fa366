"""Lists of documents, and sources that select by them."""

import io
import pickle
from dataclasses import replace

import numpy as np
import pytest

from pipeline_data import Recipe, RecipeError, Source, StateError, TokenStream
from pipeline_data.corpus import selection
from tests.corpora import stream_of, write_megatron

CHOSEN = [1, 4, 12]


def saved(save, values):
    save(file := io.BytesIO(), values)
    return file.getvalue()


@pytest.fixture
def source(tmp_path):
    path = write_megatron(tmp_path / "a", 1 + np.arange(80), lengths=[4] * 20)
    return Source("a", path, shuffle="documents", packing="whole")


def trained_on(*sources):
    return sorted(set(stream_of(*sources, global_batch_size=40).documents(0).document.tolist()))


@pytest.mark.parametrize(
    "data",
    [
        b"1\n4\n12\n",
        b"\xef\xbb\xbf12\r\n\r\n 1 \r\n4\r\n4",
        b"# from the classifier\r1\r4\r12.0\r",
        b'"1"\n"4"\n\xef\xbb\xbf12\n',
        "1\r\n4\r\n12\r\n".encode("utf-16"),
        saved(np.savetxt, CHOSEN),
        saved(np.save, np.array([12, 1, 4], ">u2")),
        saved(np.save, np.argwhere(np.isin(range(20), CHOSEN))),
    ],
)
def test_a_list_as_people_save_it(source, tmp_path, data):
    (tmp_path / "list").write_bytes(data)
    assert trained_on(replace(source, select=tmp_path / "list")) == CHOSEN


@pytest.mark.parametrize("given", [CHOSEN, {12, 4, 1}, np.array(CHOSEN), iter(CHOSEN)])
def test_a_list_of_numbers_is_a_part_of_the_recipe(source, tmp_path, given):
    recipe = Recipe([replace(source, select=given)], seq_len=4, global_batch_size=1)
    (tmp_path / "recipe.toml").write_text(recipe.to_toml())
    assert (
        Recipe.from_toml(tmp_path / "recipe.toml") == pickle.loads(pickle.dumps(recipe)) == recipe
    )
    assert trained_on(*recipe.sources) == list(recipe.sources[0].select) == CHOSEN


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"1\n20\n", "has the number 20, but .* from 0 to 19"),
        (b"\n", "has no document"),
        (b"-1\n", "has -1, which is no document"),
        (b"0.93\n", "has 0.93, which is no document"),
        (b"1 0.9\n2 0.8\n", "several columns"),
        (b"web-17\n", "no list of documents.*web-17"),
        (saved(np.save, [True, False]), "flatnonzero"),
        (b"0\n1\n1\n" * 20, "60 entries, and none above 1, like a flag"),
        (saved(np.save, np.arange(100) % 6), "none above 5, like a flag or a score"),
        (saved(np.save, np.float32([2**24 + 1])), "float32, which rounds"),
        (saved(np.save, CHOSEN)[:-3], "no list of documents"),
        (None, "does not exist"),
    ],
)
def test_a_list_that_is_wrong(source, tmp_path, data, message):
    if data:
        (tmp_path / "list").write_bytes(data)
    with pytest.raises(RecipeError, match=message):
        stream_of(replace(source, select=tmp_path / "list"))


def test_select_needs_shuffled_documents_and_those_have_a_limit(source, monkeypatch):
    with pytest.raises(RecipeError, match='needs shuffle="documents"'):
        replace(source, select=CHOSEN, shuffle="rows")
    monkeypatch.setattr(selection, "MOST_DOCUMENTS", 3)
    with pytest.raises(RecipeError, match='20 documents, but at most 3 .* shuffle="rows"'):
        stream_of(source)
    assert trained_on(replace(source, select=CHOSEN)) == CHOSEN


def test_a_state_knows_the_documents_of_a_list_and_not_its_form(source, tmp_path):
    state = stream_of(replace(source, select=CHOSEN)).state_at(1)
    (tmp_path / "list").write_text("12\n4\n1\n")
    assert stream_of(replace(source, select=tmp_path / "list")).resume_step(state) == 1
    for other in ([1, 4, 13], None):
        with pytest.raises(StateError, match="has other documents: its select"):
            stream_of(replace(source, select=other)).resume_step(state)


def test_two_sources_of_the_same_files_may_not_train_on_what_the_other_holds_out(source):
    holder = replace(source, validation_tokens=16)
    validation = TokenStream(stream_of(holder).recipe, split="validation")
    held_out = validation.documents(0).document.tolist()
    others = sorted(set(range(20)) - set(held_out))
    assert trained_on(holder, replace(holder, name="b", select=range(10))) == others
    assert trained_on(holder, replace(source, name="b", select=others)) == others
    for other in ({"select": [others[0], held_out[-1]]}, {}, {"shuffle": "rows"}):
        with pytest.raises(RecipeError, match="'b' trains on tokens .* that source 'a' holds out"):
            stream_of(holder, replace(source, name="b", **other))


def test_a_list_may_name_documents_of_the_validation_paths_as_find_writes_it(source, tmp_path):
    held_out = write_megatron(tmp_path / "v", 101 + np.arange(12), lengths=[4] * 3)
    source = replace(source, validation_paths=held_out, select=[*CHOSEN, 22])
    assert trained_on(source) == CHOSEN
    assert stream_of(source, split="validation").num_windows == {"a": 3}
    with pytest.raises(RecipeError, match="has the number 23, but .* from 0 to 22"):
        stream_of(replace(source, select=[1, 23]))
    with pytest.raises(RecipeError, match="no document to train on"):
        stream_of(replace(source, select=[22]))
