"""From a step to its first sample, its mixture and each source's draws so far, and back."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._checks import INT64_MAX
from .cursors import Cursor
from .mixture import Mixture

# From a source's index, a `seq_len` and the source's unit so far: the sizes of its `Cursor`.
Measure = Callable[[int, int, int | None], tuple[int, int, int]]


class Interval(NamedTuple):
    """The steps from `start_step` to the next interval, which are all alike.

    It is a `Phase` with everything resolved. `sources`, `carried` and `cursors` have an entry for
    each source with a weight above 0. Intervals with equal ones share them.
    """

    start_step: int
    skip_steps: int
    first_sample: int
    batch_size: int
    seq_len: int
    mixture: Mixture
    sources: NDArray[np.int64]  # their indices in the recipe
    carried: NDArray[np.int64]  # add the mixture's counts to get their draws
    cursors: list[Cursor]
    transition: dict[str, Any] | None  # as states describe it, if the weights are one of its stairs

    def first_sample_of(self, step: int) -> int:
        return self.first_sample + (step - self.start_step) * self.batch_size

    def draws_before(self, sample: int) -> NDArray[np.int64]:
        return self.carried + self.mixture.counts(sample)

    def cursor_of(self, source: int) -> Cursor:
        return self.cursors[int(self.sources.searchsorted(source))]


class Timeline:
    """The intervals of a run. A phase that changes nothing adds none.

    With 4 samples a step, and 8 from step 3 on, steps 0 to 4 start at samples 0, 4, 8, 12, 20.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.intervals: list[Interval] = []
        self._index_of = {name: index for index, name in enumerate(names)}
        self._start_steps: list[int] = []
        self._draws = np.zeros(len(names), np.int64)  # before the latest mixture
        self._drawn_with: dict[int, Cursor] = {}  # each source's latest

    def add(
        self,
        start_step: int,
        weights: Mapping[str, float] | None,
        batch_size: int | None,
        seq_len: int | None,
        skip_steps: int,
        measure: Measure,
        transition: dict[str, Any] | None = None,
    ) -> None:
        """Add a phase after the earlier ones. What is None stays as it was.

        A source gets a new cursor only from one with which it has been drawn. So at a `seq_len` at
        which it is never drawn, it loses none of its tokens.
        """
        mixture = None if weights is None else self._mixture(weights)
        if not self.intervals:
            assert mixture and batch_size and seq_len
            self._append(0, 0, 0, batch_size, seq_len, mixture, measure, transition)
            return
        last = self.intervals[-1]
        if mixture is None:
            transition = last.transition
        if mixture is None or mixture.weights == last.mixture.weights:
            mixture = last.mixture
        sizes = batch_size or last.batch_size, seq_len or last.seq_len
        first_sample = last.first_sample_of(start_step + skip_steps)
        if first_sample > INT64_MAX:
            raise OverflowError(f"step {start_step:,} would start after sample 2**63")
        if mixture is not last.mixture or sizes[1] != last.seq_len:
            draws = last.draws_before(first_sample)
            for leaf in np.flatnonzero(draws != self._draws[last.sources]).tolist():
                self._drawn_with[int(last.sources[leaf])] = last.cursors[leaf]
            self._draws[last.sources] = draws
            self._append(start_step, skip_steps, first_sample, *sizes, mixture, measure, transition)
        elif sizes[0] != last.batch_size or skip_steps or transition != last.transition:
            moved = last._replace(start_step=start_step, first_sample=first_sample)
            self.intervals.append(
                moved._replace(skip_steps=skip_steps, batch_size=sizes[0], transition=transition)
            )
            self._start_steps.append(start_step)

    def interval_at(self, step: int) -> Interval:
        return self.intervals[bisect.bisect_right(self._start_steps, step) - 1]

    def steps_like(self, step: int) -> range:
        """Those of its interval, from `step` on."""
        return range(step, self._stop_step(bisect.bisect_right(self._start_steps, step) - 1))

    def first_sample_of(self, step: int) -> int:
        return self.interval_at(step).first_sample_of(step)

    def step_of(self, sample: int) -> int | None:
        """None if the sample is skipped."""
        number = self._number_with(sample)
        interval = self.intervals[number]
        step = interval.start_step + (sample - interval.first_sample) // interval.batch_size
        return step if step < self._stop_step(number) else None

    def changes(self) -> list[tuple[Interval, int]]:
        """Each interval with new weights or a new `seq_len`, and the next one's first sample."""
        firsts = [
            next(same) for _, same in itertools.groupby(self.intervals, lambda i: id(i.cursors))
        ]
        stops = [*(interval.first_sample for interval in firsts[1:]), INT64_MAX]
        return list(zip(firsts, stops, strict=True))

    def draws_before(self, sample: int) -> NDArray[np.int64]:
        """Of every source."""
        draws = np.zeros(len(self.names), np.int64)
        for interval, stop in self.changes():
            if interval.first_sample < sample:
                draws[interval.sources] = interval.draws_before(min(sample, stop))
        return draws

    def cursors_of(self, source: int) -> list[tuple[Cursor, range]]:
        """Those with which the source is drawn, in order, each with its draws."""
        found: dict[Cursor, range] = {}
        for draws, interval, leaf in self._appearances.get(source, ()):
            cursor = interval.cursors[leaf]
            found[cursor] = range(cursor.first_draw, draws.stop)
        return list(found.items())

    def sample_of(self, source: int, draw: int) -> int | None:
        """The sample that makes this draw of the source. None if it is not drawn so often."""
        if not (found := self._appearance_with(source, draw)):
            return None
        interval, leaf = found
        return interval.mixture.sample_of(leaf, draw - int(interval.carried[leaf]))

    def first_step_from(self, source: int, draw: int) -> int | None:
        """The first step that trains on this draw of the source or a later one, if there is any."""
        while found := self._appearance_with(source, draw):
            interval, leaf = found
            sample = interval.mixture.sample_of(leaf, draw - int(interval.carried[leaf]))
            step, number = self.step_of(sample), self._number_with(sample)
            if step is not None or number + 1 == len(self.intervals):
                return step
            after_skip = self.intervals[number + 1].first_sample
            draw = int(interval.carried[leaf]) + interval.mixture.count_of(leaf, after_skip)
        return None

    def step_from(self, sample: int) -> int:
        """The first step that starts at this sample or later."""
        return bisect.bisect_left(range(self.max_steps), sample, key=self.first_sample_of)

    def step_at(self, amount: int, *, of_tokens: bool = False) -> int:
        """The first step before which that many samples, or tokens, have been trained on."""
        for number, interval in enumerate(self.intervals):
            per_step = interval.batch_size * (interval.seq_len if of_tokens else 1)
            step = interval.start_step - (-amount // per_step)
            if step <= (stop := self._stop_step(number)):
                break
            amount -= (stop - interval.start_step) * per_step
        return step

    @property
    def max_steps(self) -> int:
        """How many steps there are before sample numbers leave 63 bits."""
        last = self.intervals[-1]
        return last.start_step + (INT64_MAX - last.first_sample) // last.batch_size

    def _stop_step(self, number: int) -> int:
        is_last = number + 1 == len(self.intervals)
        return self.max_steps if is_last else self._start_steps[number + 1]

    def _number_with(self, sample: int) -> int:
        return bisect.bisect_right(self.intervals, sample, key=lambda i: i.first_sample) - 1

    @cached_property
    def _appearances(self) -> dict[int, list[tuple[range, Interval, int]]]:
        """For each source: its draws after each of the `changes`, and its place in that mixture."""
        found: dict[int, list[tuple[range, Interval, int]]] = {}
        for interval, stop in self.changes():
            before, after = (
                interval.draws_before(interval.first_sample),
                interval.draws_before(stop),
            )
            for leaf, draws in enumerate(map(range, before.tolist(), after.tolist())):
                if draws:
                    found.setdefault(int(interval.sources[leaf]), []).append(
                        (draws, interval, leaf)
                    )
        return found

    def _appearance_with(self, source: int, draw: int) -> tuple[Interval, int] | None:
        own = self._appearances.get(source, [])
        number = bisect.bisect_right(own, draw, key=lambda appearance: appearance[0].stop)
        return own[number][1:] if number < len(own) else None

    def _mixture(self, weights: Mapping[str, float]) -> Mixture:
        drawn = sorted((name for name in weights if weights[name]), key=self._index_of.__getitem__)
        return Mixture({name: weights[name] for name in drawn})

    def _append(
        self,
        start_step: int,
        skip_steps: int,
        first_sample: int,
        batch_size: int,
        seq_len: int,
        mixture: Mixture,
        measure: Measure,
        transition: dict[str, Any] | None,
    ) -> None:
        sources = np.array([self._index_of[name] for name in mixture.weights], np.int64)
        cursors = []
        for source in sources.tolist():
            cursor = old = self._drawn_with.get(source)
            if not cursor or cursor.seq_len != seq_len:
                cursor = Cursor(
                    start_step, seq_len, *measure(source, seq_len, old.unit if old else None)
                )
                cursor = cursor.after(old, int(self._draws[source])) if old else cursor
            cursors.append(cursor)
        carried = self._draws[sources] - mixture.counts(first_sample)
        steps = start_step, skip_steps, first_sample, batch_size, seq_len
        self.intervals.append(Interval(*steps, mixture, sources, carried, cursors, transition))
        self._start_steps.append(start_step)


class Ramp(NamedTuple):
    """From `start` up to `final` rows, in equal increments that are spread evenly over `samples`.

    `Ramp(start=2, increment=2, samples=10, final=6)` gives the steps 2 2 2 4 6 6 ...: the size
    is 4 once 5 samples have been trained on, and 6 once 10 have.
    """

    start: int
    increment: int
    samples: int
    final: int

    def size_after(self, samples: int) -> int:
        """The batch size of a step before which that many samples have been trained on."""
        if samples > self.samples or self.start == self.final:
            return self.final
        # In floating point, as Megatron computes it, so that the two agree at every step.
        samples_per_increment = self.samples / ((self.final - self.start) // self.increment)
        return self.start + int(samples / samples_per_increment) * self.increment

    def changes(self) -> Iterator[tuple[int, int]]:
        """Each step at which the size grows, and its new size."""
        step, trained, size = 0, 0, self.start
        while size < self.final:
            later = range(trained, self.samples + 2 * size + 1, size)  # before each later step
            num_steps = bisect.bisect_right(later, size, key=self.size_after)
            step, trained = step + num_steps, later[num_steps]
            size = self.size_after(trained)
            yield step, size
