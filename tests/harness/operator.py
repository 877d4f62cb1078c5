"""An operator's control-plane URL, whose answer a test sets."""

import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.harness.ports import free_port


class Operator:
    def __init__(self, cluster, certificate=None):
        self.answer = None
        """The server replies 503 while this is None."""
        self.calls = []
        """The body and the Authorization header of each call."""
        operator = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                operator.calls.append((question, self.headers["Authorization"]))
                answer = operator.answer
                body = json.dumps(answer or {"error": "not yet"}).encode()
                self.send_response(200 if answer else 503)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", free_port()), Handler)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate.cert, certificate.key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        cluster.cleanups.callback(server.server_close)
        cluster.cleanups.callback(server.shutdown)
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}/who"

    def name(self, primary, members, **more):
        self.answer = {"primary": primary.address, "members": [member.address for member in members], **more}
