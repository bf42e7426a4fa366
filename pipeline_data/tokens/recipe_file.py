"""Recipes as people write them: TOML files, and the mappings of other configuration systems."""

import contextlib
import functools
import inspect
import itertools
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from .. import _checks
from ..batch.transforms import KINDS, kind_of
from ..corpus.document_lists import DocumentList
from ..errors import PipelineDataError, RecipeError, TokenFileError
from ..formats.manifest import MANIFEST_NAME, RECIPE_NAME, Manifest
from ..formats.tokenizer import is_definition
from ..storage.paths import LOCAL, read_whole, store_of
from ..storage.urls import is_url, trimmed, without_secrets

T = TypeVar("T")

_WHOLE_NUMBERS = {
    *("seq_len", "global_batch_size", "seed", "eot_token_id", "bos_token_id", "vocab_size"),
    *("validation_tokens", "start_step", "skip_steps", "start", "increment", "samples"),
    *("max_seq_len", "pad_to_multiple", "prefix_id", "middle_id", "suffix_id"),
    *("min_count", "max_period", "start_tokens", "transition_steps"),
}
_AMOUNTS = {"weight", "passes", "max_passes", "fraction", "validation_fraction", "rate", "spm_rate"}
_LISTS_OF_PATHS = ("paths", "validation_paths", "loss_mask_paths", "validation_loss_mask_paths")
_MAX_BYTES = 2**28
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{(\w+)\})")


def _read(path: str) -> bytes:
    """It stops once it has more than `_MAX_BYTES`."""
    try:
        if is_url(path):
            return read_whole(store_of(path), path, _MAX_BYTES + 1)
        with open(path, "rb") as file:
            return b"".join(
                itertools.islice(iter(lambda: file.read(2**20), b""), _MAX_BYTES // 2**20 + 1)
            )
    except IsADirectoryError:
        raise RecipeError("It is a folder. Name the recipe's file, such as recipe.toml.") from None
    except OSError as error:
        folder = os.path.dirname(path)
        if os.path.basename(path) == RECIPE_NAME and os.path.isfile(f"{folder}/{MANIFEST_NAME}"):
            manifest = Manifest.fetch(LOCAL, folder)
            if manifest and not manifest.finished:
                raise RecipeError(manifest.why_unfinished(LOCAL, folder)) from None
        raise RecipeError(f"It cannot be read: {error.strerror}. Check the path.") from None
    except TokenFileError as error:
        raise RecipeError(str(error).replace(path, "It", 1)) from None


def read_toml(path: str) -> dict[str, Any]:
    data = _read(path)
    if len(data) > _MAX_BYTES:
        raise RecipeError(
            f"It has more than {_MAX_BYTES // 2**20} MiB, the limit for a recipe. If it is one, "
            "name folders or globs in place of single files."
        )
    text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), "replace"))
    try:
        with _refusing_extremes():
            mapping = tomllib.loads(text)
            has_bad_bytes = "\ufffd" in repr(mapping)  # in a comment they do no harm
    except tomllib.TOMLDecodeError as error:
        raise RecipeError(f"This is not valid TOML: {error}.{_faulty_line(text, error)}") from None
    if has_bad_bytes:
        raise RecipeError("A name or a path in it is not in UTF-8. Save the file as UTF-8.")
    return mapping


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    """Put the name of the recipe's file before any error."""
    try:
        yield
    except PipelineDataError as error:
        raise type(error)(f"{path}: {error}") from None


@contextlib.contextmanager
def _refusing_extremes() -> Iterator[None]:
    """Python's own limits on nesting and on digits are far beyond any real recipe."""
    try:
        yield
    except RecursionError:
        raise RecipeError("Its lists or tables are nested too deeply. Flatten them.") from None
    except ValueError as error:
        if "integer string conversion" not in str(error):
            raise
        raise RecipeError("It has a number with thousands of digits. Shorten it.") from None


@_refusing_extremes()
def build(kind: type[T], tables: Mapping[str, type], mapping: Any, base_dir: str) -> T:
    """`kind(**mapping)`, where the keys in `tables` hold lists of mappings for other kinds."""
    arguments = _arguments("The recipe", kind, mapping, base_dir, outer=None)
    try:
        for key in tables.keys() & arguments.keys():
            if not _is_list(arguments[key]):
                raise RecipeError(f"{key} must be a list of tables. In TOML, write [[{key}]].")
            arguments[key] = [
                tables[key](**_arguments(f"[[{key}]] {n}", tables[key], table, base_dir, kind))
                for n, table in enumerate(arguments[key], 1)
            ]
        return kind(**arguments)
    except TypeError as error:
        raise RecipeError(str(error)) from None


def as_toml(recipe: Any, tables: Sequence[str]) -> str:
    """The reverse of `read_toml` and `build`. It leaves out what has its default."""
    lines = _assignments(recipe, leave_out=tables)
    for key in tables:
        for table in getattr(recipe, key):
            lines += ["", f"[[{key}]]", *_assignments(table, leave_out=["transforms"])]
            for transform in getattr(table, "transforms", ()):
                if type(transform) not in KINDS.values():
                    raise RecipeError(
                        f"Source {table.name!r} has the function {kind_of(transform)} among its "
                        "transforms, and a recipe's file names no code. Add it after loading."
                    )
                kind = assignment("kind", kind_of(transform))
                lines += ["", f"[[{key}.transforms]]", kind, *_assignments(transform)]
    return "\n".join(lines) + "\n"


def assignment(key: str, value: Any) -> str:
    """In TOML. A list of several things has a line for each."""
    if _is_list(value) and len(value) > 1:
        return "\n".join([f"{key} = [", *(f"    {_toml_value(item)}," for item in value), "]"])
    return f"{key} = {_toml_value(value)}"


def _assignments(settings: Any, leave_out: Sequence[str] = ()) -> list[str]:
    lines = []
    for key, parameter in _parameters(settings.__class__).items():
        value = getattr(settings, key)
        if isinstance(value, np.dtype):
            value = value.name if value.isnative else value.str
        if isinstance(value, DocumentList):
            lines.append(f"{key} = {value.numbers.tolist()}")
        elif key not in leave_out and value not in (parameter.default, ()):
            lines.append(assignment(key, value))
    return lines


@functools.cache
def _parameters(kind: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind).parameters


def _toml_value(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{_toml_value(key)} = {_toml_value(item)}" for key, item in value.items())
        return f"{{ {', '.join(pairs)} }}"
    # TOML writes strings, lists and numbers as JSON does, but also forbids the character DEL.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _arguments(
    where: str, kind: type, mapping: Any, base_dir: str, outer: type | None
) -> dict[str, Any]:
    if not isinstance(mapping, Mapping):
        shown = _checks.shown(mapping)
        raise RecipeError(f"{where} must be a table of keys and values, not {shown}.")
    parameters = _parameters(kind)
    for key in mapping:
        if key not in parameters:
            advice = _checks.nearest(key, parameters) or f" Its keys are {', '.join(parameters)}."
            if outer and key in _parameters(outer):
                advice = " It is a key of the whole recipe: move it above the first table."
            raise RecipeError(f"{where} has the unknown key {_checks.shown(key)}.{advice}")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and mapping.get(key) is None:
            raise RecipeError(f"{where} lacks the key {key!r}. Add it.")
    return {
        key: _value(key, value, base_dir) for key, value in mapping.items() if value is not None
    }


def _value(key: str, value: Any, base_dir: str) -> Any:
    if key in ("index_dir", "select", "documents"):
        return _path(value, base_dir)
    if (
        key == "tokenizer"
        and isinstance(value, str | os.PathLike)
        and not is_definition(str(value))
    ):
        path = _path(value, base_dir)
        return path if os.path.exists(path) else value  # else it is a name on Hugging Face
    if key == "transforms":
        return [_transform(table, base_dir) for table in (value if _is_list(value) else [value])]
    if key in _LISTS_OF_PATHS:
        return [_path(path, base_dir) for path in (value if _is_list(value) else [value])]
    if key == "weights" and isinstance(value, Mapping):
        return {name: _number(weight) for name, weight in _with_dotted_names(value)}
    if key == "batch_size_ramp" and isinstance(value, Mapping):
        return {name: _value(name, number, base_dir) for name, number in value.items()}
    if key in _AMOUNTS:
        return _number(value)
    if key in _WHOLE_NUMBERS:
        value = _number(value)
        if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
            return int(value)
    return value


def _transform(table: Any, base_dir: str) -> Any:
    if not isinstance(table, Mapping):
        return table  # `Source` takes a transform, and refuses anything else
    kind = _checks.one_of("The kind of a transform", table.get("kind"), KINDS, error=RecipeError)
    given = {key: value for key, value in table.items() if key != "kind"}
    return KINDS[kind](**_arguments(f"The transform {kind}", KINDS[kind], given, base_dir, None))


def _number(value: Any) -> Any:
    """YAML reads `1e6` as a string, and people put quotes around numbers."""
    number = _checks.parse_number(value) if isinstance(value, str) else None
    return value if number is None else number


def _with_dotted_names(weights: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """TOML reads the unquoted `web.en = 3` as a table in a table."""
    for name, weight in weights.items():
        if isinstance(weight, Mapping):
            yield from ((f"{name}.{rest}", inner) for rest, inner in _with_dotted_names(weight))
        else:
            yield name, weight


def _path(path: Any, base_dir: str) -> Any:
    if not isinstance(path, str | os.PathLike) or path == "":
        return path  # for Source to refuse

    def value_of(variable: re.Match[str]) -> str:
        name = variable[1] or variable[2]
        if not os.environ.get(name):
            shown = without_secrets(os.fspath(path))
            raise RecipeError(f"The path {shown} uses ${name}, which is not set. Export it.")
        return os.environ[name]

    literal = os.path.join(base_dir, path)
    if os.path.lexists(literal):
        return literal
    path = trimmed(_VARIABLE.sub(value_of, os.fspath(path)))
    if "://" in path:
        return path
    with contextlib.suppress(ValueError):  # `Source` refuses such a name
        path = os.path.expanduser(path)
    if is_url(base_dir) and not os.path.isabs(path):  # a store does not resolve "." and ".."
        scheme, _, folder = base_dir.partition("://")
        return f"{scheme}://{os.path.normpath(os.path.join(folder, path))}"
    return os.path.join(base_dir, path)


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _faulty_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    if "\0" in text:
        return " It holds zero bytes: name a recipe, saved as UTF-8."
    number = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
    line = re.sub(r"(?<=://)\S*", "...", line)  # a URL may hold a secret
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        advice = " Use straight quotes."
    elif "\xa0" in line:
        advice = " Replace its no-break space with a plain one."
    elif "\\" in line:
        advice = " Write paths with forward slashes."
    elif re.search(r"\d,\d", line):
        advice = " Write numbers like 1_000_000 and 0.5."
    else:
        advice = ""
    return f" The line is {line[:200]!r}.{advice}"
