"""The indexes that come with Megatron's and datatrove's files. They are searched where they lie."""

import os

import numpy as np

from ..storage.survey import Survey
from . import megatron
from .document_ends import DocumentEnds, damage_error
from .layout import Candidate, Layout, open_candidate
from .stored import Stored, read_sample, sample_ranges
from .token_file import TokenFile

_SAMPLE_NUMBERS = 512


def own_ends(store: Survey, file: TokenFile) -> DocumentEnds | None:
    """None if the file has no index that can be searched."""
    path = os.fspath(file)
    if file.format == "megatron":
        index_path, parse = megatron.index_path_of(path), _megatron_ends
    elif file.format == "datatrove" and store.kind(path + ".index"):
        index_path, parse = path + ".index", _datatrove_ends
    else:
        return None
    with open_candidate(store, index_path) as index:
        ends = parse(index, file)
        return ends and ends._replace(stored=stored_index(index)).with_digest(index.read)


def stored_index(index: Candidate) -> Stored:
    return Stored.of(index, Layout("index", np.dtype("<i8"), 0, index.file.size_bytes // 8))


def _megatron_ends(candidate: Candidate, file: TokenFile) -> DocumentEnds | None:
    index = megatron.parse_index(candidate)
    if not index or megatron.bytes_by_last_offset(candidate, index) != file.stored.size_bytes:
        return None  # its offsets have wrapped
    count, shift = index.num_sequences, index.dtype.itemsize.bit_length() - 1
    ends = DocumentEnds(candidate.path, file.num_tokens, max(0, count - 1), shift=shift)
    if is_one_sequence_each(candidate, index, file):
        return ends._replace(first_byte=index.offsets_byte + 8 * bool(count))
    assert index.num_documents
    return ends._replace(
        num_ends=index.num_documents - 1,
        first_byte=index.documents_byte + 8,
        offsets_byte=index.offsets_byte,
        num_sequences=count,
    )


def is_one_sequence_each(candidate: Candidate, index: megatron.Index, file: TokenFile) -> bool:
    """Whether every document is one sequence. Then a search needs to read only the offsets."""
    if index.num_documents is None or not index.num_sequences:
        return True
    layout = Layout("index", np.dtype("<i8"), index.documents_byte, index.num_documents + 1)
    firsts = read_sample(candidate.read, layout, _SAMPLE_NUMBERS)
    if len(firsts) < 2 or firsts[0] != 0 or firsts[-1] > index.num_sequences:
        raise damage_error(candidate.path, file.num_tokens)
    places = [np.arange(r.start, r.stop) for r in sample_ranges(layout.num_tokens, _SAMPLE_NUMBERS)]
    return index.num_documents == index.num_sequences and np.array_equal(firsts, np.hstack(places))


def _datatrove_ends(candidate: Candidate, file: TokenFile) -> DocumentEnds | None:
    count, rest = divmod(candidate.file.size_bytes, 8)
    last = candidate.integer_at(8 * count - 8, 8) if count else 0
    # Its tokens are counted by its `.metadata`, so an index that ends early has been cut short.
    if rest or last != file.num_tokens:
        raise damage_error(candidate.path, file.num_tokens)
    return DocumentEnds(candidate.path, file.num_tokens, max(0, count - 1))
