"""A stream as a dataset for transformers' `Trainer`. See docs/transformers.md."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from .. import _checks
from ..errors import RecipeError
from ..tokens.batch import IGNORED_TARGET
from ..tokens.stream import TokenStream

Item = dict[str, torch.Tensor]

# What `TrainingArguments` must have, and what would happen otherwise.
_FOR_ANY_SPLIT = {
    "remove_unused_columns": (False, "shift_labels would be removed"),
    "use_cache": (False, "packed documents would see each other"),
}
_FOR_TRAINING = {
    "train_sampling_strategy": ("sequential", "the rows would be shuffled again"),
    "dataloader_in_order": (True, "workers could overtake each other"),
    "ignore_data_skip": (False, "a resumed run would start at step 0 again"),
    "auto_find_batch_size": (False, "the batch size could change"),
}
_STATE_KEY = "pipeline_data"


class StreamDataset(Dataset[Item]):
    """The rows of a stream, step after step. The `Trainer` shards them and resumes by itself.

    An item has `input_ids`, `position_ids`, `labels` and `shift_labels`. Give it to the `Trainer`
    as `train_dataset` with `callbacks=[dataset.callback()]`, or as `eval_dataset`.

    Args:
        stream: The steps to train on, or a validation split.
        args: The `TrainingArguments`. Any that would break the stream's order is an error.
    """

    def __init__(self, stream: TokenStream, args: Any) -> None:
        self.stream = stream
        faults = list(_wrong_settings(args, _FOR_ANY_SPLIT))
        if stream.split == "train":
            num_steps = args.max_steps if args.max_steps > 0 else stream.num_steps or 1
            self._step_rows = stream.batch_size(0)
            self._length = num_steps * self._step_rows
            faults += _wrong_settings(args, _FOR_TRAINING)
            faults += _wrong_steps(stream, args, num_steps)
        else:
            self._step_rows = stream.batch_size(0)
            self._length = sum(stream.num_windows.values())  # without the rows of padding
        if faults:
            raise RecipeError(f"The TrainingArguments do not fit the stream. {' '.join(faults)}")

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Item:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """torch's `DataLoader` calls this, to read a whole micro-batch at once."""
        checked = (_checks.index("index", i, self._length, error=IndexError) for i in indices)
        items: list[Item] = []
        for step, same_step in itertools.groupby(checked, lambda index: index // self._step_rows):
            batch: Any = self.stream.batch(
                step,
                [index % self._step_rows for index in same_step],
                fields=("input_ids", "targets", "position_ids"),
            )
            items += map(_item, batch.input_ids, batch.targets, batch.position_ids)
        return items

    def callback(self) -> Any:
        """A `TrainerCallback` that puts the stream's state into each checkpoint.

        A resume with a recipe or files that would have given another past is then a `StateError`.
        """
        from transformers import TrainerCallback

        stream = self.stream

        class StreamState(TrainerCallback):
            def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                StreamDataset(stream, args)  # the Trainer's arguments may be others
                if saved := state.stateful_callbacks.get(_STATE_KEY):
                    stream.resume_step(saved["attributes"])

            def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                saved = {"args": {}, "attributes": stream.state_at(state.global_step)}
                state.stateful_callbacks[_STATE_KEY] = saved

        return StreamState()


def _item(input_ids: Any, targets: Any, position_ids: Any) -> Item:
    """Models use `shift_labels` as it is. One that does not know it shifts `labels` itself."""
    labels = np.concatenate([[IGNORED_TARGET], targets[:-1]])
    arrays = {"input_ids": input_ids, "position_ids": position_ids}
    arrays |= {"labels": labels, "shift_labels": targets}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _wrong_settings(args: Any, rules: dict[str, tuple[Any, str]]) -> Iterator[str]:
    for name, (wanted, otherwise) in rules.items():
        if not hasattr(args, name):
            yield f"They have no {name}: update transformers."
        elif getattr(args, name) != wanted:
            yield f"Set {name}={wanted!r}, or {otherwise}."


def _wrong_steps(stream: TokenStream, args: Any, num_steps: int) -> Iterator[str]:
    schedule = stream.parts.schedule
    if args.max_steps <= 0 and stream.num_steps is None:
        yield "Set max_steps, because the stream is endless."
    elif args.max_steps <= 0 and args.num_train_epochs != 1:
        yield "Set num_train_epochs=1. For more passes, raise max_passes in the recipe."
    elif num_steps > schedule.end_step:
        yield f"max_steps is {num_steps:,}, but {schedule.end_in_words()}"
    sizes = {s.batch_size for s in schedule.timeline.stretches if s.start_step < num_steps}
    if len(sizes) > 1:
        yield "The Trainer has one batch size: remove batch_size_ramp, and phases that change it."
    if args.accelerator_config.split_batches:
        yield "Set split_batches=False in accelerator_config, or each step would have fewer rows."
    dp_size = args.world_size // getattr(args.parallelism_config, "non_data_parallel_size", 1)
    rows = args.train_batch_size * args.gradient_accumulation_steps * dp_size
    if rows != stream.batch_size(0):
        yield (
            f"per_device_train_batch_size * gradient_accumulation_steps * DP ranks is "
            f"{args.train_batch_size} * {args.gradient_accumulation_steps} * {dp_size}, but must "
            f"be the recipe's global_batch_size, {stream.batch_size(0):,}."
        )
