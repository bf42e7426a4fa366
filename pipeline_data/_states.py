"""Checks of the states that users store."""

from collections.abc import Mapping
from typing import Any

from . import _checks
from .errors import StateError

State = dict[str, Any]


def check(owner: object, state: Any, own: State, *, same: tuple[str, ...], cure: str) -> None:
    """Refuse a `state` that is newer than `own`, lacks a key of it or differs in one of `same`."""
    name = type(owner).__name__
    if not isinstance(state, Mapping):
        raise TypeError(f"A state of {name} must be a dict, not {state!r}.")
    if "version" in state:
        refuse_newer(count(state, "version"), own["version"])
    if missing := [key for key in own if key not in state]:
        raise StateError(
            f"This is no state of {name}: it lacks {', '.join(missing)}. Load a state into the "
            "class that saved it."
        )
    differences = [
        f"{key} was {state[key]!r} and is now {own[key]!r}"
        for key in same
        if state[key] != own[key]
    ]
    if differences:
        raise StateError(f"This state is of another {name}: {'; '.join(differences)}. {cure}")


def refuse_newer(version: int, own_version: int) -> None:
    if version > own_version:
        raise StateError(
            f"This state has format version {version}, but this pipeline_data reads versions up to "
            f"{own_version}. Update pipeline_data."
        )


def count(state: Mapping[str, Any], key: str) -> int:
    return _checks.integer(f"The state's {key}", state[key], error=StateError)
