"""From rows to the keyword arguments of a model."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ...batch.fields import IGNORED_TARGET
from ...errors import RecipeError
from .._streams import check_vocabulary

Item = dict[str, torch.Tensor]
Inputs = dict[str, Any]
Restore = Callable[[torch.Tensor], torch.Tensor]

_LABELS = ("labels", "shift_labels")


def item(input_ids: Any, targets: Any, position_ids: Any) -> Item:
    arrays = {"input_ids": input_ids, "position_ids": position_ids}
    tensors = {name: torch.as_tensor(array) for name, array in arrays.items()}
    return tensors | labels_of(torch.as_tensor(targets))


def labels_of(targets: torch.Tensor) -> Item:
    """Models use `shift_labels` as it is. One that does not know it shifts `labels` itself."""
    labels = F.pad(targets[..., :-1], (1, 0), value=IGNORED_TARGET)
    return {"labels": labels, "shift_labels": targets}


@dataclass(frozen=True)
class Collator:
    """Stands in for the trainer's collator, which was written for single, padded documents.

    Those of transformers and TRL only pad, and make labels and masks of their own, so they are left
    out. The user's own is called: it may add keys and take targets away.
    """

    original: Any
    vocab_size: int | None  # the model's

    def __call__(self, items: list[Item]) -> Inputs:
        batch: Inputs = torch.utils.data.default_collate(items)
        largest = int(max(batch["input_ids"].max(), batch["shift_labels"].max()))
        check_vocabulary(largest + 1, self.vocab_size, f"a row has the id {largest:,}")
        library = self.original.__module__.partition(".")[0]
        if library in ("transformers", "trl") and not getattr(self.original, "mlm", False):
            return batch
        return _merged(batch, self.original(items))


def _merged(ours: Inputs, theirs: Mapping[str, Any]) -> Inputs:
    batch = {**ours, **theirs}
    if not torch.equal(torch.as_tensor(batch["input_ids"]), ours["input_ids"]):
        raise RecipeError(
            "The data_collator changes input_ids, so that the targets and the bounds of the "
            "documents no longer fit them. Leave it out: a stream's rows are complete."
        )
    # Rows need no mask for padding, and with one transformers does not look for documents.
    if (mask := batch.get("attention_mask")) is not None and mask.ndim == 2:
        del batch["attention_mask"]
    is_dropped = (batch["labels"] == IGNORED_TARGET)[:, 1:] & (ours["labels"] >= 0)[:, 1:]
    is_dropped, targets = F.pad(is_dropped, (0, 1)), batch["shift_labels"]
    if not _takes_end_for_padding(targets[:, :-1], is_dropped[:, :-1]):
        targets = targets.masked_fill(is_dropped, IGNORED_TARGET)
    return batch | labels_of(targets)


def _takes_end_for_padding(targets: torch.Tensor, is_dropped: torch.Tensor) -> bool:
    """Many tokenizers pad with the id that ends a turn. Without it a model never learns to stop."""
    ids, last_targets = targets[is_dropped].unique(), targets[:, :-1][targets[:, 1:] < 0]
    return len(ids) == 1 and ids in last_targets and torch.equal(is_dropped, targets == ids)


def without_last_targets(batch: Inputs, *, unpack: bool) -> Inputs:
    """Without those that are lost when `labels` is shifted, so that they are not counted."""
    is_last = F.pad((batch["position_ids"].diff() != 1) & unpack, (0, 1), value=True)
    return batch | labels_of(batch["shift_labels"].masked_fill(is_last, IGNORED_TARGET))


def for_model(model: Any, inputs: Inputs, *, bounds: bool, unpack: bool) -> tuple[Inputs, Restore]:
    """The inputs in the shape that `model` needs, and what gives an output the rows' shape again.

    With `bounds`, they say where documents end in every way that a layer may ask: attention by
    mask reads `position_ids`, flash attention and the delta rule `cu_seq_lens_*`, and convolutions
    and Mamba `seq_idx`.
    """
    more: Inputs = {"use_cache": False}  # with a cache, transformers does not look for documents
    restore: Restore = _unchanged
    if unpack or bounds:
        positions = inputs["position_ids"]
        is_first = F.pad(positions.diff() != 1, (1, 0), value=True).flatten()
        document, firsts = is_first.cumsum(0) - 1, is_first.nonzero().flatten()
        ends = F.pad(firsts, (0, 1), value=len(is_first)).int()
        longest, index = int(ends.diff().max()), torch.arange(len(document), device=ends.device)
        if unpack:
            place = document, index - firsts[document]
            inputs, restore = _moved(inputs, place, (len(firsts), longest))
            inputs["position_ids"] = index[:longest].repeat(len(firsts), 1)
        else:
            if _needs_one_row(model):
                inputs, restore = _moved(inputs, (index * 0, index), (1, len(index)))
            more |= {"cu_seq_lens_q": ends, "max_length_q": longest}
            more |= {"cu_seq_lens_k": ends, "max_length_k": longest}
            more |= {"seq_idx": document.int().view_as(inputs["position_ids"])}
    parameters = inspect.signature(model.forward).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        more = {name: value for name, value in more.items() if name in parameters}
        if "labels" in parameters and "shift_labels" not in parameters:
            inputs = {name: value for name, value in inputs.items() if name != "shift_labels"}
    return inputs | more, restore


def _unchanged(output: torch.Tensor) -> torch.Tensor:
    return output


def _needs_one_row(model: Any) -> bool:
    """The kernels of linear attention take bounds only for a batch of one row."""
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    return "linear_attention" in (getattr(config, "layer_types", None) or ())


def _moved(
    inputs: Inputs, place: tuple[torch.Tensor, torch.Tensor], shape: tuple[int, int]
) -> tuple[Inputs, Restore]:
    """`place` is the new row and column of each token, in tensors of that `shape`."""
    rows_shape, moved = inputs["input_ids"].shape, dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor) and value.shape == rows_shape:
            moved[name] = value.new_full(shape, IGNORED_TARGET if name in _LABELS else 0)
            moved[name][place] = value.flatten()
    return moved, lambda output: output[place].unflatten(0, rows_shape)
