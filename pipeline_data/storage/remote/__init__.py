"""The store of buckets and web servers. It is imported only when a URL is used.

this file        what to ask for, and whether the answer is data
request_pool.py  when to ask: the limit in flight, retries, and hedging
clients.py       whom to ask: obstore's clients, with their credentials
listing.py       the names in a folder
failures.py      what a failure means, and how to word it
"""

import contextlib
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, TypeVar

from ...errors import TokenFileError
from ..store import HEAD_BYTES, Kind, OpenFile, Probe, Store, WriteError
from ..urls import (
    SCHEMES,
    Options,
    check_options,
    is_web,
    refuse_unsafe_fork,
    root_of,
    without_secrets,
)
from .clients import Bucket, Client, clients_of
from .failures import Cause, Failure, explained, failure_of
from .listing import list_folder
from .request_pool import RequestPool

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta

_LARGEST_READ_BYTES = 8 << 20  # `OpenFile.read` divides more among several requests

Value = TypeVar("Value")

_stores: dict[tuple[str, Options], "RemoteStore"] = {}


def remote_store(url: str, options: Mapping[str, Any] | None = None) -> "RemoteStore":
    """The process's one store for the bucket or host of `url`, with these `storage_options`."""
    root = root_of(without_secrets(url))
    if not re.fullmatch(rf"({'|'.join(SCHEMES)})://([\w.-]+|\[[\w:]+\])(:\d+)?", root):
        raise TokenFileError(
            f"{without_secrets(url)} is not a URL that can be read. It must start with s3://, "
            "gs://, az:// or https://, and then the whole name of a bucket or a host."
        )
    key = root, Options(**check_options(options))
    # `setdefault` is atomic, and a lock might be held by another thread at a fork.
    return _stores.get(key) or _stores.setdefault(key, RemoteStore(*key))


def forget_stores() -> None:
    """Stores that are made after this read the environment afresh."""
    _stores.clear()


class _Head(NamedTuple):
    size_bytes: int
    version: str
    data: bytes


class RemoteStore(Store):
    """One bucket or web server.

    Every failure that asking again may cure is retried here, for `retry_seconds`.

    Attributes:
        root: Such as "s3://bucket".
        options: The `storage_options`, with their defaults.
        tally: "requests", "retries" and "bytes_fetched" of the calls that bring no tally.
    """

    def __init__(self, root: str, options: Options) -> None:
        self.root, self.options = root, options
        self.tally: Counter[str] = Counter()
        self.max_requests, self._is_web = options.max_requests, is_web(root)
        self._clients = clients_of(root, options)
        self._pool = RequestPool(options)

    def __reduce__(self) -> tuple[Any, ...]:
        given = {name: value for name, value in self.options._asdict().items() if value is not None}
        return remote_store, (self.root, given)

    def kind(self, path: str) -> Kind | None:
        return self.probe(path, True).kind

    def probe(self, path: str, may_be_folder: bool) -> Probe:
        """The kind of `path`, and a file as `open` would give it, since that costs no more.

        A folder is a prefix that has objects. A web server has none.

        To those who may not list, S3 answers "forbidden" for a missing object too. So a path that
        is forbidden counts as missing here, and opening or listing it gives the real cause.
        """
        if not f"{path}/".startswith(f"{self.root}/"):  # such as "s3://bucket" + ".idx"
            return Probe(None)
        if self._is_web and (path.endswith("/") or "*" in path or path == self.root):
            raise _cannot_list(path)
        if path.rstrip("/") == self.root:
            return Probe(Kind.FOLDER)
        answer = Cause.MISSING if path.endswith("/") else self._call(path, _head_or_cause)
        head = answer if isinstance(answer, _Head) else None
        # An empty object may be the marker that some tools leave for a folder.
        may_be_folder &= not (self._is_web or (head and head.size_bytes))
        if may_be_folder and self._call(path, _has_objects):
            return Probe(Kind.FOLDER)
        if head:
            return Probe(Kind.FILE, _RemoteFile(self, path, head, self.tally))
        return Probe(None, is_forbidden=answer is Cause.FORBIDDEN)

    def list(self, folder: str) -> dict[str, Kind]:
        if not isinstance(bucket := self._clients, Bucket):
            raise _cannot_list(folder)
        folder = folder.rstrip("/")

        def ask(_: Client, key: str) -> tuple[dict[str, Kind], int]:
            return list_folder(folder, bucket.for_listing(), key), 0

        # A listing may have any number of pages, so it is never too slow.
        return self._call(folder, ask, is_hedged=False)

    @contextlib.contextmanager
    def open(self, path: str, tally: Counter[str] | None = None) -> Iterator[OpenFile]:
        """One request, which also brings the first `HEAD_BYTES`. Nothing stays open."""
        tally = self.tally if tally is None else tally
        yield _RemoteFile(self, path, self._call(path, _head, tally), tally)

    @contextlib.contextmanager
    def writing(self, path: str) -> Iterator[BinaryIO]:
        if self._is_web:
            raise WriteError(f"{path} is on a web server, which cannot be written to.")
        with tempfile.TemporaryDirectory() as folder:
            with open(Path(folder, "file"), "wb") as file:
                yield file
            try:
                self._call(path, partial(_put, Path(folder, "file")), is_hedged=False)
            except TokenFileError as error:
                raise WriteError(f"Writing has failed. {error}") from None

    def request(
        self,
        path: str,
        version: Hashable,
        offset: int,
        num_bytes: int,
        tally: Counter[str] | None = None,
        *,
        is_urgent: bool = False,
    ) -> Future[bytes]:
        """Exactly these bytes of this version of an object, or a `TokenFileError`.

        It returns at once. Requests start in the order of the calls, the urgent ones first, and
        one that is cancelled before it starts is never made.
        """
        if not num_bytes:
            nothing: Future[bytes] = Future()
            nothing.set_result(b"")
            return nothing
        ask = partial(_range, str(version), offset, offset + num_bytes)
        return self._submit(path, ask, tally, num_bytes=num_bytes, is_urgent=is_urgent)

    def _call(
        self,
        path: str,
        ask: Callable[[Client, str], tuple[Value, int]],
        tally: Counter[str] | None = None,
        *,
        is_hedged: bool = True,
    ) -> Value:
        return self._submit(path, ask, tally, is_urgent=True, is_hedged=is_hedged).result()

    def _submit(
        self,
        path: str,
        ask: Callable[[Client, str], tuple[Value, int]],
        tally: Counter[str] | None,
        **job: Any,
    ) -> Future[Value]:
        refuse_unsafe_fork(path)
        return self._pool.submit(
            path,
            partial(self._attempt, path, ask),
            partial(explained, path, self.options),
            self.tally if tally is None else tally,
            **job,
        )

    def _attempt(
        self, path: str, ask: Callable[[Client, str], tuple[Value, int]]
    ) -> tuple[Value, int]:
        client, key = self._clients.find(path)
        try:
            return ask(client, key)
        except TokenFileError:
            raise
        except Exception as error:
            failure = failure_of(error)
        # Raised out here, it has no link to obstore's error, which shows the signed URL.
        if failure.is_refusal and self._clients.renew(path, client):
            failure = Failure(Cause.PASSING, failure.detail)
        raise failure


class _RemoteFile:
    def __init__(self, store: RemoteStore, path: str, head: _Head, tally: Counter[str]) -> None:
        self.size_bytes, self._head = head.size_bytes, head.data
        self.version: Hashable = head.version
        self._request = partial(store.request, path, head.version, tally=tally, is_urgent=True)

    def read(self, offset: int, num_bytes: int) -> bytes:
        stop = min(offset + num_bytes, self.size_bytes)
        starts = range(max(offset, len(self._head)), stop, _LARGEST_READ_BYTES)
        parts = [self._request(start, min(_LARGEST_READ_BYTES, stop - start)) for start in starts]
        try:
            return b"".join([self._head[offset:stop], *(part.result() for part in parts)])
        finally:
            for part in parts:
                part.cancel()


# Each of the following is one attempt. It returns its value, and how many bytes it has fetched.


def _range(version: str, start: int, stop: int, client: Client, key: str) -> tuple[bytes, int]:
    options: GetOptions = {"range": (start, stop)}
    if not version.startswith("W/"):  # by HTTP's rules, a weak ETag never matches
        options["if_match"] = version
    answer = client.get(key, options=options)
    if _version_of(answer.meta) != version:  # not every server heeds the condition
        raise Failure(Cause.REPLACED)
    return _whole(bytes(answer.bytes()), stop - start), stop - start


def _head(client: Client, key: str) -> tuple[_Head, int]:
    try:
        answer = client.get(key, options={"range": (0, HEAD_BYTES)})
    except Exception as error:
        if not _is_empty(client, key, error):
            raise
        return _Head(0, "", b""), 0
    meta = answer.meta
    data = _whole(bytes(answer.bytes()), min(HEAD_BYTES, meta["size"]))
    return _Head(meta["size"], _version_of(meta), data), len(data)


def _head_or_cause(client: Client, key: str) -> tuple[_Head | Cause, int]:
    """By GET, because an answer to HEAD does not say why it fails, and a URL is signed for GET."""
    try:
        return _head(client, key)
    except Exception as error:
        if (cause := failure_of(error).cause) in (Cause.MISSING, Cause.FORBIDDEN):
            return cause, 0
        raise


def _has_objects(client: Client, key: str) -> tuple[bool, int]:
    try:
        return bool(next(iter(client.list(key, chunk_size=1)), None)), 0
    except Exception as error:
        if failure_of(error).cause is Cause.FORBIDDEN:
            return False, 0
        raise


def _put(source: Path, client: Client, key: str) -> tuple[None, int]:
    client.put(key, source)
    return None, 0


def _is_empty(client: Client, key: str, error: Exception) -> bool:
    """An empty object has no first byte. Some servers refuse the range, and others ignore it."""
    cause = failure_of(error).cause
    return cause is Cause.PAST_THE_END or (
        cause is Cause.RANGE_IGNORED and not client.get(key).meta["size"]
    )


def _whole(data: bytes, num_bytes: int) -> bytes:
    if len(data) != num_bytes:
        raise Failure(Cause.PASSING, f"an answer of {len(data):,} bytes, not {num_bytes:,}")
    return data


def _version_of(meta: "ObjectMeta") -> str:
    """Some web servers have no ETags. Then the size and the time make a weak one."""
    return meta["e_tag"] or f'W/"{meta["size"]} {meta["last_modified"]}"'


def _cannot_list(path: str) -> TokenFileError:
    return TokenFileError(
        f"{path} is a folder or a glob, but a web server cannot list its files. Name each file, "
        'or use s3://, gs:// or az:// (for a public bucket, with "anonymous" in storage_options).'
    )
