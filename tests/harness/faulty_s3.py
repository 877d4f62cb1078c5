"""A loopback proxy in front of MinIO, which imitates a failing store or one that lacks features."""

import http.client
import threading
from contextlib import closing
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

SLOW_DOWN = 503, "SlowDown", "Please reduce your request rate."
NOT_IMPLEMENTED = 501, "NotImplemented", "A header you provided implies functionality that is not implemented"
NEEDS_CHECKSUM = (
    400,
    "InvalidRequest",
    "Content-MD5 OR x-amz-checksum- HTTP header is required for Put Object requests with Object Lock parameters",
)
HANG_UP, CUT_REPLY, LOSE_REPLY = "hang up", "cut the reply", "lose the reply"


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    headers: object
    size: int


class FaultyS3:
    """Set `fault` to a function of a `Call`. It returns one of the faults above, or None to let the call through."""

    def __init__(self, minio):
        self.fault = lambda call: None
        self.served = []
        upstream, proxy = urlsplit(minio.env["AWS_ENDPOINT_URL"]), self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                fault = proxy.fault(call := Call(self.command, self.path, self.headers, len(body)))
                if isinstance(fault, tuple):
                    text = f"<Error><Code>{fault[1]}</Code><Message>{fault[2]}</Message></Error>".encode()
                    self.reply(fault[0], [("Content-Length", len(text))], text)
                elif fault != HANG_UP:
                    with closing(
                        http.client.HTTPConnection(upstream.hostname, upstream.port, timeout=60)
                    ) as connection:
                        connection.request(self.command, self.path, body, dict(self.headers))
                        response = connection.getresponse()
                        content = response.read()
                    headers = [pair for pair in response.getheaders() if pair[0].lower() != "transfer-encoding"]
                    if not fault:
                        proxy.served.append(call)
                    if fault != LOSE_REPLY:
                        self.reply(response.status, headers, content[: len(content) // 2] if fault else content)

            def reply(self, status, headers, content):
                self.send_response_only(status)
                for name, value in headers:
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

            do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = answer

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.env = minio.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.server_port}"}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
