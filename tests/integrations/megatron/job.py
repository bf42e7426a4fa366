"""One rank that runs Megatron's `pretrain` on a CPU, once for each case in turn."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import mpu, utils
from megatron.core.context_parallel.utils import get_batches_on_this_cp_rank
from megatron.core.datasets import utils as dataset_utils
from megatron.core.enums import ModelType
from megatron.training import argument_utils, get_args, global_vars, training
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import CallbackManager
from megatron.training.losses import language_model_loss
from megatron.training.utils import is_first_or_last_pipeline_stage

from pipeline_data import PipelineDataError, Recipe, TokenStream
from pipeline_data.integrations import megatron
from tests.integrations.support import SEQ_LEN, documents_of, example

from . import shims

KEYS = ["tokens", "labels", "loss_mask", "position_ids", "attention_mask"]
KEYS += ["cu_seqlens", "cu_seqlens_padded", "max_seqlen"]


def forward_step(seen, data_iterator, model):
    """The steps of Megatron's `get_batch`, each by its own function."""
    config, stage = global_vars.get_run_config(), utils.get_attr_wrapped_model(model, "vp_stage")
    has_bounds, tp_rank = config.data.has_cu_seqlens(), mpu.get_tensor_model_parallel_rank()
    batch, bounds = dict.fromkeys(KEYS), None
    if has_bounds or is_first_or_last_pipeline_stage(stage):
        if tp_rank == 0:
            batch |= next(data_iterator)
            seen["train" if model.training else "validation"] += batch["tokens"].tolist()
        size = config.train.micro_batch_size
        batch = utils.get_batch_on_this_tp_rank(
            batch,
            has_cu_seqlens=has_bounds,
            dynamic_cp=False,
            create_attention_mask_in_dataloader=config.data.creates_attention_mask(),
            broadcast_src_rank=mpu.get_tensor_model_parallel_src_rank(),
            broadcast_group=mpu.get_tensor_model_parallel_group(),
            cp_size=mpu.get_context_parallel_world_size(),
            tp_rank=tp_rank,
            micro_batch_size=size if model.training else config.validation.eval_micro_batch_size,
            seq_length=SEQ_LEN,
            mtp_on_this_rank=False,
            pipeline_model_parallel_size=mpu.get_pipeline_model_parallel_world_size(),
            is_pipeline_first_stage=mpu.is_pipeline_first_stage(),
            is_pipeline_last_stage=mpu.is_pipeline_last_stage(),
        )
        views = get_batches_on_this_cp_rank(
            utils.flatten_batch_for_packed_sequences(batch),
            "zigzag",
            dynamic_cp=False,
            cp_group=mpu.get_context_parallel_group(),
            use_per_sequence_balancing=config.data.use_per_sequence_balancing(),
            tokens_per_sample=SEQ_LEN,
        )
        batch, bounds = views.get_batch(), views.get_packed_seq_params()
    inputs = batch["tokens"], batch["position_ids"], None
    losses = model(*inputs, labels=batch["labels"], packed_seq_params=bounds)
    return losses, partial(language_model_loss, batch["loss_mask"])


def one_by_one(recipe):
    """A provider whose every row is one document, without bounds. Empty rows fill a step."""

    def rows(split, steps_of):
        stream, args = TokenStream(recipe, split=split), get_args()
        for step in range(99):
            documents = [*documents_of(stream, steps_of(stream, step))]
            assert len(documents) <= args.global_batch_size
            documents += [(torch.tensor([0]), torch.tensor([-100]))] * args.global_batch_size
            own = documents[dist.get_rank() : args.global_batch_size : dist.get_world_size()]
            tokens, labels = (
                torch.stack([F.pad(x, (0, SEQ_LEN - len(x)), value=fill) for x in field])
                for field, fill in zip(zip(*own, strict=True), (0, -100), strict=True)
            )
            item = {"tokens": tokens, "labels": labels.clamp(min=0), "loss_mask": labels >= 0}
            yield item | {"position_ids": torch.arange(SEQ_LEN).repeat(len(own), 1)}

    def provider(_):
        held_out = rows("validation", lambda stream, _: range(stream.num_steps))
        return rows("train", lambda _, step: [step]), held_out, None

    provider.is_distributed = True
    return provider


def by_hand(recipe):
    """A provider that makes its iterators itself, with the sizes of training."""

    def provider(_):
        options = {"micro_batch_size": get_args().micro_batch_size, "packed": False}
        splits = (TokenStream(recipe, split=split) for split in ("train", "validation"))
        return *(megatron.DataIterators(s, **options).iterators[0] for s in splits), None

    provider.is_distributed = True
    return provider


def run(flags, recipe=None, provider=None):
    sys.argv[1:] = flags.split()
    args = parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(
        args,
        argument_utils.gpt_config_from_args(args),
        data_cfg=argument_utils.gpt_data_config_from_args(args),
    )
    global_vars.set_run_config(config)
    seen = {"train": [], "validation": [], "losses": {}, "norms": {}, "evaluations": []}

    def note_step(context):
        seen["norms"][step := context.train_state.iteration] = float(context.grad_norm)
        seen["losses"][step] = float(context.loss_dict.get("lm loss", 0))  # on the last stage

    callbacks = CallbackManager()
    callbacks.register("on_train_step_end", note_step)
    callbacks.register(
        "on_eval_end", lambda c: seen["evaluations"].extend(map(float, c.total_loss_dict.values()))
    )
    pretrain = partial(training.pretrain, callbacks=callbacks)
    names = {"pretrain": pretrain, "config": config, "ModelType": ModelType}
    names["forward_step"] = partial(forward_step, seen)
    try:
        if recipe and not provider:
            os.chdir(recipe)
            exec(example("guide.md", "pretrain_gpt.py"), names)
        else:
            allowing = partial(megatron.provider, allow="wrong_delimiter")
            makers = {"one by one": one_by_one, "by hand": by_hand, "allowing": allowing}
            make = makers.get(provider, megatron.provider)
            data = make(recipe and Recipe.from_toml(f"{recipe}/recipe.toml"))
            pretrain(config, data, ModelType.encoder_or_decoder, names["forward_step"])
    except PipelineDataError as error:
        return str(error)
    return seen


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.compiler.set_stance("force_eager")
    shims.shim_cuda()
    dataset_utils.compile_helpers = lambda: None  # the wheel has them built, and no Makefile
    shims.shim_attention()
    folder, results = Path.cwd(), {}
    for name, case in json.loads(Path("cases.json").read_text()).items():
        print(f"Case: {name}", file=sys.stderr)
        results[name] = run(**case)
        os.chdir(folder)
        dist.barrier()
        training.destroy_global_state()
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
