"""Data iterators for Megatron-Core's pipeline schedules. See docs/megatron.md."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch

from .. import _checks
from ..errors import RecipeError, StateError
from ..parallel.pipeline_loader import PipelineLoader
from ..parallel.step_batch import StepBatch
from ..parallel.topology import Topology
from ..tokens.batch import IGNORED_TARGET
from ..tokens.stream import TokenStream

Item = dict[str, torch.Tensor]


def topology() -> Topology:
    """This rank's place, from Megatron's `parallel_state`."""
    from megatron.core import parallel_state

    if not parallel_state.model_parallel_is_initialized():
        raise ValueError("Call parallel_state.initialize_model_parallel before making the data.")
    return Topology.from_groups(
        dp=parallel_state.get_data_parallel_group(with_context_parallel=False),
        pp=parallel_state.get_pipeline_model_parallel_group(),
        cp=parallel_state.get_context_parallel_group(),
        same_data=parallel_state.get_tensor_model_parallel_group(),
    )


def packed_seq_params(item: Mapping[str, torch.Tensor]) -> Any:
    """The `PackedSeqParams` of an item of packed `DataIterators`, for the model's `forward`."""
    from megatron.core.packed_seq_params import PackedSeqParams

    cu_seqlens, longest = item["cu_seqlens"][0], int(item["max_seqlen"][0])
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_kv=cu_seqlens,
        # Padding counts as a part of its document: it comes last and has no loss.
        cu_seqlens_q_padded=cu_seqlens,
        cu_seqlens_kv_padded=cu_seqlens,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )


class DataIterators:
    """This rank's data iterators, one for each virtual stage. Make it once, on every PP rank.

    An item is one micro-batch of whole rows, with the keys of Megatron's own dataset: `tokens`,
    `labels`, `loss_mask` and `position_ids`. Megatron's `get_batch` cuts it for CP. A validation
    stream starts again after its last step, so every evaluation can see the same rows.

    Args:
        stream: The steps to load.
        micro_batch_size: The rows of a micro-batch.
        packed: Whether attention stays within documents. If so, items also have `cu_seqlens` and
            `max_seqlen`, positions start again in each document, and a micro-batch is one row.
        takes_data: Whether this rank calls `next`. A rank that does not still reads its share for
            the others. By default the first and last stage do, and with `packed` all.
        options: More arguments for `PipelineLoader`, such as `start_step` and `device`.

    Attributes:
        iterators: A list with an iterator for each virtual stage, or one if there are none.
        loader: The `PipelineLoader` behind them, for `stats`, `paused` and `close`.
    """

    def __init__(
        self,
        stream: TokenStream,
        *,
        micro_batch_size: int,
        packed: bool,
        takes_data: bool | None = None,
        **options: Any,
    ) -> None:
        from megatron.core import parallel_state

        place, packed = topology(), _checks.flag("packed", packed)
        self.loader = PipelineLoader(
            stream, place, micro_batch_size=micro_batch_size, context_layout="whole", **options
        )
        _check(self.loader, packed)
        if takes_data is None:
            takes_data = packed or place.pp_rank in (0, place.pp_size - 1)
        repeat = stream.split == "validation"
        self._shared = None
        if _checks.flag("takes_data", takes_data):
            per_step = _num_microbatches if _has_calculator() and not repeat else None
            micro_batches = self.loader.micro_batches(per_step=per_step, repeat=repeat)
            self._shared = _Shared(self.loader, micro_batches, packed and place.cp_size > 1)
        else:
            self.loader.serve(repeat=repeat)
        num_chunks = parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1
        self.iterators = [_Copy(self._shared, packed) for _ in range(num_chunks)]

    def state_at(self, iteration: int) -> dict[str, Any]:
        """The state after that many iterations. It is the same on every rank."""
        return self.loader.stream.state_at(iteration)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Go on from what `state_at` gave. Call it on every rank; the iterators stay valid."""
        self.loader.load_state_dict(state, strict=strict)
        if self._shared:
            self._shared.forget()


class _Shared:
    """The micro-batches that the virtual stages of a rank all read, each at its own pace.

    `itertools.tee` would keep every one of them for a stage that never reads, as Megatron's middle
    stages do not. This keeps as many as two steps have.
    """

    def __init__(
        self, loader: PipelineLoader, micro_batches: Iterator[StepBatch], cuts_documents: bool
    ) -> None:
        self._loader, self._micro_batches = loader, micro_batches
        self._cuts_documents, self._checked_step = cuts_documents, -1
        self._kept: dict[int, StepBatch] = {}  # by their number, which counts on over all steps
        self._count = self.first = 0

    def get(self, number: int) -> StepBatch:
        if number == self._count:
            micro = self._kept[number] = next(self._micro_batches)
            self._count += 1
            if self._cuts_documents and micro.step != self._checked_step:
                _check_documents_divide(self._loader, micro.step)
                self._checked_step = micro.step
            rows = self._loader.stream.batch_size(micro.step) // self._loader.topology.dp_size
            while len(self._kept) > 2 * rows // self._loader.micro_batch_size:
                del self._kept[next(iter(self._kept))]
        if number not in self._kept:
            raise StateError(
                "This virtual stage is more than a step behind another on its rank. Each must take "
                "all micro-batches of every step, or none at all."
            )
        return self._kept[number]

    def forget(self) -> None:
        """After a loaded state, all copies go on with the next new micro-batch."""
        self._kept, self.first = {}, self._count


class _Copy:
    def __init__(self, shared: _Shared | None, packed: bool) -> None:
        self._shared, self._packed, self._next = shared, packed, 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        if self._shared is None:
            raise StateError(
                "This rank only reads for the other stages. If its own stage needs data, as with "
                "multi-token prediction, pass takes_data=True."
            )
        number = max(self._next, self._shared.first)
        item = _item(self._shared.get(number), self._packed)
        self._next = number + 1
        return item


def _item(micro: StepBatch, packed: bool) -> Item:
    """A new dict each time, because Megatron's `get_batch` replaces its values."""
    tokens, targets, positions = micro.input_ids, micro.targets, micro.position_ids
    assert tokens is not None and targets is not None and positions is not None
    item = {
        "tokens": tokens,
        "labels": targets.clamp(min=0),  # Megatron's loss has no ignored label, only the mask
        "loss_mask": (targets != IGNORED_TARGET).float(),
        "position_ids": positions,
    }
    if packed:
        item["cu_seqlens"] = micro.cu_seqlens[None]
        item["max_seqlen"] = micro.cu_seqlens.new_full((1,), micro.max_seqlen)
    else:  # attention crosses documents, so positions must count on too
        item["position_ids"] = torch.arange(tokens.shape[1], device=tokens.device).repeat(
            len(tokens), 1
        )
    return item


def _check(loader: PipelineLoader, packed: bool) -> None:
    place = loader.topology
    if loader.prefetch == 0 and place.pp_size * place.dp_size * place.cp_size > 1:
        raise ValueError(
            "Megatron's stages ask for data at different times, so with prefetch=0 they would wait "
            "for each other for ever. Leave prefetch at 1 or more."
        )
    num_steps = loader.stream.num_steps or 0
    if loader.stream.split == "validation" and (loader.end_step or 0) > num_steps:
        warnings.warn(
            f"An evaluation takes {loader.end_step:,} steps, but the validation split has "
            f"{num_steps:,}, so each will see other rows. Lower eval_iters, or hold out more.",
            stacklevel=3,
        )
    if packed and loader.micro_batch_size != 1:
        raise ValueError(
            f"Megatron takes packed documents one row at a time, but micro_batch_size is "
            f"{loader.micro_batch_size}. Make it 1, or pass packed=False."
        )
    if packed and place.cp_size > 1:
        # Check only the last step now, because a state that is loaded later may skip earlier
        # phases. `_Shared.get` checks each step as it comes.
        end_step = loader.stream.parts.schedule.end_step
        _check_documents_divide(loader, max(0, min(loader.end_step or end_step, end_step) - 1))


def _check_documents_divide(loader: PipelineLoader, step: int) -> None:
    stream, num_parts = loader.stream, 2 * loader.topology.cp_size
    for index in stream.parts.schedule.timeline.stretch_at(step).mix.sources.tolist():
        source = stream.recipe.sources[index]
        if source.pad_to_multiple % num_parts:
            raise RecipeError(
                f"Under CP, Megatron cuts each packed document into 2 * cp_size = {num_parts} "
                f"parts, which those of source {source.name!r} do not allow. Give it "
                f'packing="whole" and pad_to_multiple={num_parts}, or pass packed=False.'
            )


def _has_calculator() -> bool:
    """Whether Megatron's own count of micro-batches is set up, so that ours can be checked."""
    with contextlib.suppress(AttributeError):
        return _num_microbatches() > 0
    return False


def _num_microbatches() -> int:
    from megatron.core.num_microbatches_calculator import get_num_microbatches

    return int(get_num_microbatches())
