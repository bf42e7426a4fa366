"""A recipe under torchtitan's `Trainer` and `Validator`. See docs/reference/trainers.md."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

try:
    from torchtitan.components.data.loader import BaseDataLoader
    from torchtitan.components.data.types import TokenizedTrainingMicrobatch
    from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts
except ImportError as error:
    error.add_note("pipeline_data.integrations.torchtitan needs torchtitan 0.4 or newer.")
    raise

from .. import _checks
from ..batch.fields import IGNORED_TARGET
from ..errors import RecipeError
from ..loaders.pipeline.loader import PipelineLoader
from ..loaders.pipeline.step_batch import StepBatch
from ..ranks.topology import Topology
from ..tokens.recipe import Recipe, has_segments
from ..tokens.stream import TokenStream
from . import _callers, _streams


def with_recipe(
    config: Any, recipe: Recipe, *, cross_document_attention: bool = False, **options: Any
) -> Any:
    """A copy of a `Trainer.Config` that trains on `recipe`, and validates on its validation split.

    `options` are more arguments for `PipelineLoader`, such as `ownership` and `read_threads`.
    """

    def in_place_of(theirs: Any) -> "DataLoader.Config":
        return DataLoader.Config(
            recipe=recipe,
            cross_document_attention=cross_document_attention,
            options=options,
            max_num_documents=theirs.max_num_documents,
            num_mtp_layers=theirs.num_mtp_layers,
        )

    if validator := config.validator:
        validator = dataclasses.replace(validator, dataloader=in_place_of(config.dataloader))
    return dataclasses.replace(
        config, dataloader=in_place_of(config.dataloader), validator=validator
    )


class DataLoader(BaseDataLoader):  # type: ignore[misc]
    """The training split for a `Trainer`, or the validation split for its `Validator`.

    A micro-batch is whole rows, end to end. torchtitan finds their documents by the positions, and
    cuts them for CP. The state is the same on all ranks, so a checkpoint loads on any layout.
    """

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        recipe: Recipe
        cross_document_attention: bool = False
        """Let the documents of a row see each other. Positions then count through the row."""
        options: dict[str, Any] = dataclasses.field(default_factory=dict)
        """More arguments for `PipelineLoader`."""
        repeat: bool = True
        """The validator sets it. It has no effect: a row that came twice would count twice."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_: Any,
    ) -> None:
        self._config, self.max_num_documents = config, config.max_num_documents
        _checks.flag("cross_document_attention", config.cross_document_attention)
        # torchtitan hands a data loader neither its mesh nor the size and number of its steps.
        self._trainer = _callers.innermost("torchtitan.trainer", "Trainer")
        if self._trainer is None:
            raise TypeError(
                "This DataLoader serves torchtitan's Trainer. In a loop of your own, use "
                "PipelineLoader."
            )
        self._validator = _callers.innermost("torchtitan.components.validator", "Validator")
        self._seq_len, self._dp_rank, self._dp_size = max_context_length, dp_rank, dp_world_size
        self._micro_batch_size, rest = divmod(num_tokens_per_microbatch, max_context_length)
        if rest:
            raise RecipeError(
                f"A micro-batch is made of whole rows of {max_context_length:,} tokens, so "
                "training.num_tokens_per_microbatch_per_dp_rank must be a multiple of that, not "
                f"{num_tokens_per_microbatch:,}."
            )
        if self._validator:
            self.stream = self._validation_stream()
        else:
            self.stream = _streams.stream_for(config.recipe, config.options)
        self._check_model(self._trainer.config.model)
        self._start_step = 0
        self.loader: PipelineLoader | None = None  # made when the run's first step is known

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        start_step = self.state_dict()["step"]
        self.close()
        per_step = self._trainer.num_pp_microbatches
        if self._validator:
            # No rank waits for another, so the validator may stop and close it at any step.
            topology = Topology(dp_rank=self._dp_rank, dp_size=self._dp_size)
            end_step = None
        else:
            topology = self._topology()
            per_step *= self._trainer.gradient_accumulation_steps
            steps_left = (
                self._trainer.config.training.steps - self._trainer.engine.num_completed_steps
            )
            end_step = start_step + steps_left
            self._check_steps(start_step, end_step, per_step)
        self.loader = PipelineLoader(
            self.stream,
            topology,
            micro_batch_size=self._micro_batch_size,
            device="cpu",  # torchtitan moves each micro-batch when its turn comes
            fields=("input_ids", "targets", "position_ids"),
            context_layout="whole",
            start_step=start_step,
            end_step=end_step,
            **self._config.options,
        )
        return map(self._microbatch, self.loader.micro_batches(per_step=per_step))

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict() if self.loader else self.stream.state_at(self._start_step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._start_step = self.stream.resume_step(state)
        if self.loader:
            self.loader.load_state_dict(state)

    def close(self) -> None:
        if self.loader:
            self.loader.close()

    def _microbatch(self, micro: StepBatch) -> TokenizedTrainingMicrobatch:
        tokens, targets, positions = micro.input_ids, micro.targets, micro.position_ids
        assert tokens is not None and targets is not None and positions is not None
        is_padding = _padding(tokens, targets, positions).flatten()
        if self._config.cross_document_attention:
            positions = torch.arange(self._seq_len).repeat(len(tokens))
        positions, labels = positions.flatten(), targets.flatten()
        num_documents = int(torch.count_nonzero((positions == 0) & ~is_padding))
        if num_documents > (self.max_num_documents or num_documents):
            raise RecipeError(
                f"A micro-batch of step {micro.step:,} has {num_documents:,} documents, but "
                f"max_num_documents is {self.max_num_documents:,}. Raise it, and resume. "
                "`python -m pipeline_data plan --micro-batch-size` suggests a max_segments, which "
                "is enough."
            )
        num_targets, num_tokens = get_mtp_token_counts(
            target_mask=labels != IGNORED_TARGET,
            positions=positions,
            padding_mask=is_padding,
            num_mtp_layers=self._config.num_mtp_layers,
        )
        return TokenizedTrainingMicrobatch(
            input=tokens.flatten(),
            labels=labels,
            positions=positions,
            padding_mask=is_padding,
            loss_token_counts=num_targets if self._config.num_mtp_layers else num_targets[0],
            routing_token_counts=num_tokens,
        )

    def _validation_stream(self) -> TokenStream:
        """The validator makes a new loader each time, so it keeps the opened files for the next."""
        if not hasattr(self._validator, "pipeline_data_stream"):
            rows = self._micro_batch_size * self._dp_size * self._trainer.num_pp_microbatches
            recipe, options = self._config.recipe, self._config.options
            stream = _streams.validation_stream(recipe, rows, self._seq_len, options)
            self._validator.pipeline_data_stream = stream
        return self._validator.pipeline_data_stream  # type: ignore[no-any-return]

    def _topology(self) -> Topology:
        context = self._trainer.engine.parallelism_context
        meshes = {axis: context.get_optional_mesh(axis) for axis in ("dp", "pp", "cp", "tp")}
        groups = {axis: mesh.get_group() for axis, mesh in meshes.items() if mesh is not None}
        return Topology.from_groups(same_data=groups.pop("tp", ()), **groups)

    def _check_steps(self, start_step: int, end_step: int, per_step: int) -> None:
        _streams.check_lasts(self.stream, end_step, "training.steps")
        rows = per_step * self._micro_batch_size * self._dp_size
        for step, batch_size, seq_len in _streams.sizes(self.stream, start_step, end_step):
            if (batch_size, seq_len) != (rows, self._seq_len):
                raise RecipeError(
                    f"At step {step:,} the recipe has {batch_size:,} rows of {seq_len:,} tokens, "
                    f"but torchtitan takes {rows:,} of {self._seq_len:,}. Set "
                    f"training.max_context_length to {seq_len} and num_tokens_per_train_step to "
                    f"{batch_size * seq_len}. For a phase that changes them, end training.steps "
                    "there, and resume with the new values."
                )

    def _check_model(self, model: Any) -> None:
        needed = self.stream.recipe.vocab_size
        _streams.check_vocabulary(needed, getattr(model, "vocab_size", None))
        needs_bounds = (
            has_segments(self.stream.recipe) and not self._config.cross_document_attention
        )
        if needs_bounds and getattr(model, "attn_mask_type", None) == "causal":
            raise RecipeError(
                'With attn_mask_type="causal" the documents of a row see each other. Make it '
                '"block_causal", or if they may, pass cross_document_attention=True.'
            )


def _padding(tokens: torch.Tensor, targets: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """The last segment of each row, if it has only inputs 0 and no target."""
    is_last = torch.arange(tokens.shape[1], 0, -1) <= positions[:, -1:] + 1
    is_used = (tokens != 0) | (targets != IGNORED_TARGET)
    return is_last & ~(is_used & is_last).any(1, keepdim=True)
