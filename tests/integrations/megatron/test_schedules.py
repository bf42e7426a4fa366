"""Megatron-Core's own schedules on four ranks. Only the ranks import it."""

import contextlib
import os
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from pipeline_data import Phase, RecipeError, StateError, TokenStream
from pipeline_data.integrations import megatron
from tests.corpora import write_npy
from tests.integrations.support import (
    NUM_LAYERS,
    SEQ_LEN,
    WIDTH,
    Weights,
    example,
    write_chats,
    write_recipe,
)

pytestmark = [pytest.mark.slow, pytest.mark.trainer]

NUM_STEPS = 7
RAMP = {"start": 4, "increment": 4, "samples": 16}


@contextlib.contextmanager
def megatron_on_cpu(pp=1, virtual=None, cp=1, batch_size=8, schedule=None):
    from megatron.core import num_microbatches_calculator as calculator
    from megatron.core import parallel_state

    zeros = torch.zeros
    parallel_state.initialize_model_parallel(1, pp, virtual, context_parallel_size=cp)
    dp_size = parallel_state.get_data_parallel_world_size()
    calculator.init_num_microbatches_calculator(
        0,
        global_batch_size=batch_size,
        micro_batch_size=1,
        data_parallel_size=dp_size,
        step_batch_size_schedule=schedule,
    )
    with (
        mock.patch("torch.cuda.current_device", lambda: "cpu"),
        mock.patch("torch.cuda.synchronize"),
        mock.patch("torch.cuda.is_current_stream_capturing", lambda: False),
        mock.patch("torch.zeros", lambda *a, **k: zeros(*a, **k | {"device": "cpu"})),
    ):
        yield parallel_state
    dist.barrier()
    calculator.destroy_num_microbatches_calculator()
    parallel_state.destroy_model_parallel()


class Layer(Weights):
    def __init__(self, number):
        super().__init__(number)
        self.double()

    def forward(self, x):
        x = self.tokens(x)
        attended = F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)
        return self.head(x + attended.tanh())


class Chunk(nn.Module):
    """One virtual stage, with the members that Megatron's schedules look for."""

    def __init__(self, number, vp_stage, config):
        from megatron.core.enums import ModelType

        super().__init__()
        self.layer, self.number, self.vp_stage, self.config = (
            Layer(number),
            number,
            vp_stage,
            config,
        )
        self.model_type = ModelType.encoder_or_decoder

    def set_input_tensor(self, tensors):
        (self.received,) = tensors


def forward_step(data_iterator, chunk):
    """As in Megatron-LM, middle stages never call `next`, and the first only once it can start."""
    is_first, is_last = chunk.number == 0, chunk.number == NUM_LAYERS - 1
    item = next(data_iterator) if is_first or is_last else None
    output = chunk.layer(item["tokens"] if is_first else chunk.received.transpose(0, 1))
    return output.transpose(0, 1).contiguous().clone(), partial(summed_loss, item)


def summed_loss(item, logits):
    losses = F.cross_entropy(logits[:, 0], item["labels"][0], reduction="none")
    loss = (losses * item["loss_mask"][0]).sum()
    return loss, torch.ones((), dtype=torch.int), {"loss": loss.item()}


def train_with_megatron(folder, pp, virtual):
    from megatron.core import ModelParallelConfig
    from megatron.core import num_microbatches_calculator as calculator
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.rerun_state_machine import RerunDataIterator

    os.chdir(folder)
    with megatron_on_cpu(pp, virtual, batch_size=12, schedule="0:4 8:8 16:12") as state:
        config = ModelParallelConfig(
            pipeline_model_parallel_size=pp,
            virtual_pipeline_model_parallel_size=virtual,
            pipeline_dtype=torch.float64,
            # On two stages, batched messages of the interleaved schedule get mixed up.
            batch_p2p_comm=not virtual,
            overlap_p2p_comm=bool(virtual),
        )
        vars(config).update(hidden_size=WIDTH, calculate_per_token_loss=True, num_moe_experts=None)
        vars(config).update(mtp_num_layers=None, fine_grained_activation_offloading=False)
        rank = state.get_pipeline_model_parallel_rank()
        chunks = [Chunk(v * pp + rank, virtual and v, config) for v in range(virtual or 1)]
        optimizer = torch.optim.SGD(nn.ModuleList(chunks).parameters(), lr=0.002)
        losses, samples = [], [0]

        def train_step(data_iterator):
            calculator.update_num_microbatches(sum(samples))
            samples.append(calculator.get_current_global_batch_size())
            optimizer.zero_grad()
            reports = get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[RerunDataIterator(each) for each in data_iterator],
                model=chunks,
                num_microbatches=calculator.get_num_microbatches(),
                seq_length=SEQ_LEN,
                micro_batch_size=1,
                forward_only=False,
            )
            for parameter in optimizer.param_groups[0]["params"]:
                dist.all_reduce(parameter.grad, group=state.get_data_parallel_group())
            optimizer.step()
            losses.append(sum(report["loss"] for report in reports))

        checkpoint, bytes_received = {}, 0
        for first, stop in ((0, 3), (3, NUM_STEPS)):  # a run, and its resumption
            names = {"first_iteration": first, "train_iters": stop, "train_step": train_step}
            names = names | {"checkpoint": checkpoint}
            exec(example("reference/trainers.md"), names)
            dist.barrier()
            bytes_received += names["data"].loader.stats["bytes_received"]
            names["data"].loader.close()
    return losses, bytes_received


@pytest.mark.parametrize(("pp", "virtual"), [(2, 2), (4, None)])
def test_the_schedules_give_the_losses_of_one_process_across_a_ramp(ranks, tmp_path, pp, virtual):
    stream = write_recipe(tmp_path, global_batch_size=12, batch_size_ramp=RAMP)
    assert [stream.batch_size(step) for step in range(NUM_STEPS)] == [4, 4, 8, 12, 12, 12, 12]
    model = nn.Sequential(*map(Layer, range(NUM_LAYERS)))
    optimizer, expected = torch.optim.SGD(model.parameters(), lr=0.002), []
    for batch in map(stream.batch, range(NUM_STEPS)):
        logits = model(torch.tensor(batch.input_ids)).flatten(0, 1)
        loss = F.cross_entropy(logits, torch.tensor(batch.targets).flatten(), reduction="sum")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())

    losses, received = zip(*ranks.run(train_with_megatron, tmp_path, pp, virtual), strict=True)
    np.testing.assert_allclose(np.sum(losses, axis=0), expected, rtol=1e-10)
    # The first stage read only its share, so the others have read theirs, middle stages included.
    pipeline_rows = 64 * pp // 4
    assert received[0] == pipeline_rows * (pp - 1) // pp * (SEQ_LEN + 1) * 4


def take_items(stream):
    from megatron.core.rerun_state_machine import RerunDataIterator, RerunMode
    from megatron.core.rerun_state_machine import get_rerun_state_machine as rerun_machine
    from megatron.core.utils import get_batch_on_this_cp_rank

    with megatron_on_cpu(pp=2, virtual=2) as state:
        data = megatron.DataIterators(stream, micro_batch_size=1, packed=True)
        row = state.get_data_parallel_rank()
        whole, rerun = stream.batch(0, [row]), RerunDataIterator(data.iterators[0])
        rerun_machine().set_mode(RerunMode.VALIDATE_RESULTS)
        item = next(rerun)
        rerun.rewind()
        assert next(rerun)["tokens"] is item["tokens"]
        rerun_machine().set_mode(RerunMode.DISABLED)
        assert torch.equal(next(data.iterators[1])["tokens"], item["tokens"])
        assert item["position_ids"].tolist() == whole.position_ids.tolist()
        assert item["loss_mask"].tolist() == (whole.targets != -100).tolist()
        assert (item["cu_seqlens"].dtype, item["max_seqlen"].shape) == (torch.int32, (1,))
        parameters = megatron.packed_seq_params(item)
        assert parameters.cu_seqlens_q.tolist() == [*np.flatnonzero(whole.position_ids == 0), 16]
        assert parameters.max_seqlen_q == whole.position_ids.max() + 1
        dist.barrier()
        data.loader.close()

    with megatron_on_cpu(cp=2) as state:
        data = megatron.DataIterators(stream, micro_batch_size=1, packed=False)
        kept = get_batch_on_this_cp_rank(
            next(data.iterators[0]), False, state.get_context_parallel_group()
        )
        place = data.loader.topology
        columns = kept["position_ids"][0]
        assert (
            kept["tokens"].tolist()
            == stream.batch(0, [place.dp_rank]).input_ids[:, columns].tolist()
        )
        data.loader.close()
    return columns.tolist()


def test_items_are_what_megatrons_own_functions_take(ranks, tmp_path):
    columns = ranks.run(take_items, write_recipe(tmp_path))
    assert sorted(columns[0] + columns[1]) == list(range(SEQ_LEN))


def rotate_packed_rows(stream):
    """Megatron's `thd` rotary embedding, on this CP rank's two parts of each document."""
    from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_thd

    angles = torch.arange(2 * SEQ_LEN).double().reshape(-1, 1, 1, 1).expand(-1, 1, 1, 2) / 10
    with megatron_on_cpu(cp=2) as state:
        data = megatron.DataIterators(stream, micro_batch_size=1, packed=True)
        rank, num_documents = state.get_context_parallel_rank(), 0
        for _ in range(40):
            item = next(data.iterators[0])
            cu_seqlens = megatron.packed_seq_params(item).cu_seqlens_q_padded
            documents = item["position_ids"][0].split(cu_seqlens.diff().tolist())
            kept = torch.cat([own.reshape(4, -1)[[rank, 3 - rank]].flatten() for own in documents])
            vectors = torch.tensor([1.0, 0.0]).double().expand(len(kept), 1, 2)
            group = state.get_context_parallel_group()
            rotated = _apply_rotary_pos_emb_thd(vectors, cu_seqlens, angles, cp_group=group)
            torch.testing.assert_close(rotated[:, 0, 1], (kept.double() / 10).sin())
            num_documents += len(documents)
        dist.barrier()
        data.loader.close()
    return num_documents


def test_megatrons_thd_functions_take_every_packed_micro_batch_under_cp_2(ranks, tmp_path):
    recipe = write_recipe(tmp_path).recipe
    options = {"packing": "whole", "overlong": "split", "pad_to_multiple": 4}
    stream = TokenStream(replace(recipe, sources=[replace(s, **options) for s in recipe.sources]))
    assert min(ranks.run(rotate_packed_rows, stream)) > 60


def misuse(stream):
    make = partial(megatron.DataIterators, stream, micro_batch_size=1, packed=False)
    with pytest.raises(ValueError, match="initialize_model_parallel"):
        make()
    with megatron_on_cpu(pp=4, batch_size=16):
        with pytest.raises(ValueError, match="prefetch=0"):
            make(prefetch=0)
        with pytest.raises(ValueError, match="Keep one"):
            make(packed=True, cross_document_attention=True)
        data = make()
        is_middle = data.loader.topology.pp_rank in (1, 2)
        error = (StateError, "takes_data=True") if is_middle else (RecipeError, "is 8, but .* 16")
        with pytest.raises(error[0], match=error[1]):
            next(data.iterators[0])
        dist.barrier()
        data.loader.close()
    with megatron_on_cpu(cp=2), pytest.raises(RecipeError, match="2 . cp_size"):
        make(packed=True)
    validation = TokenStream(stream.recipe, split="validation")
    with megatron_on_cpu(), pytest.raises(RecipeError, match="takes 9 steps, but .* has 2"):
        megatron.DataIterators(validation, micro_batch_size=1, packed=False, end_step=9)


def take_rows_to_the_end(stream):
    with megatron_on_cpu(batch_size=4):
        data = megatron.DataIterators(stream, micro_batch_size=2, packed=True)
        for step in range(stream.num_steps):
            item, rows = next(data.iterators[0]), 2 * dist.get_rank() + np.arange(2)
            firsts = np.flatnonzero(stream.batch(step, rows).position_ids == 0)
            assert megatron.packed_seq_params(item).cu_seqlens_q.tolist() == [*firsts, 2 * SEQ_LEN]
        with pytest.raises(StopIteration, match="beyond max_passes=1"):
            next(data.iterators[0])
        dist.barrier()
        data.loader.close()


def test_bounds_span_a_micro_batchs_rows_and_the_end_of_the_stream_says_why(ranks, tmp_path):
    ranks.run(take_rows_to_the_end, write_chats(tmp_path, max_passes=1))


def test_settings_that_would_hang_or_mislead_are_errors(ranks, tmp_path):
    ranks.run(misuse, write_recipe(tmp_path))


def evaluate_thrice(stream):
    with megatron_on_cpu(pp=4, batch_size=8):
        data = megatron.DataIterators(stream, micro_batch_size=4, packed=False, end_step=1)
        takes = data.loader.topology.pp_rank in (0, 3)
        rows = [next(data.iterators[0])["tokens"].tolist() for _ in range(6 * takes)]
        dist.barrier()
        data.loader.close()
    return rows


def test_every_evaluation_sees_the_same_rows(ranks, tmp_path):
    stream = TokenStream(write_recipe(tmp_path).recipe, split="validation")
    expected = stream.batch(0).input_ids.reshape(2, 4, SEQ_LEN).tolist() * 3
    assert ranks.run(evaluate_thrice, stream) == [expected, [], [], expected]


def take_items_across_a_change_of_length(stream):
    with megatron_on_cpu(pp=2):
        data = megatron.DataIterators(stream, micro_batch_size=1, packed=True, balance=True)
        items = [next(data.iterators[0]) for _ in range(3 * 4)]
        dist.barrier()
        data.loader.close()
    return [(item["tokens"][0].tolist(), item["loss_mask"][0].tolist()) for item in items]


def test_items_follow_masks_balance_and_a_change_of_length(ranks, tmp_path):
    recipe = write_recipe(tmp_path, phases=[Phase(1, seq_len=2 * SEQ_LEN)]).recipe
    mask = write_npy(tmp_path / "mask.npy", np.arange(5000) % 7 > 2, "bool")
    web = replace(recipe.sources[0], packing="best_fit", loss_mask_paths=mask)
    stream = TokenStream(replace(recipe, sources=[web, recipe.sources[1]]))
    first, second, *later_stage = ranks.run(take_items_across_a_change_of_length, stream)
    assert later_stage == [first, second]
    for step, batch in enumerate(map(stream.batch, range(3))):
        rows = zip(batch.input_ids.tolist(), (batch.targets != -100).tolist(), strict=True)
        assert sorted(first[4 * step :][:4] + second[4 * step :][:4]) == sorted(rows)
