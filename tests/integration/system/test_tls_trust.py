"""Every TLS client accepts what kubectl and libpq accept, and still checks the chain and the name.

Python is stricter by default from 3.13, so these are core tests: CI runs those on that version too.
"""

import asyncio
import http.client
import http.server
import ssl
import threading
from contextlib import contextmanager

import pytest

from agent.cli.target import Target
from agent.client import MEMBER_HEADER, Client
from agent.control.kubernetes.api import ApiError, KubernetesApi
from agent.control.proxy import wait_for_proxy
from agent.settings.model import Settings
from agent.system import footprint
from agent.system.tls import client_context
from agent.wire.errors import OperationalError
from tests.harness.certs import Authority

pytestmark = pytest.mark.core
BODY = b'{"metadata": {"name": "a", "resourceVersion": "1"}}'


@contextmanager
def serving(certificate):
    """Gives its address, and the list of the requests that got past the handshake."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.append(self.path)
            self.send_response(200)
            self.send_header(MEMBER_HEADER, "a")
            self.send_header("Content-Length", str(len(BODY)))
            self.end_headers()
            self.wfile.write(BODY)

        do_POST = do_GET

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate.cert, certificate.key)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


class Callers:
    def __init__(self, address, ca, monkeypatch):
        self._address, self._ca = address, ca
        monkeypatch.setenv("SSL_CERT_FILE", str(ca))
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", address.rpartition(":")[2])
        monkeypatch.setattr(footprint, "_system_context", footprint._system_context.__wrapped__)

    async def member(self):
        client = Client(tls=lambda: client_context(Settings(tls_ca=str(self._ca))))
        try:
            await client.call("GET", self._address, "/healthz", timeout=30)
        finally:
            await client.close()

    async def command(self):
        await asyncio.to_thread(Target.of(Settings(tls_ca=str(self._ca)), self._address, None).get, "/healthz")

    async def operator(self):
        client = Client()
        try:
            await client.post_to_url(f"https://{self._address}/", {}, token=None, timeout=30)
        finally:
            await client.close()

    async def proxy(self):
        def refuse(reason):
            raise OperationalError(reason)

        await wait_for_proxy(Settings(proxy=f"https://{self._address}/ready"), refuse)

    async def api_server(self):
        for name in ("token", "namespace"):
            (self._ca.parent / name).write_text(f"the-accounts-{name}")
        api = KubernetesApi(Settings(service_account_dir=str(self._ca.parent)))
        try:
            await api.call("GET", "/version", timeout=30)
        finally:
            await api.close()


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    ours, other = (Authority(tmp_path_factory.mktemp(name), is_plain=True) for name in ("ours", "other"))
    return {"good": ours.issue("good"), "name": ours.issue("name", "elsewhere.test"), "chain": other.issue("chain")}


@pytest.mark.parametrize("caller", ["member", "command", "operator", "proxy", "api_server"])
def test_a_plain_authority_is_accepted_and_a_wrong_name_or_chain_is_not(caller, certificates, monkeypatch):
    for kind, certificate in certificates.items():
        with serving(certificate) as (address, seen), monkeypatch.context() as patch:
            call = getattr(Callers(address, certificates["good"].ca, patch), caller)
            if kind == "good":
                asyncio.run(call())
            else:
                with pytest.raises((OperationalError, ApiError), match=r"TLS|certificate"):
                    asyncio.run(call())
            assert len(seen) == (kind == "good")


def test_the_authority_of_these_tests_is_one_that_strict_checking_rejects(certificates):
    strict = ssl.create_default_context(cafile=certificates["good"].ca)
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    with serving(certificates["good"]) as (address, _), pytest.raises(ssl.SSLCertVerificationError):
        http.client.HTTPSConnection(address, timeout=30, context=strict).connect()
