import pytest

from pipeline_data import Phase, Source
from tests.corpora import documents, stream_of, write_megatron, write_npy
from tests.ranks.world import Ranks


@pytest.fixture(scope="package")
def shared_world():
    holder = []
    yield holder
    for world in holder:
        world.close()


@pytest.fixture
def ranks(shared_world):
    """Four ranks that tests share, made again if a test has ended them."""
    if not shared_world or not shared_world[-1].processes:
        shared_world.append(Ranks(4))
    return shared_world[-1]


@pytest.fixture
def stream(tmp_path):
    """Two sources of different dtypes, with 16 rows a step and 32 from step 3 on."""
    web = write_npy(tmp_path / "web.npy", documents(1000, 1), "uint32")
    code = write_megatron(tmp_path / "code", documents(300, 2), "uint16")
    return stream_of(
        Source("web", web, weight=3, validation_tokens=8 * 37 + 1),
        Source("code", code, weight=1),
        seq_len=8,
        global_batch_size=16,
        eot_token_id=0,
        ignore_boundary_targets=True,
        phases=[Phase(3, global_batch_size=32)],
    )
