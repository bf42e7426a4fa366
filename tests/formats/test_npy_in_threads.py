import gc
import time
from concurrent.futures import ThreadPoolExecutor

from pipeline_data import TokenFile
from tests.corpora import write_npy


def test_headers_are_parsed_in_several_threads_while_the_collector_switches_between_them(tmp_path):
    def let_another_thread_run(*_):
        time.sleep(0.0001)

    def open_at(depth):
        return open_at(depth - 1) if depth else TokenFile(path).num_tokens

    path, thresholds = write_npy(tmp_path / "a.npy", range(9)), gc.get_threshold()
    gc.callbacks.append(let_another_thread_run)
    gc.set_threshold(1, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(open_at, range(20))) == [9] * 20
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(let_another_thread_run)
