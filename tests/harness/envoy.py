"""A real Envoy that is ready only when the test says so, and the pieces of its configuration."""

import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler

from tests.harness.daemon import Daemon
from tests.harness.tools import program


class Envoy(Daemon):
    """Like a sidecar that has not heard from istiod: until `release()` only its admin port listens, and says 503."""

    def __init__(self, directory, admin_port, listeners, clusters, *, wrapper=(), **options):
        directory.mkdir(parents=True, exist_ok=True)
        self._discovery = _Discovery(directory / "xds")
        source = {"api_type": "REST", "transport_api_version": "V3", "cluster_names": ["xds"], "refresh_delay": "0.1s"}
        own_clusters = [
            fixed_cluster("admin", address("127.0.0.1", admin_port)),
            fixed_cluster("xds", {"pipe": {"path": str(directory / "xds")}}),
        ]
        config = {
            "node": {"id": "sidecar", "cluster": "test"},
            "admin": {"address": address("127.0.0.1", admin_port)},
            "static_resources": {"listeners": listeners, "clusters": own_clusters + clusters},
            "dynamic_resources": {"lds_config": {"initial_fetch_timeout": "0s", "api_config_source": source}},
        }
        (directory / "envoy.json").write_text(json.dumps(config))
        flags = ["--disable-hot-restart", "--concurrency", "1", "--log-level", "error"]
        argv = [*wrapper, program("envoy"), "--config-path", directory / "envoy.json", *flags]
        super().__init__(argv, directory / "envoy.log", **options)

    def release(self):
        self._discovery.is_released = True

    def kill(self):
        super().kill()
        self._discovery.shutdown()
        self._discovery.server_close()


class _Discovery(socketserver.ThreadingUnixStreamServer):
    """Envoy's listener discovery, on a socket file so that it is reached from any network namespace."""

    daemon_threads = True
    is_released = False

    def __init__(self, path):
        path.unlink(missing_ok=True)
        super().__init__(str(path), _DiscoveryHandler)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, *_):
        """Envoy is killed in the midst of a call."""


class _DiscoveryHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200 if self.server.is_released else 503)
        self.end_headers()
        self.wfile.write(b'{"version_info": "1", "resources": []}')


def address(host, port):
    return {"socket_address": {"address": host, "port_value": port}}


def extension(kind, **config):
    return {"name": kind, "typed_config": {"@type": f"type.googleapis.com/envoy.extensions.{kind}", **config}}


def fixed_cluster(name, where):
    endpoints = [{"lb_endpoints": [{"endpoint": {"address": where}}]}]
    return {"name": name, "type": "STATIC", "load_assignment": {"cluster_name": name, "endpoints": endpoints}}


def onward_cluster(name, **more):
    """An Envoy cluster that forwards to the redirected connection's original destination."""
    return {"name": name, "type": "ORIGINAL_DST", "lb_policy": "CLUSTER_PROVIDED", "connect_timeout": "1s", **more}


def listener(host, port, *chains, redirected=False):
    filters = [extension("filters.listener.original_dst.v3.OriginalDst")] if redirected else []
    return {"name": str(port), "address": address(host, port), "filter_chains": chains, "listener_filters": filters}


def tcp_chain(cluster, **more):
    return {"filters": [extension("filters.network.tcp_proxy.v3.TcpProxy", stat_prefix="tcp", cluster=cluster, **more)]}


def http_chain(routes_by_domain, http_filters=(), **more):
    hosts = [{"name": domain, "domains": [domain], "routes": routes} for domain, routes in routes_by_domain.items()]
    manager = extension(
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="http",
        route_config={"virtual_hosts": hosts},
        http_filters=[*http_filters, extension("filters.http.router.v3.Router")],
        **more,
    )
    return {"filters": [manager]}


def route(cluster, **more):
    return {"match": {"prefix": "/"}, "route": {"cluster": cluster, **more}}


def admin_alias(port, paths):
    """Offers admin paths under another proxy's port and names."""
    routes = [route("admin", prefix_rewrite=real) | {"match": {"path": path}} for path, real in paths.items()]
    return listener("127.0.0.1", port, http_chain({"*": routes}))


def mutual_tls(certificate, side):
    """`side` is Downstream, which demands the caller's certificate, or Upstream."""
    own = {"certificate_chain": {"filename": str(certificate.cert)}, "private_key": {"filename": str(certificate.key)}}
    common = {"tls_certificates": [own], "validation_context": {"trusted_ca": {"filename": str(certificate.ca)}}}
    demand = {"require_client_certificate": True} if side == "Downstream" else {}
    context = extension(f"transport_sockets.tls.v3.{side}TlsContext", common_tls_context=common, **demand)
    return {"transport_socket": context}
