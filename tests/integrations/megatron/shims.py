"""What Megatron's `pretrain` needs of a GPU, done on the CPU."""

import contextlib
import copy
import functools
import types
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch.distributed.nn.functional import all_reduce


def on_cpu(function):
    def is_cuda(value):
        return isinstance(value, str | torch.device) and str(value).startswith("cuda")

    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        keywords = {k: "cpu" if is_cuda(v) else v for k, v in keywords.items() if k != "pin_memory"}
        return function(*("cpu" if is_cuda(a) else a for a in arguments), **keywords)

    return wrapper


def shim_cuda():
    """Call it after Megatron is imported."""
    for name in ("tensor", "zeros", "ones", "empty", "full", "arange", "rand", "empty_like"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.Tensor.to = on_cpu(torch.Tensor.to)
    torch.Tensor.cuda = torch.Tensor.pin_memory = torch.nn.Module.cuda = lambda x, *_, **__: x
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: "cpu",
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
        set_rng_state=lambda *_, **__: None,
        get_device_properties=lambda *_: types.SimpleNamespace(major=9, total_memory=1),
        memory_stats=lambda *_: {},
        stream=lambda _: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
    )
    for name in ("synchronize", "set_device", "manual_seed", "Stream", "Event", "current_stream"):
        setattr(torch.cuda, name, mock.MagicMock())
    rotary_pos_embedding.torch = mock.Mock(wraps=torch, float32=torch.float32)
    rotary_pos_embedding.torch.device = lambda *_: torch.device("cpu")


def shim_attention():
    plain = DotProductAttention.__init__

    def set_up(self, config, pg_collection, **keywords):
        without_cp = copy.copy(config)
        without_cp.context_parallel_size = 1
        plain(self, without_cp, pg_collection=pg_collection, **keywords)
        self.pg_collection = pg_collection

    DotProductAttention.__init__, DotProductAttention.forward = set_up, attention


def attention(self, query, key, value, attention_mask, packed_seq_params=None, **_):
    """In place of Transformer Engine's: within `cu_seqlens`, on a CP rank's parts of each."""
    if packed_seq_params is None:
        heads_first = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        out = F.scaled_dot_product_attention(*heads_first, is_causal=True)
        return out.permute(2, 0, 1, 3).flatten(2)
    bounds = packed_seq_params.cu_seqlens_q_padded
    lengths = (packed_seq_params.cu_seqlens_q if bounds is None else bounds).diff()
    assert packed_seq_params.max_seqlen_q >= lengths.max()
    document = torch.repeat_interleave(torch.arange(len(lengths)), lengths)
    ours = theirs = torch.arange(len(document))
    if (size := (group := self.pg_collection.cp).size()) > 1:
        parts = [own.view(2 * size, -1) for own in ours.split(lengths.tolist())]
        kept = [torch.cat([own[[r, -1 - r]].flatten() for own in parts]) for r in range(size)]
        ours = kept[dist.get_rank(group)]
        spread = (
            x.new_zeros(len(theirs), *x.shape[1:]).index_put((ours,), x) for x in (key, value)
        )
        key, value = (all_reduce(x, group=group) for x in spread)
    mask = (document[ours, None] == document[theirs]) & (ours[:, None] >= theirs)
    heads_first = (x.transpose(0, 1) for x in (query, key, value))
    return F.scaled_dot_product_attention(*heads_first, mask).transpose(0, 1)
