"""What answers the requests that get through: a minimal S3 server, or another server."""

import asyncio
import email.utils
import http.client
import os
import time
from pathlib import Path
from xml.sax.saxutils import escape

from .messages import Request, Response, error


class Buckets:
    """Serves each folder in `root` as a bucket, to read only. It checks no signature.

    Google's XML interface is the same in these requests, and so is a web server's.
    """

    def __init__(self, root: Path, page_keys: int = 1000) -> None:
        self._root, self._page_keys = root, page_keys

    async def answer(self, request: Request) -> Response:
        bucket, _, key = request.path[1:].partition("/")
        if ".." in (bucket, *key.split("/")) or request.method not in ("GET", "HEAD"):
            return error(400, "InvalidRequest")
        if not os.path.isdir(folder := f"{self._root}/{bucket}"):
            return error(404, "NoSuchBucket")
        if not key:
            return self._list(folder, request.query)
        if not os.path.isfile(path := f"{folder}/{key}"):
            return error(404, "NoSuchKey")
        return _get(path, request)

    def _list(self, bucket: str, query: dict[str, str]) -> Response:
        prefix = query.get("prefix", "")
        after = query.get("continuation-token") or query.get("start-after", "")
        keys = set()
        for folder, _, names in os.walk(f"{bucket}/{prefix.rpartition('/')[0]}"):
            start = f"{folder[len(bucket) + 1 :]}/".lstrip("/")
            keys |= {start + name for name in names if (start + name).startswith(prefix)}
        if "delimiter" in query:
            keys = {prefix + "".join(key[len(prefix) :].partition("/")[:2]) for key in keys}
        rest = sorted(key for key in keys if key > after)
        page = rest[: min(self._page_keys, int(query.get("max-keys", 1000)))]
        parts = [_contents(bucket, key) for key in page if not key.endswith("/")]
        parts += [
            f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>"
            for key in page
            if key.endswith("/")
        ]
        parts.append(f"<IsTruncated>{str(page != rest).lower()}</IsTruncated>")
        if page != rest:
            parts.append(f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>")
        return Response(200, body=f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode())


class Forward:
    """Passes requests on to a port of loopback. Their Host stays, so signatures stay valid."""

    def __init__(self, port: int) -> None:
        self._port = port

    async def answer(self, request: Request) -> Response:
        return await asyncio.to_thread(self._ask, request)

    def _ask(self, request: Request) -> Response:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)
        try:
            connection.request(request.method, request.target, headers=request.headers)
            response = connection.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            for name in ("connection", "transfer-encoding"):
                headers.pop(name, None)
            return Response(response.status, headers, response.read())
        finally:
            connection.close()


def _get(path: str, request: Request) -> Response:
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        size, etag = status.st_size, _etag(status)
        if request.headers.get("if-match", etag) != etag:
            return error(412, "PreconditionFailed")
        modified = email.utils.formatdate(status.st_mtime, usegmt=True)
        headers = {"etag": etag, "last-modified": modified}
        if request.method == "HEAD":
            return Response(200, headers | {"content-length": str(size)})
        if "range" not in request.headers:
            return Response(200, headers, file.read())
        first, last = request.headers["range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(0, size - int(last))
        stop = min(int(last) + 1, size) if first and last else size
        if start >= size:
            return error(416, "InvalidRange")
        headers["content-range"] = f"bytes {start}-{stop - 1}/{size}"
        return Response(206, headers, os.pread(file.fileno(), stop - start, start))


def _contents(bucket: str, key: str) -> str:
    status = os.stat(f"{bucket}/{key}")
    modified = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(status.st_mtime))
    return (
        f"<Contents><Key>{escape(key)}</Key><Size>{status.st_size}</Size>"
        f"<LastModified>{modified}</LastModified><ETag>{_etag(status)}</ETag></Contents>"
    )


def _etag(status: os.stat_result) -> str:
    return f'"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_size:x}"'
