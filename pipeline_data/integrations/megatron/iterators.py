"""Data iterators for Megatron-Core's pipeline schedules."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Self

import torch

from ... import _checks
from ...batch.fields import IGNORED_TARGET
from ...errors import RecipeError, StateError
from ...loaders.pipeline.loader import PipelineLoader
from ...loaders.pipeline.step_batch import StepBatch
from ...ranks.topology import Topology
from ...tokens.stream import TokenStream
from .. import _callers
from .expectations import MASKING_FLAG, Expectations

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
    """The `PackedSeqParams` of an item of packed `DataIterators`, for the model's `forward`.

    They describe the item's rows laid end to end, as `tokens.view(1, -1)` has them.
    """
    from megatron.core.packed_seq_params import PackedSeqParams

    bounds, longest = item["cu_seqlens"], int(item["max_seqlen"].max())
    cu_seqlens = bounds[0]
    if len(bounds) > 1:
        starts = bounds[:, -1].cumsum(0, dtype=bounds.dtype) - bounds[:, -1]
        cu_seqlens = (bounds + starts[:, None]).unique_consecutive()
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
            `max_seqlen`, and positions start again in each document.
        cross_document_attention: Let the documents of a packed source see each other. For windows,
            `packed=False` says as much.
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
        cross_document_attention: bool = False,
        takes_data: bool | None = None,
        **options: Any,
    ) -> None:
        from megatron.core import parallel_state

        place, packed = topology(), _checks.flag("packed", packed)
        _check_attention(stream, packed, cross_document_attention)
        self.loader = PipelineLoader(
            stream, place, micro_batch_size=micro_batch_size, context_layout="whole", **options
        )
        expected = Expectations.of_this_run()
        cuts_documents = packed and place.cp_size > 1 and not (expected and expected.pads_documents)
        _check(self.loader, packed, cuts_documents, expected)
        if takes_data is None:
            takes_data = packed or place.pp_rank in (0, place.pp_size - 1)
        repeat = stream.split == "validation"
        self._shared = None
        if _checks.flag("takes_data", takes_data):
            per_step = _num_microbatches if _has_calculator() and not repeat else None
            micro_batches = self.loader.micro_batches(per_step=per_step, repeat=repeat)
            self._shared = _Shared(self.loader, micro_batches, cuts_documents)
        else:
            self.loader.serve(repeat=repeat)
        num_chunks = parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1
        kind = partial(_Evaluations, _end_step(self.loader)) if repeat else _Copy
        self.iterators = [kind(self._shared, packed) for _ in range(num_chunks)]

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
            if (micro := next(self._micro_batches, None)) is None:
                raise StopIteration(_why_it_has_ended(self._loader))
            self._kept[number] = micro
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
            if _callers.includes("megatron.training.training", "dummy_train_step"):
                return {}  # a skipped iteration asks every stage, and uses nothing
            raise StateError(
                "This rank only reads for the other stages. If its own stage needs data, as with "
                "multi-token prediction, pass takes_data=True."
            )
        number = max(self._next, self._shared.first)
        item = _item(self._shared.get(number), self._packed)
        self._next = number + 1
        return item


class _Evaluations(_Copy):
    def __init__(self, num_steps: int, shared: _Shared | None, packed: bool) -> None:
        super().__init__(shared, packed)
        self._num_steps = num_steps

    def __len__(self) -> int:
        """`--full-validation` takes this for the steps of an evaluation."""
        return self._num_steps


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
        item["cu_seqlens"] = _bounds_of_each_row(micro.cu_seqlens, *tokens.shape)
        item["max_seqlen"] = micro.cu_seqlens.new_full((len(tokens),), micro.max_seqlen)
    else:  # attention crosses documents, so positions must count on too
        item["position_ids"] = torch.arange(tokens.shape[1], device=tokens.device).repeat(
            len(tokens), 1
        )
    return item


def _bounds_of_each_row(cu_seqlens: torch.Tensor, num_rows: int, seq_len: int) -> torch.Tensor:
    """[0, 3, 4, 8] in rows of 4 is [[0, 3, 4, 4], [0, 4, 4, 4]]. It never waits for a GPU."""
    starts = torch.arange(num_rows, dtype=cu_seqlens.dtype, device=cu_seqlens.device) * seq_len
    bounds = cu_seqlens - starts[:, None]
    bounds = torch.where(bounds > 0, bounds.clamp(max=seq_len), seq_len)
    bounds[:, 0] = 0
    return bounds.sort().values


def _end_step(loader: PipelineLoader) -> int:
    end_step = loader.stream.schedule.end_step
    return min(loader.end_step or end_step, end_step)


def _why_it_has_ended(loader: PipelineLoader) -> str:
    if loader.end_step is None:
        return f"There is no more data: {loader.stream.schedule.end_in_words()}"
    return f"There is no more data: the end_step of these DataIterators is {loader.end_step:,}."


def _check_attention(stream: TokenStream, packed: bool, cross_document_attention: bool) -> None:
    if _checks.flag("cross_document_attention", cross_document_attention):
        if packed:
            raise ValueError(
                f"packed=True, {MASKING_FLAG} and --sft keep documents apart, and "
                "cross_document_attention=True lets them see each other. Keep one."
            )
    elif not packed and (names := [s.name for s in stream.recipe.sources if s.is_packed]):
        raise RecipeError(
            f"Source {names[0]!r} packs unrelated documents into a row, where they would see each "
            f"other. Give pretrain {MASKING_FLAG}, and DataIterators of your own packed=True. If "
            "they may see each other, pass cross_document_attention=True."
        )


def _check(
    loader: PipelineLoader, packed: bool, cuts_documents: bool, expected: Expectations | None
) -> None:
    place, stream = loader.topology, loader.stream
    if loader.prefetch == 0 and place.pp_size * place.dp_size * place.cp_size > 1:
        raise ValueError(
            "Megatron's stages ask for data at different times, so with prefetch=0 they would wait "
            "for each other for ever. Leave prefetch at 1 or more."
        )
    if stream.split == "validation" and (loader.end_step or 0) > _end_step(loader):
        raise RecipeError(
            f"An evaluation takes {loader.end_step:,} steps, but the validation split has "
            f"{stream.num_steps:,}, so each would read other rows. Lower eval_iters to that, or "
            "hold out more."
        )
    if expected:
        expected.check(stream, packed, loader.micro_batch_size, _end_step(loader))
    if cuts_documents:
        # Check only the last step now, because a state that is loaded later may skip earlier
        # phases. `_Shared.get` checks each step as it comes.
        _check_documents_divide(loader, max(0, _end_step(loader) - 1))


def _check_documents_divide(loader: PipelineLoader, step: int) -> None:
    stream, num_parts = loader.stream, 2 * loader.topology.cp_size
    for index in stream.schedule.timeline.interval_at(step).sources.tolist():
        source = stream.recipe.sources[index]
        if source.pad_to_multiple % num_parts:
            raise RecipeError(
                f"Under CP, Megatron cuts each packed document into 2 * cp_size = {num_parts} "
                f"parts, which those of source {source.name!r} do not allow. Give it "
                f'packing="whole" and pad_to_multiple={num_parts}. Or let Megatron pad them: '
                f"pretrain does so with {MASKING_FLAG} in place of --sft, from 0.21 on."
            )


def _has_calculator() -> bool:
    """Whether Megatron's own count of micro-batches is set up, so that ours can be checked."""
    with contextlib.suppress(AttributeError):
        return _num_microbatches() > 0
    return False


def _num_microbatches() -> int:
    from megatron.core.num_microbatches_calculator import get_num_microbatches

    return int(get_num_microbatches())
