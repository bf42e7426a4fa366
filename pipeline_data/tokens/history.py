"""A run's saved state, and the check that its past is that of the stream which resumes it."""

import base64
import hashlib
import json
import struct
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from .. import _checks, _states
from ..errors import StateError
from ..order.timeline import Timeline
from .corpus import Span
from .recipe import Recipe

STATE_VERSION = 1

_DIGEST_BYTES = 6
_DIGEST_CHARACTERS = 8  # in base64


class History:
    """Describes the past of any step: the settings, phases and files that decided earlier steps.

    It holds no path and no parallel layout, so a run can move to other machines.
    """

    def __init__(
        self, recipe: Recipe, split: str, spans: Sequence[Sequence[Span]], timeline: Timeline
    ) -> None:
        self._settings = {"split": split, "seed": recipe.seed, "seq_len": recipe.seq_len}
        self._spans = dict(zip((source.name for source in recipe.sources), spans, strict=True))
        self._timeline = timeline

    def state_at(self, step: int) -> dict[str, Any]:
        drawn = self._timeline.stretch_at(step - 1).draws_before(step) if step else ()
        names = [name for name, draws in zip(self._spans, drawn, strict=False) if draws]
        sources = {name: self._sources[name] for name in names}
        history = {**self._settings, "phases": self._phases_before(step), "sources": sources}
        text = json.dumps(history, sort_keys=True, separators=(",", ":"))
        return {"version": STATE_VERSION, "step": step, "history": text}

    def claims(self) -> dict[str, Any]:
        """What ranks compare to be sure that they have the same stream, fit for a message."""
        sources = {
            f"source {name!r}": f"{s['files']:,} files with {s['tokens']:,} tokens {_tag(s)}"
            for name, s in self._sources.items()
        }
        phases = self._phases_before(_checks.INT64_MAX)
        return {
            **self._settings,
            **sources,
            "global_batch_size": phases[0]["global_batch_size"],
            "the course of weights and phases": _tag(phases),
        }

    def resume_step(self, state: Mapping[str, Any], strict: bool) -> int:
        step, text = _step_and_history(state)
        try:
            past = json.loads(text)
            differences = list(self._differences(past, step))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise StateError(
                f"The history in this state is damaged ({error!r}). Load an earlier checkpoint."
            ) from None
        if not differences:
            return step
        message = (
            f"The state at step {step:,} has another past: {_checks.listed(differences, '; ')}."
        )
        if past["seq_len"] != self._settings["seq_len"]:
            raise StateError(f"{message} A run cannot change its seq_len: restore it.")
        if strict:
            raise StateError(
                f"{message} Restore that, and make changes in a new source or in a phase from step "
                f"{step:,} on. To go on all the same, repeating and skipping windows, load with "
                "strict=False."
            )
        warnings.warn(f"{message} Windows may be repeated or skipped.", stacklevel=4)
        return step

    @cached_property
    def _sources(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                "files": len(spans),
                "tokens": sum(span.num_tokens for span in spans),
                "digests": "".join(map(_digest, spans)),
            }
            for name, spans in self._spans.items()
        }

    def _phases_before(self, step: int) -> list[dict[str, Any]]:
        """The phases that start before `step`. Weights are given only where they change."""
        phases: list[dict[str, Any]] = []
        weights = None
        for stretch in self._timeline.stretches:
            if stretch.start_step < step:
                phase: dict[str, Any] = {
                    "start_step": stretch.start_step,
                    "skip_steps": stretch.skip_steps,
                    "global_batch_size": stretch.batch_size,
                }
                if stretch.mixture.weights != weights:
                    weights = stretch.mixture.weights
                    phase["weights"] = {name: weight for name, weight in weights.items() if weight}
                phases.append(phase)
        return phases

    def _differences(self, past: dict[str, Any], step: int) -> Iterator[str]:
        for name, now in self._settings.items():
            if past[name] != now:
                yield f"{name} was {past[name]!r} and is now {now!r}"
        if past["split"] != self._settings["split"]:
            return
        for name, then in past["sources"].items():
            if name not in self._sources:
                yield f"source {name!r} was drawn from and is now missing"
            elif then != self._sources[name]:
                yield f"source {name!r} {self._change_of_files(name, then)}"
        if change := _change_of_phases(past["phases"], self._phases_before(step)):
            yield change

    def _change_of_files(self, name: str, then: dict[str, Any]) -> str:
        now, digests = self._sources[name], then["digests"]
        known = {
            digests[start : start + _DIGEST_CHARACTERS]
            for start in range(0, len(digests), _DIGEST_CHARACTERS)
        }
        new = [str(span.file.path) for span in self._spans[name] if _digest(span) not in known]
        named = f" (new or changed: {_checks.listed(new, ', ')})" if new else ""
        if any(span.num_tokens < span.file.num_tokens for span in self._spans[name]):
            named += ", counting what its validation_tokens or validation_fraction leave"
        if (then["files"], then["tokens"]) != (now["files"], now["tokens"]):
            return (
                f"had {then['files']:,} files with {then['tokens']:,} tokens, "
                f"and now has {now['files']:,} with {now['tokens']:,}{named}"
            )
        return f"has other tokens{named}" if new else "has files whose names sort in another order"


def _step_and_history(state: Mapping[str, Any]) -> tuple[int, str]:
    if not isinstance(state, Mapping) or "version" not in state:
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else type(state).__name__
        raise StateError(
            f"A state is a dict with the keys version, step and history, not {found}. "
            "Pass what the loader's state_dict() returned."
        )
    try:
        _states.refuse_newer(_checks.integer("version", state["version"], 1), STATE_VERSION)
        return _checks.integer("step", state["step"]), state["history"]
    except StateError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(
            f"This state is damaged ({error!r}). Load an earlier checkpoint."
        ) from None


def _digest(span: Span) -> str:
    """It covers ids, not bytes, so that a corpus may be converted to another format or dtype."""
    facts = struct.pack("<qq", span.first_token, span.num_tokens) + span.file.fingerprint.digest
    return base64.b64encode(hashlib.blake2b(facts, digest_size=_DIGEST_BYTES).digest()).decode()


def _tag(value: Any) -> str:
    text = json.dumps(value, sort_keys=True)
    return f"#{hashlib.blake2b(text.encode(), digest_size=_DIGEST_BYTES).hexdigest()}"


def _change_of_phases(phases_then: list[Any], phases_now: list[Any]) -> str | None:
    """The first difference, in words."""
    if phases_then == phases_now:
        return None
    then: dict[str, Any] = {}
    now: dict[str, Any] = {}
    for step in sorted({phase["start_step"] for phase in phases_then + phases_now}):
        for settings, phases in ((then, phases_then), (now, phases_now)):
            settings["skip_steps"] = 0
            for phase in phases:
                settings.update(phase if phase["start_step"] == step else {})
        for name in ("global_batch_size", "skip_steps"):
            if then[name] != now[name]:
                return f"{name} at step {step:,} was {then[name]:,} and is now {now[name]:,}"
        if then["weights"] != now["weights"]:
            return f"the weights at step {step:,} differ ({_change_of_weights(then, now)})"
    return "the steps skipped at step 0 had other weights or another batch size"


def _change_of_weights(then: dict[str, Any], now: dict[str, Any]) -> str:
    old, new = then["weights"], now["weights"]
    old_total, new_total = sum(old.values()), sum(new.values())
    shares = {
        name: (old.get(name, 0) / old_total, new.get(name, 0) / new_total)
        for name in sorted(old.keys() | new.keys())
    }
    changes = [
        f"{name!r} had a share of {was:.6g} and now has {is_now:.6g}"
        for name, (was, is_now) in shares.items()
        if f"{was:.6g}" != f"{is_now:.6g}"
    ]
    return _checks.listed(changes, ", ") or "in their last digits, as 0.7 : 0.3 does from 7 : 3"
