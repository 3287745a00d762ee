"""HTTP servers for the tests: plain files, and a proxy that misbehaves."""

import gzip
import hashlib
import http.client
import random
import socket
import struct
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Server(ThreadingHTTPServer):
    """Subclasses answer each request in `respond`."""

    request_queue_size = 128

    def __init__(self):
        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self):
                self.server.requests.append((self.command, self.path, dict(self.headers)))
                self.server.respond(self)

            do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

            def log_message(self, *args):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.requests = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # clients hang up on purpose

    def __exit__(self, *args):
        self.shutdown()
        self.server_close()

    def downloads(self):
        return [unquote(path) for method, path, _ in self.requests if method == "GET"]


def reply(request, status, body=b"", headers=(), cut=None):
    request.send_response(status)
    for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
        request.send_header(name, value)
    request.end_headers()
    if request.command != "HEAD":
        request.wfile.write(body[:cut])
    request.close_connection = cut is not None


class Files(Server):
    def __init__(self):
        super().__init__()
        self.files, self.redirects = {}, {}
        # For each GET in turn: a status with headers, a length to cut at, or a call.
        self.script = []
        self.etags = self.ranges = True

    def respond(self, request):
        path = unquote(urlsplit(request.path).path)
        if path in self.redirects:
            return reply(request, 302, headers={"Location": self.redirects[path]})
        if path not in self.files:
            return reply(request, 404)
        step = self.script.pop(0) if self.script and request.command == "GET" else None
        if isinstance(step, tuple):
            return reply(request, step[0], headers=step[1])
        body = self.files[path]
        headers = {"ETag": f'"{hashlib.md5(body).hexdigest()}"'} if self.etags else {}
        if callable(step):
            step = step()
        if self.ranges and (wanted := request.headers["Range"]):
            first, _, last = wanted.removeprefix("bytes=").partition("-")
            return reply(request, 206, body[int(first) : int(last or len(body)) + 1], headers, step)
        return reply(request, 200, body, headers, step)


class Clock:
    START = 2**32 - 90

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(seconds, 0.001)

    def time(self):
        return self.START + self.now


class Crawl(Server):
    """Lists 90,000 files as Common Crawl does, and shuts out a client that asks too often.

    Whoever makes over `burst` requests in a second is refused, until it has gone for `penalty`
    seconds without making over two in one.
    """

    def __init__(self, content, clock, status=403, burst=1000, penalty=20, files=90_000):
        super().__init__()
        self.content, self.clock, self.status = content, clock, status
        self.burst, self.penalty, self.times, self.refused_until = burst, penalty, [], 0
        self.refusals, self._lock = 0, threading.Lock()
        self.paths = gzip.compress(b"".join(b"crawl/%05d.warc.gz\n" % n for n in range(files)), 1)

    def respond(self, request):
        with self._lock:
            self.times.append(now := self.clock.time())
            recent = sum(now - 1 < moment for moment in self.times)
            if recent > (2 if now < self.refused_until else self.burst):
                self.refused_until = now + self.penalty
            self.refusals += (is_refused := now < self.refused_until)
        if is_refused:
            return reply(request, self.status)
        is_list = request.path == "/warc.paths.gz"
        body = self.paths if is_list else self.content(int(request.path[7:12]))
        return reply(request, 200, body, {"ETag": f'"{hashlib.md5(body).hexdigest()}"'})

    def reached(self):
        return Counter(
            (method, int(path[7:12])) for method, path, _ in self.requests if "crawl" in path
        )


_ERRORS = {
    "403": (403, "AccessDenied"),
    "500": (500, "InternalError"),
    "501": (501, "NotImplemented"),
    "slow down": (503, "SlowDown"),
}


class Proxy(Server):
    """Stands before an S3 server. It counts downloads, and spoils a share of the requests."""

    FAULTS = ("500", "slow down", "reset", "cut body", "lost reply")

    def __init__(self, port, share=0.0, seed=0):
        super().__init__()
        self.port, self.share, self.random = port, share, random.Random(seed)
        self.faults, self.downloaded = Counter(), 0
        self.delay = 0.0  # Each request takes this many seconds more.
        self.choose = lambda request: (
            self.random.choice(self.FAULTS) if self.random.random() < self.share else None
        )
        self._lock = threading.Lock()

    def respond(self, request):
        body = request.rfile.read(int(request.headers["Content-Length"] or 0))
        time.sleep(self.delay)
        with self._lock:
            self.faults[fault := self.choose(request)] += 1
        if fault in _ERRORS:
            status, code = _ERRORS[fault]
            return reply(request, status, f"<Error><Code>{code}</Code></Error>".encode())
        if fault == "200":
            return reply(request, 200, headers={"ETag": '"taken"'})
        if fault == "reset":
            return reset(request)
        headers = {name: value for name, value in request.headers.items() if name != "Expect"}
        upstream = http.client.HTTPConnection("127.0.0.1", self.port)
        upstream.request(request.command, request.path, body, headers)
        answer = upstream.getresponse()
        data = answer.read()
        upstream.close()
        if fault == "lost reply":
            return reset(request)
        with self._lock:
            self.downloaded += len(data)
        if fault == "flip" and data:
            data = bytes([data[0] ^ 1]) + data[1:]
        passed = {
            n.title(): v
            for n, v in answer.getheaders()
            if n.lower() not in ("transfer-encoding", "date", "server", "connection")
        }
        return reply(
            request, answer.status, data, passed, len(data) // 2 if fault == "cut body" else None
        )


def reset(request):
    request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    request.close_connection = True
    request.connection.close()
