"""The many ways in which a message, a part of one or a record says "no loss here"."""

import re
from collections.abc import Mapping
from typing import Any

from ..converter import RecordError, shown

# The value that says so, by key.
FLAGS = dict.fromkeys(["weight", "loss_weight", "loss_scale", "loss", "loss_mask"], 0)
FLAGS |= {"step_loss_mask": 0, "train": 0, "training": 0, "trainable": 0, "masked": 1}

_SPANS = ("train_detail", "training_detail")  # they give a loss to stretches of one message
_LIKE_A_FLAG = re.compile("loss|mask|train|learn|label|weight|ignore", re.IGNORECASE)
_SPELLINGS = {"0": 0, "0.0": 0, "false": 0, "no": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}


def has_loss(holder: Mapping[str, Any], name: str, error: type[RecordError] = RecordError) -> bool:
    """False if any flag says so."""
    if holder.keys().isdisjoint([*FLAGS, *_SPANS]):
        return True
    if key := next((key for key in _SPANS if holder.get(key)), None):
        raise error(
            f"{name} has {key!r}, but the loss is on whole answers. Give such records as ids "
            "with labels."
        )
    values = {key: holder[key] for key in FLAGS if holder.get(key) not in (None, "")}
    for key, value in values.items():
        if (flag := as_flag(value)) is None:
            raise error(
                f"{name} has the {key} {shown(value):.40}, but an answer has loss or has none, and "
                "cannot be weighted. Make it 0 or 1. To weight sets of chats, make each a source."
            )
        values[key] = flag
    return not any(values[key] == FLAGS[key] for key in values)


def as_flag(value: Any) -> int | None:
    """0 or 1, however it is spelt, or None if it is neither."""
    return _SPELLINGS.get(str(value).strip().lower())


def unknown_flag(answer: Mapping[str, Any]) -> str | None:
    """A key that may say "no loss here", but does not show by which of its values."""
    keys = filter(_LIKE_A_FLAG.search, answer)
    return next((k for k in keys if k not in FLAGS and as_flag(answer[k]) is not None), None)
