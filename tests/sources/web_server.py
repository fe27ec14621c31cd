"""A file server on loopback, with the habits and faults of real ones."""

import base64
import collections
import hashlib
import http.server
import re
import threading
from pathlib import Path
from urllib.parse import unquote


class WebServer(http.server.ThreadingHTTPServer):
    """Serves a folder. Each request meets `faults` ("503", "drop" or "cut") in turn as it is
    repeated, however other threads' requests fall in between.
    """

    def __init__(self, folder, *, password=None, query="", ranges=True, versions=True, faults=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.password, self.query = Path(folder).absolute(), password, query
        self.ranges, self.versions = ranges, versions
        self.faults = collections.defaultdict(lambda: iter(faults))
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        fault = next(server.faults[self.command, self.path, self.headers.get("Range")], None)
        name, _, query = self.path.partition("?")
        path = server.folder / unquote(name[1:])
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
        if name.startswith("/moved/"):
            self.send_response(302)
            self.send_header("Location", f"{name.removeprefix('/moved')}?{server.query}")
            return self.end_headers()
        if fault == "drop":
            return
        if fault == "503":
            return self.send_error(503)
        if query != server.query or (server.password and login != f"me:{server.password}".encode()):
            return self.send_error(403)
        if not path.is_file():
            return self.send_error(404)
        whole = path.read_bytes()
        span = server.ranges and re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        data = whole[int(span[1]) : int(span[2]) + 1] if span else whole
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(len(data)))
        if server.versions:
            self.send_header("ETag", hashlib.sha256(whole).hexdigest())
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_HEAD = do_GET
