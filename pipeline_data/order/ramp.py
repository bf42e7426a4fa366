"""A batch size that grows with the samples trained on, as Megatron's `--rampup-batch-size`."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple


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
