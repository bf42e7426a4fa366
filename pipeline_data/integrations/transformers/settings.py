"""The `TrainingArguments` that would break a stream's order or its steps."""

from collections.abc import Iterator
from typing import Any

from ..._allow import way_round
from ...errors import RecipeError
from ...tokens.stream import TokenStream
from .._streams import has_loss_masks

# What each must be, and what would happen otherwise.
_Rules = dict[str, tuple[Any, str]]
_FOR_ANY_SPLIT: _Rules = {"remove_unused_columns": (False, "shift_labels would be removed")}
_FOR_SPLIT: dict[str, _Rules] = {
    "train": {
        "train_sampling_strategy": ("sequential", "the rows would be shuffled again"),
        "dataloader_in_order": (True, "workers could overtake each other"),
        "ignore_data_skip": (False, "a resumed run would start at step 0 again"),
        "auto_find_batch_size": (False, "the batch size could change"),
    },
    "validation": {"dataloader_drop_last": (False, "the last rows would not be evaluated")},
}


def check(stream: TokenStream, args: Any, dp_size: int | None = None) -> None:
    """Among several ranks only the trainer knows `dp_size`, as its model may bring TP with it."""
    faults = list(_wrong_settings(stream, args))
    if stream.split == "train":
        faults += _wrong_steps(stream, args, 1 if args.world_size == 1 else dp_size)
    if faults:
        raise RecipeError(f"The TrainingArguments do not fit the stream. {' '.join(faults)}")


def check_takes_means(trainer: Any) -> None:
    """For a loss that does not divide by `num_items_in_batch`, and so is a micro-batch's mean."""
    args = trainer.args
    is_given_count = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
    is_declared = getattr(trainer, "loss_is_scaled_for_ga", None) is not None
    if (
        is_given_count
        and not is_declared
        and args.gradient_accumulation_steps * args.world_size > 1
    ):
        other_cure = ", or set trainer.model_accepts_loss_kwargs = False"
        raise RecipeError(
            "The loss does not divide by num_items_in_batch, but the trainer counts on that: it "
            "would add up the means of the micro-batches. Divide the sum over the targets by "
            f"num_items_in_batch{'' if trainer.compute_loss_func else other_cure}. If your loss "
            'needs no such scale, add allow=["mean_of_means"] to the recipe.'
        )


def num_steps(stream: TokenStream, args: Any) -> int:
    return int(args.max_steps) if args.max_steps > 0 else stream.num_steps or 1


def _wrong_settings(stream: TokenStream, args: Any) -> Iterator[str]:
    for name, (wanted, otherwise) in (_FOR_ANY_SPLIT | _FOR_SPLIT[stream.split]).items():
        if not hasattr(args, name):
            yield f"They have no {name}: update transformers."
        elif getattr(args, name) != wanted:
            yield f"Set {name}={wanted!r}, or {otherwise}."
    for name in ("split_batches", "dispatch_batches"):
        if getattr(args.accelerator_config, name):
            yield f"Set {name}=False in accelerator_config, so that each rank reads its own rows."
    for name in ("assistant_only_loss", "completion_only_loss"):  # TRL's
        if getattr(args, name, False) and not has_loss_masks(stream):
            yield (
                f"{name} is set, but the recipe has no loss masks. Make the token files from the "
                "chats with `python -m pipeline_data tokenize`, which writes them."
            )
    if getattr(args, "assistant_only_loss", False):
        yield "Leave assistant_only_loss out: the recipe's loss masks do its work."


def _wrong_steps(stream: TokenStream, args: Any, dp_size: int | None) -> Iterator[str]:
    schedule, end_step = stream.schedule, num_steps(stream, args)
    if args.max_steps <= 0 and stream.num_steps is None:
        yield "Set max_steps, because the stream is endless."
    elif args.max_steps <= 0 and args.num_train_epochs != 1:
        yield "Set num_train_epochs=1. For more passes, raise passes or max_passes in the recipe."
    elif end_step > schedule.end_step:
        yield f"max_steps is {end_step:,}, but {schedule.end_in_words()}"
    sizes = {s.batch_size for s in schedule.timeline.intervals if s.start_step < end_step}
    if len(sizes) > 1:
        yield "The Trainer has one batch size: remove batch_size_ramp, and phases that change it."
    is_allowed = args.average_tokens_across_devices or "mean_of_means" in stream.recipe.allow
    if dp_size and dp_size > 1 and not is_allowed:
        yield (
            "Set average_tokens_across_devices=True, or the loss would be the mean of the ranks' "
            f"means. {way_round('mean_of_means')}"
        )
    rows = args.train_batch_size * args.gradient_accumulation_steps
    if dp_size and rows * dp_size != stream.batch_size(0):
        yield (
            f"per_device_train_batch_size * gradient_accumulation_steps * DP ranks is "
            f"{args.train_batch_size} * {args.gradient_accumulation_steps} * {dp_size}, but must "
            f"be the recipe's global_batch_size, {stream.batch_size(0):,}."
        )
