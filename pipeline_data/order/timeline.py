"""From a step to its first sample, its mixture and each source's draws so far."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._checks import INT64_MAX
from .mixture import Mixture


class Mix(NamedTuple):
    """The sources that some steps draw from. Only those with a weight above 0 are stored."""

    mixture: Mixture
    sources: NDArray[np.int64]  # the recipe's index of each of the mixture's sources
    carried: NDArray[np.int64]  # for each: add its count in the mixture to get its draws

    def draws_before(self, sample: int) -> NDArray[np.int64]:
        return self.carried + self.mixture.counts(sample)


class Stretch(NamedTuple):
    """The steps from `start_step` to the next stretch: one batch size, `seq_len` and mix."""

    start_step: int
    skip_steps: int
    first_sample: int
    batch_size: int
    seq_len: int
    mix: Mix

    def first_sample_of(self, step: int) -> int:
        return self.first_sample + (step - self.start_step) * self.batch_size


class Leg(NamedTuple):
    """Stretches that follow each other and differ only in batch size and skips, as on a ramp."""

    stretches: list[Stretch]
    stop_step: int
    stop_sample: int  # the next leg's first, so it counts the samples that this one skips

    @property
    def mix(self) -> Mix:
        return self.stretches[0].mix

    @property
    def seq_len(self) -> int:
        return self.stretches[0].seq_len

    def first_step_beyond(self, leaf: int, draws: int) -> int | None:
        """The first step that trains on source `leaf` once it has had `draws` draws."""
        mix, sample = self.mix, self.stretches[0].first_sample
        while True:
            drawn = int(mix.carried[leaf]) + mix.mixture.count_of(leaf, sample)
            sample = mix.mixture.sample_of(leaf, max(draws, drawn) - int(mix.carried[leaf]))
            later = bisect.bisect_right(self.stretches, sample, key=lambda s: s.first_sample)
            stretch = self.stretches[later - 1]
            step = stretch.start_step + (sample - stretch.first_sample) // stretch.batch_size
            if later == len(self.stretches):
                return step if step < self.stop_step else None
            if step < self.stretches[later].start_step:
                return step
            sample = self.stretches[later].first_sample  # that draw is skipped


class Timeline:
    """The stretches of a run. A phase that changes nothing adds no stretch.

    With 4 samples a step, and 8 from step 3 on, steps 0 to 4 start at samples 0, 4, 8, 12, 20.
    """

    def __init__(self, weights: Mapping[str, float], batch_size: int, seq_len: int) -> None:
        """`weights` names all sources, in the recipe's order."""
        self.names: Sequence[str] = list(weights)
        self._index_of = {name: index for index, name in enumerate(weights)}
        self._draws = np.zeros(len(weights), np.int64)  # before the latest mix
        self.stretches = [
            Stretch(0, 0, 0, batch_size, seq_len, self._mix(self._mixture(weights), 0))
        ]
        self._start_steps = [0]

    def change(
        self,
        start_step: int,
        weights: Mapping[str, float] | None,
        batch_size: int | None,
        seq_len: int | None,
        skip_steps: int,
    ) -> None:
        """Add a phase, which must start after all earlier ones. What is None stays as it was."""
        last = self.stretches[-1]
        mixture = last.mix.mixture if weights is None else self._mixture(weights)
        keeps_mix = mixture is last.mix.mixture or mixture.weights == last.mix.mixture.weights
        sizes = batch_size or last.batch_size, seq_len or last.seq_len
        if keeps_mix and sizes == (last.batch_size, last.seq_len) and not skip_steps:
            return
        first_sample, mix = last.first_sample_of(start_step + skip_steps), last.mix
        if first_sample > INT64_MAX:
            raise OverflowError(f"step {start_step:,} would start after sample 2**63")
        if not keeps_mix:
            self._draws[mix.sources] = mix.draws_before(first_sample)
            mix = self._mix(mixture, first_sample)
        if first_sample == 0:
            del self.stretches[0], self._start_steps[0]
        self.stretches.append(Stretch(start_step, skip_steps, first_sample, *sizes, mix))
        self._start_steps.append(start_step)

    def stretch_at(self, step: int) -> Stretch:
        return self.stretches[bisect.bisect_right(self._start_steps, step) - 1]

    def legs(self) -> list[Leg]:
        groups = itertools.groupby(self.stretches, lambda s: (id(s.mix), s.seq_len))
        runs = [list(stretches) for _, stretches in groups]
        stops = [(run[0].start_step, run[0].first_sample) for run in runs[1:]]
        stops.append((self.max_steps, INT64_MAX))
        return [Leg(run, *stop) for run, stop in zip(runs, stops, strict=True)]

    def draws_before(self, sample: int) -> NDArray[np.int64]:
        """Of every source."""
        draws = np.zeros(len(self.names), np.int64)
        for leg in self.legs():
            if leg.stretches[0].first_sample < sample:
                draws[leg.mix.sources] = leg.mix.draws_before(min(sample, leg.stop_sample))
        return draws

    def step_at(self, amount: int, *, of_tokens: bool = False) -> int:
        """The first step before which that many samples, or tokens, have been trained on."""
        for stretch, stop in self.with_stops():
            per_step = stretch.batch_size * (stretch.seq_len if of_tokens else 1)
            step = stretch.start_step - (-amount // per_step)
            if step <= stop:
                break
            amount -= (stop - stretch.start_step) * per_step
        return step

    def with_stops(self) -> Iterator[tuple[Stretch, int]]:
        """Each stretch, and the step at which it stops."""
        return zip(self.stretches, [*self._start_steps[1:], self.max_steps], strict=True)

    @property
    def max_steps(self) -> int:
        """How many steps there are before sample numbers leave 63 bits."""
        last = self.stretches[-1]
        return last.start_step + (INT64_MAX - last.first_sample) // last.batch_size

    def _mixture(self, weights: Mapping[str, float]) -> Mixture:
        drawn = sorted((name for name in weights if weights[name]), key=self._index_of.__getitem__)
        return Mixture({name: weights[name] for name in drawn})

    def _mix(self, mixture: Mixture, first_sample: int) -> Mix:
        sources = np.array([self._index_of[name] for name in mixture.weights], np.int64)
        return Mix(mixture, sources, self._draws[sources] - mixture.counts(first_sample))
