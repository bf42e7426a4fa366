"""A run's saved state, and the check that its past is that of the stream which resumes it."""

import itertools
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from .. import _checks, _states
from ..corpus.documents import DIGEST_CHARACTERS, Span, tag
from ..errors import StateError
from ..order.timeline import Interval, Timeline
from ..rows.kinds import Rows
from .mixtures import passes_in_proportion
from .recipe import Recipe
from .schedules import SourceRows
from .source import Source

STATE_VERSION = 3

_FIRST_WITH_TAILS = 3  # the digests of an earlier version cover only the start of each file
# The keys of a fingerprint that describe files. All others are options.
_OF_FILES = ("files", "tokens", "digests", "ends", "delimiters", "masks", "selection")

_AFTER_A_FAULT = (
    " If the run has trained without its masks, on a shard of zeros or on files that are now "
    "refused, its past is restored by the old paths with the refusal's word in allow, by "
    'allow=["zeros"] or by ignore_loss_mask. New masks alone repeat and skip nothing.'
)
_SIGNS_OF_DAMAGE = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError),
)


class History:
    """Describes the past of any step: the settings, phases and files that decided earlier steps.

    It holds no path and no parallel layout, so a run can move to other machines.
    """

    def __init__(
        self, recipe: Recipe, split: str, seq_len: int, rows: SourceRows, timeline: Timeline
    ) -> None:
        self._settings = {"split": split, "seed": recipe.seed, "seq_len": seq_len}
        self._seq_len, self._rows, self._timeline = seq_len, rows, timeline

    def state_at(self, step: int) -> dict[str, Any]:
        # What a phase at `step` skips is not in the past yet.
        sample = self._timeline.interval_at(step - 1).first_sample_of(step) if step else 0
        drawn = self._timeline.draws_before(sample).tolist()
        names = [name for name, draws in zip(self._timeline.names, drawn, strict=True) if draws]
        sources = {name: self._sources[name] for name in names}
        phases = self._phases_before(step)
        history = {**self._settings, "phases": phases, "sources": sources}
        text = json.dumps(history, sort_keys=True, separators=(",", ":"))
        return {"version": STATE_VERSION, "step": step, "history": text}

    def claims(self) -> dict[str, Any]:
        """What ranks compare to be sure that they have the same stream, fit for a message."""
        sources = {
            f"source {name!r}": f"{s['files']:,} files with {s['tokens']:,} tokens {tag(s)}"
            for name, s in self._sources.items()
        }
        phases = self._phases_before(_checks.INT64_MAX)
        return {
            **self._settings,
            **sources,
            "global_batch_size": phases[0]["global_batch_size"],
            "the course of weights and phases": tag(phases),
        }

    def resume_step(self, state: Mapping[str, Any], strict: bool) -> int:
        step, text = _step_and_history(state)
        has_tails = state["version"] >= _FIRST_WITH_TAILS
        try:
            past = json.loads(text)
            differences = list(self._differences(past, step, has_tails))
            passes = self._passes_to_go_on(past) if len(differences) == 1 else None
        except _SIGNS_OF_DAMAGE as error:
            raise StateError(
                f"The history in this state is damaged ({error!r}). Load an earlier checkpoint."
            ) from None
        if not differences:
            return step
        opening = f"The state at step {step:,} has another past:"
        if (was := past["seq_len"]) != (now := self._settings["seq_len"]):
            raise StateError(
                f"{opening} seq_len was {was} and is now {now}. Restore the recipe's seq_len, and "
                f"change it in a phase: Phase({step}, seq_len={now})."
            )
        message = f"{opening} {_checks.listed(differences, '; ')}."
        if strict and passes:
            raise StateError(
                f"{message} All passes must be scaled alike, after they are rounded down to whole "
                f"rows. The next that do so are: {passes}. For another mix or length, restore the "
                f"passes, and add a phase with weights at step {step:,}."
            )
        if strict:
            may_follow_a_fault = not has_tails and any(d.startswith("source") for d in differences)
            raise StateError(
                f"{message} Restore that, and make changes in a new source or in a phase from step "
                f"{step:,} on. To go on all the same, repeating and skipping windows, load with "
                f"strict=False.{_AFTER_A_FAULT if may_follow_a_fault else ''}"
            )
        warnings.warn(f"{message} Windows may be repeated or skipped.", stacklevel=4)
        return step

    def _passes_to_go_on(self, past: dict[str, Any]) -> str | None:
        """If the recipe has passes, and they give other weights to the same sources."""
        then = past["phases"][0].get("weights", {}) if past["phases"] else {}
        now = self._timeline.intervals[0].mixture.weights
        if then == now or then.keys() != now.keys():
            return None
        rows = {name: self._first_rows[name] for name in now}
        if not (wanted := {n: own.source.passes for n, own in rows.items() if own.source.passes}):
            return None
        sizes = {name: self._rows.in_a_pass(own) for name, own in rows.items()}
        passes = passes_in_proportion(then, wanted, sizes)
        return ", ".join(f"{own:.15g} for {name!r}" for name, own in passes.items())

    @cached_property
    def _first_rows(self) -> dict[str, Rows]:
        """Of each source, as it is first drawn."""
        found = {}
        for index, name in enumerate(self._timeline.names):
            seq_len = unit = self._seq_len
            for cursor, _ in self._timeline.cursors_of(index)[:1]:
                seq_len, unit = cursor.seq_len, cursor.unit
            found[name] = self._rows.of(index, seq_len, unit)
        return found

    @cached_property
    def _sources(self) -> dict[str, dict[str, Any]]:
        return {name: rows.fingerprint() for name, rows in self._first_rows.items()}

    def _phases_before(self, step: int) -> list[dict[str, Any]]:
        """The phases that start before `step`. Weights and `seq_len` stand only as changes.

        A transition stands as it was written, in place of its stairs.
        """
        phases: list[dict[str, Any]] = []
        last: Interval | None = None
        for interval in self._timeline.intervals:
            if interval.start_step >= step:
                break
            phase: dict[str, Any] = {}
            if interval.transition:
                if not last or interval.transition != last.transition:
                    phase["transition"] = interval.transition
            elif not last or last.transition or interval.mixture is not last.mixture:
                phase["weights"] = interval.mixture.weights
            if interval.seq_len != (last.seq_len if last else self._seq_len):
                phase["seq_len"] = interval.seq_len
            if phase or interval.skip_steps or (last and interval.batch_size != last.batch_size):
                phase["start_step"], phase["skip_steps"] = interval.start_step, interval.skip_steps
                phases.append(phase | {"global_batch_size": interval.batch_size})
            last = interval
        return phases

    def _differences(self, past: dict[str, Any], step: int, has_tails: bool) -> Iterator[str]:
        for name, now in self._settings.items():
            if past[name] != now:
                yield f"{name} was {past[name]!r} and is now {now!r}"
        if past["split"] != self._settings["split"]:
            return
        for name, then in past["sources"].items():
            if name not in self._sources:
                yield f"source {name!r} was drawn from and is now missing"
                continue
            now, documents = self._sources[name], self._first_rows[name].documents
            if not has_tails:
                now = now | documents.fingerprint(has_tails=False)
            if setting := _change_of_settings(then, now):
                yield f"source {name!r} {setting}"
            elif _without_delimiters(then) != _without_delimiters(now):
                yield f"source {name!r} {_change_of_files(documents.spans, then, now)}"
        if change := _change_of_phases(past["phases"], self._phases_before(step), past["seq_len"]):
            yield change


def _change_of_files(spans: Sequence[Span], then: dict[str, Any], now: dict[str, Any]) -> str:
    digests = then["digests"]
    if digests == now["digests"] and then.get("selection") != now.get("selection"):
        return "has other documents: its select, or what it holds out, has changed"
    known = set(_split(digests))
    pairs = zip(spans, _split(now["digests"]), strict=True)
    new = [str(span.file.path) for span, digest in pairs if digest not in known]
    named = f" (new or changed: {_checks.listed(new, ', ')})" if new else ""
    if any(span.num_tokens < span.file.num_tokens for span in spans):
        named += ", counting what its validation_tokens or validation_fraction leave"
    if (then["files"], then["tokens"]) != (now["files"], now["tokens"]):
        return (
            f"had {then['files']:,} files with {then['tokens']:,} tokens, "
            f"and now has {now['files']:,} with {now['tokens']:,}{named}"
        )
    if new or digests != now["digests"]:
        return f"has other tokens{named}" if new else "has files whose names sort in another order"
    if then.get("masks") != now.get("masks"):
        has_both = "masks" in then and "masks" in now
        return (
            "has other loss masks"
            if has_both
            else f"has {'lost' if 'masks' in then else 'got'} loss masks"
        )
    return "has other document ends: an index has changed"


def _split(digests: str) -> list[str]:
    return [digests[n : n + DIGEST_CHARACTERS] for n in range(0, len(digests), DIGEST_CHARACTERS)]


def _change_of_settings(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    for name in dict.fromkeys([*now, *then]):
        default = getattr(Source, name, None)  # what a missing key means
        was, is_now = then.get(name, default), now.get(name, default)
        if was != is_now and name not in _OF_FILES:
            return f"had the {name} {was!r} and now has {is_now!r}"
    if "delimiters" in then and "delimiters" in now and then["delimiters"] != now["delimiters"]:
        return (
            f"was divided into documents by eot_token_id and bos_token_id {then['delimiters']}, "
            f"and is now by {now['delimiters']}"
        )
    return None


def _without_delimiters(facts: dict[str, Any]) -> dict[str, Any]:
    """A scanned source may be converted to a format with an index, if the ends stay the same."""
    return {name: value for name, value in facts.items() if name != "delimiters"}


def _step_and_history(state: Mapping[str, Any]) -> tuple[int, str]:
    if not isinstance(state, Mapping) or "version" not in state:
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else type(state).__name__
        raise StateError(
            f"A state is a dict with the keys version, step and history, not {found}. "
            "Pass what the loader's state_dict() returned."
        )
    try:
        _states.refuse_newer(_checks.integer("version", state["version"], 1), STATE_VERSION)
        return _checks.integer("step", state["step"], 0, _checks.INT64_MAX), state["history"]
    except StateError:
        raise
    except _SIGNS_OF_DAMAGE as error:
        raise StateError(
            f"This state is damaged ({error!r}). Load an earlier checkpoint."
        ) from None


def _change_of_phases(phases_then: list[Any], phases_now: list[Any], seq_len: int) -> str | None:
    """The first difference, in words."""
    if phases_then == phases_now:
        return None
    then: dict[str, Any] = {"seq_len": seq_len}
    now = dict(then)
    changes = [(then, phase) for phase in phases_then] + [(now, phase) for phase in phases_now]
    changes.sort(key=lambda change: change[1]["start_step"])
    for step, at_step in itertools.groupby(changes, lambda change: change[1]["start_step"]):
        then["skip_steps"] = now["skip_steps"] = 0
        for settings, phase in at_step:
            settings.update({"transition": None, **phase} if "weights" in phase else phase)
        for name in ("seq_len", "global_batch_size", "skip_steps"):
            if then[name] != now[name]:
                return f"{name} at step {step:,} was {then[name]:,} and is now {now[name]:,}"
        if then.get("transition") != now.get("transition"):
            return f"the transition of the weights at step {step:,} differs"
        if then.get("weights") != now.get("weights"):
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
