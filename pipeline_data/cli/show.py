"""`show`: what was in a step."""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ..formats.dtypes import ID_LIMIT
from ..tokens.assembly import RowRule, assemble
from ..tokens.batch import Batch
from ..tokens.compact import CompactRows
from ..tokens.marks import blank_marks, segment_ends
from ..tokens.plan import Plan
from ..tokens.recipe import Recipe
from ..tokens.stream import TokenStream
from .console import CommandError, Report, counted, note, print_report, table
from .manifest import Manifest
from .vocabulary import Vocabulary, load_vocabulary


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
    vocabulary_of = _vocabularies(arguments.tokenizer)
    report = {
        "step": step,
        "split": stream.split,
        "global_batch_size": size,
        "rows": [
            {"row": row, **_row(stream, stream.parts.plan(step, [row]), vocabulary_of)}
            for row in rows
        ],
    }
    print_report(report, arguments.json, _lines)
    return 0


def _vocabularies(given: str | None) -> Callable[[Path], Vocabulary | None]:
    """A function from a token file to its vocabulary: the one given, or the one that wrote it."""
    manifest_of = functools.cache(Manifest.read)
    note_once = functools.cache(note)
    loaded = {given: load_vocabulary(given)} if given else {}

    @functools.cache
    def vocabulary_of(path: Path) -> Vocabulary | None:
        if given:
            return loaded[given]
        path = path.resolve()
        manifest = manifest_of(path.parent)
        if not manifest or path not in manifest.shard_paths(path.parent):
            note_once("Ids stand for the text where the tokenizer is unknown. Give --tokenizer.")
            return None
        if manifest.tokenizer not in loaded:
            loaded[manifest.tokenizer] = load_vocabulary(manifest.tokenizer_name(path.parent))
        return loaded[manifest.tokenizer]

    return vocabulary_of


def _row(
    stream: TokenStream, plan: Plan, vocabulary_of: Callable[[Path], Vocabulary | None]
) -> Report:
    """`plan` has one row."""
    if not len(plan.file):  # it pads the validation split
        return dict.fromkeys(["source", "file", "offset", "pass", "token_ids"]) | {"segments": []}
    recipe, path = stream.recipe, stream.files[plan.file[0]].path
    vocabulary = vocabulary_of(path)
    # Not through the stream's reader, which refuses the bad ids that the user may be looking for.
    pieces = zip(plan.file, plan.offset, plan.length, strict=True)
    tokens = [
        token for f, at, count in pieces for token in stream.files[f].read(at, count).tolist()
    ]
    ends = _document_ends(stream.parts.reader.rule, tokens, plan)
    eot, bos = recipe.eot_token_id, recipe.bos_token_id
    segments = []
    for start, end in itertools.pairwise(sorted({0, *ends, recipe.seq_len})):
        ids = tokens[start + (tokens[start] == bos) : end - (tokens[end - 1] == eot)]
        segments.append(
            {
                "start": start,
                "length": end - start,
                "ends_document": end in ends,
                "text": _text(ids, vocabulary) if vocabulary else None,
            }
        )
    return {
        "source": recipe.sources[plan.source[0]].name,
        "file": str(path),
        "offset": int(plan.offset[0]),
        "pass": int(plan.pass_index[0]),
        "token_ids": tokens,
        "segments": segments,
    }


def _document_ends(rule: RowRule, tokens: list[int], plan: Plan) -> set[int]:
    """The position after each document that ends in the row, as the trainer gets it."""
    row = np.zeros((1, rule.seq_len + 1), np.uint32)
    row[0, : len(tokens)] = [token % ID_LIMIT for token in tokens]
    compact, marks = CompactRows(row.view(np.uint8), plan.marks), blank_marks(1, rule.seq_len)
    assemble(rule, [(np.zeros(1, np.int64), compact)], Batch(), marks)
    return set((np.flatnonzero(segment_ends(marks, rule.seq_len)) + 1).tolist())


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
        for number, segment in enumerate(row["segments"]):
            start, length, text = segment["start"], segment["length"], segment["text"]
            extent = f"{counted(length, 'token')} from {start:,}"
            yield f"--- row {row['row']}, segment {number}: {extent}"
            if text is None:
                text = " ".join(map(str, row["token_ids"][start : start + length]))
            # With backslashes doubled, an escape in the output is never one in the text.
            yield text.replace("\\", "\\\\") + " <end of document>" * segment["ends_document"]
