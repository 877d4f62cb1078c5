"""Patroni with etcd, and postgres_exporter."""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.benchmarks.measuring import moment_when
from tests.benchmarks.systems import System
from tests.harness.daemon import Daemon
from tests.harness.kube import as_flags
from tests.harness.outside import request
from tests.harness.ports import free_port
from tests.harness.tools import lacking, postgres_bindir, program

TUNED_TIMERS = {"ttl": 20, "loop_wait": 1, "retry_timeout": 3}


@contextmanager
def _server(argv, log, address, path, **options):
    daemon = Daemon(argv, log, **options)
    try:
        daemon.wait_until(lambda: request(address, "GET", path)[0] == 200, f"{argv[0]} answers")
        yield daemon
    finally:
        daemon.kill()


@contextmanager
def etcd(directory):
    address, peer = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    flags = {
        "data-dir": directory / "etcd",
        "listen-client-urls": f"http://{address}",
        "advertise-client-urls": f"http://{address}",
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
    }
    with _server([program("etcd"), *as_flags(flags)], directory / "etcd.log", address, "/health"):
        yield address


@contextmanager
def postgres_exporter(node):
    """Yields its address and its process ID."""
    address = f"127.0.0.1:{free_port()}"
    argv = [program("prometheus-postgres-exporter"), f"--web.listen-address={address}"]
    env = {"DATA_SOURCE_NAME": f"postgresql://postgres@127.0.0.1:{node.pgport}/postgres?sslmode=disable"}
    with _server(argv, node.log.with_name("exporter.log"), address, "/metrics", env=env) as daemon:
        yield address, daemon.process.pid


class Patroni(System):
    status_path, ready_path = "/patroni", "/readiness"

    def __init__(self, directory, size, etcd_address, env=None):
        super().__init__(directory, size)
        self._program = Path(sys.executable).with_name("patroni")
        if not self._program.exists():
            lacking("Patroni is not installed; run make bench")
        self._etcd = etcd_address
        self._env = env or {}

    def start(self, node):
        postgres = f"127.0.0.1:{node.pgport}"
        config = {
            "scope": node.pgdata.parent.name,
            "name": node.name,
            "restapi": {"listen": node.address, "connect_address": node.address},
            "etcd3": {"hosts": self._etcd},
            "watchdog": {"mode": "off"},
            "bootstrap": {"dcs": {"postgresql": {"use_pg_rewind": True}}, "initdb": ["data-checksums"]},
            "postgresql": {
                "listen": postgres,
                "connect_address": postgres,
                "data_dir": str(node.pgdata),
                "bin_dir": str(postgres_bindir()),
                "pgpass": f"{node.pgdata}.pgpass",
                "basebackup": {"checkpoint": "fast"},
                "authentication": {"superuser": {"username": "postgres"}, "replication": {"username": "replicator"}},
                "pg_hba": ["host all all 127.0.0.1/32 trust", "host replication all 127.0.0.1/32 trust"],
                "parameters": {"unix_socket_directories": ""},
            },
        }
        file = node.pgdata.with_suffix(".yaml")
        file.write_text(json.dumps(config))
        reaper = [sys.executable, Path(__file__).with_name("reaper.py")]
        node.run([*reaper, *self._unprivileged(), self._program, file], env={"PATH": os.environ["PATH"]} | self._env)

    def _unprivileged(self):
        """Patroni cannot run PostgreSQL as root, and must still read a checkout that only root may."""
        user = [f"--reuid={self.account.uid}", f"--regid={self.account.gid}", "--clear-groups"]
        may_read = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        return [program("setpriv"), *user, *may_read] if self.account.is_other_user else []

    def agent_pids(self, node):
        """Without the reaper."""
        return super().agent_pids(node)[1:]

    def settle(self):
        """Patroni picks a successor from what members last wrote to etcd, so that must be up to date too."""
        primary = super().settle()

        def is_recorded():
            members = json.loads(request(primary.address, "GET", "/cluster")[1])["members"]
            is_well = all(member["state"] in ("running", "streaming") for member in members)
            return is_well and len(members) == len(self.nodes) and len({m.get("timeline") for m in members}) == 1

        moment_when(is_recorded, "etcd knows every member", 0.1)
        return primary

    def switch_over(self, old, new):
        body = json.dumps({"leader": old.name, "candidate": new.name})
        status, reply = request(old.address, "POST", "/switchover", body)
        assert status == 200, reply

    def tune(self):
        assert request(self.primary().address, "PATCH", "/config", json.dumps(TUNED_TIMERS))[0] == 200
        for node in self.nodes:
            stored = node.pgdata / "patroni.dynamic.json"
            moment_when(lambda stored=stored: '"loop_wait": 1' in stored.read_text(), "the timers count", 0.1)
