"""Finds the extension built for these sources, this Python and this processor. Never compiles."""

import hashlib
import importlib.util
import shlex
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

ROOT = Path(__file__).resolve().parent.parent


def source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted((ROOT / "csrc").iterdir()):
        if path.suffix in (".pyx", ".pxi", ".h"):
            digest.update(path.name.encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]


def extension_path() -> Path:
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    return ROOT / "build" / f"_kernels-{source_digest()}{suffix}"


def _load() -> ModuleType:
    path = extension_path()
    spec = importlib.util.spec_from_file_location(f"{__package__}._kernels", path)
    if not path.exists() or spec is None or spec.loader is None:
        command = shlex.join([sys.executable, str(ROOT / "tools" / "build.py")])
        raise ImportError(f"The extension of pipeline_data is not built. Run: {command}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from . import _kernels

    kernels = _kernels
else:

    def __getattr__(name: str) -> ModuleType:
        if name != "kernels":
            raise AttributeError(name)
        return globals().setdefault(name, _load())
