"""Requests and responses, with as much of HTTP/1.1 as a client of object storage needs."""

import urllib.parse
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Self


@dataclass
class Request:
    method: str
    target: str  # the path and the query, as they were sent
    headers: dict[str, str]  # by their names in lower case

    @classmethod
    def parse(cls, head: bytes) -> Self:
        first, *lines = head.decode("latin-1").rstrip().split("\r\n")
        method, target, _ = first.split(" ")
        pairs = (line.partition(":") for line in lines)
        return cls(method, target, {name.lower(): value.strip() for name, _, value in pairs})

    @property
    def path(self) -> str:
        return urllib.parse.unquote(self.target.partition("?")[0])

    @property
    def query(self) -> dict[str, str]:
        return dict(urllib.parse.parse_qsl(self.target.partition("?")[2]))


@dataclass
class Response:
    status: int
    headers: dict[str, str] = field(default_factory=dict)  # by their names in lower case
    body: bytes = b""

    def head(self) -> bytes:
        length = {} if "transfer-encoding" in self.headers else {"content-length": len(self.body)}
        headers = length | self.headers
        lines = [f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return "\r\n".join([*lines, "", ""]).encode("latin-1")


def error(status: int, code: str, **details: str) -> Response:
    """An error as S3 words it."""
    fields = "".join(f"<{name}>{value}</{name}>" for name, value in details.items())
    return Response(status, body=f"<Error><Code>{code}</Code>{fields}</Error>".encode())
