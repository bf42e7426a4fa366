"""Tries whether a model keeps the documents of a row apart, and what its loss reads."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ...batch.fields import IGNORED_TARGET
from .inputs import Inputs, Item, item

# The row that is tried has three documents. The second is watched while the others change.
_BEFORE, _WATCHED, _AFTER = slice(0, 13), slice(13, 22), slice(22, 48)
_NUM_TRIALS = 3
_LARGEST_STATISTIC = 2**20  # a buffer with more entries is a frozen weight or a table


def measure_leak(
    run: Callable[[list[Item]], torch.Tensor], num_rows: int, vocab_size: int, *, is_coarse: bool
) -> float:
    """How much a document's outputs move when the one before it changes, or 0 if that is rounding.

    The unit is how much they move when earlier tokens of their own document change.

    Outputs can move without a leak: in a mixture of experts other tokens change the shapes of the
    products, and so their rounding. A later document does that just as well, but cannot leak into
    a causal model's earlier outputs. So its effect is taken as the level of noise, up to a quarter
    of the unit: more than that is a model that is not causal.

    Args:
        run: Gives the outputs [rows, tokens, width] for some rows.
        num_rows: The rows of a micro-batch.
        vocab_size: The model's.
        is_coarse: Whether it may compute with fewer digits than float32 has.
    """
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(vocab_size, (num_rows, _AFTER.stop), generator=generator)
    positions = torch.cat([torch.arange(s.stop - s.start) for s in (_BEFORE, _WATCHED, _AFTER)])

    def outputs(changed: slice) -> torch.Tensor:
        rows = tokens.clone()
        shifts = torch.randint(1, vocab_size, rows[-1, changed].shape, generator=generator)
        rows[-1, changed] = (rows[-1, changed] + shifts) % vocab_size
        return run([item(row, row.roll(-1), positions) for row in rows])[-1].float()

    def moved(trial: torch.Tensor, first: int) -> float:
        """A convolution reaches only the first few tokens."""
        return float((trial - unchanged)[first : first + 2].norm())

    middle = _AFTER.start + _BEFORE.stop
    unchanged = outputs(slice(0, 0))
    leak = min(moved(outputs(_BEFORE), _WATCHED.start) for _ in range(_NUM_TRIALS))
    controls = [outputs(slice(_AFTER.start, middle)) for _ in range(_NUM_TRIALS)]
    noise = max(moved(trial, _WATCHED.start) for trial in controls)
    unit = min(moved(trial, middle) for trial in controls)
    is_leak = leak > min(4 * noise, unit / 4) + (0.03 if is_coarse else 1e-4) * unit
    return leak / (unit or leak) if is_leak else 0.0


class Loss(NamedTuple):
    """What a trainer's loss depends on."""

    divides_by_count: bool  # by `num_items_in_batch`
    reads_last_target: bool  # which only `shift_labels` has
    reads_first_label: bool  # as a model does that does not shift `labels`


def plain_rows(num_rows: int) -> list[Item]:
    """Each is one document, which is valid in any vocabulary."""
    positions = torch.arange(_AFTER.stop)
    return [item(positions % 2, 1 - positions % 2, positions) for _ in range(num_rows)]


def examine_loss(run: Callable[[Inputs, int], float], batch: Inputs) -> Loss:
    """`run` gives the loss of a batch of `plain_rows`, for a `num_items_in_batch`."""

    def differ(one: float, other: float) -> bool:
        return abs(one - other) > 1e-3  # a mean of nothing is NaN, and so the same

    def reads(name: str, column: int) -> bool:
        losses = []
        for token in (0, 1):
            labels = {n: batch[n].clone().fill_(IGNORED_TARGET) for n in ("labels", "shift_labels")}
            labels[name][:, column] = token
            losses.append(run(batch | labels, 1))
        return differ(*losses)

    by_one, by_many = run(batch, 1), run(batch, 1000)
    return Loss(abs(by_one) > 1.5 * abs(by_many), reads("shift_labels", -1), reads("labels", 0))


def outputs_within(call: Callable[[], object], model: Any, backbone: Any) -> list[torch.Tensor]:
    """For each run of `model` in `call`: its logits, or under a fused loss its hidden states."""
    seen: list[torch.Tensor] = []
    num_finished = 0

    def note_hidden_states(_: object, __: object, output: Any) -> None:
        if (states := getattr(output, "last_hidden_state", None)) is not None:
            seen.append(states)

    def note_logits(_: object, __: object, output: Any) -> None:
        nonlocal num_finished
        parts = [output.get("logits")] if isinstance(output, dict) else output
        for logits in parts if isinstance(parts, list | tuple) else [parts]:
            if isinstance(logits, torch.Tensor) and logits.ndim == 3:
                seen[num_finished:] = [logits]
                break
        num_finished = len(seen)

    with (
        backbone.register_forward_hook(note_hidden_states),
        model.register_forward_hook(note_logits),
    ):
        call()
    return seen


@contextlib.contextmanager
def undisturbed(trainer: Any, *, training: bool) -> Iterator[None]:
    """Runs the model in that mode, then restores the mode, its buffers and the random state.

    So every such run also has the same dropout. What the trainer counts is restored too.
    """
    model, device, attributes = trainer.model, trainer.args.device, dict(vars(trainer))
    if hasattr(trainer, "_metrics"):  # TRL's
        trainer._metrics = copy.deepcopy(trainer._metrics)  # noqa: SLF001
    vars(trainer).setdefault("current_gradient_accumulation_steps", 1)  # each step sets it
    modes = {module: module.training for module in model.modules()}
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in modes
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.numel() <= _LARGEST_STATISTIC
    ]
    accelerators = {p.device for p in model.parameters() if p.device.type == device.type != "cpu"}
    host = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(accelerators, device_type=device.type), torch.no_grad():
        model.train(training)
        try:
            yield
        finally:
            vars(trainer).update(attributes)
            random.setstate(host[0])
            np.random.set_state(host[1])
            for module, name, buffer, values in buffers:
                setattr(module, name, buffer.copy_(values))
            for module, mode in modes.items():
                module.training = mode
