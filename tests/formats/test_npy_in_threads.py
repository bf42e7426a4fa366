import gc
import inspect
from concurrent.futures import ThreadPoolExecutor, wait

from pipeline_data import TokenFile
from tests.corpora import write_npy


def test_another_thread_may_open_a_file_while_a_header_is_being_parsed(tmp_path):
    """Within `ast.parse`, only the garbage collector can let another thread run."""
    path, thresholds, others = write_npy(tmp_path / "a.npy", range(9)), gc.get_threshold(), []

    def open_in_another_thread(*_):
        caller = inspect.currentframe().f_back
        if caller and caller.f_globals["__name__"] == "ast" and len(others) < 20:
            others.append(pool.submit(TokenFile, path))
            wait(others[-1:], 0.005)

    with ThreadPoolExecutor(1) as pool:
        gc.callbacks.append(open_in_another_thread)
        gc.set_threshold(1, 10**6, 10**6)
        try:
            assert TokenFile(path).num_tokens == 9
        finally:
            gc.set_threshold(*thresholds)
            gc.callbacks.remove(open_in_another_thread)
    assert all(other.result().num_tokens == 9 for other in others)
