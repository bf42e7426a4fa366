"""What reads token windows, and the race between such readers."""

import collections
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline_data import TokenStream

from .checks import Fields, WrongOutput, check_rows, require
from .corpus import SEQ_LEN, STEP_ROWS, Corpus
from .timing import in_turns

STREAM, LOADER = "TokenStream", "PipelineLoader"
RATE = "Mtokens/s"
THREE_FIELDS = ("input_ids", "targets", "segment_ids")
FOUR_FIELDS = (*THREE_FIELDS, "position_ids")

Places = NDArray[np.int64]  # [rows, 2]: a file and an offset in tokens


@dataclasses.dataclass(frozen=True)
class Work:
    """The job that all contenders of a case are given."""

    corpus: Corpus
    places_of: Callable[[int], Places]  # the rows of a step
    call_rows: int
    fields: tuple[str, ...] = THREE_FIELDS
    step_rows: int = STEP_ROWS  # those that one rank gets
    clock: Callable[[], float] = time.perf_counter

    def places(self, steps: range) -> Places:
        places = np.concatenate([self.places_of(step) for step in steps])
        distinct = set(map(tuple, places.tolist()))
        require(len(distinct) == len(places), "a timing reads a window twice")
        return places

    def windows(self, steps: range) -> NDArray[Any]:
        maps = self.corpus.memory_maps()
        return np.stack([maps[file][at : at + SEQ_LEN + 1] for file, at in self.places(steps)])


def work_of(
    corpus: Corpus, stream: TokenStream, call_rows: int, fields: tuple[str, ...] = THREE_FIELDS
) -> Work:
    return Work(corpus, lambda step: np.column_stack(stream.locate(step)[1:3]), call_rows, fields)


class Contender:
    name: str
    has_own_order = False

    def __init__(self, work: Work) -> None:
        self.work = work

    def calls(self, steps: range) -> Iterator[Any]:
        """An iterator that makes one call for each item. Only the iteration is timed."""
        raise NotImplementedError

    def fields_of(self, result: Any) -> Fields:
        return {name: getattr(result, name) for name in self.work.fields}

    def unmap(self) -> None:
        """Let go of the pages of the corpus, which cannot be evicted while they are mapped."""

    def check(self, steps: range) -> None:
        calls = [
            {name: np.asarray(array).copy() for name, array in self.fields_of(result).items()}
            for result in self.calls(steps)
        ]
        fields = {name: np.concatenate([call[name] for call in calls]) for name in calls[0]}
        shape = fields["input_ids"].shape
        require(shape == (len(steps) * self.work.step_rows, SEQ_LEN), f"it gives the shape {shape}")
        check_rows(fields, None if self.has_own_order else self.work.windows(steps))

    def rate(self, steps: range) -> float:
        """In millions of tokens a second."""
        calls = self.calls(steps)
        start = self.work.clock()
        collections.deque(calls, maxlen=1)  # keeps a batch until the next is there, as a loop does
        return len(steps) * self.work.step_rows * SEQ_LEN / (self.work.clock() - start) / 1e6


class StreamCalls(Contender):
    """`TokenStream.batch`, into the same arrays each time."""

    name = STREAM

    def __init__(self, work: Work, stream: TokenStream) -> None:
        super().__init__(work)
        self._stream = stream
        self._out = stream.batch(0, range(work.call_rows), fields=work.fields)

    def calls(self, steps: range) -> Iterator[Any]:
        batch, out, size = self._stream.batch, self._out, self.work.call_rows
        return (
            batch(step, slice(row, row + size), out=out)
            for step in steps
            for row in range(0, STEP_ROWS, size)
        )


def check_all(contenders: Sequence[Contender]) -> None:
    for contender in contenders:
        try:
            contender.check(range(1, 3))
        except WrongOutput as error:
            raise WrongOutput(f"{contender.name}: {error}") from None


def steps_of_turn(work: Work, turn: int, turn_steps: int) -> range:
    """The next steps of the first pass. The last step is spared: a peer may lack its windows."""
    first = turn % ((work.corpus.num_steps - 1) // turn_steps) * turn_steps
    steps = range(first, first + turn_steps)
    work.places(steps)
    return steps


def race(contenders: Sequence[Contender], turns: int, turn_steps: int) -> dict[str, list[float]]:
    """Check the contenders, then take their rates. A first turn warms them up."""
    check_all(contenders)
    steps = [steps_of_turn(contenders[0].work, turn, turn_steps) for turn in range(turns + 1)]
    rates = in_turns(
        {contender.name: contender for contender in contenders},
        turns + 1,
        lambda contender, turn: contender.rate(steps[turn]),
    )
    return {name: values[1:] for name, values in rates.items()}
