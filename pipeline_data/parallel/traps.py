"""Warnings about trainers that would silently cut or shard the loader's batches a second time."""

import sys
import traceback
import warnings

_CUT_THE_CONTEXT = {
    "megatron.core": "Megatron",
    "torchtitan": "torchtitan",
    "olmo_core": "OLMo-core",
}


class Default(str):
    """The default of an argument, which can be told from the same string given on purpose."""


def warn_of_second_cut(context_layout: str, cp_size: int) -> None:
    if cp_size == 1 or not isinstance(context_layout, Default):
        return
    for module, trainer in _CUT_THE_CONTEXT.items():
        if module in sys.modules:
            warnings.warn(
                f"The loader cuts each row among the CP ranks. {trainer} does so too, and after "
                'two cuts most tokens reach no rank. Pass context_layout="whole" to leave the cut '
                f'to {trainer}, or context_layout="zigzag" if your code does not use its cut.',
                stacklevel=3,
            )
            return


def warn_of_second_sharding(dp_size: int) -> None:
    """accelerate, which transformers' `Trainer` uses, shards whatever a dataset yields."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if "accelerate.data_loader" in callers:
        shards = "shards its rows a second time, which drops most of them, and " * (dp_size > 1)
        warnings.warn(
            f"accelerate is iterating over this loader. It {shards}skips rows by itself on a "
            "resume. Give the Trainer a StreamDataset from integrations.transformers instead.",
            stacklevel=3,
        )
