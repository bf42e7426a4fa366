import hashlib
import json
import math
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import SAMPLES_PER_STEP, ReadOnceDataset, TokenFileError
from tests.corpora import write_megatron, write_npy, write_raw

CASES = json.loads(Path(__file__).with_name("read_once.json").read_text())["cases"]


def golden_file(folder, f, num_tokens):
    i = np.arange(num_tokens, dtype=np.int64)
    h = (31 * i * i + 17 * i + 101 * f) % 9973
    return write_raw(folder / f"{f}.bin", h * (h % 5 != 0))


def dataset_of(folder, lengths=(1001, 503), **changes):
    paths = [golden_file(folder, f, length) for f, length in enumerate(lengths)]
    arguments = {"bin_paths": paths, "seq_len": 8, "weights": [1] * len(paths)}
    arguments |= {"start_step": 10, "end_step": 20, "eot_token_id": 0}
    return ReadOnceDataset(**arguments | changes)


@pytest.mark.parametrize("case", CASES)
def test_the_golden_order_and_batches(tmp_path, case):
    names = ("seq_len", "weights", "start_step", "end_step", "eot_token_id", "seed")
    dataset = dataset_of(tmp_path, case["num_tokens"], **{name: case[name] for name in names})
    steps = range(case["start_step"], case["end_step"])
    pairs = [dataset.window(step, slot)[:2] for step in steps for slot in range(SAMPLES_PER_STEP)]
    assert dataset.n_windows == case["n_windows"]
    assert dataset.total == len(pairs)
    assert [list(pair) for pair in pairs[:12]] == case["first_pairs"]
    assert hashlib.sha256(np.array(pairs, "<i8").tobytes()).hexdigest() == case["all_pairs_sha256"]
    call = case["get_numpy"]
    arrays = dataset.get_numpy(*(call[n] for n in ("step", "micro", "batch_size", "rank", "world")))
    assert [array.tolist() for array in arrays] == [call["x"], call["y"], call["seg"]]
    assert [array.dtype for array in arrays] == ["int64", "int64", "int32"]


@given(
    weights=st.lists(st.floats(0, 10), min_size=3, max_size=3).filter(any),
    seed=st.integers(0, 2**70),
    samples_per_step=st.sampled_from([1, 96, 5000]),
    samples=st.lists(st.integers(0, 14_999), min_size=1, max_size=6),
)
def test_any_sample_in_any_order_is_numpys(tmp_path, weights, seed, samples_per_step, samples):
    end_step = 10 + math.ceil(15_000 / samples_per_step)
    options = {"weights": weights, "seed": seed, "samples_per_step": samples_per_step}
    dataset = dataset_of(tmp_path, (1001, 9, 503), end_step=end_step, **options)
    shares = np.array(weights) / np.sum(weights)
    files = np.random.default_rng(seed).choice(3, dataset.total, p=shares)
    np.testing.assert_array_equal(dataset.src, files)
    for sample in samples:
        f = int(files[sample])
        earlier = np.sum(files[:sample] == f)
        order = np.random.default_rng(seed + 1000 + f).permutation(dataset.n_windows[f])
        step, slot = divmod(sample, samples_per_step)
        file, window, tokens = dataset.window(10 + step, slot)
        assert (file, window, dataset.occ[sample]) == (f, order[earlier % len(order)], earlier)
        np.testing.assert_array_equal(dataset.perm[f], order)
        np.testing.assert_array_equal(tokens, dataset.data[f][8 * window : 8 * window + 9])


def test_rows_are_the_windows_of_their_slots(tmp_path):
    dataset = dataset_of(tmp_path, samples_per_step=200)
    x, y, _ = dataset.get_numpy(*np.array([12, 9, 4, 4, 5]))
    slots = [dataset.slot(9, i, 4, 5, 4) for i in range(4)]
    assert slots == [184, 189, 194, 199]
    windows = np.array([dataset.window(12, slot)[2] for slot in slots])
    assert (x.tolist(), y.tolist()) == (windows[:, :-1].tolist(), windows[:, 1:].tolist())


def test_slot_on_the_class_checks_against_the_default():
    assert ReadOnceDataset.slot(micro=3, i=7, rank=3, world=4, batch_size=8) == 127
    with pytest.raises(IndexError, match="128 slots.* slot 128"):
        ReadOnceDataset.slot(4, 0, 0, 4, 8)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda d: d.window(10, -1), IndexError),
        (lambda d: d.window(10, 128), IndexError),
        (lambda d: d.window(9, 0), IndexError),
        (lambda d: d.window(20, 0), IndexError),
        (lambda d: d.window(10.5, 0), TypeError),
        (lambda d: d.get_numpy(10, 4, 8, 0, 4), IndexError),
        (lambda d: d.get_numpy(10, -1, 8, 0, 4), ValueError),
        (lambda d: d.get_numpy(10, 0, 0, 0, 4), ValueError),
        (lambda d: d.get_numpy(10, 0, 8, 4, 4), ValueError),
        (lambda d: d.slot(0, 8, 0, 1, 8), ValueError),
    ],
)
def test_no_argument_reaches_into_another_step_or_rank(tmp_path, call, error):
    with pytest.raises(error):
        call(dataset_of(tmp_path))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weights": [1, math.nan]}, ValueError, r"weights\[1\] must be finite"),
        ({"weights": [1, math.inf]}, ValueError, "must be finite"),
        ({"weights": [1, -1]}, ValueError, "at least 0"),
        ({"weights": [0, 0]}, ValueError, "sum of the weights"),
        ({"weights": [1e308, 1e308]}, ValueError, "sum of the weights"),
        ({"weights": [1]}, ValueError, "2 files and 1 weights"),
        ({"bin_paths": "a.bin"}, TypeError, "list of paths"),
        ({"bin_paths": ["gone.bin"] * 2}, TokenFileError, "gone.bin does not exist"),
        ({"seq_len": 2.5}, TypeError, "seq_len"),
        ({"seq_len": 503}, TokenFileError, "1.bin has 503 tokens, but a window takes"),
        ({"end_step": 9}, ValueError, "end_step must be at least 10"),
        ({"seed": -1}, ValueError, "seed"),
        ({"eot_token_id": -1}, ValueError, "eot_token_id"),
    ],
)
def test_a_bad_argument_is_refused_at_once(tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        dataset_of(tmp_path, **changes)


@pytest.mark.parametrize("first_id", [1, 1000])
def test_a_uint16_file_is_not_read_as_uint32_in_silence(tmp_path, first_id):
    tokens = np.arange(first_id, first_id + 10)
    paths = [write_raw(tmp_path / "a.bin", tokens, "uint16")]
    with pytest.raises(TokenFileError, match='pass dtype="uint16"'):
        ReadOnceDataset(paths, 2, [1], 0, 1, 0)
    assert ReadOnceDataset(paths, 9, [1], 0, 1, 0, dtype="uint16").window(0, 0)[2].tolist() == [
        *tokens
    ]


def test_an_int64_file_is_not_read_as_uint32_in_silence(tmp_path):
    with pytest.raises(TokenFileError, match='pass dtype="int64"'):
        ReadOnceDataset([write_raw(tmp_path / "a", range(1000, 1100), "int64")], 2, [1], 0, 1, 7)


@pytest.mark.parametrize("write", [write_npy, write_megatron])
@pytest.mark.parametrize("dtype", [None, "uint8"])
def test_a_header_wins_over_any_dtype(tmp_path, write, dtype):
    tokens = list(range(1000, 1010))
    dataset = ReadOnceDataset(
        [write(tmp_path / "a", tokens, "uint16")], 9, [1], 0, 1, 0, dtype=dtype
    )
    assert dataset.window(0, 0)[2].tolist() == dataset.data[0].tolist() == tokens


def test_a_pickle_holds_neither_corpus_nor_tables(tmp_path):
    dataset = dataset_of(tmp_path, [100_000])
    expected = dataset.get_numpy(15, 0, 8, 0, 1)[0]
    assert len(dataset.data[0]) == 100_000 and len(dataset.occ) == 1280
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 3000
    np.testing.assert_array_equal(pickle.loads(pickled).get_numpy(15, 0, 8, 0, 1)[0], expected)


def test_memory_grows_neither_with_the_stage_nor_with_files_never_drawn(tmp_path):
    paths = [golden_file(tmp_path, 0, 1001), tmp_path / "never.bin"]
    with open(paths[1], "wb") as file:
        file.truncate(4 * 8 * 10**6)
    tracemalloc.start()
    ReadOnceDataset(paths, 8, [1, 0], 0, 10**9, 0, allow="zeros").get_numpy(20_000, 0, 8, 0, 1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20_000 * 128 / 2


@pytest.mark.slow
def test_there_may_be_more_than_32767_files(tmp_path):
    paths = [golden_file(tmp_path, 0, 9)] * 32_999 + [write_raw(tmp_path / "last", range(9))]
    dataset = ReadOnceDataset(paths, 8, [0] * 32_999 + [1], 0, 1, 0)
    file, _, tokens = dataset.window(0, 5)
    assert (file, tokens.tolist()) == (32_999, list(range(9)))
