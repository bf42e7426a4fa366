"""Who is calling a dataset, as the call stack shows."""

import sys
import traceback
from typing import Any


def trainer() -> Any:
    """The innermost `Trainer` of which a method is running, or None."""
    if (module := sys.modules.get("transformers.trainer")) is None:
        return None
    for frame, _ in traceback.walk_stack(None):
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(owner := frame.f_locals.get("self"), module.Trainer):
            return owner
    return None


def is_loading() -> bool:
    """Whether a `DataLoader` is fetching a batch."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "torch.utils.data._utils.fetch" in modules
