"""A trainer's model and loss: the inputs that they need, and the checks of them at the start."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...errors import RecipeError
from . import inputs, proof
from .dataset import StreamDataset
from .inputs import Collator, Inputs, Item

OTHER_CURES = (
    "If documents may see each other, pass cross_document_attention=True to the StreamDataset. If "
    'you are sure that they do not, add allow=["leaky_model"] to the recipe.'
)
_CURES = (
    "Recurrent and convolutional layers heed the bounds of documents only with their GPU kernels "
    "installed, and a data_collator or compute_loss of your own must pass all inputs on. Or pass "
    f"unpack=True to the StreamDataset, which is right for any model, but slower. {OTHER_CURES}"
)


class Model:
    """`compute_loss` is the trainer's own method."""

    def __init__(self, trainer: Any, compute_loss: Callable[..., Any]) -> None:
        self._trainer, self.compute_loss = trainer, compute_loss
        self._checked: weakref.WeakKeyDictionary[Any, dict[Any, proof.Loss]]
        self._checked = weakref.WeakKeyDictionary()

    def inputs_for(self, rows: StreamDataset, batch: Inputs) -> tuple[Inputs, inputs.Restore]:
        trainer = self._trainer
        # What divides a micro-batch further, as `nn.DataParallel` does, would divide bounds too.
        is_whole = max(trainer.args.n_gpu, trainer.get_cp_size(), trainer.get_sp_size()) == 1
        bounds = rows.keeps_documents_apart and is_whole
        return inputs.for_model(self._inner, batch, bounds=bounds, unpack=rows.unpack)

    def check(self, rows: StreamDataset, collator: Collator, *, training: bool) -> proof.Loss:
        """Every rank must call it. The model is run only the first time."""
        checked = self._checked.setdefault(self._trainer.model, {})
        key = rows.must_be_proved, rows.unpack, training
        if key not in checked:
            if rows.must_be_proved:
                self._check_leak(rows, collator, training)
            checked[key] = self._check_loss(rows, collator, training)
        return checked[key]

    @property
    def _inner(self) -> Any:
        """Without PEFT's wrapper."""
        model = self._trainer.model
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    @property
    def _divides_rows(self) -> bool:
        return bool(self._trainer.get_cp_size() * self._trainer.get_sp_size() > 1)

    def _check_leak(self, rows: StreamDataset, collator: Collator, training: bool) -> None:
        trainer, name = self._trainer, type(self._inner).__name__
        if self._divides_rows:
            raise RecipeError(
                "With context or sequence parallelism, accelerate drops the mask that keeps the "
                f"documents of a row apart. Train without it. {OTHER_CURES}"
            )
        try:
            leak = torch.tensor([self._measure_leak(rows, collator, training)])
        except RecipeError:
            raise
        except (ValueError, TypeError) as error:  # some layers refuse bounds that they cannot heed
            raise RecipeError(f"{name} fails on packed rows: {error} {_CURES}") from error
        if leak := trainer.accelerator.gather(leak.to(trainer.args.device)).max().item():
            raise RecipeError(
                f"The documents of a row see each other in {name}: a change to one moves the "
                f"logits of the next, {leak:.2g} times as much as a change to its own first tokens "
                f"does. {_CURES}"
            )

    def _measure_leak(self, rows: StreamDataset, collator: Collator, training: bool) -> float:
        trainer, inner = self._trainer, self._inner
        args, model = trainer.args, trainer.model

        def run(items: list[Item]) -> torch.Tensor:
            batch, restore = self.inputs_for(rows, self._collate(collator, items, training))
            shape, call = batch["input_ids"].shape, partial(self._loss, batch, 1, training)
            outputs = proof.outputs_within(call, model, getattr(inner, "base_model", inner))
            if not (outputs := [output for output in outputs if output.shape[:2] == shape]):
                raise RecipeError(
                    f"{type(inner).__name__} returns no logits for the tokens of a row, so nothing "
                    f"shows that it keeps its documents apart. {OTHER_CURES}"
                )
            return restore(torch.cat(outputs, -1))

        size = args.per_device_train_batch_size if training else args.per_device_eval_batch_size
        vocab_size = collator.vocab_size or int(rows[0]["input_ids"].max()) + 1
        is_coarse = (
            args.device.type != "cpu"
            or trainer.accelerator.mixed_precision != "no"
            or any(parameter.element_size() < 4 for parameter in model.parameters())
        )
        return proof.measure_leak(run, min(size, 2), max(vocab_size, 2), is_coarse=is_coarse)

    def _check_loss(self, rows: StreamDataset, collator: Collator, training: bool) -> proof.Loss:
        if self._divides_rows:  # only within a step can the model run, and it needs `shift_labels`
            return proof.Loss(
                divides_by_count=True, reads_last_target=True, reads_first_label=False
            )

        def run(batch: Inputs, count: int) -> float:
            return self._loss(self.inputs_for(rows, batch)[0], count, training)

        loss = proof.examine_loss(run, self._collate(collator, proof.plain_rows(1), training))
        if loss.reads_first_label:
            raise RecipeError(
                f"{type(self._inner).__name__} neither reads shift_labels nor shifts labels, so it "
                "would learn to copy its input. Give the trainer a compute_loss_func that compares "
                "logits[:, :-1] with labels[:, 1:]."
            )
        return loss

    def _collate(self, collator: Collator, items: list[Item], training: bool) -> Any:
        with proof.undisturbed(self._trainer, training=training):
            return self._trainer._prepare_inputs(collator(items))  # noqa: SLF001

    def _loss(self, batch: Inputs, count: int, training: bool) -> float:
        trainer = self._trainer
        num_items = torch.tensor(float(count), device=trainer.args.device)
        with proof.undisturbed(trainer, training=training), trainer.compute_loss_context_manager():
            try:
                loss = self.compute_loss(trainer.model, dict(batch), num_items_in_batch=num_items)
            except KeyError as error:
                if error.args != ("attention_mask",):
                    raise
                raise RecipeError(
                    "compute_loss asks for an attention_mask. The rows have none, because it would "
                    "hide the bounds of their documents. Call model(**inputs)."
                ) from error
        return float(loss.mean())
