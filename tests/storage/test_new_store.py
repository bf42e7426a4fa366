"""A store is one class, and nothing else knows of it."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline_data import PipelineLoader, Source, TokenFileError
from pipeline_data.storage.store import Kind, Store
from tests.corpora import documents, stream_of, write_megatron, write_raw
from tests.specification import rows_of

FILES = {}


class Memory(Store):
    scheme = "memory"

    def kind(self, path):
        return Kind.FILE if path in FILES else Kind.FOLDER if self.list(path) else None

    def list(self, folder):
        start = folder.rstrip("/") + "/"
        below = [path.removeprefix(start).split("/") for path in FILES if path.startswith(start)]
        return {names[0]: Kind.FOLDER if names[1:] else Kind.FILE for names in below}

    @contextlib.contextmanager
    def open(self, path):
        data = FILES[path]
        read = lambda offset, size: data[offset : offset + size]  # noqa: E731
        yield SimpleNamespace(size_bytes=len(data), version=hash(data), read=read)


@pytest.fixture(autouse=True)
def files(tmp_path):
    for number in range(2):
        tokens = documents(3000, number)
        path = write_megatron(tmp_path / f"part/{number}", tokens)
        write_raw(f"{path}.loss", tokens % 2, "uint8")
    FILES.update({f"memory://m/part/{p.name}": p.read_bytes() for p in tmp_path.glob("part/*")})


@pytest.mark.parametrize("pattern", ["", "/part/*.bin", "/part/1"])
@pytest.mark.parametrize("packing", ["windows", "best_fit"])
def test_it_gives_the_rows_and_the_state_of_the_same_files_on_a_disk(tmp_path, pattern, packing):
    local, stream = (
        stream_of(Source("a", f"{root}{pattern}", packing=packing), seq_len=8, eot_token_id=0)
        for root in (tmp_path, "memory://m")
    )
    assert rows_of(stream, 5) == rows_of(local, 5)
    with PipelineLoader(stream, micro_batch_size=2, balance=True, end_step=2) as loader:
        for batch in loader:
            assert np.array_equal(batch.targets, local.batch(batch.step).targets[batch.rows])
    assert loader.stats["requests"] >= 2 * 8 and loader.state_dict() == local.state_at(2)


def test_a_file_that_is_replaced_in_it_is_an_error():
    stream = stream_of(Source("a", "memory://m/part/0"), eot_token_id=0)
    FILES["memory://m/part/0.bin"] = FILES["memory://m/part/1.bin"]
    with pytest.raises(TokenFileError, match="memory://m/part/0.bin has been replaced"):
        stream.batch(0)
