"""The cost of attention of a step's rows: the sum of their segments' squared lengths."""

import bisect
import hashlib
import threading

import numpy as np

from ..formats.document_ends import DocumentEnds
from ..order.balance import Costs
from ..order.timeline import Leg
from ..storage.survey import Surveys
from ..storage.threads import in_parallel
from .document_rows import DocumentRows, Indexes
from .parts import StreamParts
from .reader import Reading
from .recipe import Recipe
from .source_files import SourceFiles, surveys_for


class StepCosts:
    """It reads document ends and no tokens. Sources of plain windows get their ends only here."""

    def __init__(self, recipe: Recipe, parts: StreamParts) -> None:
        self._recipe, self._parts = recipe, parts
        self._ends: list[DocumentEnds | None] = list(parts.cutting.indexes.ends)
        self._start_steps = [leg.stretches[0].start_step for leg, _ in parts.schedule.legs]
        self._latest: tuple[int, DocumentRows] | None = None
        self._digests: dict[int, str] = {}
        self._lock = threading.Lock()
        # Without a delimiter a window is one segment, whatever its index says.
        has_segments = [s.needs_ends or recipe.delimiter is not None for s in recipe.sources]
        self._has_segments = np.array([*has_segments, False])  # the last is for padding

    def prepare(self, step: int) -> str:
        """Open the ends that `step` needs, or raise. Returns a digest, for ranks to compare."""
        if (number := self._leg_at(step)) not in self._digests:
            self._digests[number] = self._open_leg(self._parts.schedule.legs[number][0])
        return self._digests[number]

    def _open_leg(self, leg: Leg) -> str:
        sources, surveys = leg.mix.sources.tolist(), surveys_for(self._recipe.allow)
        in_parallel(lambda source: self._open_ends(source, surveys), sources)
        spans = (span for source in sources for span in self._parts.corpus.spans[source])
        digests = sorted(ends.digest for s in spans if (ends := self._ends[s.file_index]))
        return "#" + hashlib.blake2b(b"".join(digests), digest_size=6).hexdigest()

    def of(self, step: int, how: Reading) -> Costs:
        source, _, number = np.array(self._parts.schedule.draws(step, None))
        costs = np.full(len(source), self._parts.era_at(step).seq_len ** 2, np.int64)
        varies = self._has_segments[source]
        costs[varies] = self._rows_at(step).facts(source[varies], number[varies], how).cost
        return costs

    def _leg_at(self, step: int) -> int:
        return bisect.bisect_right(self._start_steps, step) - 1

    def _rows_at(self, step: int) -> DocumentRows:
        number = self._leg_at(step)
        with self._lock:
            if not self._latest or self._latest[0] != number:
                self.prepare(step)
                leg, courses = self._parts.schedule.legs[number]
                units = {s: c.unit for s, c in zip(leg.mix.sources.tolist(), courses, strict=True)}
                rows = self._parts.cutting.document_rows(Indexes([*self._ends]), leg.seq_len, units)
                self._latest = number, rows
            return self._latest[1]

    def _open_ends(self, source: int, surveys: Surveys) -> None:
        spans = [s for s in self._parts.corpus.spans[source] if not self._ends[s.file_index]]
        recipe = self._recipe
        files = SourceFiles(recipe.sources[source], recipe.delimiters, surveys, recipe.allow)
        found = files.document_ends([span.file for span in spans], "balance=True")
        for span, ends in zip(spans, found, strict=True):
            self._ends[span.file_index] = ends
