"""URLs and `storage_options` as users write them. Nothing here makes a request."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from .. import _checks
from ..errors import PipelineDataError, RecipeError

SCHEMES = ("s3", "gs", "az", "https", "http")
SIGNED_URLS_VARIABLE = "PIPELINE_DATA_SIGNED_URLS"

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# An @ follows the first /, ? or #. What stands before is no host, or what follows may be one.
_UNCLEAR_LOGIN = re.compile(
    r"https?://(?:[^/?#@\[]*:(?!\d+[/?#])[^/?#@]*[/?#].*@"
    r"|[^/?#]*[/?#].*@(?:[\w.-]+\.[a-z]{2,}|[\d.]{7,}|localhost|[\w.-]+:\d+)/)",
    re.I | re.S,
)
_INNER_URL = re.compile(r"[\s,;]\w+://")
# `urlsplit` cannot read these: "?" is also a glob's wildcard, and a secret key may have a slash.
_BUCKET_URL = re.compile(
    r"(.*?://)(?:([^/]*|[^/:]*:[^@]*)@)?(.*?)"
    r"(?:\?((?:[^?]*&)?(?:x-amz-|x-goog-|sig=|signature=|token=).*))?",
    re.I | re.S,
)
_SECRET_OPTION = re.compile(r"key|secret|token|password|credential|sas|signature|auth", re.I)
# The fields of a query that change when a URL is signed again. Azure's have short names.
_SIGNING_FIELD = re.compile(r"s[a-z]{1,4}=|[^=]*(x-amz|x-goog|sig|token|expir|policy|key)", re.I)


class Options(NamedTuple):
    """`storage_options` with their defaults. docs/reference/object_storage.md explains them."""

    endpoint: str | None = None
    region: str | None = None
    profile: str | None = None
    account: str | None = None
    anonymous: bool = False
    requester_pays: bool = False
    virtual_hosted: bool = False
    max_requests: int = 64
    retry_seconds: float = 300
    stall_seconds: float = 10
    hedge_seconds: float = 0.3


class Secrets(NamedTuple):
    """The parts of a URL that give access to it. Either may be empty."""

    user_info: str
    query: str


# By the URL without them. They stay in this process, because nothing that is pickled holds them.
_secrets: dict[str, Secrets] = {}
_is_unsafe_fork = False


def is_url(path: object) -> bool:
    """Also true for a scheme that is not supported, so that it gets an error of its own."""
    return isinstance(path, str) and bool(_URL.match(path))


def trimmed(path: str) -> str:
    """A URL loses the blanks round it. In a local name they may be meant."""
    bare = re.sub(r"^[\s\ufeff\u200b]+|\s+$", "", path)
    return bare if is_url(bare) else path


def is_web(url: str) -> bool:
    return url[:8].lower().startswith(("https://", "http://"))


def root_of(path: str) -> str:
    """The scheme and the bucket or host of an absolute path, or "" for a local one."""
    return "" if path.startswith("/") or not is_url(path) else "/".join(path.split("/")[:3])


def split_secrets(url: str) -> tuple[str, Secrets]:
    if is_web(url):
        scheme, authority, path, query, _ = urlsplit(url)
        user_info, _, host = authority.rpartition("@")
        return f"{scheme}://{host}{path}", Secrets(user_info, query)
    if not (match := is_url(url) and _BUCKET_URL.fullmatch(url)):
        return url, Secrets("", "")
    scheme, user_info, rest, query = match.groups("")
    return scheme.lower() + rest, Secrets(user_info, query)


def _has_unclear_login(url: str) -> bool:
    try:
        split_secrets(url)
    except ValueError:  # such as for a bracket. Its text may show the password.
        return True
    return bool(_UNCLEAR_LOGIN.match(url))


def without_secrets(url: str) -> str:
    """`url` without its user info and its signed query. A local path is returned as it is."""
    is_clear = is_url(url) and not (_has_unclear_login(url) or _INNER_URL.search(url))
    return split_secrets(url)[0] if is_clear else re.sub(r"(?s)(?<=://).*", "...", url)


def set_secrets_aside(url: str) -> str:
    """`without_secrets(url)`, which this process will then request with those secrets."""
    url = trimmed(url)
    if _has_unclear_login(url):
        raise RecipeError(
            "A URL has an @ after what may be a password, so it is not clear where its host "
            "begins. In a password write / as %2F, # as %23, ? as %3F, @ as %40, and so on. In a "
            "path write @ as %40."
        )
    if _INNER_URL.search(url) if is_url(url) else "://" in url and not os.path.lexists(url):
        raise RecipeError(
            f"{_checks.shown(url)} has a URL after other text. Give each URL as a path of its own."
        )
    plain, secrets = split_secrets(url)
    if not any(secrets):
        return plain
    if not is_web(plain):
        raise RecipeError(
            f"{plain} is given with keys or a signature in it. Leave them out, and put the "
            "credentials into the environment. A signed URL must start with https://."
        )
    known = _secrets.get(plain, secrets)
    fields = set(known.query.split("&")) ^ set(secrets.query.split("&"))
    if not all(_SIGNING_FIELD.match(field) for field in fields if field):
        raise RecipeError(
            f"{plain} is given with two different queries. A query may be a secret, so it is not "
            "a part of a file's name. Use URLs whose paths tell the files apart."
        )
    _secrets[plain] = secrets
    return plain


def secrets_set_aside() -> Mapping[str, Secrets]:
    return _secrets


def check_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """`storage_options` as a plain dict, sorted by key. No error shows a value that is text."""
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise TypeError(f"storage_options must be a dict, not a {type(options).__name__}.")
    return {name: _check_option(name, options[name]) for name in sorted(options, key=str)}


def _check_option(name: str, value: Any) -> Any:
    if name not in Options._fields:
        if name != "skip_signature" and _SECRET_OPTION.search(str(name)):
            raise RecipeError(
                f"storage_options must not hold {name!r}, because recipes are logged and saved. "
                "Put credentials into the environment (such as AWS_ACCESS_KEY_ID and "
                'AWS_SECRET_ACCESS_KEY), or into an AWS profile that "profile" names.'
            )
        raise RecipeError(
            f"storage_options has no {name!r}.{_checks.nearest(name, Options._fields)} "
            f"Its keys are {', '.join(Options._fields)}."
        )
    label, default = f"{name} in storage_options", Options._field_defaults[name]
    if isinstance(default, bool):
        return _checks.flag(label, value)
    if name == "max_requests":
        return _checks.integer(label, value, 1, 4096, error=RecipeError)
    if default is not None:
        seconds = _checks.amount(label, value, error=RecipeError)
        if not seconds and name != "retry_seconds":
            raise RecipeError(f"{label} must be above 0.")
        return seconds
    if not isinstance(value, str):
        raise TypeError(f"{label} must be a string, not a {type(value).__name__}.")
    if name == "endpoint" and not re.fullmatch(r"https?://[^\s/@?#][^\s@?#]*", value):
        raise RecipeError(
            f"{label} must be like https://host or http://host:9000, with no keys and no query."
        )
    return value


def refuse_unsafe_fork(url: str) -> None:
    """obstore's threads do not survive a fork, and a request in the child would wait for ever."""
    if _is_unsafe_fork:
        raise PipelineDataError(
            f"{url} cannot be read in this process, which was forked from one that uses object "
            'storage. Start workers with spawn: DataLoader(..., multiprocessing_context="spawn").'
        )


def _note_fork() -> None:
    global _is_unsafe_fork
    _is_unsafe_fork = "obstore" in sys.modules  # whoever has imported it


os.register_at_fork(after_in_child=_note_fork)
