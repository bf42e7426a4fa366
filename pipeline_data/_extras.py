"""Packages that only some features need."""

import importlib
from types import ModuleType

from .errors import PipelineDataError


def import_extra(module: str, purpose: str) -> ModuleType:
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise PipelineDataError(f"{purpose} needs {package}. Run: pip install {package}") from None
