"""`find`: the documents that have a text, an id or a number, and the steps that have them."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ... import _checks
from ...corpus.documents import Documents
from ...corpus.origins import Origin, origins_of, with_ids
from ...storage import atomic
from ...storage.paths import local
from ...tokens.recipe import Recipe
from ...tokens.stream import TokenStream
from ..console import (
    Advance,
    CommandError,
    Report,
    counted,
    origin_in_words,
    print_report,
    progress,
    run_jobs,
)
from ..plan import steps_of_one_pass
from ..vocabulary import vocabularies
from .queries import read_queries
from .texts import Match, TextSearch

_SHOWN_BESIDE_A_LIST = 20
_SHOWN_STEPS = 10
_SHOWN_TOKENS = 32


def run(arguments: argparse.Namespace) -> int:
    recipe = Recipe.from_toml(arguments.recipe)
    names = [source.name for source in recipe.sources]
    if arguments.source is not None:
        names = [_checks.one_of("--source", arguments.source, names, error=CommandError)]
    out = Path(local(arguments.out, error=CommandError)) if arguments.out else None
    if out and len(names) > 1:
        raise CommandError(
            f"A list is for one source. Give --source: {_checks.listed(names, ', ')}."
        )
    if out and not out.parent.is_dir():
        raise CommandError(f"--out is in {out.parent}, which is no folder. Make it first.")
    texts = read_queries(arguments.text, arguments.texts, arguments.key or "text")
    ids = read_queries(arguments.id, arguments.ids, arguments.key or "id")
    stream = TokenStream(recipe)
    sources = {name: stream.tracer.whole_source(stream.tracer.index_of(name)) for name in names}
    search = TextSearch(texts, vocabularies(arguments.tokenizer))
    found: dict[str, dict[int, list[Match]]]
    origins, missing = dict[str, dict[int, Origin]](), list[str]()
    if texts:
        found = search.run(sources)
        matches = (match for own in found.values() for some in own.values() for match in some)
        missing = _without(texts, {match.text for match in matches})
    elif ids:
        origins = _with_ids(sources, set(ids))
        found = {name: {number: [] for number in own} for name, own in origins.items()}
        missing = _without(ids, {str(o.id) for own in origins.values() for o in own.values()})
    else:
        found = _with_number(sources, arguments.document)
    if out:
        _write_list(out, sorted(found.get(names[0], ())))
    steps = arguments.steps
    if steps is None:
        steps = stream.num_steps or steps_of_one_pass(stream)
    report: Report = {
        "steps": min(steps, stream.schedule.end_step),
        "count": sum(map(len, found.values())),
        "documents": [],
        "not_found": missing,
        "out": out and str(out),
    }
    for name, own in found.items():
        numbers = sorted(own)[: _SHOWN_BESIDE_A_LIST if out and not arguments.json else None]
        known = origins.get(name) or origins_of(sources[name], numbers)
        index = stream.tracer.index_of(name)
        seen = stream.tracer.steps_of(index, numbers, steps)
        for number in numbers:
            report["documents"].append(
                {"source": name, "document": number}
                | _describe(sources[name], number, own[number], search)
                | {"origin": known[number]._asdict() if number in known else None}
                | {"steps": seen[number]}
                | {"excluded_from": stream.changes.excluded_from(index, number)}
            )
    print_report(report, arguments.json, _lines)
    return 0


def _without(wanted: list[str], found: set[str]) -> list[str]:
    return [each for each in wanted if each not in found]


def _with_number(sources: dict[str, Documents], number: int) -> dict[str, dict[int, list[Match]]]:
    if number >= (most := max(documents.count for documents in sources.values())):
        raise CommandError(f"There is no document {number:,}: the last is {most - 1:,}.")
    return {name: {number: []} for name, own in sources.items() if number < own.count}


def _with_ids(sources: dict[str, Documents], ids: set[str]) -> dict[str, dict[int, Origin]]:
    def search(job: tuple[str, int], advance: Advance) -> dict[int, Origin] | None:
        found = with_ids(sources[job[0]], job[1], ids)
        advance(1)
        return found

    jobs = [(name, place) for name, own in sources.items() for place in range(len(own.spans))]
    with progress(len(jobs), "file") as advance:
        results = run_jobs(search, jobs, advance)
    found: dict[str, dict[int, Origin]] = {}
    for (name, _), own in zip(jobs, results, strict=True):
        if own is not None:
            found.setdefault(name, {}).update(own)
    for (name, place), own in zip(jobs, results, strict=True):
        if own is None and (name in found or not found):  # a list would lack its documents
            raise CommandError(
                f"{sources[name].spans[place].file.path} has no origins, so its ids are unknown. "
                "Copy its .origins.jsonl.gz or .csv.gz too, or run `tokenize` on its folder again."
            )
    return found


def _write_list(path: Path, numbers: list[int]) -> None:
    with atomic.writing(path) as file:
        if path.suffix == ".npy":
            np.save(file, np.array(numbers, np.int64))
        else:
            file.write("".join(f"{number}\n" for number in numbers).encode())


def _describe(
    documents: Documents, number: int, matches: list[Match], search: TextSearch
) -> Report:
    """`text` is what stands around the first match, or else the document's beginning."""
    index, offset, length = documents.locate(number)
    file = documents.span_of(index).file
    start, stop = offset, offset + _SHOWN_TOKENS
    if matches:
        start, stop = matches[0].start - _SHOWN_TOKENS // 2, matches[0].stop + _SHOWN_TOKENS // 2
    start, stop = max(start, offset), min(stop, offset + length)
    return {
        "file": str(file.path),
        "offset": offset,
        "length": length,
        "matches": [match.text for match in matches],
        "text": search.text_of(file, start, stop),
    }


def _lines(report: Report) -> Iterator[str]:
    for own in report["documents"]:
        yield (
            f"Document {own['document']:,} of source {own['source']!r}"
            f"{origin_in_words(own['origin'])}"
        )
        yield f"  {counted(own['length'], 'token')} at offset {own['offset']:,} of {own['file']}"
        yield f"  {own['text']}"
        places = [f"step {step:,} row {row}" for step, row in own["steps"][:_SHOWN_STEPS]]
        if more := own["steps"][_SHOWN_STEPS:]:
            places.append(f"and {len(more):,} more, which --json lists")
        yield f"  In {'; '.join(places) or 'none of these steps'}."
        if own["excluded_from"] is not None:
            yield f"  Exclude blanks it from step {own['excluded_from']:,} on."
        yield ""
    found, steps = counted(report["count"], "document"), counted(report["steps"], "step")
    yield f"Found {found}. The run has {steps}."
    if missing := report["not_found"]:
        yield f"Not found: {len(missing):,}, such as {missing[0][:80]!r}."
    if report["out"]:
        yield f"Their numbers are in {report['out']}"
