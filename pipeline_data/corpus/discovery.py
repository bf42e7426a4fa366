"""From a file, a Megatron prefix, a folder or a glob to the token files that it names."""

import glob
import re
from collections.abc import Collection, Iterator
from posixpath import basename

from .._allow import Report, doubt, raise_error
from ..errors import TokenFileError
from ..formats.manifest import ORIGINS_ENDING
from ..formats.mask_names import is_mask
from ..formats.megatron import data_path, lone_index_error
from ..storage.cached import CachedStore
from ..storage.paths import sort_key
from ..storage.search import Search
from ..storage.store import Kind, Store
from .shards import incomplete_folders

_PASSED_OVER_ENDINGS = (
    *(".idx", ".index", ".metadata", ".loss", ".ends", ".costs", ORIGINS_ENDING),
    *(".json", ".md", ".txt", ".toml", ".yaml", ".yml", ".csv.gz"),
    *(".jinja", ".j2", ".model", ".tiktoken", ".py", ".log"),
    *("_idx.npy", "_index.npy"),
)
_PASSED_OVER_NAMES = {"meta.pkl", "_success", "readme", "license", "thumbs.db", "desktop.ini"}
_MEGATRON_CACHE = re.compile(
    r"(-(document|sample|shuffle|dataset|dataset_sample)|[0-9a-f]{32}(_sample)?)_index\.npy$"
    r"|_(doc|sample|shuffle)_idx\.npy$"
)
_HELD_OUT_WORDS = {"val", "valid", "validation", "test"}


def find_token_files(store: CachedStore, pattern: str, report: Report = raise_error) -> list[str]:
    """The token files that an absolute `pattern` names, in order.

    A fault after which the search can go on is passed to `report`, which by default raises it.
    """
    search = Search(store)
    if store.kind(pattern) is Kind.FOLDER:
        candidates = search.files(pattern)
        if store.has_file(pattern + ".idx"):
            # By default Megatron keeps its cache in a folder that is named like the prefix.
            if not any(map(_may_hold_tokens, candidates)):
                return [data_path(store, pattern)]
            raise TokenFileError(
                f"{pattern} is both a folder and a Megatron prefix. "
                f"Name the one that you mean: {pattern}/* or {pattern}.bin"
            )
    elif store.kind(named := data_path(store, pattern)) or not glob.has_magic(pattern):
        return [named]
    else:
        candidates = search.files(pattern) | _matching_prefixes(store, search, pattern)
    paths = sorted(filter(_may_hold_tokens, candidates), key=sort_key)
    faults = [*incomplete_folders(store, pattern, candidates), *_lone_indexes(store, candidates)]
    for error in (*faults, *_passed_arrays(pattern, candidates)):
        report(error)
    if not paths:
        passed = (
            f" (only side files and companions, such as {min(candidates)})" if candidates else ""
        )
        raise TokenFileError(
            f"{pattern} matches no token file{passed}. Check the path, and that it is mounted."
        )
    root = search.root(pattern)
    if mixed := mixed_splits([path.removeprefix(root).lstrip("/") for path in paths]):
        message = (
            f"{pattern} holds training data ({mixed[0]}) beside held-out data ({mixed[1]}). Narrow "
            "it to one of them, with a glob such as *train*. To read both, name each in a list."
        )
        report(TokenFileError(message))
    return paths


def find_mask_files(store: CachedStore, pattern: str) -> list[str]:
    """The files that an absolute pattern of `loss_mask_paths` names, in order."""
    if store.kind(pattern) is Kind.FOLDER or glob.has_magic(pattern):
        found = Search(store).files(pattern)
        if masks := sorted(filter(is_mask, found), key=sort_key):
            return masks
    return find_token_files(store, pattern)


def _passed_arrays(pattern: str, candidates: Collection[str]) -> Iterator[TokenFileError]:
    for path in sorted(candidates):
        if path.lower().endswith(("_idx.npy", "_index.npy")) and not _MEGATRON_CACHE.search(path):
            yield doubt(
                "missing_files",
                f"{pattern} leaves out {path}, because its name is like that of an index. If it "
                "holds tokens, name each file in a list. Otherwise narrow the pattern.",
            )


def _matching_prefixes(store: Store, search: Search, pattern: str) -> dict[str, Kind]:
    """A glob such as `web-?_text` names the `.bin` of each prefix that it matches.

    If it also matches other things, only a `.bin` with its `.idx` counts as a prefix.
    """
    if pattern.endswith(("*", "*.bin")):  # such a glob has matched them already
        return {}
    matches_others = bool(search.matches(pattern))
    data_files = {
        path: kind
        for path, kind in search.files(pattern + ".bin").items()
        if not matches_others or store.kind(path.removesuffix(".bin") + ".idx")
    }
    return data_files | search.files(pattern + ".idx")  # so that a lone index is noticed


def _may_hold_tokens(path: str) -> bool:
    name = basename(path).lower()
    return not (
        name.startswith(".") or name.endswith(_PASSED_OVER_ENDINGS) or name in _PASSED_OVER_NAMES
    )


def _lone_indexes(store: Store, candidates: Collection[str]) -> Iterator[TokenFileError]:
    """An index without its token file shows that a copy of the corpus is incomplete."""
    for path in sorted(candidates):
        for index_ending, data_ending in ((".idx", ".bin"), (".ds.index", ".ds")):
            stem = path.removesuffix(index_ending)
            if stem == path or stem in candidates or stem + data_ending in candidates:
                continue
            if not store.kind(stem + data_ending):
                yield lone_index_error(path, stem + data_ending)


def mixed_splits(names: Collection[str]) -> tuple[str, str] | None:
    """A name that says it is for training and one that says it is held out, if there are both."""
    words_of = {name: re.findall(r"[a-z]+", _words_apart(name).lower()) for name in names}
    # A word that all names have, as in train_test_split/, does not mark a file as held out.
    shared = {word: min(w.count(word) for w in words_of.values()) for word in _HELD_OUT_WORDS}
    is_held_out = {
        name: any(words.count(word) > count for word, count in shared.items())
        for name, words in words_of.items()
    }
    held_out = [name for name in names if is_held_out[name]]
    training = [n for n in names if not is_held_out[n] and {"train", "training"} & {*words_of[n]}]
    return (training[0], held_out[0]) if held_out and training else None


def _words_apart(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
