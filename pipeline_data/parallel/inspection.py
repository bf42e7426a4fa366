"""Looks into a torch `DataLoader` to catch mistakes that its micro-batches would not show."""

import contextlib
import numbers
from typing import Any

from ..ownership import PPRankOwnedSampler

_SETTINGS = ("rank", "num_replicas", "seed", "shuffle", "start_global_offset_samples")


def check_layout(source: Any, owned: list[int], micro_batch_num: int, ownership: str) -> None:
    """Refuse a `PPRankOwnedSampler` that yields other micro-batches than `owned`."""
    sampler = _owned_sampler(source)
    if sampler is None:
        return
    if (sampler.owned_micros, sampler.pp_micro_batch_num) != (owned, micro_batch_num):
        raise ValueError(
            f"The sampler yields the micro-batches {sampler.owned_micros} of "
            f"{sampler.pp_micro_batch_num}, but with ownership={ownership!r} this "
            f"rank owns {owned} of {micro_batch_num}. Give both the same layout."
        )
    batch_sampler = getattr(source, "batch_sampler", None)
    if (batch_size := getattr(batch_sampler, "batch_size", sampler.micro_bs)) != sampler.micro_bs:
        raise ValueError(
            f"The sampler's micro_batch_size is {sampler.micro_bs}, but the batch_size "
            f"of its DataLoader is {batch_size}. Make them equal."
        )


def base_claims(source: Any, *more_settings: str) -> dict[str, int]:
    """The settings of the base of a `PPRankOwnedSampler`. All PP ranks must have the same."""
    sampler = _owned_sampler(source)
    if sampler is None:
        return {}
    values = {name: getattr(sampler.base, name, None) for name in (*_SETTINGS, *more_settings)}
    with contextlib.suppress(TypeError):
        values["length"] = len(sampler.base)
    return {
        f"the base sampler's {name}": int(value)
        for name, value in values.items()
        if isinstance(value, numbers.Integral)
    }


def epochs(source: Any) -> list[int]:
    """What `set_epoch` has set on its sampler and its dataset."""
    owned = _owned_sampler(source)
    parts = [owned.base] if owned is not None else _samplers(source)
    parts.append(getattr(source, "dataset", None))
    values = [getattr(part, "epoch", None) for part in parts if hasattr(part, "set_epoch")]
    values.append(None if owned is None else owned.given_epoch)
    return [int(value) for value in values if isinstance(value, numbers.Integral)]


def _samplers(source: Any) -> list[Any]:
    batch_sampler = getattr(source, "batch_sampler", None)
    holder = source if batch_sampler is None else batch_sampler
    return [batch_sampler, getattr(holder, "sampler", None)]


def _owned_sampler(source: Any) -> PPRankOwnedSampler | None:
    return next((s for s in _samplers(source) if isinstance(s, PPRankOwnedSampler)), None)
