"""A server on loopback that delays, spoils and records the answers of a backend."""

import asyncio
import contextlib
import multiprocessing
import random
import socket
import ssl
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from multiprocessing.managers import BaseManager
from typing import NamedTuple, Protocol, Self

from .messages import Request, Response, error

# A client must get past each of these by asking again.
FAULTS = (
    "throttle",  # 503 SlowDown
    "too_many",  # 429
    "server_error",  # 500
    "reset",  # the connection is reset before the answer
    "cut",  # and in the middle of the body
    "stall",  # half of the body comes, and then nothing for `slow_seconds`
    "slow",  # the answer comes after `slow_seconds`
    "short",  # a well-formed answer with half of the range
    "shifted",  # a well-formed answer with another range
    "whole",  # the range is ignored
    "rate_limit",  # 400 ThrottlingException
    "denied",  # 403, for a file that has been opened
    "vanished",  # 404, likewise
)

# For a request: the name of a fault, an answer to give in the backend's place, or None.
Rule = Callable[[Request], str | Response | None]


class Backend(Protocol):
    async def answer(self, request: Request) -> Response: ...


class Record(NamedTuple):
    method: str
    path: str
    range: str | None
    fault: str | None
    num_bytes: int  # of the answer's body
    in_flight: int  # when it came, itself included


class AtRandom:
    """The rule that gives each fault to its share of the requests."""

    def __init__(self, shares: Mapping[str, float], seed: int = 0) -> None:
        self._faults = [*shares, None]
        self._weights = [*shares.values(), 1 - sum(shares.values())]
        self._random = random.Random(seed)

    def __call__(self, request: Request) -> str | None:
        return self._random.choices(self._faults, self._weights)[0]


class Proxy:
    """Serves from a thread until it is closed. It takes only requests that have no body."""

    def __init__(
        self, backend: Backend, tls: ssl.SSLContext | None = None, host: str = "127.0.0.1"
    ) -> None:
        self._backend, self._tls = backend, tls
        self._records: list[Record] = []
        self._in_flight = 0
        self.configure()
        self._socket = socket.create_server((host, 0), backlog=4096)
        self._url = f"{'https' if tls else 'http'}://{host}:{self._socket.getsockname()[1]}"
        self._closed = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve()], daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()

    def url(self) -> str:
        return self._url

    def configure(
        self, rule: Rule | None = None, *, delay_seconds: float = 0, slow_seconds: float = 2
    ) -> None:
        self._rule, self._delay_seconds, self._slow_seconds = rule, delay_seconds, slow_seconds

    def take_records(self) -> list[Record]:
        """The requests since the last call. Each is recorded before it is answered."""
        records, self._records = self._records, []
        return records

    async def _serve(self) -> None:
        server = await asyncio.start_server(
            self._talk, sock=self._socket, ssl=self._tls, backlog=4096
        )
        while not self._closed.is_set():
            await asyncio.sleep(0.05)
        server.close()

    async def _talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ends = (asyncio.IncompleteReadError, asyncio.CancelledError, OSError)
        with contextlib.closing(writer), contextlib.suppress(*ends):
            while True:
                request = Request.parse(await reader.readuntil(b"\r\n\r\n"))
                self._in_flight += 1
                try:
                    await self._answer(request, writer)
                finally:
                    self._in_flight -= 1
                await writer.drain()

    async def _answer(self, request: Request, writer: asyncio.StreamWriter) -> None:
        in_flight, chosen = self._in_flight, self._rule(request) if self._rule else None
        if isinstance(chosen, Response):
            fault, response = None, chosen
        else:
            fault, response = chosen, await self._spoiled(request, chosen)
        body = b"" if request.method == "HEAD" else response.body
        asked = request.headers.get("range")
        self._records.append(
            Record(request.method, request.path, asked, fault, len(body), in_flight)
        )
        await asyncio.sleep(self._slow_seconds if fault == "slow" else self._delay_seconds)
        if fault not in ("reset", "cut", "stall"):
            writer.write(response.head() + body)
            return
        if fault != "reset":
            writer.write(response.head() + body[: len(body) // 2])
            await asyncio.sleep(self._slow_seconds if fault == "stall" else 0.005)
        no_lingering = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, no_lingering
        )
        writer.transport.abort()

    async def _spoiled(self, request: Request, fault: str | None) -> Response:
        if fault == "throttle":
            return error(503, "SlowDown")
        if fault == "too_many":
            return error(429, "TooManyRequests")
        if fault == "server_error":
            return error(500, "InternalError")
        if fault == "rate_limit":
            return error(400, "ThrottlingException")
        if fault in ("denied", "vanished") and "if-match" in request.headers:
            return error(403, "AccessDenied") if fault == "denied" else error(404, "NoSuchKey")
        headers = dict(request.headers)
        if fault == "whole":
            headers.pop("range", None)
        elif fault == "unconditional":  # not among FAULTS: it shows only once an object changes
            headers.pop("if-match", None)
        elif fault == "shifted" and "range" in headers:
            first, last = map(int, headers["range"].removeprefix("bytes=").split("-"))
            shift = -1 if first else 1
            headers["range"] = f"bytes={first + shift}-{last + shift}"
        response = await self._backend.answer(replace(request, headers=headers))
        if fault == "short" and response.status == 206:
            response.headers.pop("content-length", None)
            response.body = response.body[: len(response.body) // 2]
        return response


class _Manager(BaseManager):
    pass


_Manager.register("Proxy", Proxy)


@contextlib.contextmanager
def proxy_apart(backend: Backend) -> Iterator[Proxy]:
    """A proxy in a process of its own, so that it does not share the client's GIL."""
    with _Manager(ctx=multiprocessing.get_context("spawn")) as manager:
        yield manager.Proxy(backend)  # type: ignore[attr-defined]
