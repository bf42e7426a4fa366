"""Encodes a stream of documents on several threads, in order and in bounded memory."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..files.writer import smallest_dtype
from .documents import Part
from .vocabulary import Piece, Vocabulary

Encoded = tuple[NDArray[Any], NDArray[np.int64]]  # tokens, and where in them documents end

_BATCH_BYTES = 2**17
_BATCH_PIECES = 2**11


def encode(
    parts: Iterable[Part], vocabulary: Vocabulary, eot_token_id: int, num_workers: int
) -> Generator[Encoded, None, None]:
    """The tokens of `parts`, with the end-of-text token after each document."""
    pending: deque[Future[Encoded]] = deque()
    with vocabulary.one_thread_a_call(), ThreadPoolExecutor(num_workers) as workers:
        for batch in _batches(parts, vocabulary):
            pending.append(workers.submit(_encode_batch, batch, vocabulary, eot_token_id))
            if len(pending) > 3 * num_workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _batches(parts: Iterable[Part], vocabulary: Vocabulary) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size, rest = 0, None
    for text, ends_document in parts:
        pieces = [Piece(text, 0, ends_document)]
        if rest or not ends_document or len(text) > _BATCH_BYTES:
            start, context_tokens, _ = rest or (b"", 0, False)
            pieces = vocabulary.cut(Piece(start + text, context_tokens, ends_document))
            rest = None if ends_document else pieces.pop()
        for piece in pieces:
            batch.append(piece)
            size += len(piece.text)
            if size >= _BATCH_BYTES or len(batch) >= _BATCH_PIECES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _encode_batch(batch: list[Piece], vocabulary: Vocabulary, eot_token_id: int) -> Encoded:
    texts, context_tokens, ends_document = zip(*batch, strict=True)
    ids, lengths = vocabulary.encode(texts)
    if any(context_tokens):
        each = np.split(ids, np.cumsum(lengths)[:-1])
        each = [own[skip:] for own, skip in zip(each, context_tokens, strict=True)]
        ids, lengths = np.concatenate(each), list(map(len, each))
    ends = np.cumsum(lengths, dtype=np.int64)[np.array(ends_document)]
    tokens = np.insert(ids.astype(smallest_dtype(vocabulary.size)), ends, eot_token_id)
    return tokens, ends + np.arange(1, len(ends) + 1)
