import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import Phase, RecipeError, Source
from tests.corpora import counting_source, first_tokens, stream_of, write_npy


def targets(stream, num_steps):
    found = np.concatenate([stream.batch(step).targets.ravel() for step in range(num_steps)])
    return found[found != -100].tolist()


def targets_of(start, stop, seq_len):
    return range(start + 1, start + 1 + max(0, stop - start - 1) // seq_len * seq_len)


@given(held_out=st.integers(20, 100), seq_len=st.integers(1, 9), batch_size=st.integers(1, 9))
def test_the_last_tokens_are_cut_off_as_if_the_file_were_split(
    tmp_path, held_out, seq_len, batch_size
):
    source = counting_source(tmp_path, "a", [50, 40, 30], validation_tokens=held_out)
    options = {"seq_len": seq_len, "global_batch_size": batch_size}
    training, validation = (
        stream_of(source, **options),
        stream_of(source, split="validation", **options),
    )
    cut, files = 120 - held_out, [(0, 50), (50, 90), (90, 120)]
    held = [t for start, stop in files for t in targets_of(max(start, cut), stop, seq_len)]
    trained = {t for start, stop in files for t in targets_of(start, min(stop, cut), seq_len)}
    assert sorted(targets(validation, validation.num_steps)) == held
    assert set(targets(training, 120 // batch_size)) == trained
    assert not trained & set(held)


def test_validation_follows_sizes_for_one_pass_without_phases(tmp_path):
    a = counting_source(tmp_path, "a", [500], weight=1, validation_tokens=4 * 30 + 1)
    held = write_npy(tmp_path / "held", 1000 + np.arange(4 * 11 + 1))
    b = counting_source(tmp_path, "b", [50], weight=9, validation_paths=held)
    c = counting_source(tmp_path, "c", [50], weight=9)
    stream = stream_of(a, b, c, split="validation", phases=[Phase(1, global_batch_size=2)])
    assert [file.path.name for file in stream.files] == ["0000.npy", "held"]
    assert (stream.num_steps, stream.batch_size(5)) == (6, 8)
    assert stream.samples_before(2) == {"a": 12, "b": 4, "c": 0}
    assert stream.samples_before(6) == {"a": 30, "b": 11, "c": 0}
    assert sorted(first_tokens(stream, range(6))[:41]) == [
        *range(379, 499, 4),
        *range(1000, 1044, 4),
    ]
    with pytest.raises(IndexError, match="6 steps, because the validation split is read once"):
        stream.batch(6)


@pytest.mark.parametrize("delimiter", [{}, {"eot_token_id": 0}, {"bos_token_id": 0}])
def test_the_last_step_is_filled_with_rows_that_have_no_target(tmp_path, delimiter):
    source = counting_source(tmp_path, "a", [100], validation_tokens=13)
    stream = stream_of(source, split="validation", **delimiter)
    batch = stream.batch(0, range(3, 8))
    assert batch.input_ids.tolist() == batch.segment_ids.tolist() == [[0] * 4] * 5
    assert batch.targets.tolist() == [[-100] * 4] * 5
    assert batch.position_ids.tolist() == [[0, 1, 2, 3]] * 5
    assert np.array(stream.locate(0, range(3, 8))).tolist() == [[-1] * 5] * 4


@pytest.mark.parametrize(
    ("held_out", "split", "message"),
    [
        (0, "validation", "no validation data"),
        (4, "validation", "validation split is empty.*hold out more"),
        (101, "train", "100 tokens, fewer than its validation_tokens of 101"),
        (100, "train", "nothing to train on.*hold out fewer"),
    ],
)
def test_a_split_without_windows_is_an_error(tmp_path, held_out, split, message):
    with pytest.raises(RecipeError, match=message):
        stream_of(counting_source(tmp_path, "a", [100], validation_tokens=held_out), split=split)


def test_training_on_held_out_tokens_is_an_error(tmp_path):
    a = counting_source(tmp_path, "a", [50, 50], validation_tokens=20)
    with pytest.raises(RecipeError, match=r"'b' trains on .*0001\.npy that source 'a' holds out"):
        stream_of(a, Source("b", a.paths))
    with pytest.raises(RecipeError, match=r"'a' trains on .*0000\.npy that source 'a' holds out"):
        stream_of(Source("a", a.paths, validation_paths=tmp_path / "a/0000.npy"))
    assert len(stream_of(a, Source("b", a.paths, validation_tokens=20)).files) == 4
