"""Tokenizes a stream of documents on several threads, in order and in bounded memory."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..tokens.writer import smallest_dtype
from .documents import Part
from .vocabulary import Chunk, Vocabulary

Tokenized = tuple[NDArray[Any], NDArray[np.int64]]  # tokens, and where in them documents end

_BATCH_BYTES = 2**17
_BATCH_CHUNKS = 2**11


def tokenize_parts(
    parts: Iterable[Part], vocabulary: Vocabulary, eot_token_id: int, num_workers: int
) -> Generator[Tokenized, None, None]:
    """The tokens of `parts`, with the end-of-text token after each document."""
    pending: deque[Future[Tokenized]] = deque()
    with vocabulary.one_thread_a_call(), ThreadPoolExecutor(num_workers) as workers:
        for batch in _batches(parts, vocabulary):
            pending.append(workers.submit(_tokenize_batch, batch, vocabulary, eot_token_id))
            if len(pending) > 3 * num_workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _batches(parts: Iterable[Part], vocabulary: Vocabulary) -> Iterator[list[Chunk]]:
    batch: list[Chunk] = []
    size, rest = 0, None
    for text, ends_document in parts:
        chunks = [Chunk(text, 0, ends_document)]
        if rest or not ends_document or len(text) > _BATCH_BYTES:
            start, context_tokens, _ = rest or (b"", 0, False)
            chunks = vocabulary.cut(Chunk(start + text, context_tokens, ends_document))
            rest = None if ends_document else chunks.pop()
        for chunk in chunks:
            batch.append(chunk)
            size += len(chunk.text)
            if size >= _BATCH_BYTES or len(batch) >= _BATCH_CHUNKS:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _tokenize_batch(batch: list[Chunk], vocabulary: Vocabulary, eot_token_id: int) -> Tokenized:
    each = vocabulary.encode([chunk.text for chunk in batch])
    eot = np.array([eot_token_id], each[0].dtype)
    arrays, ends, count = [], [], 0
    for ids, (_, context_tokens, ends_document) in zip(each, batch, strict=True):
        arrays.append(ids[context_tokens:].data)
        count += len(ids) - context_tokens + ends_document
        if ends_document:
            arrays.append(eot.data)
            ends.append(count)
    # `numpy.concatenate` would give up the GIL, and wait to get it back, once for each array.
    tokens = np.frombuffer(b"".join(arrays), eot.dtype)
    return tokens.astype(smallest_dtype(vocabulary.size), copy=False), np.array(ends, np.int64)
