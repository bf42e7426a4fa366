"""Loads the extension built for these sources, this Python and this processor. Never compiles."""

import importlib.machinery
import importlib.util
import os
import shlex
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from . import _builds

__all__ = ["kernels"]

_NAME = f"{__package__}._kernels"


def _load(path: Path) -> ModuleType:
    loader = importlib.machinery.ExtensionFileLoader(_NAME, str(path))
    spec = importlib.machinery.ModuleSpec(_NAME, loader, origin=str(path))
    spec.has_location = True
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _built_by_pip() -> Path | None:
    path = Path(__file__).with_name(f"_kernels{importlib.machinery.EXTENSION_SUFFIXES[0]}")
    return path if path.exists() else None


def _load_installed() -> ModuleType:
    path = _built_by_pip()
    if path is None:
        raise ImportError(
            f"pipeline_data has no extension for {_builds.node_kind()}, and no "
            f"{_builds.MAIN_SOURCE} to build one from. Copy the whole repository, or install it "
            "with pip by its path or git URL (the name on PyPI is a stranger's)."
        )
    return _load(path)


def _load_from_checkout() -> ModuleType:
    folder = _builds.build_folder()
    digest = _builds.source_digest(_builds.read_sources())
    command = [sys.executable, str(_builds.ROOT / "tools" / "build.py")]
    if os.environ.get(_builds.FOLDER_VARIABLE):
        command += ["--out", str(folder)]

    def refusal(cause: str) -> ImportError:
        return ImportError(f"The extension of pipeline_data {cause}. Run: {shlex.join(command)}")

    try:
        path = _builds.find_build(folder, digest) or _built_by_pip()  # pip install --editable
        module = _load(path) if path else None
    except (ImportError, OSError) as error:
        raise refusal(f"does not load ({error})") from None
    if module is None:
        raise refusal(f"is not built from these sources for {_builds.node_kind()} in {folder}")
    if getattr(module, "SOURCE_DIGEST", None) != digest:
        raise refusal(f"at {path} was built from other sources")
    return module


if TYPE_CHECKING:
    from . import _kernels as kernels
else:
    kernels = _load_from_checkout() if _builds.MAIN_SOURCE.exists() else _load_installed()
    sys.modules[_NAME] = kernels
