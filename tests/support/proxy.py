"""A loopback proxy before an object store, which answers chosen requests with an error."""

import http.client
import threading
import time
from collections.abc import Callable
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]
    bytes: int


@dataclass
class Fault:
    matches: Callable[[Request], bool]
    status: int | None
    """None closes the connection with no reply."""
    body: bytes = b""
    times: float = 1
    delay_s: float = 0
    after_server: bool = False
    """Whether the server carries the request out first, so that only its reply is lost."""


def s3_error(code):
    return f"<Error><Code>{code}</Code><Message>Planted by a test.</Message></Error>".encode()


class Proxy(ThreadingHTTPServer):
    def __init__(self, server_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = server_port
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.faults: list[Fault] = []
        self.requests: list[Request] = []
        self._lock = threading.Lock()

    @property
    def bytes_received(self):
        return sum(request.bytes for request in self.requests)

    def fault_for(self, request):
        with self._lock:
            self.requests.append(request)
            for fault in self.faults:
                if fault.times > 0 and fault.matches(request):
                    fault.times -= 1
                    return fault
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        # A client that gives up closes its other connections.
        with suppress(ConnectionError):
            super().handle()

    def relay(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        headers = {name.lower(): value for name, value in self.headers.items()}
        fault = self.server.fault_for(Request(self.command, self.path, headers, len(body)))
        if len(body) < length:
            self.close_connection = True
            return
        if not fault or fault.after_server:
            reply = self.ask_server(headers, body)
        if not fault:
            self.answer(*reply)
            return
        time.sleep(fault.delay_s)
        if fault.status:
            self.answer(fault.status, {"content-length": str(len(fault.body))}, fault.body)
        else:
            self.close_connection = True

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def ask_server(self, headers, body):
        # The Host header is passed on as it is, since the signature covers it.
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as server:
            server.request(self.command, self.path, body or None, headers)
            reply = server.getresponse()
            content = reply.read()
        kept = {name.lower(): value for name, value in reply.getheaders()}
        kept.pop("transfer-encoding", None)
        kept.pop("connection", None)
        kept.setdefault("content-length", str(len(content)))
        if "location" in kept:
            direct = f"http://127.0.0.1:{self.server.upstream}"
            kept["location"] = kept["location"].replace(direct, self.server.url)
        return reply.status, kept, content

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        return None


@contextmanager
def proxy_to(port):
    with Proxy(port) as proxy:
        thread = threading.Thread(target=proxy.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            thread.join()
