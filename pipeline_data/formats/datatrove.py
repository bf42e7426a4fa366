"""datatrove's format: `X.ds` holds the tokens, and `X.ds.metadata` or `X.ds.index` their number."""

import re

import numpy as np

from ..errors import TokenFileError
from ..storage.arrays import Layout
from ..storage.cached import CachedStore
from .candidate import Candidate, check_size, open_candidate

# The tokenizer's name, then "|2" or "|4" for the bytes of a token; on the next line, their number.
_METADATA = re.compile(rb"(?:.*\|([24])|[^|\n]*)\s*?\n\s*(\d{1,19})\s*?(\n|$)")


def parse(candidate: Candidate) -> Layout | None:
    store, path = candidate.store, candidate.path
    if not path.endswith(".ds"):
        return None
    if store.kind(side_file := path + ".metadata"):
        if not (match := _METADATA.match(_metadata(store, side_file))):
            raise TokenFileError(
                f"{side_file} must hold `tokenizer|2` or `tokenizer|4`, then a line with the "
                "number of tokens. It is damaged: copy it again."
            )
        item_bytes, num_tokens = int(match[1] or 2), int(match[2])
    elif store.kind(side_file := path + ".index"):
        with open_candidate(store, side_file) as index:  # the uint64 end of each document
            num_tokens = index.integer_at(max(0, index.file.size_bytes - 8), 8)
        item_bytes = 4 if candidate.file.size_bytes > 2 * num_tokens else 2
    else:
        return None
    layout = Layout("datatrove", np.dtype(f"<u{item_bytes}"), 0, num_tokens)
    return check_size(candidate, layout, side_file)


def tokenizer_name(store: CachedStore, path: str) -> str | None:
    if not store.kind(side_file := path + ".metadata"):
        return None
    line = _metadata(store, side_file).decode("utf-8-sig", "replace").partition("\n")[0].strip()
    name = re.sub(r"\|[24]$", "", line)
    return None if name in ("", "Unknown Tokenizer") else name


def _metadata(store: CachedStore, path: str) -> bytes:
    def head() -> bytes:
        with open_candidate(store, path) as metadata:
            return metadata.head

    return store.remember(path, head)
