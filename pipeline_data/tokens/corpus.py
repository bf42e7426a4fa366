"""A recipe's files, opened and divided into training and validation."""

import itertools
import logging
import math
import time
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from ..errors import RecipeError
from ..formats.document_ends import DocumentEnds
from ..formats.file_lists import Listed
from ..formats.file_sets import refuse_unused_dtype, same_files
from ..formats.masks import Mask
from ..formats.token_file import TokenFile
from ..storage.survey import Surveys
from ..storage.threads import in_parallel
from ..storage.urls import is_url
from .recipe import Recipe
from .source import Source
from .source_files import Opened, SourceFiles

log = logging.getLogger(__name__)

SPLITS = ("train", "validation")


class Span(NamedTuple):
    """The tokens of one file that belong to one split."""

    file: TokenFile
    first_token: int
    num_tokens: int
    mask: Mask | None = None
    ends: DocumentEnds | None = None  # if the source needs them
    file_index: int = -1  # among the files of the split, source by source

    def num_windows(self, seq_len: int, unit: int) -> int:
        """Only whole units count, and the last token of a file can only be a target."""
        return max(0, self.num_tokens - 1) // unit * (unit // seq_len)


class SourceSize(NamedTuple):
    """Of the opened files of a source's `paths`, before anything is held out."""

    num_files: int
    num_tokens: int


class Corpus(NamedTuple):
    """One split."""

    spans: list[list[Span]]  # of each source
    sizes: list[SourceSize]
    num_retries: int  # of local files, while they were opened

    @property
    def all_spans(self) -> list[Span]:
        return [*itertools.chain(*self.spans)]


class _Divided(NamedTuple):
    training: list[Span]
    validation: list[Span]
    size: SourceSize


def open_corpus(recipe: Recipe, split: str, retry_seconds: float | None) -> Corpus:
    start_time, surveys = time.monotonic(), Surveys(retry_seconds=retry_seconds)
    sources = [SourceFiles(source, recipe.delimiters, surveys) for source in recipe.sources]
    lists = in_parallel(lambda files: _lists(files, split), sources)
    # In one go over all sources, because a few large ones may have most of the files.
    wanted = [
        (files, listed)
        for files, (training, held_out) in zip(sources, lists, strict=True)
        for listed in training + held_out
    ]
    is_remote = any(is_url(listed.path) for _, listed in wanted)
    opened = iter(in_parallel(lambda job: job[0].open(job[1]), wanted, is_slow=is_remote))
    jobs = [
        (files, [next(opened) for _ in training], [next(opened) for _ in held_out])
        for files, (training, held_out) in zip(sources, lists, strict=True)
    ]
    training, validation, sizes = zip(
        *in_parallel(lambda job: _divide(*job, split), jobs), strict=True
    )
    _refuse_overlap(recipe.sources, training, validation)
    indices = itertools.count()
    spans = [
        [span._replace(file_index=next(indices)) for span in own]
        for own in (training if split == "train" else validation)
    ]
    _log_opened(recipe, split, spans, time.monotonic() - start_time)
    return Corpus(spans, list(sizes), surveys.num_local_retries)


def _lists(files: SourceFiles, split: str) -> tuple[list[Listed], list[Listed]]:
    """The files of `paths` that must all be opened, and those of `validation_paths`."""
    needs_all = split == "train" or files.source.validation_fraction
    return files.training() if needs_all else [], files.held_out()


def _last_files(files: SourceFiles) -> list[Opened]:
    """Opens files from the end, twice as many each time, until they hold `validation_tokens`."""
    listed, opened = files.training(), list[Opened]()
    while listed and sum(own.file.num_tokens for own in opened) < files.source.validation_tokens:
        count = max(1, len(opened))
        opened[:0] = in_parallel(files.open, listed[-count:])
        del listed[-count:]
    return opened


def _divide(
    files: SourceFiles, opened: list[Opened], held_out: list[Opened], split: str
) -> _Divided:
    source = files.source
    if split == "train":
        refuse_unused_dtype([own.file for own in opened + held_out], source.dtype)
    elif source.validation_tokens:
        opened = _last_files(files)
    files.check(opened)
    files.check(held_out)
    total = sum(own.file.num_tokens for own in opened)
    left_to_train = total - _tokens_held_out(source, total)
    training, validation = [], [Span(file, 0, file.num_tokens, mask) for file, mask, _ in held_out]
    for file, mask, _ in opened:
        cut = min(file.num_tokens, left_to_train)
        left_to_train -= cut
        if source.is_packed and 0 < cut < file.num_tokens:  # no document is in both splits
            cut = _with_ends(files, [Span(file, 0, cut)])[0][1].last_at_most(cut)
        if cut > 0 or file.num_tokens == 0:
            training.append(Span(file, 0, cut, mask))
        if cut < file.num_tokens:
            validation.append(Span(file, cut, file.num_tokens - cut, mask))
    if source.needs_ends:
        spans = training if split == "train" else validation
        spans[:] = [span._replace(ends=ends) for span, ends in _with_ends(files, spans)]
    return _Divided(training, validation, SourceSize(len(opened), total))


def _with_ends(files: SourceFiles, spans: list[Span]) -> list[tuple[Span, DocumentEnds]]:
    source = files.source
    purpose = f'packing="{source.packing}"' if source.is_packed else 'boundaries="index"'
    return list(zip(spans, files.document_ends([s.file for s in spans], purpose), strict=True))


def _tokens_held_out(source: Source, num_tokens: int) -> int:
    """How many of the `num_tokens` in a source's `paths` are for validation."""
    if source.validation_tokens > num_tokens:
        raise RecipeError(
            f"Source {source.name!r} has {num_tokens:,} tokens, fewer than its validation_tokens "
            f"of {source.validation_tokens:,}. Hold out fewer."
        )
    return source.validation_tokens or math.floor(
        Fraction(str(source.validation_fraction)) * num_tokens
    )


def _log_opened(recipe: Recipe, split: str, spans: list[list[Span]], seconds: float) -> None:
    log.info("Opened %d files of the %s split in %.1f s.", sum(map(len, spans)), split, seconds)
    for source, own in zip(recipe.sources, spans, strict=True):
        if own and log.isEnabledFor(logging.INFO):
            log.info(
                "Source %r has %d tokens in %d files from %s on, %d of them with a loss mask.",
                source.name,
                sum(span.num_tokens for span in own),
                len(own),
                own[0].file.path,
                sum(span.mask is not None for span in own),
            )


def _refuse_overlap(
    sources: Sequence[Source], training: Sequence[list[Span]], validation: Sequence[list[Span]]
) -> None:
    trained, held_out = (
        [
            (source.name, span)
            for source, spans in zip(sources, split, strict=True)
            for span in spans
        ]
        for split in (training, validation)
    )
    if not held_out:
        return
    for group in same_files([span.file for _, span in trained + held_out]):
        for name, span in (trained[i] for i in group if i < len(trained)):
            for holder, held in (held_out[i - len(trained)] for i in group if i >= len(trained)):
                if held.first_token < span.num_tokens:
                    raise RecipeError(
                        f"Source {name!r} trains on tokens of {span.file.path} that source "
                        f"{holder!r} holds out for validation. Narrow the paths of {name!r}."
                    )
