"""The names by which loss masks are known, and by which they are paired with their tokens."""

import re
from posixpath import basename, dirname, join

from ..errors import TokenFileError

# In a name, the word for the mask and the word for its tokens: open-instruct's, then OLMo's.
_WORDS = {"labels_mask": "token_ids", "label_mask": "input_ids"}
_PAIRED_MASK = re.compile(rf"({'|'.join(_WORDS)})(?=(_part_\d+)?\.npy$)")
_PAIRED_TOKENS = re.compile(rf"({'|'.join(_WORDS.values())})(?=(_part_\d+)?\.npy$)")
_OPEN_INSTRUCT_TOKENS = re.compile(r"/token_ids_part_\d+\.npy$")
_NEOX_LABELS = re.compile(r"_label_document\.bin$")


def is_mask(path: str) -> bool:
    return path.endswith(".loss") or bool(tokens_of(path))


def is_open_instructs(token_path: str) -> bool:
    """It writes a mask for every such file."""
    return bool(_OPEN_INSTRUCT_TOKENS.search(token_path))


def is_neox_labels(path: str) -> bool:
    return bool(_NEOX_LABELS.search(path))


def tokens_of(mask_path: str) -> str | None:
    """`token_ids_part_0.npy` for `labels_mask_part_0.npy`."""
    if not mask_path.endswith(".npy"):
        return None
    name, count = _PAIRED_MASK.subn(lambda word: _WORDS[word[0]], basename(mask_path))
    return join(dirname(mask_path), name) if count else None


def stem_of(mask_path: str) -> str:
    """The name of its tokens, if it has a known kind of name. Otherwise its own."""
    return tokens_of(mask_path) or mask_path.removesuffix(".loss")


def _paired_mask_of(token_path: str) -> str | None:
    """The reverse of `tokens_of`."""
    masks = {tokens: mask for mask, tokens in _WORDS.items()}
    name, count = _PAIRED_TOKENS.subn(lambda word: masks[word[0]], basename(token_path))
    return join(dirname(token_path), name) if count else None


def masks_of(token_path: str) -> list[str]:
    """The names that the mask of a file may have, beside it."""
    names = [token_path + ".loss"]
    if token_path.endswith(".npy") and (paired := _paired_mask_of(token_path)):
        names.append(paired)
    if token_path.endswith("_document.bin") and not is_neox_labels(token_path):
        stem = token_path.removesuffix("_document.bin")
        names += dict.fromkeys(
            f"{s}_label_document.bin" for s in (stem, stem.removesuffix("_text"))
        )
    return names


def refuse_mask(path: str) -> None:
    if is_mask(path):
        raise mask_error(path)


def mask_error(path: str) -> TokenFileError:
    return TokenFileError(
        f"{path} is a loss mask, not a file of tokens. Name its tokens in paths, and the mask in "
        "loss_mask_paths. If it does hold tokens, rename it."
    )
