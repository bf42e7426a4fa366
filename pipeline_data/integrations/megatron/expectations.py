"""What Megatron's `pretrain` expects of its data, and the streams that do not meet that."""

import sys
from dataclasses import dataclass
from typing import Any, Self

from ...batch.transforms import FillInTheMiddle
from ...errors import RecipeError
from ...tokens.recipe import has_segments
from ...tokens.stream import TokenStream
from .. import _streams

MASKING_FLAG = "--dataloader-inter-document-masking"


def release() -> tuple[int, ...]:
    from megatron.core import package_info

    return package_info.MAJOR, package_info.MINOR


@dataclass(frozen=True)
class Expectations:
    """Since 0.21 `pretrain` follows its run's config, and earlier the flags of the same names."""

    train: Any
    validation: Any
    model: Any
    dataset: Any  # the options of Megatron's own dataset
    takes_bounds: bool  # whether `get_batch` expects `cu_seqlens`, on every stage
    pads_documents: bool  # whether it makes their lengths fit CP by itself
    takes_mask: bool  # whether it expects an `attention_mask`

    @classmethod
    def of_this_run(cls) -> Self | None:
        """None in a trainer that uses only Megatron's schedules."""
        variables = sys.modules.get("megatron.training.global_vars")
        if (args := getattr(variables, "_GLOBAL_ARGS", None)) is None:
            return None
        is_masking = getattr(args, "dataloader_inter_document_masking", False)
        bounds = getattr(args, "sft", False) or is_masking
        mask = args.create_attention_mask_in_dataloader
        if release() < (0, 21):
            return cls(args, args, args, args, bounds, False, mask)
        config = variables.get_run_config()  # type: ignore[union-attr]
        sections, data = (config.train, config.validation, config.model.transformer), config.data
        if data.dataset is None:  # the script has a `get_batch` of its own
            return cls(*sections, args, bounds, is_masking and not args.sft, mask)
        facts = data.has_cu_seqlens(), data.use_per_sequence_balancing()
        return cls(*sections, data.dataset, *facts, data.creates_attention_mask())

    @property
    def eval_sizes(self) -> tuple[int, int]:
        """The rows of an evaluation's step and of its micro-batch."""
        return (
            getattr(self.validation, "eval_global_batch_size", None)
            or self.train.global_batch_size,
            getattr(self.validation, "eval_micro_batch_size", None) or self.train.micro_batch_size,
        )

    def changes_shapes(self, micro_batch_size: int) -> bool:
        """Whether `get_batch` makes rows of another shape than the next stage waits for."""
        is_padded = self.pads_documents and self.model.context_parallel_size > 1
        is_reshaped = self.takes_bounds and (micro_batch_size > 1 or is_padded)
        return is_reshaped and self.model.pipeline_model_parallel_size > 1

    def check(
        self, stream: TokenStream, packed: bool, micro_batch_size: int, end_step: int
    ) -> None:
        self._check_attention(stream, packed)
        if packed and micro_batch_size > 1 and release() < (0, 19):
            raise RecipeError(
                "Before 0.19, Megatron takes packed documents one row at a time. Update it, or "
                "pass --micro-batch-size 1."
            )
        if self.changes_shapes(micro_batch_size) and not self.model.variable_seq_lengths:
            raise RecipeError(
                "Megatron joins or pads packed rows, and its stages would then misread each "
                "other's tensors. Set variable_seq_lengths in the model's config."
            )
        if stream.split == "train":
            self._check_training(stream)
            return
        is_full = getattr(self.validation, "full_validation", False)
        theirs = *self.eval_sizes, stream.num_steps if is_full else self.validation.eval_iters
        ours = stream.batch_size(0), micro_batch_size, end_step
        if ours != theirs:
            sizes = "{2:,} steps of {0:,} rows in micro-batches of {1:,}".format
            raise RecipeError(
                f"An evaluation takes {sizes(*theirs)}, but the validation data repeats after "
                f"{sizes(*ours)}, so each would read other rows. Let provider() of "
                "integrations.megatron make the iterators, or make the two equal."
            )

    def _check_attention(self, stream: TokenStream, packed: bool) -> None:
        if self.takes_bounds and not packed:
            raise RecipeError(
                f"With --sft or {MASKING_FLAG}, Megatron keeps documents apart. Pass packed=True, "
                "or if they may see each other, leave the flag out."
            )
        if packed and not self.takes_bounds:
            raise RecipeError(
                f"Megatron's get_batch hands the bounds of documents to the model only with "
                f"{MASKING_FLAG}, or before 0.19 with --sft. Add that flag."
            )
        if packed and not has_segments(stream.recipe):
            raise RecipeError(
                "Megatron is to keep documents apart, but nothing in the recipe says where they "
                'end. Give it an eot_token_id, or give its sources boundaries="index".'
            )
        if not packed and (self.dataset.reset_attention_mask or self.dataset.reset_position_ids):
            raise RecipeError(
                "--reset-attention-mask and --reset-position-ids are options of Megatron's own "
                f"dataset. To keep documents apart, replace them with {MASKING_FLAG}."
            )
        num_chunks = self.model.virtual_pipeline_model_parallel_size or 1
        if (
            packed
            and release() < (0, 17)
            and self.model.pipeline_model_parallel_size * num_chunks > 2
        ):
            raise RecipeError(
                "Before 0.17, Megatron's middle stages get no bounds of documents, and packed rows "
                "hang the pipeline. Update Megatron, or use at most two stages."
            )
        if self.takes_mask and self.model.tensor_model_parallel_size > 1:
            raise RecipeError(
                "The TP ranks would wait for ever for an attention mask. Add "
                "--no-create-attention-mask-in-dataloader."
            )

    def _check_training(self, stream: TokenStream) -> None:
        _streams.check_lasts(stream, self.train.train_iters, "--train-iters or --train-samples")
        is_allowed = self.model.calculate_per_token_loss or "mean_of_means" in stream.recipe.allow
        cause = "loss masks" if _streams.has_loss_masks(stream) else None
        transforms = (own for source in stream.recipe.sources for own in source.transforms)
        if not all(isinstance(own, FillInTheMiddle) for own in transforms):
            cause = cause or "transforms that may take targets away"
        if _streams.pads_before(stream, self.train.train_iters):
            cause = cause or "the padding that fills the last step"
        if cause and not is_allowed:
            raise RecipeError(
                f"With {cause}, micro-batches have different numbers of targets, and Megatron "
                "takes the mean of their means, which depends on the layout. Add "
                '--calculate-per-token-loss. If you mean it, add allow=["mean_of_means"] to the '
                "recipe."
            )
        if self.train.iterations_to_skip and self.model.virtual_pipeline_model_parallel_size:
            raise RecipeError(
                "Megatron fails at a skipped iteration if it has virtual stages. In place of "
                "--iterations-to-skip, add a phase with skip_steps to the recipe."
            )
