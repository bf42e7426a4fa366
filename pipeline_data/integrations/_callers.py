"""Who is calling, as the call stack shows. Trainers tell their data too little about the run."""

import sys
import traceback
from typing import Any


def innermost(module_name: str, class_name: str) -> Any:
    """The instance of that class whose method was called last and is still running, or None."""
    if (module := sys.modules.get(module_name)) is None:
        return None
    kind = getattr(module, class_name)
    for frame, _ in traceback.walk_stack(None):
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(owner := frame.f_locals.get("self"), kind):
            return owner
    return None


def includes(module_name: str, function_name: str) -> bool:
    """Whether that function or method is running."""
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name) == (module_name, function_name)
        for frame, _ in traceback.walk_stack(None)
    )


def variable(module_name: str, name: str) -> Any:
    """The local variable of that name, in the innermost function of that module that has one."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == module_name and name in frame.f_locals:
            return frame.f_locals[name]
    raise TypeError(f"This must be called by {module_name}, in a release that has a {name}.")
