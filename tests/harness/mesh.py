"""Pods as a strict-mTLS mesh has them: a network namespace each, redirected to Envoy, with names from CoreDNS."""

import http.client
import itertools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.harness import envoy
from tests.harness.certs import Authority
from tests.harness.namespaces import Host
from tests.harness.tools import need_root, postgres_bindir, program

PGPOD = Path(sys.executable).with_name("pgpod")
EXAMPLE_OPERATOR = Path(__file__).parents[2] / "container/operator/example_operator.py"
DOMAIN = "db.test"
TOKEN = "token-of-the-mesh"
PASSWORD = "password-of-the-mesh"
PROXY_ID = 1337
_NETWORK = "10.231.0"
_DNS = f"{_NETWORK}.1"
_REDIRECT = f"""
table ip mesh {{
    counter leaving {{}}
    chain count {{ type filter hook output priority -200; meta skgid {PROXY_ID} return; oifname "lo" return;
                   ct direction original counter name leaving; }}
    chain outgoing {{ type nat hook output priority -100; meta skgid {PROXY_ID} return; oifname "lo" return;
                      meta l4proto tcp redirect to :15001; }}
    chain incoming {{ type nat hook prerouting priority -100; meta l4proto tcp redirect to :15006; }}
}}"""


class Mesh:
    """`with Mesh() as mesh`. It has no route to anything but its own pods."""

    def __enter__(self):
        need_root()
        coredns = program("coredns")
        self.root = Path(tempfile.mkdtemp(prefix="pgpod-mesh-"))
        self.root.chmod(0o755)
        self.authority = Authority(self.root / "certificates")
        self.pods = []
        self._names = {}
        self._numbers = itertools.count(2)
        self._serials = itertools.count(1)
        self.switch = Host(self.root / "switch")
        # Without an address of its own a bridge takes a port's, and each new pod could cut the others off from DNS.
        self.switch.ip("link add br0 up address 02:00:00:00:00:01 type bridge", f"address add {_DNS}/24 dev br0")
        _give_own_files(self.switch, "switch")
        self._write_zone()
        (self.root / "Corefile").write_text(f"{DOMAIN} {{\n file {self.root}/zone {{\n reload 50ms\n }}\n}}\n")
        self._dns = self.switch.start("coredns", coredns, "-conf", self.root / "Corefile")
        return self

    def __exit__(self, *_):
        for host in (*self.pods, self.switch):
            host.close()
        # pytest shows this only if the test failed.
        for log in sorted(self.root.glob("*/*.log")):
            if text := log.read_text(errors="replace"):
                print(f"--- {log.relative_to(self.root)}\n{text[-6000:]}")
        shutil.rmtree(self.root)

    def add(self, name, *, redirected=True):
        """Adds a pod. With `redirected` it has no TCP until its sidecar runs; otherwise it is outside the mesh."""
        pod = Pod(self, name, redirected)
        self.pods.append(pod)
        return pod

    def new_address(self):
        return f"{_NETWORK}.{next(self._numbers)}"

    def publish(self, name, *addresses):
        self._names[name] = addresses
        self._write_zone()
        self._dns.wait_until(lambda: self._answers(name), f"{name} is in DNS")

    def _answers(self, name):
        found = self.switch.run("getent", "ahostsv4", f"{name}.{DOMAIN}", check=False).stdout
        return {line.split()[0] for line in found.splitlines()} == set(self._names[name])

    def _write_zone(self):
        serial = next(self._serials)
        records = [f"{name} A {address}" for name, addresses in self._names.items() for address in addresses]
        head = [f"$ORIGIN {DOMAIN}.", "$TTL 0", f"@ SOA dns admin {serial} 60 60 60 0"]
        (self.root / "zone.new").write_text("\n".join([*head, *records, ""]))
        (self.root / "zone.new").replace(self.root / "zone")


def _give_own_files(host, name):
    (host.directory / "hosts").write_text("127.0.0.1 localhost\n")
    (host.directory / "resolv.conf").write_text(f"nameserver {_DNS}\n")
    script = """echo "$1" > /proc/sys/kernel/hostname && "$3" -t tmpfs tmpfs /dev/shm &&
        "$3" --bind "$2/hosts" /etc/hosts && "$3" --bind "$2/resolv.conf" /etc/resolv.conf"""
    host.run("sh", "-c", script, "sh", name, host.directory, program("mount"))


class Pod(Host):
    def __init__(self, mesh, name, redirected):
        super().__init__(mesh.root / name)
        self.mesh = mesh
        self.name = name
        self.dns_name = f"{name}.{DOMAIN}"
        self.address = f"{self.dns_name}:8000"
        self.volume = self.directory / "volume"
        self.sidecar = self.agent = None
        self._is_redirected = redirected
        _give_own_files(self, name)
        mesh.switch.ip(f"link add to-{name} up master br0 type veth peer name eth0 netns {self.pid}")
        if redirected:
            self.nft(_REDIRECT)
        self.move()

    def move(self, *, tell_dns=True):
        """Moves the pod to a new IP address, under the same name."""
        self.ip_address = self.mesh.new_address()
        self.ip("address flush dev eth0", f"address add {self.ip_address}/24 dev eth0", "link set eth0 up")
        (self.directory / "hosts").write_text(f"127.0.0.1 localhost\n{self.ip_address} {self.dns_name} {self.name}\n")
        if tell_dns:
            self.mesh.publish(self.name, self.ip_address)

    def packets_sent(self):
        """Counts the packets sent by anything but the sidecar, including DNS queries."""
        listing = self.run(program("nft"), "--json", "list", "counter", "ip", "mesh", "leaving").stdout
        return json.loads(listing)["nftables"][-1]["counter"]["packets"]

    def start_sidecar(self, *, ready=True, **options):
        """Starts a sidecar, replacing any that runs. See `_sidecar_config` for the options."""
        if self.sidecar:
            self.sidecar.kill()
        certificate = self.mesh.authority.issue(self.name, f"spiffe://test/{self.name}")
        config = _sidecar_config(certificate, **options)
        self.sidecar = self.own(envoy.Envoy(self.directory, 15000, *config, wrapper=self.wrapper, group=PROXY_ID))
        self.sidecar.wait_until(lambda: self.get("/ready", 15000)[0], "Envoy's admin port answers")
        if ready:
            self.release_sidecar()
        return self

    def release_sidecar(self):
        self.sidecar.release()
        self.sidecar.wait_until(lambda: self.get("/healthz/ready", 15021)[0] == 200, "Envoy is ready")

    def environment(self, **env):
        """Returns a member's environment, with its name and address given as in Kubernetes. None unsets a variable."""
        env = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": Path(__file__).parents[2],
            "PGDATA": self.volume / "data",
            "PGPOD_BINDIR": postgres_bindir(),
            "PGPOD_PROXY": "istio" if self._is_redirected else "none",
            "PGPOD_REPLICATION_PASSWORD": "replication-in-the-mesh",
            "PGPOD_TOKEN": TOKEN,
            "POSTGRES_INITDB_ARGS": "--no-sync",
            "POSTGRES_PASSWORD": PASSWORD,
        } | env
        return {name: str(value) for name, value in env.items() if value is not None}

    def start_agent(self, **env):
        self.agent = self.start("agent", PGPOD, "run", env=self.environment(**env))
        return self

    def pgpod(self, *arguments, **env):
        return self.run(PGPOD, *arguments, check=False, env=self.environment(**env))

    def psql(self, host, query):
        """Runs a query through this pod's sidecar. Returns None if it failed."""
        conninfo = f"host={host} user=postgres connect_timeout=3"
        psql = [postgres_bindir() / "psql", "-XAtq", conninfo, "-c", query]
        done = self.run(*psql, check=False, env={"PGPASSWORD": PASSWORD})
        return None if done.returncode else done.stdout.strip()

    def get(self, path, port=8000):
        """The status and the text, over loopback; no status if nothing answered."""

        def call():
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
            try:
                connection.request("GET", path)
                response = connection.getresponse()
                return response.status, response.read().decode()
            except (OSError, http.client.HTTPException):
                return None, "{}"
            finally:
                connection.close()

        return self.inside(call)

    def status(self):
        return json.loads(self.get("/pg/status")[1])

    def wait_for(self, **expected):
        """Waits until /pg/status has these values."""
        self.agent.wait_until(lambda: expected.items() <= self.status().items(), f"{self.name} has {expected}")

    def wait_for_reason(self, words):
        self.agent.wait_until(lambda: words in (self.status().get("reason") or ""), f"{self.name} says {words!r}")
        return self.status()["reason"]


def _sidecar_config(certificate, *, forbids=False, idle_seconds=3600, delivers_twice=False):
    """Port 8000 is HTTP and the rest is TCP. Only a call by name gets mTLS, and only mTLS gets in."""
    idle = {"idle_timeout": f"{idle_seconds}s"}
    http_port = {"filter_chain_match": {"destination_port": 8000}}
    replayed = [200, 202, 503] if delivers_twice else [503]
    replay = {"retry_on": "retriable-status-codes", "retriable_status_codes": replayed, "num_retries": 1}
    routes_out = {f"*.{DOMAIN}:8000": [envoy.route("mesh", retry_policy=replay)], "*": [envoy.route("passthrough")]}
    outgoing = [
        envoy.http_chain(routes_out, common_http_protocol_options=idle) | http_port,
        envoy.tcp_chain("mesh", **idle),
    ]
    allow_nobody = [envoy.extension("filters.http.rbac.v3.RBAC", rules={"action": "ALLOW"})] if forbids else []
    strict = envoy.mutual_tls(certificate, "Downstream")
    incoming = [
        envoy.http_chain({"*": [envoy.route("own")]}, allow_nobody) | http_port | strict,
        envoy.tcp_chain("own", **idle) | strict,
    ]
    listeners = [
        envoy.listener("127.0.0.1", 15001, *outgoing, redirected=True),
        envoy.listener("0.0.0.0", 15006, *incoming, redirected=True),
        envoy.admin_alias(15021, {"/healthz/ready": "/ready"}),
        envoy.admin_alias(15020, {"/quitquitquit": "/quitquitquit"}),
        envoy.admin_alias(4191, {"/ready": "/ready", "/shutdown": "/quitquitquit"}),
    ]
    clusters = [
        envoy.onward_cluster("mesh", **envoy.mutual_tls(certificate, "Upstream")),
        envoy.onward_cluster("passthrough"),
        envoy.onward_cluster("own", upstream_bind_config={"source_address": {"address": "127.0.0.6", "port_value": 0}}),
    ]
    return listeners, clusters


def start_operator(pod, service, members):
    """The example operator, on port 8000. Returns it, and the variables that make a member ask it."""
    token = {"PGPOD_CONTROL_PLANE_TOKEN": "token-of-the-operator"}
    arguments = ["serve", service, "--record", pod.directory / "record.json", "--members", *members]
    operator = pod.start("operator", sys.executable, EXAMPLE_OPERATOR, *arguments, env=token)
    operator.wait_until(lambda: "listening" in operator.output(), "the operator listens")
    return operator, token | {"PGPOD_CONTROL_PLANE": f"http://{pod.address}/"}
