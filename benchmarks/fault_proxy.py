"""An HTTP proxy on loopback that counts what it passes on, and fails when told to."""

import contextlib
import http.client
import http.server
import os
import socket
import threading
from collections.abc import Iterable

_STATUSES = {"503": "ServiceUnavailable", "403": "InvalidAccessKeyId"}


def s3_environment(port: int) -> dict[str, str]:
    """Settings that send s3fs to a loopback port with dummy credentials, and nowhere else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


class FaultProxy(http.server.ThreadingHTTPServer):
    """Forwards to a loopback port."""

    request_queue_size = 128

    def __init__(self, upstream: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.port = upstream, self.server_address[1]
        self.lock = threading.Lock()
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self, faults: Iterable[str | None] = ()) -> None:
        """Zero the counts. The coming requests each meet the next of `faults`.

        A fault is "503", "403", "drop" (no answer), "cut" (half an answer) or None.
        """
        self.faults = iter(faults)
        self.requests = self.fetched = self.injected = 0

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FaultProxy

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *_: object) -> None:
        pass

    def _forward(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            fault = next(self.server.faults, None)
            self.server.requests += 1
            self.server.injected += fault is not None
        if fault in _STATUSES:
            error = f"<Error><Code>{_STATUSES[fault]}</Code><Message>No.</Message></Error>"
            self._answer(int(fault), [("Content-Length", str(len(error)))], error.encode())
            return
        if fault != "drop":
            headers = {k: v for k, v in self.headers.items() if k.lower() != "expect"}
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
            with contextlib.closing(upstream):
                upstream.request(self.command, self.path, body, headers)
                response = upstream.getresponse()
                data = response.read()
            own = ("connection", "transfer-encoding")
            kept = [(k, v) for k, v in response.getheaders() if k.lower() not in own]
            if response.getheader("Content-Length") is None:
                kept.append(("Content-Length", str(len(data))))
            self._answer(response.status, kept, data[: len(data) // 2] if fault else data)
        if fault:
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)

    def _answer(self, status: int, headers: list[tuple[str, str]], body: bytes) -> None:
        body = b"" if self.command == "HEAD" else body
        with self.server.lock:
            self.server.fetched += len(body)
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _forward
