"""What an operator looks for. test_hosts.py has the interface."""

import logging
import time
from unittest import mock

import pytest
import torch.distributed as dist

from pipeline_data import PipelineLoader, TransposedLoader
from pipeline_data.loaders import run
from tests.loaders.expected import steps_of
from tests.ranks.world import logged, topology_of


def test_a_resume_is_logged_and_a_sound_run_adds_nothing(stream, caplog):
    caplog.set_level(logging.INFO, "pipeline_data")
    loader = PipelineLoader(stream, micro_batch_size=2)
    loader.load_state_dict(stream.state_at(1234))
    steps_of(loader, 3)
    assert [r.getMessage() for r in caplog.records if "pipeline_data.loaders" in r.name] == [
        "Resuming the train split at step 1234."
    ]


def be_slow_on_rank_2(prefetch):
    def source():
        for step in range(3):
            time.sleep(1 if (dist.get_rank(), step) == (2, 1) else 0)
            yield {"rank": dist.get_rank()}

    loader = TransposedLoader(source(), topology_of(pp=4), micro_batch_num=4, prefetch=prefetch)
    with loader, logged() as messages:
        steps = iter(loader)
        next(steps)
        with mock.patch.object(run, "_SLOW_SECONDS", 0.5):
            next(steps)
        assert len(list(steps)) == 1
        return [message for message in messages() if message.startswith("Step 1")]


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_slow_step_is_logged_with_whose_it_is(ranks, prefetch):
    for rank, (message,) in enumerate(ranks.run(be_slow_on_rank_2, prefetch)):
        assert message.endswith("loading its own data." if rank == 2 else "waiting for PP rank 2.")
