"""The life of one set of ranks: they resume, train through passing faults, and are struck down."""

import shutil
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from random import Random
from typing import Any

from .faults import ReadErrors, Signal
from .ranks import Failure, Ranks
from .scenario import Layout, Scenario, Setup, random_setups
from .trainer import Report, State

_PATIENT_SECONDS = 60  # a `timeout` that must never run out
_IMPATIENT_SECONDS = 1.5  # the `timeout` when a rank is about to be lost


class Attempt:
    """`checkpoints` are the run's, and are added to. The last is where the run stands."""

    def __init__(
        self,
        random: Random,
        ranks: Ranks,
        scenario: Scenario,
        layout: Layout,
        checkpoints: list[State],
    ) -> None:
        self.counts = Counter[str]()
        self.diary: list[str] = []
        self._random, self._ranks, self._layout = random, ranks, layout
        self._checkpoints, self._all = checkpoints, range(layout.size)
        self._scenario = scenario
        self._setups: list[Setup] = []

    def run(self) -> None:
        events: dict[Callable[[], None], float] = {
            self._train: 1,
            self._interrupt: 3,
            self._save_in_a_handler: 2,
            self._pause: 1,
            self._rewind: 1,
            self._reopen: 0.5,
            self._validate: 0.2,
        }
        if not self._scenario.is_remote:
            events |= {self._touch_a_file: 0.5, self._take_the_folder_away: 0.5}
        self._reopen()
        count = self._random.randint(0, 6)
        for event in self._random.choices(list(events), list(events.values()), k=count):
            event()
        self._lose_a_rank()

    def _train(self) -> None:
        self._start_training(None)
        self._finish_training()

    def _save_in_a_handler(self) -> None:
        self._start_training(signal.SIGTERM)
        self._finish_training()

    def _pause(self) -> None:
        """A rank stands still for less than the timeout, which must cause no error."""
        victim = self._start_training(signal.SIGSTOP)
        if self._ranks.is_struck(victim):
            time.sleep(self._random.uniform(0, 0.1))
            self._ranks.signal(victim, signal.SIGCONT)
            self.counts["pauses"] += 1
        self._finish_training()

    def _touch_a_file(self) -> None:
        """Or put a copy in its place, as a restore does."""
        self._start_training(None)
        path = self._random.choice(sorted(self._scenario.folder.glob("train*/*/*")))
        if self._random.random() < 0.5:
            path.touch()
        else:
            Path(shutil.copy(path, self._scenario.folder / "copy")).replace(path)
        self.counts["touches"] += 1
        self._finish_training()

    def _take_the_folder_away(self) -> None:
        away = (self._scenario.folder / "train").rename(self._scenario.folder / "away")
        self._start_training(None)
        time.sleep(self._random.uniform(0, 0.1))
        away.rename(self._scenario.folder / "train")
        self.counts["outages"] += 1
        self._finish_training()

    def _interrupt(self) -> None:
        """The run goes on from the state of the rank that got Ctrl-C."""
        victim = self._start_training(signal.SIGINT)
        (report,) = self._reports([victim])
        assert report.state
        self._checkpoints.append(report.state)
        if self._layout.size == 1 and self._setups[0].way == "steps":
            return  # with the same loader
        self._ranks.call(victim, "close", [], None)
        peers = [rank for rank in self._all if rank != victim]
        for rank in self._ranks.still_busy(peers, 0.2):  # as a scheduler would
            self._ranks.signal(rank, signal.SIGINT)
        self._reports(self._all, may_err=True)
        self._reopen()

    def _rewind(self) -> None:
        """Load an earlier state into the running loaders."""
        if self._checkpoints:
            self._checkpoints.append(self._random.choice(self._checkpoints[-3:]))
            self._call("load", lambda _: [self._checkpoints[-1]])
            self._reports(self._all)
            self.counts["resumes"] += 1
            self._train()

    def _reopen(self, timeout: float = _PATIENT_SECONDS) -> None:
        self._setups = random_setups(self._random, self._scenario.recipe, self._layout, timeout)
        state = self._checkpoints[-1] if self._checkpoints else None
        self._call("open", lambda rank: [self._setups[rank], state])
        reports = self._reports(self._all, may_err=timeout < _PATIENT_SECONDS)
        if any(report.error for report in reports):  # a busy machine was too slow for the timeout
            self._reopen(2 * timeout)
        elif state:
            self.counts["resumes"] += 1

    def _validate(self) -> None:
        self._call("validate", lambda _: [])
        self._reports(self._all)

    def _lose_a_rank(self) -> None:
        """The others must finish their steps or raise, and then be able to close their loaders."""
        self._reopen(_IMPATIENT_SECONDS)
        name, number = self._random.choice([("kills", signal.SIGKILL), ("stops", signal.SIGSTOP)])
        victim = self._start_training(number)
        is_struck = self._ranks.is_struck(victim)
        self.counts[name] += is_struck
        survivors = [rank for rank in self._all if rank != victim or not is_struck]
        reports = self._reports(survivors, may_err=True)
        self._checkpoints += [report.state for report in reports if report.state][:1]
        for rank in survivors:
            self._ranks.call(rank, "close", [], None)
        self._reports(survivors)

    def _start_training(self, number: signal.Signals | None) -> int:
        """It returns the rank that will get the signal."""
        needs_state = number in (signal.SIGINT, signal.SIGTERM)
        victim = self._random.choice(
            [rank for rank in self._all if not needs_state or self._setups[rank].way != "serve"]
        )
        faults = {victim: Signal.random(self._random, number)} if number else {}
        num_steps = self._random.randint(1, self._random.choice([8, 8, 8, 24]))  # rounds grow
        self._call("train", lambda rank: [num_steps, faults.get(rank)])
        return victim

    def _finish_training(self) -> None:
        states = [report.state for report in self._reports(self._all) if report.state]
        if any(state != states[0] for state in states):
            raise Failure(f"The ranks' states differ: {states}")
        self._checkpoints.append(states[0])

    def _call(self, method: str, arguments_of: Callable[[int], list[Any]]) -> None:
        """On every rank, and on some while their storage stumbles."""
        for rank in self._all:
            errors = ReadErrors.random(self._random) if self._random.random() < 0.6 else None
            arguments = [a["step"] if isinstance(a, dict) else a for a in arguments_of(rank)]
            self.diary.append(f"rank {rank}: {method} {arguments} {errors or ''}")
            self._ranks.call(rank, method, arguments_of(rank), errors)

    def _reports(self, ranks: Iterable[int], *, may_err: bool = False) -> list[Report]:
        reports = [self._ranks.report(rank) for rank in ranks]
        for report in reports:
            self.counts.update(report.counts)
        deal = set().union(*(report.deal for report in reports))
        rows, places = {entry[:2] for entry in deal}, {(entry[0], *entry[2:]) for entry in deal}
        if not len(deal) == len(rows) == len(places):
            raise Failure(f"The ranks disagree on who gets which row: {sorted(deal)}")
        if not may_err and (errors := [report.error for report in reports if report.error]):
            raise Failure("An error without a cause: " + "\n".join(errors))
        return reports
