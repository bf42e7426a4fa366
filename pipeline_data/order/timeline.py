"""From a step to its first sample, its mixture and each source's draws so far."""

import bisect
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._checks import INT64_MAX
from .mixture import Mixture


class Stretch(NamedTuple):
    """The steps from `start_step` to the next stretch: one batch size and one mixture."""

    start_step: int
    skip_steps: int
    first_sample: int
    batch_size: int
    mixture: Mixture
    carried: NDArray[np.int64]  # for each source: add its count in the mixture to get its draws

    def first_sample_of(self, step: int) -> int:
        return self.first_sample + (step - self.start_step) * self.batch_size

    def draws_before(self, step: int) -> NDArray[np.int64]:
        return self.carried + self.mixture.counts(self.first_sample_of(step))

    def first_excess(self, max_draws: NDArray[np.int64], stop: int) -> tuple[int, int] | None:
        # A source that skipped steps have taken past its limit ends the run only when it is drawn.
        limits = np.maximum(max_draws, self.draws_before(self.start_step))

        def exceeds(step: int) -> bool:
            return bool((self.draws_before(step + 1) > limits).any())

        steps = range(self.start_step, stop)
        if not steps or not exceeds(steps[-1]):
            return None
        step = steps[bisect.bisect_left(steps, True, key=exceeds)]
        return step, int((self.draws_before(step + 1) > limits).argmax())


class Timeline:
    """The stretches of a run. A phase that changes nothing adds no stretch.

    With 4 samples a step, and 8 from step 3 on, steps 0 to 4 start at samples 0, 4, 8, 12, 20.
    """

    def __init__(self, weights: Mapping[str, float], batch_size: int) -> None:
        no_draws = np.zeros(len(weights), np.int64)
        self.stretches = [Stretch(0, 0, 0, batch_size, Mixture(weights), no_draws)]
        self._start_steps = [0]

    def change(
        self,
        start_step: int,
        weights: Mapping[str, float] | None,
        batch_size: int | None,
        skip_steps: int,
    ) -> None:
        """Add a phase, which must start after all earlier ones. What is None stays as it was."""
        last = self.stretches[-1]
        mixture = last.mixture if weights is None else Mixture(weights)
        batch_size = batch_size or last.batch_size
        if (mixture.weights, batch_size, skip_steps) == (last.mixture.weights, last.batch_size, 0):
            return
        first_sample = last.first_sample_of(start_step + skip_steps)
        if first_sample > INT64_MAX:
            raise OverflowError(f"step {start_step:,} would start after sample 2**63")
        carried = last.draws_before(start_step + skip_steps) - mixture.counts(first_sample)
        if first_sample == 0:
            del self.stretches[0], self._start_steps[0]
        self.stretches.append(
            Stretch(start_step, skip_steps, first_sample, batch_size, mixture, carried)
        )
        self._start_steps.append(start_step)

    def stretch_at(self, step: int) -> Stretch:
        return self.stretches[bisect.bisect_right(self._start_steps, step) - 1]

    def step_at(self, num_samples: int) -> int:
        """The first step before which that many samples are trained on. Skipped ones are not."""
        for stretch, stop in zip(self.stretches, self._start_steps[1:], strict=False):
            trained = (stop - stretch.start_step) * stretch.batch_size
            if num_samples <= trained:
                break
            num_samples -= trained
        else:
            stretch = self.stretches[-1]
        return stretch.start_step - (-num_samples // stretch.batch_size)

    @property
    def max_steps(self) -> int:
        """How many steps there are before sample numbers leave 63 bits."""
        last = self.stretches[-1]
        return last.start_step + (INT64_MAX - last.first_sample) // last.batch_size

    def first_excess(self, max_draws: NDArray[np.int64]) -> tuple[int, int] | None:
        """The first step that would draw a source beyond its `max_draws`, and that source."""
        stops = [*self._start_steps[1:], self.max_steps]
        for stretch, stop in zip(self.stretches, stops, strict=True):
            if excess := stretch.first_excess(max_draws, stop):
                return excess
        return None
