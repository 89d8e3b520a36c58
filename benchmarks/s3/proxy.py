"""An HTTP proxy on loopback that records requests, delays them and makes some of them fail."""

import contextlib
import dataclasses
import http.client
import http.server
import random
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, get_args

from benchmarks.s3.environment import confine_clients

Fault = Literal[
    "503",  # The server never sees the request, and the client is told to slow down.
    "lost request",  # The connection closes, and the server never sees the request.
    "lost reply",  # The server carries the request out, and the connection closes.
    "late request",  # The connection closes, and the server gets the request after a stall.
    "stall",  # The request is carried out and answered after a stall.
    "cut body",  # The connection closes halfway through the reply.
]
FAULTS: tuple[Fault, ...] = get_args(Fault)


@dataclasses.dataclass
class Request:
    method: str
    path: str  # with the bucket and the query
    headers: dict[str, str]  # by their names in lower case
    sent: int  # the bytes of the request's body
    received: int = 0  # the bytes of the server's reply, without its headers
    status: int | None = None  # the server's, if it has answered
    fault: Fault | None = None


def at_random(
    seed: int, rate: float, faults: Sequence[Fault] = FAULTS
) -> Callable[[Request], Fault | None]:
    """Returns a `Proxy.choose` that gives one of `faults` to this share of the requests."""
    generator = random.Random(seed)
    return lambda _: generator.choice(faults) if generator.random() < rate else None


class Proxy(http.server.ThreadingHTTPServer):
    """Stands before the server of `minio`, within a `with` block. Clients use `endpoint`.

    Its attributes may be changed at any time. `choose` sees one request at a time.
    """

    request_queue_size = 256

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.choose: Callable[[Request], Fault | None] = lambda _: None
        self.latency = 0.0  # seconds that are added to every request
        self.stall = 0.2  # seconds
        self.released = threading.Event()  # ends all stalls, while it is set
        self.requests: list[Request] = []
        self.in_flight = 0
        self.changed = threading.Condition()
        self.upstream: int = confine_clients().getsockname()[1]

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.released.set()
        self.shutdown()
        self.server_close()

    def drain(self) -> None:
        """Waits until every request so far has been carried out or dropped, late ones too."""
        with self.changed:
            self.changed.wait_for(lambda: self.in_flight == 0)

    @property
    def sent(self) -> int:
        return sum(each.sent for each in self.requests)

    @property
    def received(self) -> int:
        return sum(each.received for each in self.requests)

    @property
    def faults(self) -> int:
        return sum(each.fault is not None for each in self.requests)


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Proxy
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        # Either side may go away at any moment, and the other then loses its connection.
        with (
            contextlib.closing(self.upstream),
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            super().handle()

    def relay(self) -> None:
        proxy = self.server
        headers = {name.lower(): value for name, value in self.headers.items()}
        if "transfer-encoding" in headers:
            self.send_error(http.HTTPStatus.LENGTH_REQUIRED)
            return
        request = Request(self.command, self.path, headers, int(headers.get("content-length", 0)))
        body = self.rfile.read(request.sent)
        if len(body) < request.sent:
            raise ConnectionResetError
        with proxy.changed:
            request.fault = proxy.choose(request)
            proxy.requests.append(request)
            proxy.in_flight += 1
        try:
            self.carry_out(request, body)
        finally:
            with proxy.changed:
                proxy.in_flight -= 1
                proxy.changed.notify_all()

    def carry_out(self, request: Request, body: bytes) -> None:
        proxy, fault = self.server, request.fault
        threading.Event().wait(proxy.latency)
        if fault == "503":
            error = b"<Error><Code>SlowDown</Code></Error>"
            self.reply(503, [("Content-Length", str(len(error)))], error)
            return
        if fault in {"lost request", "late request"}:
            self.hang_up()
        if fault == "lost request":
            return
        if fault in {"stall", "late request"}:
            proxy.released.wait(proxy.stall)

        self.upstream.request(self.command, self.path, body or None, request.headers)
        answer = self.upstream.getresponse()
        data = answer.read()
        request.status, request.received = answer.status, len(data)
        fields = [each for each in answer.getheaders() if each[0].lower() != "transfer-encoding"]
        if answer.chunked:
            fields.append(("Content-Length", str(len(data))))
        if fault in {None, "stall"}:
            self.reply(answer.status, fields, data)
        elif fault != "late request":
            if fault == "cut body" and data:
                self.reply(answer.status, fields, data[: len(data) // 2])
            self.hang_up()

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = relay  # noqa: N815

    def reply(self, status: int, fields: list[tuple[str, str]], body: bytes) -> None:
        self.send_response_only(status)
        for name, value in fields:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def hang_up(self) -> None:
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, *_: Any, **__: Any) -> None:
        pass
