"""`show`: what was in a step."""

import argparse
import functools
import itertools
import os
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from ..batch.assembly import RowRule
from ..batch.changes import Edit, Editable
from ..batch.fields import Batch
from ..corpus.origins import origins_of
from ..errors import TokenFileError
from ..formats.dtypes import ID_LIMIT
from ..formats.token_file import TokenFile
from ..rows.plan import Plan, blank_marks, no_targets, segment_ends
from ..tokens.recipe import Recipe
from ..tokens.stream import TokenStream
from .console import CommandError, Report, counted, note, origin_in_words, print_report, table
from .vocabulary import Vocabulary, vocabularies


def run(arguments: argparse.Namespace) -> int:
    stream = TokenStream(Recipe.from_toml(arguments.recipe), split=arguments.split)
    step, wanted = arguments.step, arguments.rows or slice(0, None)
    try:
        size = stream.batch_size(step)
    except IndexError as error:
        raise CommandError(str(error)) from None
    rows = range(wanted.start, wanted.stop or size)
    if not rows or rows[-1] >= size:
        raise CommandError(
            f"Step {step:,} has the rows 0 to {size - 1}. Give --rows within 0:{size}."
        )
    vocabulary_of = vocabularies(arguments.tokenizer)
    reports = [{"row": row, **_row(stream, step, row, vocabulary_of)} for row in rows]
    if any(segment["text"] is None for row in reports for segment in row["segments"]):
        note("Ids stand for the text where the tokenizer is unknown. Give --tokenizer.")
    _add_documents(stream, step, reports)
    report = {"step": step, "split": stream.split, "global_batch_size": size, "rows": reports}
    print_report(report, arguments.json, _lines)
    return 0


def _add_documents(stream: TokenStream, step: int, rows: list[Report]) -> None:
    """To each row, and to each piece and segment the one that it begins with, where known."""
    for row in rows:
        row["documents"] = []
        for own in row["pieces"] + row["segments"]:
            own |= {"document": None, "origin": None}
    for name in dict.fromkeys(row["source"] for row in rows if row["source"]):
        source, own_rows = stream.tracer.index_of(name), [r for r in rows if r["source"] == name]
        try:
            found = stream.documents(step, [row["row"] for row in own_rows])
            origins = origins_of(stream.tracer.whole_source(source), found.document.tolist())
        except TokenFileError as error:
            if stream.recipe.delimiter is not None or stream.recipe.sources[source].needs_ends:
                note(f"The documents of source {name!r} are not shown. {error}")
            continue
        for index, _, number, start, length in zip(*(v.tolist() for v in found), strict=True):
            origin = origins[number]._asdict() if number in origins else None
            row, known = own_rows[index], {"document": number, "origin": origin}
            row["documents"].append({"start": start, "length": length, **known})
            for own in row["pieces"] + row["segments"]:
                own |= known if start <= own["start"] < start + length else {}


def _row(
    stream: TokenStream,
    step: int,
    row: int,
    vocabulary_of: Callable[[TokenFile], Vocabulary | None],
) -> Report:
    plan, rule = stream.plan(step, [row]), stream.reader_at(step).rule
    if not len(plan.file):  # it fills up a last step
        nothing = dict.fromkeys(["source", "file", "offset", "pass", "token_ids"])
        return nothing | {"pieces": [], "segments": []}
    tokens, is_masked, is_padding = _read(stream, plan, rule.seq_len)
    ends, file = _segment_ends(rule, tokens, plan), stream.files[plan.file[0]]
    touched = _transform(stream, step, row, plan, tokens, is_masked)
    vocabulary, segments = vocabulary_of(file), []
    for start, end in itertools.pairwise(sorted({0, *ends, rule.seq_len})):
        stop = end - sum(is_padding[start:end])
        # The text leaves the delimiters out.
        first = start + (tokens[start] == rule.bos_token_id and stop > start)
        last = stop - (tokens[stop - 1] == rule.eot_token_id and stop > first)
        segments.append(
            {
                "start": start,
                "length": end - start,
                "padding": end - stop,
                "masked": sum(is_masked[start:stop]),
                "transforms": [name for name, at in touched if at[start:end].any()],
                "ends_document": end in ends and _ends_document(stream, plan, start, stop),
                "text": _text(tokens[first:last], vocabulary) if vocabulary else None,
                "runs": _runs(tokens[first:last], is_masked[first:last], vocabulary),
            }
        )
    return {
        "source": stream.recipe.sources[plan.source[0]].name,
        "file": os.fspath(file),
        "offset": int(plan.offset[0]),
        "pass": int(plan.pass_index[0]),
        "token_ids": tokens,
        "pieces": [
            {"start": column, "file": os.fspath(stream.files[f]), "offset": at, "length": length}
            for _, f, at, length, column in plan.inputs(rule.seq_len).T.tolist()
        ],
        "segments": segments,
    }


def _read(
    stream: TokenStream, plan: Plan, seq_len: int
) -> tuple[list[int], list[bool], list[bool]]:
    """Not through the stream's reader, which refuses the bad ids that the user may look for."""
    tokens, is_masked = [0] * (seq_len + 1), [False] * (seq_len + 1)
    is_padding, documents = [True] * (seq_len + 1), stream.corpus.documents[plan.source[0]]
    for file, offset, length, column in zip(
        plan.file, plan.offset, plan.length, plan.columns(), strict=True
    ):
        span, place = documents.span_of(file), slice(column, column + length)
        tokens[place], is_padding[place] = span.file.read(offset, length).tolist(), [False] * length
        if span.mask:
            is_masked[place] = (~span.mask.read(offset, length)).tolist()
    return tokens, is_masked, is_padding


def _transform(
    stream: TokenStream, step: int, row: int, plan: Plan, tokens: list[int], is_masked: list[bool]
) -> list[tuple[str, NDArray[np.bool_]]]:
    """Changes `tokens` and `is_masked`. Returns the positions that each transform has changed."""
    reader, touched = stream.reader_at(step), list[tuple[str, NDArray[np.bool_]]]()

    def watched(name: str, edit: Edit, editable: Editable) -> int:
        old_tokens = editable.tokens[0].copy()
        old_flags = no_targets(editable.marks, len(tokens) - 1)
        edit(editable)
        tokens[:], flags = editable.tokens[0].tolist(), no_targets(editable.marks, len(tokens) - 1)
        for position in np.flatnonzero(flags != old_flags).tolist():
            is_masked[position + 1] = bool(flags[0, position])
        if flags[0, 0] != old_flags[0, 0]:  # a row's first token goes by its second
            is_masked[0] = is_masked[1]
        is_changed = (editable.tokens[0] != old_tokens)[:-1]
        # A lost target counts where its token is, which may be in the next segment.
        is_changed[1:] |= (flags != old_flags)[0, :-1] & ~ends[:-1]
        touched.append((name, is_changed))
        return 0

    if edits := stream.edits(step, [row], plan):
        ends = np.isin(np.arange(1, len(tokens)), [*_segment_ends(reader.rule, tokens, plan)])
        reader.read(plan, edits=[(c, functools.partial(watched, c.name, e)) for c, e in edits])
    return touched


def _segment_ends(rule: RowRule, tokens: list[int], plan: Plan) -> set[int]:
    """The position after each segment that ends in the row, as the trainer gets it."""
    row = np.array([[token % ID_LIMIT for token in tokens]], np.uint32)
    marks = blank_marks(1, rule.seq_len)
    rule.outputs(Batch(), 1, marks).fill(np.zeros(1, np.int64), row.view(np.uint8), plan.marks)
    return set((np.flatnonzero(segment_ends(marks, rule.seq_len)) + 1).tolist())


def _ends_document(stream: TokenStream, plan: Plan, start: int, stop: int) -> bool:
    """For a segment that ends. In a packed row it may be a piece that was cut from its document."""
    if not stream.recipe.sources[plan.source[0]].is_packed:
        return True
    piece, documents = plan.columns().tolist().index(start), stream.corpus.documents[plan.source[0]]
    last = plan.offset[piece] + stop - start - 1
    _, _, offset, length = documents.around(*np.array([[plan.file[piece]], [last], [1]]))
    return bool(offset[0] + length[0] == last + 1)


def _runs(ids: list[int], is_masked: list[bool], vocabulary: Vocabulary | None) -> list[Report]:
    """The tokens in runs that are alike: masked or not, and a special token or text."""
    special_tokens = vocabulary.special_tokens if vocabulary else {}
    pairs, runs = zip(ids, is_masked, strict=True), []
    for (masked, special), run in itertools.groupby(
        pairs, lambda p: (p[1], p[0] in special_tokens)
    ):
        own = [token for token, _ in run]
        if special:
            texts = [special_tokens[token] for token in own]
        else:
            texts = [_text(own, vocabulary) if vocabulary else " ".join(map(str, own))]
        runs += [{"text": text, "is_masked": masked, "is_special": special} for text in texts]
    return runs


def _text(ids: list[int], vocabulary: Vocabulary) -> str:
    """Ids outside the vocabulary are spelt out, because a tokenizer would silently drop them."""
    return "".join(
        vocabulary.decode(list(run)) if is_known else "".join(f"<unknown id {i}>" for i in run)
        for is_known, run in itertools.groupby(ids, range(vocabulary.size).__contains__)
    )


def _lines(report: Report) -> Iterator[str]:
    rows = [row for row in report["rows"] if row["segments"]]
    yield f"Step {report['step']:,} has {counted(report['global_batch_size'], 'row')}."
    if num_padding := len(report["rows"]) - len(rows):
        yield f"Padding is not shown: {counted(num_padding, 'row')}."
    yield ""
    keys = ["row", "source", "file", "offset", "pass"]
    yield from table(
        [*keys, "segments"], ([*map(row.get, keys), len(row["segments"])] for row in rows), left=3
    )
    for row in rows:
        yield ""
        offsets = {piece["start"]: piece["offset"] for piece in row["pieces"]}
        for number, segment in enumerate(row["segments"]):
            start, length, padding = segment["start"], segment["length"], segment["padding"]
            extent = f"{counted(length, 'token')} from {start:,}"
            if start in offsets and (len(offsets) > 1 or row["segments"][-1]["padding"]):
                extent += f", the piece at offset {offsets[start]:,}"
            if padding:
                extent += (
                    ", all padding" if padding == length else f", the last {padding:,} padding"
                )
            if segment["transforms"]:
                extent += f", changed by {' and '.join(segment['transforms'])}"
            yield f"--- row {row['row']}, segment {number}: {extent}"
            yield from (
                f"--- document {own['document']:,}{origin_in_words(own['origin'])}"
                for own in row["documents"]
                if own["start"] < start + length and start < own["start"] + own["length"]
            )
            if padding < length:
                yield from _segment_lines(
                    segment, row["token_ids"][start : start + length - padding]
                )


def _segment_lines(segment: Report, ids: list[int]) -> list[str]:
    """With a loss mask, each run of masked tokens or of targets has a line."""
    if segment["masked"]:
        lines = [
            f"{'masked' if is_masked else 'target'}: {''.join(map(_marked, runs))}"
            for is_masked, runs in itertools.groupby(segment["runs"], lambda run: run["is_masked"])
        ] or [""]
    elif segment["text"] is None:
        lines = [" ".join(map(str, ids))]
    else:
        lines = ["".join(map(_marked, segment["runs"]))]
    lines[-1] += " <end of document>" * segment["ends_document"]
    return lines


def _marked(run: Report) -> str:
    """With backslashes doubled, a single one in the output never comes from the text."""
    text: str = run["text"].replace("\\", "\\\\")
    return f"\\special({text})" if run["is_special"] else text
