"""What is added to one `Trainer` that has a `StreamDataset`. Other datasets pass through it."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import TrainerCallback

from ...batch.fields import IGNORED_TARGET
from ...errors import RecipeError
from .._streams import check_vocabulary
from . import inputs, proof, settings
from .dataset import ATTRIBUTE, StreamDataset, calling_trainer
from .inputs import Collator, Inputs
from .model import OTHER_CURES, Model

Method = Callable[..., Any]

_STATE_KEY = "pipeline_data"
_NEARLY_NONE = 1e-9  # targets


def attach(trainer: Any) -> "Attachment":
    """It may be called any number of times, from the trainer's constructor on."""
    attachment: Attachment = vars(trainer).get(ATTRIBUTE) or Attachment(trainer)
    setattr(trainer, ATTRIBUTE, attachment)
    if getattr(trainer, "is_in_train", False) and isinstance(trainer.train_dataset, StreamDataset):
        callbacks = trainer.callback_handler.callbacks
        if not any(isinstance(callback, StreamCallback) for callback in callbacks):
            trainer.add_callback(StreamCallback(None))
    return attachment


class StreamCallback(TrainerCallback):
    """Checks the run at its start, and puts the stream's state into each checkpoint."""

    def __init__(self, wrapped: StreamDataset | None) -> None:
        self._wrapped, self._rows = wrapped, wrapped

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        trainer = calling_trainer()
        is_ours = isinstance(trainer.train_dataset, StreamDataset)
        self._rows = trainer.train_dataset if is_ours else self._wrapped
        if self._rows is not None and (saved := state.stateful_callbacks.get(_STATE_KEY)):
            self._rows.stream.resume_step(saved["attributes"])
        attach(trainer).begin_training(self._rows, given["train_dataloader"])

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._rows is not None:
            saved = {"args": {}, "attributes": self._rows.stream.state_at(state.global_step)}
            state.stateful_callbacks[_STATE_KEY] = saved


class Attachment:
    """Wraps a few methods of one trainer, as a subclass would override them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.rows: StreamDataset | None = None  # whose batches the trainer is running
        self._mean_targets: torch.Tensor | None = None  # of a micro-batch in this step
        self._evaluation: _Evaluation | None = None
        self._model = Model(trainer, trainer.compute_loss)
        self._loss: proof.Loss | None = None  # in training
        self._num_losses = 0
        trainer.compute_loss = self._compute_loss
        wrappers: dict[str, Method] = {
            "get_batch_samples": self._get_batch_samples,
            "evaluation_loop": self._evaluation_loop,
            "training_step": partial(self._step, "training_step"),
            "prediction_step": partial(self._step, "prediction_step"),
            "_prepare_dataset": _leave_unprepared,  # TRL's
        }
        for name, wrapper in wrappers.items():
            if hasattr(trainer, name):
                setattr(trainer, name, partial(wrapper, getattr(trainer, name)))

    def begin_training(self, rows: StreamDataset | None, loader: Any) -> None:
        self.rows, trainer = rows, self._trainer
        if rows is None:
            return
        args, loader = trainer.args, getattr(loader, "dl", loader)  # DeepSpeed's SP wraps it
        given = trainer.eval_dataset
        datasets = given.values() if isinstance(given, dict) else [given]
        held_out = [found for found in map(_rows_in, datasets) if found is not None]
        _check_splits(rows, held_out)
        per_rank = args.train_batch_size * args.gradient_accumulation_steps
        settings.check(rows.stream, args, trainer.get_total_train_batch_size(args) // per_rank)
        per_step = args.gradient_accumulation_steps // trainer.get_sp_size()
        _check_order(loader, per_step, rows.stream.batch_size(0))
        _check_length(len(loader.dataset), args.max_steps, rows.stream.batch_size(0))
        self._take_over(rows, loader)
        self._loss = self._model.check(rows, loader.collate_fn, training=True)
        if not self._loss.divides_by_count and "mean_of_means" not in rows.stream.recipe.allow:
            settings.check_takes_means(trainer)
        for found in held_out:  # now, and not hours into the run
            self._try_evaluation(found, loader.collate_fn)

    def _try_evaluation(self, rows: StreamDataset, collator: Collator) -> None:
        trainer, before = self._trainer, self.rows
        self._model.check(rows, collator, training=False)
        if rows.must_be_proved and trainer.args.eval_strategy != "no":
            try:
                self.rows = rows
                with proof.undisturbed(trainer, training=False):
                    trainer.prediction_step(trainer.model, collator(proof.plain_rows(1)), True)
            finally:
                self.rows = before

    def _take_over(self, rows: StreamDataset, loader: Any) -> None:
        vocab_size = _vocab_size(self._trainer.model)
        check_vocabulary(rows.stream.recipe.vocab_size, vocab_size)
        loader = getattr(loader, "base_dataloader", loader)
        if not isinstance(loader.collate_fn, Collator):
            loader.collate_fn = Collator(loader.collate_fn, vocab_size)

    def _get_batch_samples(self, original: Method, source: Any, *more: Any, **keywords: Any) -> Any:
        self._mean_targets, trainer = None, self._trainer
        if self.rows is None or self._loss is None:
            return original(source, *more, **keywords)
        if not self._loss.reads_last_target:
            source = map(partial(inputs.without_last_targets, unpack=self.rows.unpack), source)
        batches, num_targets = original(source, *more, **keywords)
        is_mean = not (
            self._loss.divides_by_count or "mean_of_means" in self.rows.stream.recipe.allow
        )
        if batches and (num_targets is None or is_mean):
            # This model returns a micro-batch's mean, and the trainer takes the mean of those.
            own = torch.stack([_count_targets(batch) for batch in batches]).float().mean()
            mean = trainer.accelerator.reduce(own.to(trainer.args.device), "mean")
            self._mean_targets = (mean / trainer.get_cp_size()).clamp(min=_NEARLY_NONE)
        if isinstance(num_targets, torch.Tensor):  # a step without a target must not give NaN
            num_targets = num_targets.masked_fill(num_targets == 0, 1)
        return batches, num_targets

    def _step(self, name: str, original: Method, *arguments: Any, **keywords: Any) -> Any:
        num_losses = self._num_losses
        result = original(*arguments, **keywords)
        if self.rows is not None and self.rows.must_be_proved and self._num_losses == num_losses:
            raise RecipeError(
                f"The trainer's {name} runs the model without compute_loss, which is where the "
                "model gets the bounds of the documents. Let it call self.compute_loss(model, "
                f'inputs, ...), which may need label_names=["labels"]. {OTHER_CURES}'
            )
        return result

    def _evaluation_loop(self, original: Method, loader: Any, *more: Any, **keywords: Any) -> Any:
        trainer, rows = self._trainer, _rows_in(getattr(loader, "dataset", None))
        before = self.rows, self._evaluation, trainer.args.average_tokens_across_devices
        try:
            self.rows, self._evaluation = rows, None
            if rows is None:
                return original(loader, *more, **keywords)
            settings.check(rows.stream, trainer.args)
            self._take_over(rows, loader)
            self._evaluation = _Evaluation(trainer.accelerator, loader)
            trainer.args.average_tokens_across_devices = False  # each rank gives its own mean
            output = original(loader, *more, **keywords)
            name = f"{keywords.get('metric_key_prefix', 'eval')}_loss"
            if name in output.metrics and self._evaluation.terms:
                output.metrics[name] = self._evaluation.mean()
            return output
        finally:
            self.rows, self._evaluation, trainer.args.average_tokens_across_devices = before

    def _compute_loss(self, model: Any, batch: Inputs, *more: Any, **keywords: Any) -> Any:
        rows, evaluation = self.rows, self._evaluation
        self._num_losses += 1
        if rows is None or "shift_labels" not in batch:
            return self._model.compute_loss(model, batch, *more, **keywords)
        if evaluation:
            # Only now has a trainer that does not train made its model ready.
            found = self._model.check(rows, evaluation.loader.collate_fn, training=False)
            if not found.reads_last_target:
                batch = inputs.without_last_targets(batch, unpack=rows.unpack)
            batch = evaluation.without_repeats(batch)
        num_targets = _count_targets(batch)
        if evaluation and keywords.get("num_items_in_batch") is not None:
            keywords["num_items_in_batch"] = num_targets.clamp(min=1)
        batch, restore = self._model.inputs_for(rows, batch)
        result = self._model.compute_loss(model, batch, *more, **keywords)
        loss, *outputs = result if isinstance(result, tuple) else (result,)
        if outputs and isinstance(outputs[0], dict) and "logits" in outputs[0]:
            outputs[0]["logits"] = restore(outputs[0]["logits"])
        if evaluation:
            evaluation.add(loss, num_targets)
        elif self._mean_targets is not None:
            loss = torch.where(num_targets > 0, loss * num_targets / self._mean_targets, 0)
        return (loss, *outputs) if outputs else loss


class _Evaluation:
    """Sums the loss and the targets. The trainer itself takes the mean of its batches' means."""

    def __init__(self, accelerator: Any, loader: Any) -> None:
        self._accelerator, self.loader = accelerator, loader
        self.terms: list[torch.Tensor] = []

    def without_repeats(self, batch: Inputs) -> Inputs:
        """accelerate fills the last batches with the first rows. Those lose their targets."""
        state, targets = self._accelerator.gradient_state, batch["shift_labels"].clone()
        if not (state.end_of_dataloader and state.remainder > 0):
            return batch
        sampler = self.loader.batch_sampler
        first_row = getattr(sampler, "process_index", 0) * sampler.batch_size
        targets[max(0, state.remainder - first_row) :] = IGNORED_TARGET
        return batch | inputs.labels_of(targets)

    def add(self, mean_loss: torch.Tensor, num_targets: torch.Tensor) -> None:
        total = torch.where(num_targets > 0, mean_loss.detach().mean() * num_targets, 0)
        self.terms.append(torch.stack([total.float(), num_targets.float()]))

    def mean(self) -> float:
        total, num_targets = self._accelerator.reduce(torch.stack(self.terms).sum(0), "sum")
        return float(total / num_targets)


def _check_splits(rows: StreamDataset, held_out: list[StreamDataset]) -> None:
    if rows.stream.split != "train":
        raise RecipeError(
            "The train_dataset is the validation split. If the two datasets are swapped, pass them "
            "by name, as train_dataset and eval_dataset."
        )
    trained = rows.stream.split, rows.stream.recipe
    if held_out and all((own.stream.split, own.stream.recipe) == trained for own in held_out):
        raise RecipeError(
            "The eval_dataset has the rows that are trained on. Make its stream with "
            'split="validation". To measure on training rows too, give a dict of both, and make '
            "the second with arguments that have a small max_steps."
        )


def _check_length(num_rows: int, max_steps: int, step_rows: int) -> None:
    """A dataset around ours may have taken its length when `max_steps` was lower."""
    if num_rows < max_steps * step_rows:
        raise RecipeError(
            f"The train_dataset has {num_rows:,} rows, too few for {max_steps:,} steps, so the "
            "trainer would start it again. Make it anew, with the trainer's arguments."
        )


def _check_order(loader: Any, per_step: int, step_rows: int) -> None:
    """A subclass of the trainer may have a sampler of its own."""
    batches = list(itertools.islice(loader.batch_sampler, 2 * per_step))
    steps = [{index // step_rows for index in batch} for batch in batches]
    if not steps or steps != [{number // per_step} for number in range(len(steps))]:
        raise RecipeError(
            "The trainer's sampler does not take the rows in order, so its steps would not be the "
            "recipe's. Let it use torch's SequentialSampler, as the Trainer does."
        )


def _leave_unprepared(original: Method, dataset: Any, *more: Any, **keywords: Any) -> Any:
    """TRL would tokenize, truncate, pack and shuffle it."""
    return dataset if isinstance(dataset, StreamDataset) else original(dataset, *more, **keywords)


def _rows_in(dataset: Any) -> StreamDataset | None:
    """It looks through wrappers such as torch's `Subset`."""
    while dataset is not None and not isinstance(dataset, StreamDataset):
        dataset = getattr(dataset, "dataset", None)
    return dataset


def _count_targets(batch: Inputs) -> torch.Tensor:
    return torch.count_nonzero(batch["shift_labels"] != IGNORED_TARGET)


def _vocab_size(model: Any) -> int | None:
    if not hasattr(model, "get_input_embeddings"):
        return None
    return getattr(model.get_input_embeddings(), "num_embeddings", None)
