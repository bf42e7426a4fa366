"""The part of `plan` that tells what a source's rows hold: padding, cut documents and targets."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import TokenFileError
from ..order.courses import Course
from ..order.permutation import Permutation
from ..storage.threads import in_parallel
from ..tokens.batch import IGNORED_TARGET, empty_batch
from ..tokens.document_rows import Facts
from ..tokens.reader import Reading
from ..tokens.stream import TokenStream
from .console import Report, table

_SAMPLED_TOKENS = 2**24  # of all sources together
_SAMPLED_ROWS = range(4, 257)  # of each
_MANY_CUT = 0.02
_READING = Reading(num_threads=16)


class _Sample(NamedTuple):
    """Rows from all over a source, at the first `seq_len` at which it is drawn."""

    source: int
    step: int
    course: Course
    numbers: NDArray[np.int64]

    @property
    def sources(self) -> NDArray[np.int64]:
        return np.full(len(self.numbers), self.source)


def row_reports(stream: TokenStream) -> list[Report]:
    """For each source. Shares that are unknown, as of a source that is never drawn, are None."""
    sources, samples = stream.recipe.sources, dict[int, _Sample]()
    for leg, courses in stream.parts.schedule.legs:
        wanted = _SAMPLED_TOKENS // len(sources) // leg.seq_len
        count = min(max(wanted, _SAMPLED_ROWS[0]), _SAMPLED_ROWS[-1])
        for source, course in zip(leg.mix.sources.tolist(), courses, strict=True):
            if source not in samples:
                numbers = Permutation(course.num_rows, key=0)[:count]
                samples[source] = _Sample(source, leg.stretches[0].start_step, course, numbers)
    unknown = dict.fromkeys(["padding", "cut_documents", "overlong_documents", "targets"])
    reports = [{"packing": source.packing, **unknown} for source in sources]

    def fill(sample: _Sample) -> None:
        with contextlib.suppress(TokenFileError):  # finding bad files is the work of `check`
            is_packed = sources[sample.source].is_packed
            reports[sample.source] |= (_packed if is_packed else _windows)(stream, sample)
            reports[sample.source]["targets"] = _targets(stream, sample)

    in_parallel(fill, list(samples.values()))
    return reports


def _packed(stream: TokenStream, sample: _Sample) -> Report:
    cutting, seq_len = stream.parts.cutting, sample.course.seq_len
    if stream.recipe.sources[sample.source].packing == "whole":
        totals = cutting.counted(sample.source, seq_len).totals
    else:
        rows = cutting.document_rows(cutting.indexes, seq_len, {sample.source: seq_len})
        facts = rows.facts(sample.sources, sample.numbers, _READING)
        # A group comes once for each of its rows that is sampled.
        totals = Facts(*(np.array(facts) / facts.rows).sum(axis=1).tolist())
    return {"padding": 1 - totals.tokens / (totals.rows * seq_len)} | _documents(
        totals.documents, totals.overlong, totals.cut
    )


def _windows(stream: TokenStream, sample: _Sample) -> Report:
    """From the documents in a few long runs of tokens."""
    seq_len, spans = sample.course.seq_len, stream.parts.corpus.spans[sample.source]
    delimiters, counts = stream.recipe.delimiters, np.zeros(3, np.int64)
    longest = sorted(spans, key=lambda span: -span.num_tokens)[: len(sample.numbers) // 64 + 1]
    for span in longest if delimiters.ids or longest[0].ends else ():
        size = min(span.num_tokens, seq_len * len(sample.numbers) // len(longest))
        start = (span.num_tokens - size) // 2
        if span.ends:
            ends = span.ends.between(start, start + size)
        else:
            ends = start + delimiters.ends_in(span.file.read(start, size))
        starts, stops = ends[:-1], ends[1:]
        fits, is_cut = stops - starts <= seq_len, starts // seq_len != (stops - 1) // seq_len
        counts += np.sum([stops > starts, ~fits, fits & is_cut & (stops > starts)], axis=1)
    return {"padding": 0.0} | _documents(*counts.tolist())


def _documents(documents: float, overlong: float, cut: float) -> Report:
    return {
        "cut_documents": cut / (documents - overlong) if documents > overlong else None,
        "overlong_documents": overlong / documents if documents else None,
    }


def _targets(stream: TokenStream, sample: _Sample) -> float:
    _, seq_len, row_space, reader = stream.parts.era_at(sample.step)
    plan = row_space.plan(sample.sources, np.zeros_like(sample.numbers), sample.numbers, _READING)
    batch = empty_batch(len(sample.numbers), seq_len, ("targets",))
    reader.read_and_assemble(plan, batch, how=_READING)
    return float(np.mean(batch.targets != IGNORED_TARGET))


def row_lines(sources: list[Report]) -> Iterator[str]:
    shares = {
        "padding": "padding",
        "targets": "targets",
        "documents longer than a row": "overlong_documents",
        "others that are cut": "cut_documents",
    }
    yield ""
    yield "From a sample of each source's rows:"
    yield from table(
        ["source", "packing", *shares],
        (
            [
                s["name"],
                s["packing"],
                *("-" if s[k] is None else f"{s[k]:.2%}" for k in shares.values()),
            ]
            for s in sources
        ),
        left=2,
    )
    for source in sources:
        if source["packing"] == "best_fit" and (source["cut_documents"] or 0) > _MANY_CUT:
            yield (
                f"Best fit cuts many documents of {source['name']!r} that would fit a row, for "
                'want of short ones to fill its gaps. packing="whole" cuts none, and pads more.'
            )
