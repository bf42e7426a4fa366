"""Small models of many families, a trainer for them, and stand-ins for kernels that need a GPU."""

import copy
import itertools

import torch
import torch.nn.functional as F
import transformers as tf
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from pipeline_data import TokenStream
from pipeline_data.integrations.transformers import StreamDataset
from tests.integrations.support import VOCAB_SIZE, loss_one_by_one

SIZE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": VOCAB_SIZE}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
DELTA = HYBRID | {"head_dim": 32, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": {},
    "gpt2": dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    "gemma3_text": {"head_dim": 16},
    "qwen3_moe": EXPERTS,
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32, "dropout": 0.0},
    "mpt": {},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 2, "dropout": 0.0},
    "falcon_mamba": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 16},
    "granitemoehybrid": HYBRID
    | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
    | {"num_local_experts": 0, "shared_intermediate_size": 16},
}
# With these, a step leaves each weight less its gradient.
ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
ONE_STEP |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
ONE_STEP |= {"train_sampling_strategy": "sequential", "remove_unused_columns": False}
ONE_STEP |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}


def small(family="llama", **changes):
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(family, **SIZE | FAMILIES[family] | changes)
    return tf.AutoModelForCausalLM.from_config(config)


def tokenizer():
    """Its padding is a token that the documents have too, as when it is the end of a turn."""
    backend = Tokenizer(WordLevel({str(n): n for n in range(VOCAB_SIZE)}, "0"))
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="7", eos_token="7")


def trainer_of(model, stream, settings=None, options=None, kind=tf.Trainer, **more):
    config = more.pop("config", tf.TrainingArguments)
    args = config(stream.files[0].path.parent / "out", **ONE_STEP | (settings or {}))
    splits = stream, TokenStream(stream.recipe, split="validation")
    rows, held_out = (StreamDataset(split, args, **options or {}) for split in splits)
    return kind(model, args, train_dataset=rows, eval_dataset=held_out, **more)


def alone(model, stream, steps):
    return loss_one_by_one(lambda ids: model(ids[None], use_cache=False).logits[0], stream, steps)


def held_out_loss(model, stream):
    held_out = TokenStream(stream.recipe, split="validation")
    return alone(model, held_out, range(held_out.num_steps)).item()


def after_one_step(model, stream):
    """The loss, and the weights less the gradient, with each document run alone."""
    model = copy.deepcopy(model)
    loss = alone(model, stream, [0])
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return loss.item(), model.state_dict()


def assert_step_is(expected, trainer):
    loss = trainer.train().training_loss
    torch.testing.assert_close((loss, trainer.model.state_dict()), expected, rtol=1e-4, atol=2e-6)


def flash_attention(q, k, v, softmax_scale=None, causal=False):
    heads_first = (x.transpose(-2, -3) for x in (q, k, v))
    out = F.scaled_dot_product_attention(*heads_first, is_causal=causal, scale=softmax_scale)
    return out.transpose(-2, -3)


def flash_attention_varlen(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale=None,
    causal=False,
):
    assert cu_seqlens_q.dtype == torch.int32 and max_seqlen_q == cu_seqlens_k.diff().max()
    documents = zip(*(x.split(cu_seqlens_q.diff().tolist()) for x in (q, k, v)), strict=True)
    return torch.cat([flash_attention(*own, softmax_scale, causal) for own in documents])


def convolution_by_document(plain):
    def convolution(x, *arguments, seq_idx=None, **keywords):
        if seq_idx is None:
            return plain(x, *arguments, **keywords)
        assert seq_idx.dtype == torch.int32 and seq_idx.shape == (len(x), x.shape[2])
        lengths = [
            numbers.unique_consecutive(return_counts=True)[1].tolist() for numbers in seq_idx
        ]
        rows = [
            torch.cat([plain(own, *arguments, **keywords) for own in row[None].split(n, 2)], 2)
            for row, n in zip(x, lengths, strict=True)
        ]
        return torch.cat(rows)

    return convolution


def delta_rule_by_document(plain):
    def delta_rule(q, k, v, g, beta, cu_seqlens=None, seq_idx=None, **keywords):
        assert cu_seqlens is None or len(q) == 1  # as flash-linear-attention demands
        bounds = [0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
        outputs = [
            plain(*(x[:, start:stop] for x in (q, k, v, g, beta)), **keywords)[0]
            for start, stop in itertools.pairwise(bounds)
        ]
        return torch.cat(outputs, 1), None

    return delta_rule
