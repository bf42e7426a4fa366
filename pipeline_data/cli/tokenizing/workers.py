"""Tokenizes a stream of documents on several threads, in order and in bounded memory."""

import contextlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from ..vocabulary import LearnedVocabulary
from .converter import Converter, Part, Tokenized

_BATCH_PARTS = 2**11


def tokenize_parts(
    parts: Iterable[Part], converter: Converter, num_workers: int
) -> Generator[Tokenized, None, None]:
    pending: deque[Future[Tokenized]] = deque()
    with contextlib.ExitStack() as stack:
        if isinstance(converter.vocabulary, LearnedVocabulary):
            stack.enter_context(converter.vocabulary.tokenizer.one_thread_a_call())
        workers = stack.enter_context(ThreadPoolExecutor(num_workers))
        for batch in _batches(converter.split(parts), converter.batch_bytes):
            pending.append(workers.submit(converter.tokenize, batch))
            if len(pending) > 3 * num_workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _batches(parts: Iterable[Part], batch_bytes: int) -> Iterator[list[Part]]:
    batch: list[Part] = []
    size = 0
    for part in parts:
        batch.append(part)
        size += len(part.data)
        if size >= batch_bytes or len(batch) >= _BATCH_PARTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
