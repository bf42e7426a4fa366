"""The program of docs/order.md, which the tests and the soak hold the package to."""

import functools
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def _specification() -> SimpleNamespace:
    page = (Path(__file__).parents[1] / "docs" / "order.md").read_text()
    names: dict[str, Any] = {}
    for block in re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        if "pipeline_data" not in block:
            exec(block, names)
    names["hashed"] = functools.lru_cache(names["hashed"])
    return SimpleNamespace(**names)


ORDER = _specification()
