"""Send requests to the server under test. No proxy is used, and no redirect is followed."""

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
from checkpace._core.threads import in_parallel

_MAX_BODY_BYTES = 64 * 2**20
_RETRY_STATUSES = (202, 429, 500, 502, 503, 504)


class ServingError(Exception):
    """The server or the snapshot system failed. The message is in whole sentences."""


class NotReady(ServingError):
    """The server did not answer, but may yet."""


class RequestRaised(NotReady):
    """The server met an error in the request itself. That may pass, but is not awaited for long."""


class RequestTimes(NamedTuple):
    """These are the times of one run's requests. The latency is their median."""

    latency_s: float
    slowest_s: float
    requests_per_s: float


def read_request(path: str) -> bytes:
    """Read the body of the request that --request names."""
    try:
        with Path(path).open("rb") as file:
            body = file.read(_MAX_BODY_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"--request {path} cannot be read: {error.strerror}. Give a file with a request's body."
        ) from None
    if not 0 < len(body) <= _MAX_BODY_BYTES:
        raise InputError(f"--request {path} is empty, or over 64 MiB. Give one request's body.")
    return body.removeprefix(codecs.BOM_UTF8)


def check_url(url: str, flag: str) -> str:
    """Return the URL, or raise `InputError` if a request cannot be sent to it as it stands."""
    if not _is_plain_url(url):
        raise InputError(
            f"{flag} {quote(url, 200)} is not a plain URL. Write it like http://127.0.0.1:8000/health"
        )
    return url


def _is_plain_url(url: str) -> bool:
    if not (url.isascii() and url.isprintable()) or " " in url:
        return False
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and has_address and not parts.username


class Client:
    """Asks the server whether it is ready, and sends it the benchmark's one request."""

    def __init__(
        self, ready_url: str, request_url: str, body: bytes | None, timeout_s: float
    ) -> None:
        self.ready_url, self._request_url = ready_url, request_url
        self._body, self._timeout_s = body, timeout_s

    def is_port_taken(self) -> bool:
        """Tell whether anything listens at the server's address."""
        parts = urlsplit(self.ready_url)
        default_port = 443 if parts.scheme == "https" else 80
        try:
            socket.create_connection((parts.hostname, parts.port or default_port), 2).close()
        except OSError:
            return False
        return True

    def first_answer(self, timeout_s: float) -> bytes:
        """Return the answer to the request if the server is ready, or else raise `NotReady`."""
        if self._request_url != self.ready_url:
            self._ask_if_ready(timeout_s)
        elif self._body is None:
            return self._ask_if_ready(timeout_s)
        return _send(self._request_url, self._body, timeout_s)

    def _ask_if_ready(self, timeout_s: float) -> bytes:
        try:
            return _send(self.ready_url, None, timeout_s)
        except ServingError as error:
            # No status is final here, since some servers say 400 or 404 while they load.
            raise NotReady(str(error)) from None

    def time_requests(self, count: int, concurrency: int) -> tuple[RequestTimes, list[bytes]]:
        """Send the request `count` times. Return the times, and the first and last answers."""

        def time_one(number: int) -> tuple[float, bytes]:
            began = perf_counter()
            answer = _send(self._request_url, self._body, self._timeout_s)
            latency_s = perf_counter() - began
            # To keep every answer could fill the memory.
            return latency_s, answer if number in (0, count - 1) else b""

        began = perf_counter()
        latencies, answers = zip(*in_parallel(time_one, range(count), concurrency), strict=True)
        per_second = count / (perf_counter() - began)
        times = RequestTimes(statistics.median(latencies), max(latencies), per_second)
        return times, [answers[0], answers[-1]]


def _send(url: str, body: bytes | None, timeout_s: float) -> bytes:
    """POST the body, or GET if there is none, and return the answer if the status is a success."""
    method = "GET" if body is None else "POST"
    try:
        status, answer = _exchange(method, url, body, timeout_s)
    except (OSError, http.client.HTTPException) as error:
        raise NotReady(f"{method} {url} got no answer ({error}).") from None
    outcome = f"{method} {url} gave {status} {quote(answer[:200].decode(errors='replace'), 120)}."
    if status == 500 and body:
        raise RequestRaised(outcome)
    if status in _RETRY_STATUSES:
        raise NotReady(outcome)
    if not 200 <= status < 300:
        raise ServingError(
            f"{outcome} Check --request, and --request-url, which says where it goes."
        )
    if len(answer) > _MAX_BODY_BYTES:
        raise ServingError(f"{method} {url} gave over 64 MiB. Ask for a shorter answer.")
    return answer


def _exchange(method: str, url: str, body: bytes | None, timeout_s: float) -> tuple[int, bytes]:
    """Make one request on a connection of its own, so that none is open during a snapshot."""
    parts = urlsplit(url)
    target = parts.path or "/"
    if parts.query:
        target += f"?{parts.query}"
    headers = {"Connection": "close"}
    if body is not None:
        is_json = body.lstrip().startswith((b"{", b"["))
        headers["Content-Type"] = "application/json" if is_json else "application/octet-stream"
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    with closing(connect(parts.netloc, timeout=timeout_s)) as connection:
        connection.request(method, target, body, headers)
        with connection.getresponse() as reply:
            return reply.status, reply.read(_MAX_BODY_BYTES + 1)
