"""A recipe's files, opened and divided into training and validation."""

import itertools
import logging
import math
import os
import time
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._allow import unless_allowed, way_round
from ..errors import RecipeError
from ..formats.document_ends import DocumentEnds
from ..formats.token_file import TokenFile
from ..storage.waiting import in_parallel
from . import file_sets
from .documents import Documents, Span
from .file_lists import Listed
from .selection import Selection, divide
from .source_files import Opened, SourceFiles, stores_for
from .tokenizers import Tokenizer, compare_tokenizers, compare_with_given

if TYPE_CHECKING:
    from ..tokens.recipe import Recipe
    from ..tokens.source import Source

log = logging.getLogger(__name__)

SPLITS = ("train", "validation")

_FEW_ROWS = 16
_MOST_DOUBTFUL_FILES = 16


class SourceSize(NamedTuple):
    """Of the opened files of a source's `paths`, before anything is held out."""

    num_files: int
    num_tokens: int
    num_held_out: int  # of those tokens


class Corpus(NamedTuple):
    """One split."""

    documents: list[Documents]  # of each source
    sizes: list[SourceSize]
    num_retries: int  # of local files, while they were opened

    @property
    def spans(self) -> list[Span]:
        return [span for documents in self.documents for span in documents.spans]


class _Divided(NamedTuple):
    training: list[Span]
    validation: list[Span]
    ends: list[DocumentEnds] | None  # of the split that is opened, if the source needs them
    size: SourceSize
    opened: list[Opened]
    # With `shuffle="documents"`: for training and for validation. None stands for whole spans.
    selections: tuple[Selection | None, Selection | None] = (None, None)


def open_corpus(recipe: "Recipe", split: str, retry_seconds: float | None) -> Corpus:
    start_time, stores = time.monotonic(), stores_for(recipe.allow, retry_seconds)
    sources = [SourceFiles(s, recipe.delimiters, stores, recipe.allow) for s in recipe.sources]
    lists = in_parallel(lambda files: _lists(files, split), sources)
    # In one go over all sources, because a few large ones may have most of the files.
    wanted = [
        (files, listed)
        for files, (training, held_out) in zip(sources, lists, strict=True)
        for listed in training + held_out
    ]
    opened = iter(in_parallel(lambda job: job[0].open(job[1]), wanted, is_slow=stores.are_slow))
    jobs = [
        (files, [next(opened) for _ in training], [next(opened) for _ in held_out])
        for files, (training, held_out) in zip(sources, lists, strict=True)
    ]
    training, validation, ends, sizes, used, selections = zip(
        *in_parallel(lambda job: _divide(recipe, *job, split), jobs), strict=True
    )
    _check_tokenizers(recipe, used, split)
    _check_delimiters(sources, used)
    _refuse_overlap(recipe, training, validation, selections)
    indices, documents = itertools.count(), []
    chosen = training if split == "train" else validation
    for source, spans, own_ends, both in zip(recipe.sources, chosen, ends, selections, strict=True):
        numbered = [span._replace(file_index=next(indices)) for span in spans]
        selection = both[SPLITS.index(split)]
        documents.append(Documents(recipe, source, numbered, own_ends, selection, retry_seconds))
    _log_opened(split, documents, time.monotonic() - start_time)
    return Corpus(documents, list(sizes), stores.num_local_retries)


def _lists(files: SourceFiles, split: str) -> tuple[list[Listed], list[Listed]]:
    """The files of `paths` that must all be opened, and those of `validation_paths`."""
    source = files.source
    is_drawn = source.validation_tokens and source.shuffle == "documents"
    needs_all = split == "train" or source.validation_fraction or is_drawn
    return files.training() if needs_all else [], files.held_out()


def _last_files(files: SourceFiles) -> list[Opened]:
    """Opens files from the end, twice as many each time, until they hold `validation_tokens`."""
    listed, opened = files.training(), list[Opened]()
    while listed and sum(own.file.num_tokens for own in opened) < files.source.validation_tokens:
        count = max(1, len(opened))
        opened[:0] = files.without_blanks(in_parallel(files.open, listed[-count:]))
        del listed[-count:]
    return opened


def _divide(
    recipe: "Recipe", files: SourceFiles, opened: list[Opened], held_out: list[Opened], split: str
) -> _Divided:
    source = files.source
    opened, held_out = files.without_blanks(opened), files.without_blanks(held_out)
    if split == "train":
        file_sets.refuse_unused_dtype([own.file for own in opened + held_out], source.dtype)
        files.check_training_masks(opened, held_out)
    elif source.validation_tokens and source.shuffle == "rows":
        opened = _last_files(files)
    for group in (opened, held_out):
        files.check_tokens(group)
        files.check_set(group)
        files.check_chats(group)
    if source.shuffle == "documents":
        return _divide_documents(recipe, files, opened, held_out, split)
    total = sum(own.file.num_tokens for own in opened)
    left_to_train = total - _tokens_held_out(source, total)
    training, validation = [], [Span(file, 0, file.num_tokens, mask) for file, mask, *_ in held_out]
    for file, mask, *_ in opened:
        cut = min(file.num_tokens, left_to_train)
        left_to_train -= cut
        if source.is_packed and 0 < cut < file.num_tokens:  # no document is in both splits
            wanted, cut = cut, _ends_of(files, [file])[0].last_at_most(cut)
            _refuse_large_holdout(recipe, source, _tokens_held_out(source, total), wanted - cut)
        if cut > 0 or file.num_tokens == 0:
            training.append(Span(file, 0, cut, mask))
        if cut < file.num_tokens:
            validation.append(Span(file, cut, file.num_tokens - cut, mask))
    spans = training if split == "train" else validation
    ends = _ends_of(files, [span.file for span in spans]) if source.needs_ends else None
    size = SourceSize(len(opened), total, total - sum(span.num_tokens for span in training))
    return _Divided(training, validation, ends, size, opened + held_out)


def _divide_documents(
    recipe: "Recipe", files: SourceFiles, opened: list[Opened], held_out: list[Opened], split: str
) -> _Divided:
    """What is held out of `paths` is a random sample, so both splits have all those files."""

    def documents_of(group: list[Opened]) -> Documents:
        spans = [Span(own.file, 0, own.file.num_tokens, own.mask) for own in group]
        return Documents(recipe, files.source, spans, _ends_of(files, [s.file for s in spans]))

    documents, size = documents_of(opened), SourceSize(0, 0, 0)
    training, validation, ends = documents.spans, list[Span](), documents.ends
    selections: tuple[Selection | None, Selection | None] = (None, None)
    if opened:
        asked = _tokens_held_out(files.source, documents.num_tokens)
        num_later = 0 if files.source.select is None else documents_of(held_out).count
        to_train, to_validate, drawn = divide(documents, asked, num_later)
        _refuse_large_holdout(recipe, files.source, asked, drawn - asked)
        size = SourceSize(len(opened), documents.num_tokens, to_validate.num_tokens)
        selections = to_train, to_validate if asked else None
        validation = training if asked else []
    if held_out:
        validation = [Span(own.file, 0, own.file.num_tokens, own.mask) for own in held_out]
        if split == "validation":
            documents = documents_of(held_out)
            selections, ends = (selections[0], Selection(documents, None)), documents.ends
    if split == "validation" and not validation:
        ends = []
    return _Divided(training, validation, ends, size, opened + held_out, selections)


def _check_tokenizers(recipe: "Recipe", opened: Sequence[list[Opened]], split: str) -> None:
    report = unless_allowed(recipe.allow)
    of_sources = [[(own.file, own.tokenizer) for own in files] for files in opened]
    compare_tokenizers(itertools.chain(*of_sources), report)
    files_of: dict[str, list[tuple[TokenFile, Tokenizer | None]]] = {}  # by a transform's tokenizer
    for source, files in zip(recipe.sources, of_sources, strict=True):
        for transform in source.transforms if split == "train" else ():
            if not callable(transform) and (given := getattr(transform, "tokenizer", None)):
                files_of.setdefault(given, []).extend(files)
    for given, files in files_of.items():
        compare_with_given(given, files, report)


def _check_delimiters(sources: list[SourceFiles], opened: Sequence[list[Opened]]) -> None:
    """Nearly every sound file ends or starts with the delimiter, so few indexes need a look."""
    found = ((files, files.doubtful_file(own)) for files, own in zip(sources, opened, strict=True))
    jobs = [(files, file) for files, file in found if file]
    jobs.sort(key=lambda job: -job[1].num_tokens)
    in_parallel(lambda job: job[0].check_delimiter(job[1]), jobs[:_MOST_DOUBTFUL_FILES])


def _refuse_large_holdout(recipe: "Recipe", source: "Source", asked: int, excess: int) -> None:
    if excess > max(asked, _FEW_ROWS * recipe.seq_len) and "large_holdout" not in recipe.allow:
        raise RecipeError(
            f"Source {source.name!r} would hold out {asked + excess:,} tokens, not {asked:,}, "
            "because no document is divided and one is that long. Check eot_token_id and "
            f"bos_token_id, or use validation_paths. {way_round('large_holdout')}"
        )


def _ends_of(files: SourceFiles, of: list[TokenFile]) -> list[DocumentEnds]:
    source = files.source
    purpose = f'packing="{source.packing}"' if source.is_packed else 'boundaries="index"'
    if source.shuffle == "documents":
        purpose = 'shuffle="documents"'
    return files.document_ends(of, purpose)


def _tokens_held_out(source: "Source", num_tokens: int) -> int:
    """How many of the `num_tokens` in a source's `paths` are for validation."""
    if source.validation_tokens > num_tokens:
        raise RecipeError(
            f"Source {source.name!r} has {num_tokens:,} tokens, fewer than its validation_tokens "
            f"of {source.validation_tokens:,}. Hold out fewer."
        )
    return source.validation_tokens or math.floor(
        Fraction(str(source.validation_fraction)) * num_tokens
    )


def _log_opened(split: str, documents: list[Documents], seconds: float) -> None:
    num_files = sum(len(own.spans) for own in documents)
    log.info("Opened %d files of the %s split in %.1f s.", num_files, split, seconds)
    for source, own in ((own.source, own.spans) for own in documents):
        if own and log.isEnabledFor(logging.INFO):
            log.info(
                "Source %r has %d tokens in %d files from %s on, %d of them with a loss mask.",
                source.name,
                sum(span.num_tokens for span in own),
                len(own),
                own[0].file.path,
                sum(span.mask is not None for span in own),
            )


class _Use(NamedTuple):
    """A source's use of one file in one split."""

    name: str
    span: Span
    selection: Selection | None
    place: int  # of the span among the source's

    def ranges(self) -> NDArray[np.int64]:
        """[ranges, 2], sorted."""
        if self.selection:
            return self.selection.ranges_in(self.place)
        return np.array([[self.span.first_token, self.span.stop_token]])

    def shares_a_token(self, other: "_Use", below: int) -> bool:
        own, (starts, stops) = self.ranges(), other.ranges().T
        starts, stops = starts[starts < below], stops[starts < below]
        firsts = np.searchsorted(own[:, 1], starts, "right")  # the first that ends after each start
        is_inside = firsts < len(own)
        return bool((own[firsts[is_inside], 0] < np.minimum(stops[is_inside], below)).any())


def _refuse_overlap(
    recipe: "Recipe",
    training: Sequence[list[Span]],
    validation: Sequence[list[Span]],
    selections: Sequence[tuple[Selection | None, Selection | None]],
) -> None:
    if not any(validation):
        return
    trained, held_out = (
        _by_path(recipe, split, [both[number] for both in selections])
        for number, split in enumerate((training, validation))
    )
    files = [span.file for span in itertools.chain(*training, *validation)]
    pairs = [(span.file, span.file) for span in itertools.chain(*validation)]
    for group in () if "same_tokens" in recipe.allow else file_sets.same_starts(files):
        if any(os.fspath(file) in held_out for file in group):
            pairs += file_sets.copies(group)
    for first, second in pairs:
        one, other = os.fspath(first), os.fspath(second)
        for use, held in (
            *itertools.product(trained.get(one, ()), held_out.get(other, ())),
            *itertools.product(trained.get(other, ()), held_out.get(one, ())),
        ):
            if use.shares_a_token(held, first.num_tokens):
                fault = (
                    f"Source {use.name!r} trains on tokens of {use.span.file.path} that source "
                    f"{held.name!r} holds out for validation"
                )
                cure = f"Narrow the paths of {use.name!r}."
                if first is not second:
                    fault += f": {file_sets.in_words(first, second)}"
                    cure += f" {way_round('same_tokens')}"
                elif held.selection and use.name != held.name:
                    cure += (
                        ' Or give both shuffle="documents", the same paths and the same '
                        "validation_tokens: they then hold out the same documents."
                    )
                raise RecipeError(f"{fault}. {cure}")


def _by_path(
    recipe: "Recipe", split: Sequence[list[Span]], selections: Sequence[Selection | None]
) -> dict[str, list[_Use]]:
    found: dict[str, list[_Use]] = {}
    for source, spans, selection in zip(recipe.sources, split, selections, strict=True):
        for place, span in enumerate(spans):
            use = _Use(source.name, span, selection, place)
            found.setdefault(os.fspath(span.file), []).append(use)
    return found
