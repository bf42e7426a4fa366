"""From what a user names (a file, a Megatron prefix, a folder, a glob) to the paths of files."""

import difflib
import glob
import os
import re
from collections.abc import Callable, Iterator

from ..errors import TokenFileError

PathLike = str | os.PathLike[str]

_PASSED_OVER_ENDINGS = (
    *(".idx", ".index", ".metadata", ".loss"),
    *(".json", ".md", ".txt", ".toml", ".yaml", ".yml", ".csv.gz"),
    *("_idx.npy", "_index.npy"),
)
_PASSED_OVER_NAMES = {"meta.pkl", "_success", "readme", "license", "thumbs.db", "desktop.ini"}
_HELD_OUT_WORDS = {"val", "valid", "validation", "test"}


def absolute(path: PathLike) -> str:
    """`path` with `~` expanded. Links stay, except before a `..`, whose meaning rests on them."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"A path must be a string or a Path, not {path!r}.")
    parts = os.path.expanduser(os.fsdecode(path)).split(os.sep)
    if os.pardir in parts:
        rest = len(parts) - parts[::-1].index(os.pardir)
        parts[:rest] = [os.path.realpath(os.sep.join(parts[:rest])).rstrip(os.sep), ""]
    return os.path.abspath(os.sep.join(parts))


def sort_key(path: str) -> list[bytes]:
    """The same in every locale, and unchanged when the folder of a corpus is renamed."""
    return os.fsencode(path).split(b"/")


def data_path(path: str) -> str:
    """The file that holds the tokens, when `path` may be a Megatron prefix or index."""
    if os.path.lexists(path + ".idx") and not os.path.isfile(path):
        path += ".idx"
    elif os.path.lexists(path + ".bin") and not os.path.lexists(path):
        return path + ".bin"
    if not path.endswith(".idx"):
        return path
    data = path.removesuffix(".idx") + ".bin"
    if not os.path.lexists(data) and os.path.lexists(path):
        raise TokenFileError(f"{path} is an index whose tokens are missing. Copy {data} too.")
    return data


def _raise(error: TokenFileError) -> None:
    raise error


def find_token_files(pattern: str, report: Callable[[TokenFileError], None] = _raise) -> list[str]:
    """The files that an absolute `pattern` names, in order.

    `report` gets the faults after which the search can go on.
    """
    if os.path.isdir(pattern) and not _is_megatrons_cache(pattern):
        if os.path.lexists(pattern + ".idx"):
            raise TokenFileError(
                f"{pattern} is both a folder and a Megatron prefix. "
                f"Name the one that you mean: {pattern}/* or {pattern}.bin"
            )
        root, matches = pattern, [pattern]
    elif os.path.lexists(named := data_path(pattern)) or not re.search(r"[*?[]", pattern):
        return [named]
    else:
        root, matches = expand_glob(pattern)
        if not pattern.endswith(("*", "*.bin")):  # which match the files of their prefixes too
            prefixed = expand_glob(pattern + ".bin")[1]
            matches += [p for p in prefixed if not matches or os.path.lexists(p[:-4] + ".idx")]
    candidates = {path for match in matches for path in files_under(match)}
    for error in _lone_indexes(candidates):
        report(error)
    paths = sorted(filter(_may_hold_tokens, candidates), key=sort_key)
    if not paths:
        passed = (
            f" (only side files and companions, such as {min(candidates)})" if candidates else ""
        )
        raise TokenFileError(
            f"{pattern} matches no token file{passed}. Check the path, and that it is mounted."
        )
    for error in _mixed_splits(pattern, [path.removeprefix(root) for path in paths]):
        report(error)
    return paths


def unreadable(path: str, error: OSError) -> TokenFileError:
    """The error for a file or folder that the system would not give."""
    if not isinstance(error, FileNotFoundError):
        cure = "Check its permissions and its file system."
        return TokenFileError(f"{path} cannot be read: {error.strerror}. {cure}")
    if os.path.islink(path):
        return TokenFileError(
            f"{path} is a link to {os.readlink(path)}, which does not exist. Mend or remove it."
        )
    folder, name = os.path.split(path)
    near = difflib.get_close_matches(name, glob.glob("*", root_dir=folder), n=1, cutoff=0.8)
    offer = f" Did you mean {near[0]}?" if near else ""
    return TokenFileError(f"{path} does not exist. Check the path, and that it is mounted.{offer}")


def expand_glob(pattern: str) -> tuple[str, list[str]]:
    """The folders that exist are taken literally, even if they are named like `run[2]`."""
    root = pattern
    while not os.path.isdir(root):
        root = os.path.dirname(root)
    rest = pattern.removeprefix(root).lstrip(os.sep)
    matches = glob.glob(rest, root_dir=root, recursive=True)
    return root, [os.path.join(root, match) for match in matches]


def files_under(path: str, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """`path` itself or, if it is a folder, all in it that is not hidden."""
    if not os.path.isdir(path):
        yield path
    elif (real_path := os.path.realpath(path)) not in ancestors:  # else a link leads in a circle
        try:
            names = os.listdir(path)
        except OSError as error:
            raise unreadable(path, error) from None
        ancestors |= {real_path}
        for name in names:
            if not name.startswith("."):
                yield from files_under(os.path.join(path, name), ancestors)


def _is_megatrons_cache(folder: str) -> bool:
    """By default Megatron keeps its indexes in a folder that is named like the prefix."""
    return os.path.lexists(folder + ".idx") and not any(map(_may_hold_tokens, files_under(folder)))


def _may_hold_tokens(path: str) -> bool:
    name = os.path.basename(path).lower()
    return not (
        name.startswith(".") or name.endswith(_PASSED_OVER_ENDINGS) or name in _PASSED_OVER_NAMES
    )


def _lone_indexes(candidates: set[str]) -> Iterator[TokenFileError]:
    """An index without its tokens is the trace of a file that was not copied."""
    for path in sorted(candidates):
        for index_ending, data_ending in ((".idx", ".bin"), (".ds.index", ".ds")):
            stem = path.removesuffix(index_ending)
            if stem == path or stem in candidates or stem + data_ending in candidates:
                continue
            if not os.path.lexists(stem + data_ending):
                yield TokenFileError(
                    f"{path} is an index whose tokens are missing. "
                    f"Copy {stem + data_ending} too, or remove the index."
                )


def _mixed_splits(pattern: str, names: list[str]) -> Iterator[TokenFileError]:
    words_of = {name: re.findall(r"[a-z]+", _words_apart(name).lower()) for name in names}
    # What all names share, as in train_test_split/, tells nothing.
    shared = {word: min(w.count(word) for w in words_of.values()) for word in _HELD_OUT_WORDS}
    is_held_out = {
        name: any(words.count(word) > count for word, count in shared.items())
        for name, words in words_of.items()
    }
    held_out = [name for name in names if is_held_out[name]]
    training = [n for n in names if not is_held_out[n] and {"train", "training"} & {*words_of[n]}]
    if held_out and training:
        yield TokenFileError(
            f"{pattern} holds training data ({training[0].lstrip(os.sep)}) beside held-out data "
            f"({held_out[0].lstrip(os.sep)}). Narrow it to one of them, with a glob such as "
            "*train*. To read both, name each in a list."
        )


def _words_apart(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
