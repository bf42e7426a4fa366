"""The recipe that `tokenize` leaves beside its shards."""

from typing import Any

from ...corpus.selection import MOST_DOCUMENTS
from ...formats.manifest import Manifest
from ...tokens.recipe_file import assignment

_SEQ_LEN = 1024
_BATCH_SIZE = 32


def recipe_text(manifest: Manifest) -> str:
    """It lists the shards and uses no glob, so that a shard lost in a copy is an error."""
    sources: dict[str, list[dict[str, Any]]] = {}
    for shard in manifest.shards:
        sources.setdefault(shard.get("source", "text"), []).append(shard)
    has_masks = "targets" in manifest.shards[0]
    seq_len = _whole_seq_len(manifest) if has_masks else _window_seq_len(sources)
    lines = [
        "# Set seq_len and global_batch_size for your model. Paths are relative to this file.",
        assignment("seq_len", seq_len),
        assignment("global_batch_size", _BATCH_SIZE),
    ]
    for key in ("eot_token_id", "vocab_size"):
        if (value := getattr(manifest, key)) is not None:
            lines.append(assignment(key, value))
    for name, shards in sources.items():
        lines += ["", "[[sources]]", assignment("name", name)]
        if has_masks:
            lines += _packing(max(shard["longest"] for shard in shards))
            # A folder that an earlier release began must end with the order that it would have had.
            count = sum(shard["documents"] for shard in shards)
            if not manifest.is_of_earlier_release and count <= MOST_DOCUMENTS:
                lines.append(assignment("shuffle", "documents"))
        elif manifest.eot_token_id is None:
            lines.append('boundaries = "index"  # no token marks the ends of documents')
        lines.append(assignment("paths", [f"{shard['name']}.bin" for shard in shards]))
    return "\n".join(lines) + "\n"


def _window_seq_len(sources: dict[str, list[dict[str, Any]]]) -> int:
    """Short enough that the corpus fills a step, and that every source has a row."""
    seq_len = _SEQ_LEN
    while seq_len > 1:
        rows = [sum((s["tokens"] - 1) // seq_len for s in shards) for shards in sources.values()]
        if sum(rows) >= _BATCH_SIZE and all(rows):
            break
        seq_len //= 2
    return seq_len


def _whole_seq_len(manifest: Manifest) -> int:
    """The power of two that holds the longest document."""
    longest: int = max(shard["longest"] for shard in manifest.shards)
    return 1 << (longest - 1).bit_length()


def _packing(longest: int) -> list[str]:
    return [
        'packing = "whole"',
        f"# The longest document has {longest:,} tokens. If seq_len is less, overlong must say",
        '# whether to "drop" or "truncate" the documents that do not fit a row. "split" would',
        "# train on answers without their questions.",
        '# overlong = "drop"',
    ]
