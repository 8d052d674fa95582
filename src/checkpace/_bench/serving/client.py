"""Requests to the server under test. No proxy is used, and no redirect followed."""

import codecs
import http.client
import socket
import statistics
from contextlib import closing
from pathlib import Path
from time import perf_counter
from typing import NamedTuple
from urllib.parse import urlsplit

from checkpace._core.errors import InputError, quote
from checkpace._core.parallel import in_parallel

_LARGEST_BYTES = 64 * 2**20
_PASSING = (202, 429, 500, 502, 503, 504)


class Failure(Exception):
    """The server or the system failed. The message is a sentence or more."""


class NotYet(Failure):
    """Waiting may help."""


class Broken(NotYet):
    """The request itself fails, which may pass, but not after long."""


class Served(NamedTuple):
    latency_s: float
    slowest_s: float
    requests_per_s: float


def read_request(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            body = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"--request {path} cannot be read: {error.strerror}. Give a file with a request's body."
        ) from None
    if not 0 < len(body) <= _LARGEST_BYTES:
        raise InputError(f"--request {path} is empty, or over 64 MiB. Give one request's body.")
    return body.removeprefix(codecs.BOM_UTF8)


def check_url(url: str, flag: str) -> str:
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not (sound and url.isascii() and url.isprintable()) or " " in url or parts.username:
        raise InputError(
            f"{flag} {quote(url, 200)} is not a plain URL. Write it like http://127.0.0.1:8000/health"
        )
    return url


class Client:
    def __init__(self, ready: str, url: str, body: bytes | None, timeout_s: float) -> None:
        self.ready, self._url, self._body, self._timeout_s = ready, url, body, timeout_s

    def is_taken(self) -> bool:
        """Whether anything listens at the server's address."""
        parts = urlsplit(self.ready)
        port = parts.port or (443 if parts.scheme == "https" else 80)
        try:
            socket.create_connection((parts.hostname, port), timeout=2).close()
        except OSError:
            return False
        return True

    def first_answer(self, timeout_s: float) -> bytes:
        if self._url != self.ready or self._body is None:
            try:
                answer = _exchange(self.ready, None, timeout_s)
            except Failure as error:
                # Some servers say 400 or 404 while they load.
                raise NotYet(str(error)) from None
            if self._url == self.ready:
                return answer
        return _exchange(self._url, self._body, timeout_s)

    def serve(self, requests: int, concurrency: int) -> tuple[Served, list[bytes]]:
        """Also the first answer and the last."""

        def one(number: int) -> tuple[float, bytes]:
            began = perf_counter()
            answer = _exchange(self._url, self._body, self._timeout_s)
            return perf_counter() - began, answer * (number in (0, requests - 1))

        began = perf_counter()
        times, answers = zip(*in_parallel(one, range(requests), concurrency), strict=True)
        rate = requests / (perf_counter() - began)
        return Served(statistics.median(times), max(times), rate), [answers[0], answers[-1]]


def _exchange(url: str, body: bytes | None, timeout_s: float) -> bytes:
    """On a connection of its own, so that none is open when the snapshot is taken."""
    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    method, headers = "GET" if body is None else "POST", {"Connection": "close"}
    if body is not None:
        is_json = body.lstrip().startswith((b"{", b"["))
        headers["Content-Type"] = "application/json" if is_json else "application/octet-stream"
    target = (parts.path or "/") + f"?{parts.query}" * bool(parts.query)
    try:
        with closing(kind(parts.netloc, timeout=timeout_s)) as connection:
            connection.request(method, target, body, headers)
            with connection.getresponse() as reply:
                answer = reply.read(_LARGEST_BYTES + 1)
    except (OSError, http.client.HTTPException) as error:
        raise NotYet(f"{method} {url} got no answer ({error}).") from None
    said = (
        f"{method} {url} gave {reply.status} {quote(answer[:200].decode(errors='replace'), 120)}."
    )
    if reply.status in _PASSING:
        raise Broken(said) if reply.status == 500 and body else NotYet(said)
    if not 200 <= reply.status < 300:
        raise Failure(f"{said} Check --request, and --request-url, which says where it goes.")
    if len(answer) > _LARGEST_BYTES:
        raise Failure(f"{method} {url} gave over 64 MiB. Ask for a shorter answer.")
    return answer
