"""torchtitan's own Trainer, validator and checkpointer, started by torchrun."""

import json
import shutil
from argparse import Namespace
from dataclasses import make_dataclass

import numpy as np
import pytest

from pipeline_data import Phase, PipelineLoader, RecipeError
from pipeline_data.integrations.torchtitan import DataLoader, with_recipe
from tests.cli.support import write_bpe
from tests.integrations.support import SEQ_LEN, torchrun, write_recipe

pytestmark = [pytest.mark.slow, pytest.mark.trainer]

CONFIGURATION = f"""
[job]
dump_folder = "out"
[model]
name = "llama3_recipe"
flavor = "debugmodel"
hf_assets_path = "tokenizer"
[training]
seq_len = {SEQ_LEN}
local_batch_size = 2
global_batch_size = 8
steps = 5
mixed_precision_param = "float32"
[optimizer]
implementation = "for-loop"
[lr_scheduler]
warmup_steps = 1
[metrics]
log_freq = 1
[activation_checkpoint]
mode = "none"
[checkpoint]
interval = 3
keep_latest_k = 0
[validation]
seq_len = {SEQ_LEN}
local_batch_size = 2
freq = 5
"""


@pytest.fixture
def stream(tmp_path):
    (tmp_path / "tokenizer").mkdir()
    write_bpe(tmp_path / "tokenizer" / "tokenizer.json")
    (tmp_path / "job.toml").write_text(CONFIGURATION)
    return write_recipe(tmp_path)


def run(folder, name, *options):
    torchrun(
        folder, "tests.integrations.torchtitan_job", name, "--job.config-file=job.toml", *options
    )
    return [json.loads((folder / f"{name}{rank}.json").read_text()) for rank in range(2)]


def rows_of(stream, steps, field="input_ids"):
    return np.concatenate([getattr(stream.batch(step), field) for step in steps])


def test_a_run_on_dp_2_resumes_on_pp_2_with_the_same_losses(stream, tmp_path):
    options = ["--checkpoint.enable", "--validation.enable"]
    dp = run(tmp_path, "dp", *options)
    for rank in range(2):
        share = rows_of(stream, range(5)).reshape(-1, 2, 2, SEQ_LEN)[:, rank]
        assert dp[rank]["inputs"] == share.reshape(-1, SEQ_LEN).tolist()
    assert list(dp[0]["validation"]) == ["1", "5"]

    shutil.rmtree(tmp_path / "out" / "checkpoint" / "step-5")
    pp = run(tmp_path, "pp", *options, "--parallelism.pipeline-parallel-degree=2")
    assert pp[0]["inputs"] == pp[1]["inputs"] == rows_of(stream, [3, 4]).tolist()
    assert pp[1]["losses"] == pytest.approx({s: dp[0]["losses"][s] for s in "45"}, rel=1e-4)
    assert 0 < pp[1]["validation"]["5"] < dp[0]["validation"]["1"]


def test_under_cp_2_every_token_reaches_exactly_one_rank(stream, tmp_path):
    first, second = run(tmp_path, "cp", "--parallelism.context-parallel-degree=2")
    for name, field in (("inputs", "input_ids"), ("labels", "targets")):
        head, tail = np.split(np.array(first[name]), 2, axis=1)
        joined = np.hstack([head, second[name], tail])
        np.testing.assert_array_equal(joined, rows_of(stream, range(5), field))


@pytest.mark.parametrize(
    ("changes", "eos_id", "message"),
    [
        ({"seq_len": 32}, 0, "seq_len is 16, but torchtitan's is 32"),
        ({"global_batch_size": 4}, 0, "Set training.global_batch_size to 8"),
        ({}, 7, "eos_id, 7, but the recipe's eot_token_id is 0"),
    ],
)
def test_settings_that_differ_from_the_recipes_are_refused(stream, changes, eos_id, message):
    spec = make_dataclass("Spec", ["model_args", "build_dataloader_fn", "build_validator_fn"])
    spec = spec({"flex": Namespace(attn_mask_type="block_causal")}, None, None)
    sizes = {"seq_len": SEQ_LEN, "local_batch_size": 2, "global_batch_size": 8, "steps": 5}
    config = Namespace(training=Namespace(**sizes | changes), model=Namespace(flavor="flex"))
    build = with_recipe(spec, stream.recipe).build_dataloader_fn
    with pytest.raises(RecipeError, match=message):
        build(dp_world_size=1, tokenizer=Namespace(eos_id=eos_id), job_config=config)


def test_a_step_of_another_length_than_torchtitans_is_an_error(tmp_path):
    stream = write_recipe(tmp_path, phases=[Phase(1, seq_len=2 * SEQ_LEN)])
    with PipelineLoader(stream, micro_batch_size=8) as loader:
        batches = iter(DataLoader(loader, per_step=1, seq_len=SEQ_LEN))
        assert next(batches)[1].tolist() == stream.batch(0).targets.tolist()
        with pytest.raises(RecipeError, match="At step 1 .* resume with the new training.seq_len"):
            next(batches)
