"""One rank of torchtitan on a CPU. It runs the manual's example once for each case in turn."""

import json
import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from pipeline_data import Recipe, RecipeError, TokenStream
from tests.integrations.support import SEQ_LEN, example, loss_one_by_one


def shim_the_gpu():
    with mock.patch("torch._utils._get_available_device_type", lambda: "cpu"):
        from torchtitan.tools import utils

    utils.device_module = mock.Mock(
        get_device_name=lambda _: "cpu",
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_device_properties=lambda _: types.SimpleNamespace(total_memory=1),
        memory_stats=lambda _: {},
        synchronize=torch.cpu.synchronize,
    )
    utils.get_local_device = lambda: torch.device("cpu")
    # gloo cannot multiply as it sums. torchtitan's factor is 1, so a plain sum is the same.
    dist.ReduceOp.PREMUL_SUM = lambda _: dist.ReduceOp.SUM
    from torchtitan.models.common.attention import attention

    attention.VarlenInnerAttention.forward = varlen_attention
    attention.FlexInnerAttention.compiled_flex_attn = staticmethod(flex_attention)


def varlen_attention(self, q_THK, k_THK, v_THV, *, attention_metadata, scale=None, **__):
    """torchtitan's bounds, without its kernel."""
    lengths = attention_metadata.cu_seq_q.diff()
    document = torch.repeat_interleave(torch.arange(len(lengths)), lengths)
    mask = (document[:, None] == document).tril()
    heads_first = (x.transpose(0, 1) for x in (q_THK, k_THK, v_THV))
    return F.scaled_dot_product_attention(*heads_first, mask, scale=scale).transpose(0, 1)


def flex_attention(q, k, v, *, block_mask, scale, **_):
    """torchtitan's mask, without its kernel."""
    zero = torch.zeros((), dtype=torch.int)
    mask = block_mask.mask_mod(
        zero, zero, torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    )
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale), None


def users_config(case):
    """What a user has before the recipe is added."""
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.validator import Validator
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.config.transform import ContextParallelTransform, apply_transforms
    from torchtitan.models.common.attention import FlexInnerAttention, cp_attention
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    parallelism = ParallelismConfig(pipeline_parallel_schedule="1F1B", **case.get("layout", {}))
    attention = case.get("attention", "varlen")
    config = llama3_debugmodel(SEQ_LEN, parallelism=parallelism, attn_backend=attention)
    config.model.layers[2:] = []
    config.model.local_compile_regions = []
    config.hf_assets_path, config.dump_folder = "tokenizer", case.get("folder", "out")
    config.activation_remat, config.debug.seed = None, 0
    config.dataloader.max_num_documents = case.get("max_num_documents", 12)
    config.validator = Validator.Config(freq=5, steps=1000)
    if "folder" in case:
        config.checkpointer = CheckpointManager.Config(interval=3, keep_latest_k=0)
        config.checkpointer.load_step = case.get("load_step", -1)
    training = {"steps": 5, "mixed_precision_param": "float32", "disable_cuda_graphs": True}
    training["num_tokens_per_microbatch_per_dp_rank"] = 2 * SEQ_LEN
    training["num_tokens_per_train_step"] = 8 * SEQ_LEN
    for name, value in (training | case.get("training", {})).items():
        setattr(config.training, name, value)
    if "cp" not in case:
        return config
    (
        config.parallelism.context_parallel_degree,
        config.parallelism.context_parallel_load_balancer,
    ) = case["cp"], None
    for layer in config.model.layers:
        layer.attention.inner_attention.block_size = 8
    across_ranks = {FlexInnerAttention: cp_attention.AllGatherKVFlexInnerAttention}
    return apply_transforms(config, [ContextParallelTransform(inner_attention_map=across_ranks)])


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


def plain_model(config, weights):
    """The same model in one process, as a function of one document."""
    from torchtitan.models.llama3.flavors import build_model_config

    plain = build_model_config(
        "debugmodel", seq_len=SEQ_LEN, parallelism=type(config.parallelism)()
    )
    plain.layers[2:], plain.local_compile_regions = [], []
    model = plain.build()
    model.init_states()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(weights[name])

    def logits_of(ids):
        positions = torch.arange(len(ids))
        return model(ids, positions, model._get_attention_metadata(positions))  # noqa: SLF001

    return model, logits_of


def of_all_stages(trainer, value_of):
    own = {
        name: whole(value_of(parameter).detach())
        for part in trainer.engine.model_parts
        for name, parameter in part.named_parameters()
    }
    dist.all_gather_object(parts := [None] * dist.get_world_size(), own)
    return {name: value for part in parts for name, value in part.items()}


def run(case):
    """The trainer's losses, and beside them those of the documents run one by one."""
    sys.modules["my_configs"] = types.SimpleNamespace(llama3=lambda: users_config(case))
    exec(example("guide.md", "recipe_configs.py"), names := {})
    config = names["llama3_on_a_recipe"]()
    for own in (config.dataloader, config.validator.dataloader):
        own.cross_document_attention = case.get("cross_document_attention", False)
        own.recipe = Recipe.from_toml(case["recipe"]) if "recipe" in case else own.recipe
    trainer, found = config.build(), {"inputs": [], "losses": {}, "expected": {}, "errors": {}}
    stream, engine = trainer.dataloader.stream, trainer.engine
    forward_backward = engine.forward_backward

    def compared(*, microbatch_groups, **counts):
        micros = [micro for group in microbatch_groups for micro in group]
        found["inputs"] += [row for m in micros for row in m.input.view(-1, SEQ_LEN).tolist()]
        found["positions"] = micros[0].positions.tolist()
        found["tokens"] = counts["global_routing_token_counts"].tolist()
        result = forward_backward(microbatch_groups=microbatch_groups, **counts)
        model, logits_of = plain_model(config, of_all_stages(trainer, lambda p: p))
        loss = loss_one_by_one(logits_of, stream, [step := engine.num_completed_steps])
        loss.backward()
        gradients = of_all_stages(trainer, lambda p: p.grad)
        found["expected"][step + 1] = loss.item()
        found["errors"][step + 1] = max(
            float((gradients[name] - p.grad).norm() / p.grad.norm())
            for name, p in model.named_parameters()
        )
        return result

    engine.forward_backward = compared
    metrics = trainer.metrics_processor
    metrics.log = lambda step, loss, *_, **__: found["losses"].update({step: loss})
    metrics.log_validation = lambda loss, step: found.update(validation=loss)
    try:
        with mock.patch("time.sleep"):
            trainer.train()
        held_out = TokenStream(stream.recipe, split="validation")
        _, logits_of = plain_model(config, of_all_stages(trainer, lambda p: p))
        expected = loss_one_by_one(logits_of, held_out, range(held_out.num_steps))
        return found | {"expected validation": expected.item()}
    finally:
        trainer.close()


if __name__ == "__main__":
    shim_the_gpu()
    results = {}
    for name, case in json.loads(Path("cases.json").read_text()).items():
        _clear_sharding_prop_cache()  # it holds the meshes of the last case
        try:
            results[name] = run(case)
        except RecipeError as error:
            results[name] = str(error)
    Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
