"""Several ranks on one bucket."""

import os
from collections import Counter

import numpy as np
import pytest

from pipeline_data import PipelineLoader, Source, TokenStream
from pipeline_data.storage.remote import forget_stores
from tests import corpora
from tests.ranks.world import Ranks, topology_of
from tests.storage.remote.support import NO_HEDGES

pytestmark = pytest.mark.slow

STEPS = 5
_streams = []


@pytest.fixture(scope="module")
def ranks():
    world = Ranks(4)
    yield world
    world.close()


def open_stream(environment, recipe):
    """A rank has the environment of the server that forked it, and not the test's."""
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    forget_stores()
    _streams.append(TokenStream(recipe))


def train():
    stream, topology = _streams.pop(), topology_of(pp=4)
    with PipelineLoader(stream, topology, micro_batch_size=2, end_step=STEPS) as loader:
        return [batch.targets.numpy().copy() for batch in loader], loader.stats["requests"]


@pytest.mark.parametrize("packing", ["windows", "best_fit"])
def test_pp_4_makes_each_request_once(ranks, folder, packing):
    tokens = corpora.documents(200_000, 0)
    corpora.write_datatrove(folder.path / "a.ds", tokens, index=False)
    ends = np.union1d(np.flatnonzero(tokens == 0) + 1, [len(tokens)])
    corpora.write_raw(folder.path / "a.ds.index", ends, "<u8")
    local, remote = (
        corpora.stream_of(
            Source("web", f"{root}/a.ds", packing=packing, storage_options=NO_HEDGES),
            seq_len=8,
            global_batch_size=16,
            eot_token_id=0,
        )
        for root in (folder.path, folder.url)
    )
    ranks.run(open_stream, dict(os.environ), remote.recipe)
    folder.proxy.take_records()
    results = ranks.run(train)
    records = folder.proxy.take_records()

    for targets, _ in results:
        assert np.array_equal(targets, [local.batch(step).targets for step in range(STEPS)])
    of_tokens = [record for record in records if record.path.endswith(".ds")]
    num_pieces = sum(len(local.pieces(step).row) for step in range(STEPS))
    assert set(Counter(record.range for record in of_tokens).values()) == {1}
    assert 16 * STEPS <= len(of_tokens) <= num_pieces
    assert len(records) <= num_pieces + 4 * 16 * STEPS * (packing != "windows")
    assert sum(requests for _, requests in results) == len(records)
