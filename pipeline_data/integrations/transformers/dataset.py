"""A stream as a dataset, which finds the `Trainer` that it is given to."""

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from torch.utils.data import Dataset

from ... import _checks
from ...errors import RecipeError
from ...tokens.recipe import has_segments
from ...tokens.stream import TokenStream
from .. import _callers
from . import settings
from .inputs import Item, item

ATTRIBUTE = "pipeline_data"  # under which a trainer keeps its `Attachment`


def calling_trainer() -> Any:
    return _callers.innermost("transformers.trainer", "Trainer")


class StreamDataset(Dataset[Item]):
    """The rows of a stream, step after step. The `Trainer` shards them and resumes by itself.

    Give it to a `Trainer` or an `SFTTrainer`, as `train_dataset` or `eval_dataset`. That trainer
    then hands its model the bounds of the documents, and proves at the start that they hold.

    Args:
        stream: The steps to train on, or a validation split.
        args: The `TrainingArguments`. Any that would break the stream's order is an error.
        cross_document_attention: Let the documents of a row see each other. Positions then count
            through the row.
        unpack: Run each document as a row of its own, padded to the micro-batch's longest. That is
            right for any causal model, but takes more time and memory.
    """

    def __init__(
        self,
        stream: TokenStream,
        args: Any,
        cross_document_attention: bool = False,
        *,
        unpack: bool = False,
    ) -> None:
        self.stream = stream
        self.cross_document_attention = _checks.flag(
            "cross_document_attention", cross_document_attention
        )
        self.unpack = _checks.flag("unpack", unpack)
        if unpack and cross_document_attention:
            raise ValueError("unpack keeps documents apart. Leave cross_document_attention out.")
        settings.check(stream, args)
        self._step_rows = stream.batch_size(0)
        if stream.split == "train":
            self._length = settings.num_steps(stream, args) * self._step_rows
        else:
            self._length = sum(stream.num_windows.values())  # without the rows of padding

    def __new__(cls, *_: Any, **__: Any) -> Self:
        if cls is StreamDataset and "trl" in sys.modules:
            from .trl import DatasetForTRL

            return object.__new__(DatasetForTRL)
        return object.__new__(cls)

    functools.update_wrapper(__new__, __init__)  # for its signature

    @property
    def keeps_documents_apart(self) -> bool:
        return has_segments(self.stream.recipe) and not self.cross_document_attention

    @property
    def must_be_proved(self) -> bool:
        return self.keeps_documents_apart and "leaky_model" not in self.stream.recipe.allow

    def __len__(self) -> int:
        # A trainer has no hook for its dataset, but asks for its length before it makes a loader.
        if (trainer := calling_trainer()) is not None:
            from .attachment import attach

            attach(trainer)
            if getattr(trainer, "train_dataset", None) is self and self.stream.split == "train":
                # Its arguments may have changed, or be others than this dataset was given.
                self._length = settings.num_steps(self.stream, trainer.args) * self._step_rows
        return self._length

    def __getitem__(self, index: int) -> Item:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """torch's `DataLoader` calls this, to read a whole micro-batch at once."""
        if _callers.includes("torch.utils.data._utils.fetch", "fetch"):
            self._check_reader()
        checked = (_checks.index("index", i, self._length, error=IndexError) for i in indices)
        items: list[Item] = []
        for step, same_step in itertools.groupby(checked, lambda index: index // self._step_rows):
            batch: Any = self.stream.batch(
                step,
                [index % self._step_rows for index in same_step],
                fields=("input_ids", "targets", "position_ids"),
            )
            if self.cross_document_attention:
                batch.position_ids[:] = np.arange(batch.position_ids.shape[1])
            items += map(item, batch.input_ids, batch.targets, batch.position_ids)
        return items

    def __getstate__(self) -> dict[str, Any]:
        if _callers.includes("torch.utils.data.dataloader", "__init__"):  # it spawns a worker
            self._check_reader()
        return self.__dict__

    def _check_reader(self) -> None:
        trainer = calling_trainer()
        if trainer is None or _callers.includes("transformers.trainer_callback", "call_event"):
            return
        if getattr(vars(trainer).get(ATTRIBUTE), "rows", None) is not self:
            raise RecipeError(
                "The Trainer reads this StreamDataset through another dataset, so nothing would "
                "keep its documents apart. Give it the StreamDataset itself or, for training, add "
                "the StreamDataset's callback() to it."
            )

    def callback(self) -> Any:
        """A `TrainerCallback` for a trainer whose `train_dataset` wraps this dataset.

        A trainer that is given this dataset itself gets the callback without being asked.
        """
        from .attachment import StreamCallback

        return StreamCallback(self)
