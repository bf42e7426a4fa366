"""The part of `plan` that tells what a source's rows hold, and how many requests they take."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator

import numpy as np

from ...batch.changes import counter_of
from ...batch.fields import IGNORED_TARGET, empty_batch
from ...batch.transforms import Exclude
from ...errors import TokenFileError
from ...order.permutation import Permutation
from ...order.schedule import Numbers
from ...rows.kinds import Finder, draws_of
from ...storage.ranges import ReadOptions
from ...storage.waiting import in_parallel
from ...tokens.stream import TokenStream
from ..console import Report, table

_SAMPLED_TOKENS = 2**24  # of all sources together
_ROWS_SAMPLED_FOR_REQUESTS = 2048  # likewise
_SAMPLED_ROWS_EACH = range(4, 257)
_LOSSES = {"drop": "dropped", "truncate": "truncated"}
_MANY_CUT = 0.02
_OPTIONS = ReadOptions(num_threads=16)


def row_reports(stream: TokenStream, steps: int) -> list[Report]:
    """For each source. Shares that are unknown, as of a source that is never drawn, are None."""
    report = functools.partial(_row_report, stream, steps)
    return in_parallel(report, range(len(stream.recipe.sources)))


def _row_report(stream: TokenStream, steps: int, source: int) -> Report:
    """At the first `seq_len` at which it is drawn."""
    own = stream.recipe.sources[source]
    report: Report = {"packing": own.packing, "overlong": own.overlong}
    report |= dict.fromkeys(["padding", "cut_documents", "overlong_documents", "targets"])
    report["transforms"] = {}
    for cursor, _ in stream.schedule.timeline.cursors_of(source)[:1]:
        rows = stream.rows.of(source, cursor.seq_len, cursor.unit)
        numbers = _sample(stream, rows.num_rows, _SAMPLED_TOKENS // rows.seq_len)
        with contextlib.suppress(TokenFileError):  # finding bad files is the work of `check`
            num_rows, tokens, documents, overlong, cut = rows.stats(np.asarray(numbers), _OPTIONS)
            report |= {
                "padding": 1 - tokens / (num_rows * rows.seq_len),
                "cut_documents": cut / (documents - overlong) if documents > overlong else None,
                "overlong_documents": overlong / documents if documents else None,
            }
            report |= _from_rows(stream, source, range(cursor.start_step, steps), numbers)
    return report


def _sample(stream: TokenStream, num_rows: int, of_all_sources: int) -> Numbers:
    """Rows from all over a source."""
    wanted = of_all_sources // len(stream.recipe.sources)
    count = min(max(wanted, _SAMPLED_ROWS_EACH[0]), _SAMPLED_ROWS_EACH[-1])
    return Permutation(num_rows, key=0)[:count]


def _from_rows(stream: TokenStream, source: int, steps: range, numbers: Numbers) -> Report:
    """The share of targets over `steps`, and those of touched tokens once all transforms run."""
    changes, name = stream.changes.of_source.get(source, []), stream.recipe.sources[source].name
    finder, reader = stream.finder_at(steps.start), stream.reader_at(steps.start)
    starts = sorted({steps.start, *(max(steps.start, change.start_step) for change in changes)})
    draws, shares = draws_of(source, numbers), []
    plan = finder.plan(draws, _OPTIONS)
    batch = empty_batch(len(numbers), finder.seq_len, ("targets",))
    for step in starts:
        options = _OPTIONS._replace(tally=(tally := Counter[str]()))
        edits = stream.changes.edits(step, draws, plan, options)
        reader.read_and_assemble(plan, reader.rule.outputs(batch, len(numbers)), options, edits)
        shares.append(float(np.mean(batch.targets != IGNORED_TARGET)))
    targets, size = shares[0], len(numbers) * finder.seq_len
    if starts[1:]:
        drawn = [stream.samples_before(min(at, steps.stop))[name] for at in (*starts, steps.stop)]
        if drawn[-1] > drawn[0]:
            targets = float(np.average(shares, weights=np.diff(drawn)))
    return {
        "targets": targets,
        "transforms": {change.name: tally[counter_of(change)] / size for change in changes},
    }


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
        for name, share in source["transforms"].items():
            yield f"{name} touches {share:.2%} of the tokens of {source['name']!r}."
        if source["overlong"] in _LOSSES and (share := source["overlong_documents"]):
            loss = _LOSSES[source["overlong"]]
            yield f"{share:.2%} of the documents of {source['name']!r} are too long, and {loss}."
        if source["packing"] == "best_fit" and (source["cut_documents"] or 0) > _MANY_CUT:
            yield (
                f"Best fit cuts many documents of {source['name']!r} that would fit a row, for "
                'want of short ones to fill its gaps. packing="whole" cuts none, and pads more.'
            )


def request_report(stream: TokenStream, phases: list[Report]) -> Report | None:
    """For one reader of each row, without retries. None if all files are local."""
    if not stream.max_requests:
        return None
    is_exact = True

    @functools.cache
    def requests_a_row(source: int, finder: Finder, step: int) -> float:
        nonlocal is_exact
        documents = stream.corpus.documents[source]
        counts = {_requests_a_piece(stream, span.file_index) for span in documents.spans}
        excludes = any(isinstance(own, Exclude) for own in documents.source.transforms)
        all_ends = documents.opened_ends() if documents.source.needs_ends or excludes else []
        is_searched = any(ends.array and ends.array.store.is_remote for ends in all_ends)
        is_one_piece = not documents.source.is_packed and not documents.selection
        if not is_searched and (counts == {0} or (len(counts) == 1 and is_one_piece)):
            return counts.pop()
        is_exact = False
        return _sampled_requests(stream, source, finder, step)

    reports = []
    for phase in phases:
        start, stop = phase["start_step"], phase["end_step"]
        finder = stream.finder_at(start)
        sources = stream.schedule.timeline.interval_at(start).sources
        changed_at = stream.changes.running_at(stop - 1).steps.start
        total = sum(
            drawn["tokens_drawn"] // finder.seq_len * requests_a_row(source, finder, changed_at)
            for drawn, source in zip(phase["sources"], sources.tolist(), strict=True)
        )
        steps = {"start_step": start, "end_step": stop}
        reports.append(steps | {"total": round(total), "per_step": total / (stop - start)})
    total = sum(report["total"] for report in reports)
    return {"total": total, "is_exact": is_exact, "phases": reports}


def _requests_a_piece(stream: TokenStream, file: int) -> int:
    return sum(array.store.is_remote for array in stream.token_files.arrays_of(file).values())


def _sampled_requests(stream: TokenStream, source: int, finder: Finder, step: int) -> float:
    """Each row is looked up on its own, as in a corpus too large for rows to share requests."""

    def count(number: int) -> int:
        tally = Counter[str]()
        draws, options = draws_of(source, np.array([number])), ReadOptions(tally=tally)
        plan = finder.plan(draws, options)
        stream.changes.edits(step, draws, plan, options)  # `Exclude` looks up the documents
        files = stream.token_files
        of_pieces = sum(
            files.table.arrays[run[0][0]].store.is_remote for run in files.runs_of(plan)
        )
        return of_pieces + max(0, tally["requests"] - tally["retries"])

    numbers = _sample(stream, finder.rows[source].num_rows, _ROWS_SAMPLED_FOR_REQUESTS)
    return float(np.mean(in_parallel(count, numbers.tolist())))


def request_lines(report: Report) -> Iterator[str]:
    about = "" if report["is_exact"] else "about "
    yield ""
    yield f"Object storage gets {about}{report['total']:,} requests, if each row is read once:"
    yield from table(
        ["steps", "requests a step", "requests"],
        (
            [f"{p['start_step']:,} to {p['end_step'] - 1:,}", round(p["per_step"]), p["total"]]
            for p in report["phases"]
        ),
    )
