"""torchtitan's own Trainer, validator and checkpointer, on chats, started by torchrun."""

import json

import numpy as np
import pytest

from pipeline_data import Phase
from tests.cli.support import write_bpe
from tests.integrations.support import SEQ_LEN, torchrun, write_chats

pytestmark = [pytest.mark.slow, pytest.mark.trainer]

PP = {"pipeline_parallel_degree": 2, "num_pp_microbatches": 2}
CASES = {
    "dp": {"folder": "saved"},
    "resumed on pp": {"folder": "saved", "load_step": 3, "layout": PP},
    "tp": {"layout": {"tensor_parallel_degree": 2}, "attention": "flex"},
    "cp": {"cp": 2, "attention": "flex"},
    "to the end": {"recipe": "epoch/recipe.toml"},
    "across documents": {"cross_document_attention": True},
    "fewer rows": {"training": {"num_tokens_per_train_step": 4 * SEQ_LEN}},
    "half rows": {"training": {"num_tokens_per_microbatch_per_dp_rank": SEQ_LEN // 2}},
    "into a longer phase": {"training": {"steps": 7}},
    "beyond the end": {"training": {"steps": 999}},
    "too many documents": {"max_num_documents": 2},
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The stream, and for each case what the two ranks have found."""
    folder = tmp_path_factory.mktemp("torchtitan")
    (folder / "tokenizer").mkdir()
    write_bpe(folder / "tokenizer" / "tokenizer.json")
    (folder / "cases.json").write_text(json.dumps(CASES))
    stream = write_chats(folder, max_passes=3, phases=[Phase(6, seq_len=2 * SEQ_LEN)])
    (folder / "epoch").mkdir()
    write_chats(folder / "epoch", num_rows=4 * 8 + 1)
    torchrun(folder, "tests.integrations.torchtitan_job")
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
    return stream, {name: [found[name] for found in ranks] for name in CASES}


def rows_of(stream, steps):
    return np.concatenate([stream.batch(step).input_ids for step in steps])


@pytest.mark.parametrize("case", ["dp", "resumed on pp", "tp", "cp", "to the end"])
def test_losses_and_gradients_are_those_of_the_documents_run_one_by_one(job, case):
    last_stage = job[1][case][1]
    assert last_stage["losses"] == pytest.approx(last_stage["expected"], rel=1e-5)
    assert max(last_stage["errors"].values()) < 1e-4
    assert last_stage["validation"] == pytest.approx(last_stage["expected validation"], rel=1e-5)


def test_a_run_on_dp_2_resumes_on_pp_2_with_the_same_steps(job):
    stream, found = job
    dp, pp = found["dp"], found["resumed on pp"]
    for rank in range(2):
        share = rows_of(stream, range(5)).reshape(-1, 2, 2, SEQ_LEN)[:, rank]
        assert dp[rank]["inputs"] == share.reshape(-1, SEQ_LEN).tolist()
        assert pp[rank]["inputs"] == rows_of(stream, [3, 4]).tolist()
    assert pp[1]["losses"] == pytest.approx({s: dp[0]["losses"][s] for s in "45"}, rel=1e-4)


def test_padding_does_not_count_as_tokens(job):
    stream, found = job
    assert found["dp"][0]["tokens"] == [stream.pieces(4).length.sum()] != [8 * SEQ_LEN]


def test_with_cross_document_attention_positions_count_through_the_row(job):
    found = job[1]["across documents"][0]
    assert found["positions"] == 2 * list(range(SEQ_LEN))
    assert min(found["errors"].values()) > 0.01


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("fewer rows", "num_tokens_per_train_step to 128"),
        ("half rows", "must be a multiple of that, not 8"),
        ("into a longer phase", "At step 6 the recipe has 8 rows of 32 tokens"),
        ("beyond the end", "training.steps asks for 999 steps"),
        ("too many documents", "max_num_documents is 2"),
    ],
)
def test_settings_that_differ_from_the_recipes_are_refused(job, case, message):
    assert all(message in error for error in job[1][case])
