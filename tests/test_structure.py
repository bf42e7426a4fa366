"""Rules of the code's structure that ruff and import-linter cannot check."""

import ast
import importlib
import inspect
import pkgutil
from pathlib import Path

import pipeline_data


def private_names(kind):
    """Those that the body of a class defines or uses."""
    (definition,) = (
        node
        for node in ast.parse(Path(inspect.getfile(kind)).read_text()).body
        if isinstance(node, ast.ClassDef) and node.name == kind.__name__
    )
    used = [node.attr for node in ast.walk(definition) if isinstance(node, ast.Attribute)]
    defined = [name for name in vars(kind) if not name.startswith("_abc")]
    return {name for name in used + defined if name[0] == "_" and name[1] != "_"}


def test_a_subclass_shares_no_private_name_with_a_base_in_another_module():
    """ruff's SLF001 forbids `other._name`, but allows `self._name` whoever has defined it."""
    modules = pkgutil.walk_packages(pipeline_data.__path__, "pipeline_data.")
    # A module that subclasses a trainer's class cannot be imported without that trainer.
    modules = [found for found in modules if ".integrations." not in found.name]
    pairs = [
        (kind, base)
        for module in (importlib.import_module(found.name) for found in modules)
        for kind in vars(module).values()
        if inspect.isclass(kind) and kind.__module__ == module.__name__
        for base in kind.__mro__
        if base.__module__.startswith("pipeline_data.") and base.__module__ != module.__name__
    ]
    assert len(pairs) > 5
    for kind, base in pairs:
        assert not private_names(kind) & private_names(base), (kind, base)
