import multiprocessing
import os
import pickle
import resource
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pipeline_data import Source, TokenFileError
from tests.corpora import counting_source, first_tokens, stream_of, write_npy, write_raw


@pytest.fixture
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.slow
def test_5000_files_work_under_a_limit_of_256_descriptors_in_threads(tmp_path, few_descriptors):
    for number in range(5000):
        (tmp_path / f"{number}.bin").write_bytes((5 * number + np.arange(5, dtype="<u2")).tobytes())
    stream = stream_of(Source("a", tmp_path, dtype="uint16"), global_batch_size=500)
    with ThreadPoolExecutor(4) as pool:
        steps = pool.map(lambda step: first_tokens(stream, [step]), range(20))
    assert sorted(token for step in steps for token in step) == sorted([*range(0, 25000, 5)] * 2)
    assert len(os.listdir("/dev/fd")) < 128


def test_a_file_of_more_than_2_to_the_32_tokens_is_read_right_at_its_end(tmp_path):
    path, seq_len, end = tmp_path / "sparse.bin", 2**16, [11, 12, 13, 14]
    num_windows = 2**16 + 2
    try:
        with open(path, "wb") as file:
            file.seek(num_windows * seq_len + 1 - len(end))
            file.write(bytes(end))
        source = Source("a", path, dtype="uint8")
        stream = stream_of(source, seq_len=seq_len, global_batch_size=num_windows)
        offsets = stream.locate(0).offset
        assert offsets.max() == 2**32 + seq_len
        assert stream.batch(0, [offsets.argmax()]).targets[0, -5:].tolist() == [0, *end]
        assert stream.files[0].read(stream.files[0].num_tokens - 4, 4).tolist() == end
    finally:
        path.unlink()


def test_a_pickle_is_small_and_loading_it_touches_no_file(tmp_path):
    stream = stream_of(counting_source(tmp_path / "corpus", "a", [2000] * 100))
    expected = first_tokens(stream, range(30))
    stream.state_at(5)
    pickled = pickle.dumps(stream)
    assert len(pickled) < 100 * (len(str(stream.files[0].path)) + 170)
    shutil.move(tmp_path / "corpus", tmp_path / "away")
    copy = pickle.loads(pickled)
    assert copy.locate(3).offset.tolist() == stream.locate(3).offset.tolist()
    shutil.copytree(tmp_path / "away", tmp_path / "corpus")  # other inodes, as on another node
    assert first_tokens(copy, range(30)) == expected


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_stream_works_in_worker_processes(tmp_path, method):
    stream = stream_of(counting_source(tmp_path, "a", [100, 100]))
    expected = first_tokens(stream, range(9))
    context = multiprocessing.get_context(method)
    results = context.SimpleQueue()
    worker = context.Process(target=put_first_tokens, args=(stream, results), daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0
    assert results.get() == expected


def put_first_tokens(stream, results):
    results.put(first_tokens(stream, range(9)))


def test_a_stream_starts_no_thread_and_imports_no_torch(tmp_path):
    before = threading.active_count()
    stream = stream_of(counting_source(tmp_path, "a", [100]))
    stream.batch(0)
    assert threading.active_count() == before
    code = (
        "import pickle, sys; pickle.load(sys.stdin.buffer).batch(0); exit('torch' in sys.modules)"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", code]
    subprocess.run(command, input=pickle.dumps(stream), env=environment, check=True, timeout=60)


def test_a_uint16_file_declared_as_uint32_is_caught_by_vocab_size(tmp_path):
    path = write_raw(tmp_path / "a.bin", np.arange(1, 11), "uint16")
    stream = stream_of(Source("a", path, dtype="uint32"), vocab_size=50257, allow="wrong_dtype")
    message = f"{path} has the id 131,073 at offset 0, but vocab_size is 50,257.*dtype .uint32."
    with pytest.raises(TokenFileError, match=message):
        stream.batch(0)


@pytest.mark.parametrize(
    ("real", "declared", "vocab_size"),
    [("uint32", "uint16", 100_278), ("int64", "uint32", 100_278), ("uint16", "uint8", 257)],
)
def test_a_dtype_that_seems_too_narrow_is_an_error(tmp_path, real, declared, vocab_size):
    path = write_raw(tmp_path / "a", np.random.default_rng(0).integers(vocab_size, size=99), real)
    with pytest.raises(TokenFileError, match=f'{path}, read as {declared}.* dtype="{real}"'):
        stream_of(Source("a", path, dtype=declared), eot_token_id=1)


def test_a_dtype_that_cannot_hold_the_delimiter_is_refused(tmp_path):
    source = Source("a", write_raw(tmp_path / "a", [70_000] * 99, "uint32"), dtype="uint16")
    with pytest.raises(TokenFileError, match='cannot hold the delimiter 65,536.* dtype="uint32"'):
        stream_of(source, eot_token_id=2**16)
    assert stream_of(source, eot_token_id=2**16 - 1).num_windows["a"] > 0


def test_documents_of_one_token_are_not_taken_for_a_narrow_dtype(tmp_path):
    def stream_with(delimiter):
        tokens = [token for label in range(100, 200) for token in (label, delimiter)]
        source = Source("a", write_raw(tmp_path / "a", tokens), dtype="uint32")
        return stream_of(source, eot_token_id=delimiter)

    assert stream_with(2).batch(0).input_ids[0, 1] == 2
    with pytest.raises(TokenFileError, match='dtype="int64".*wrong_dtype'):
        stream_with(0)


@pytest.mark.parametrize(
    ("dtype", "bad", "vocab_size"),
    [("i1", -1, None), (">i2", -100, None), ("i4", -1, None), ("u8", 2**32, None), ("u2", 99, 99)],
)
def test_a_bad_id_is_an_error_that_names_file_and_offset(tmp_path, dtype, bad, vocab_size):
    path = write_npy(tmp_path / "a", [*range(12), bad], dtype)
    with pytest.raises(TokenFileError, match=f"{path} has the id {bad:,} at offset 12"):
        stream_of(Source("a", path), vocab_size=vocab_size).batch(0, fields=["input_ids"])


def test_the_largest_id_passes(tmp_path):
    path = write_npy(tmp_path / "a", [2**32 - 1] * 5, "int64")
    assert stream_of(Source("a", path)).batch(0).targets.min() == 2**32 - 1


def test_a_file_truncated_in_mid_run_is_an_error_that_names_it(tmp_path):
    path = write_npy(tmp_path / "a", np.arange(33))
    stream = stream_of(Source("a", path))
    stream.batch(0)
    os.truncate(path, 200)
    with pytest.raises(TokenFileError, match=f"{path} has been truncated.* now has 200"):
        stream.batch(1)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [(np.arange(33) + 1, "been replaced"), (np.arange(40), "been extended"), (None, "not exist")],
)
def test_a_file_replaced_and_then_opened_again_is_an_error(tmp_path, replacement, message):
    path = write_npy(tmp_path / "a", np.arange(33))
    stream = stream_of(Source("a", path, storage_options={"retry_seconds": 0.02}))
    expected = first_tokens(stream, [1])
    path.unlink()
    if replacement is not None:
        write_npy(path, replacement)
    assert first_tokens(stream, [1]) == expected  # from the file that is still open
    with pytest.raises(TokenFileError, match=f"{path} .*{message}"):
        pickle.loads(pickle.dumps(stream)).batch(1)


def test_reading_into_out_gives_the_same_batches_and_the_same_errors(tmp_path):
    source = counting_source(tmp_path, "a", [4 * 16 + 1])
    stream = stream_of(source, eot_token_id=9, ignore_boundary_targets=True)
    out = stream.batch(0, [0, 1])
    for step, rows in [(1, slice(2, 4)), (7, [5, 0]), (np.int64(3), np.array([1, 7]))]:
        fresh = stream.batch(step, rows)
        assert stream.batch(step, rows, out=out) is out
        assert all(np.array_equal(getattr(out, name), getattr(fresh, name)) for name in out.fields)
    with pytest.raises(TokenFileError, match="vocab_size is 2"):
        stream_of(source, vocab_size=2).batch(0, [0, 1], out=out)
