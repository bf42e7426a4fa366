"""Describes what a program can rely on: names, signatures, flags and the keys of JSON output."""

import contextlib
import inspect
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pipeline_data
from pipeline_data import errors
from pipeline_data.cli.main import main
from pipeline_data.integrations import megatron, transformers

from . import stored

BUILD_SCRIPT = Path(pipeline_data.__file__).parents[1] / "tools" / "build.py"
JSON_COMMANDS = {
    "index": [],
    "check": ["--max-run", "1"],
    "plan": ["--steps", "9", "--dp", "2"],
    "show": ["--step", "0"],
}


def signatures():
    """For every exported name and public member: its parameters, or None if it is no function."""
    exported = {name: getattr(pipeline_data, name) for name in pipeline_data.__all__}
    exported |= {f"errors.{name}": getattr(errors, name) for name in _public(dir(errors))}
    exported["cli.main.main"] = main
    for name in ("DataIterators", "packed_seq_params", "topology"):
        exported[f"integrations.megatron.{name}"] = getattr(megatron, name)
    exported["integrations.transformers.StreamDataset"] = transformers.StreamDataset
    found = {}
    for name, value in exported.items():
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        found[name] = None if is_error else _parameters(value)
        for member in _members(value) if inspect.isclass(value) else ():
            found[f"{name}.{member}"] = _parameters(getattr(value, member))
    return found


def bases():
    """The classes by which each exported class can be caught or recognized."""
    classes = {name: getattr(pipeline_data, name) for name in pipeline_data.__all__}
    return {
        name: [base.__name__ for base in value.__mro__[1:] if _is_public_base(base)]
        for name, value in classes.items()
        if inspect.isclass(value)
    }


def attributes(folder):
    """The public attributes that instances have, beyond those of their classes."""
    stream = stored.stream(folder)
    objects = [stream, stream.recipe, stream.recipe.sources[0], stream.recipe.phases[0]]
    objects += [stream.files[0], pipeline_data.Permutation(3, 0), pipeline_data.Topology()]
    objects += [pipeline_data.ReadOnceDataset([stream.files[0].path], 4, [1], 0, 1, 0)]
    objects += [next(iter(stored.pipeline_loader(folder)))]
    objects += [make(folder) for make in stored.MAKERS.values()]
    return {type(value).__name__: _public(vars(value)) for value in objects}


def flags():
    helps = {name: _output(name, "--help") for name in ("tokenize", *JSON_COMMANDS)}
    helps["pipeline-data"] = _output("--help")
    helps["build.py"] = subprocess.check_output([sys.executable, BUILD_SCRIPT, "--help"], text=True)
    return {name: re.findall(r"^  (--[a-z-]+)", text, re.MULTILINE) for name, text in helps.items()}


def json_keys(folder):
    stored.tokenize(folder, [*stored.DOCUMENTS, "a run for check to find: zzz"])
    recipe = str(folder / "out" / "recipe.toml")
    return {
        name: sorted(set(_key_paths(json.loads(_output(name, recipe, "--json", *arguments)))))
        for name, arguments in JSON_COMMANDS.items()
    }


def _public(names):
    return sorted(name for name in names if not name.startswith("_"))


def _is_public_base(base):
    if _is_ours(base):
        return base.__name__ in pipeline_data.__all__
    return base.__name__ not in ("object", "Generic", "ABC")


def _is_ours(kind):
    return kind.__module__.startswith("pipeline_data")


def _members(kind):
    names = {name for base in filter(_is_ours, kind.__mro__) for name in vars(base)}
    protocols = {"__iter__", "__len__", "__getitem__", "__enter__", "__exit__", "__fspath__"}
    return _public(names) + sorted(names & protocols)


def _parameters(value):
    """Each as "KIND name" or "KIND name=default"."""
    if not callable(value):
        return None
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(value).parameters.values()
        if not p.name.startswith("_")
    ]


def _output(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(arguments)
    return output.getvalue()


def _key_paths(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _key_paths(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}{key}"
            yield from _key_paths(item, f"{path}{key}.")
