"""DeepSpeed's own PipelineEngine, on chats, started by torchrun."""

import pytest
import torch

from tests.integrations import deepspeed_job as job
from tests.integrations.support import loss_one_by_one, torchrun, write_chats

pytestmark = [pytest.mark.slow, pytest.mark.trainer]


def test_a_run_on_pp_4_resumes_on_pp_2_with_the_weights_of_documents_run_one_by_one(tmp_path):
    stream, expected = write_chats(tmp_path, num_rows=4 * 8 + 1), []  # the last step is padded
    model = torch.nn.Sequential(*map(job.Layer, range(job.NUM_LAYERS)))
    optimizer = torch.optim.SGD(model.parameters(), lr=job.LEARNING_RATE)
    for step in range(5):
        loss = loss_one_by_one(
            lambda ids: model((ids[None], torch.arange(len(ids))[None]))[0], stream, [step]
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())

    torchrun(tmp_path, job.__name__, num_ranks=4)
    weights = {}
    for rank in range(4):
        (first, _), (resumed, own_weights), error = torch.load(tmp_path / f"rank{rank}.pt")
        assert first + resumed == pytest.approx(expected, rel=1e-5)
        assert "global_batch_size is 8, but the trainer takes 4 rows" in error
        weights |= own_weights
    torch.testing.assert_close(weights, dict(model.state_dict()))
