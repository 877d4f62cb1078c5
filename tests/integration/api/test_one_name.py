"""A cluster behind a real HAProxy: one name for the API, and Patroni's stock checks for the clients."""

import json
from concurrent.futures import ThreadPoolExecutor

import psycopg

from tests.harness.daemon import Daemon
from tests.harness.haproxy import round_robin
from tests.harness.member import TOKEN
from tests.harness.outside import pgpod, request
from tests.harness.ports import free_port
from tests.harness.tools import program
from tests.harness.waiting import until


def checked(port, check, members):
    """A bare `option httpchk` asks `OPTIONS /` over HTTP/1.0."""
    lines = [f"listen port-{port}", f"bind 127.0.0.1:{port}", f"option httpchk {check}", "http-check expect status 200"]
    lines += ["timeout connect 2s", "timeout client 1m", "timeout server 1m", "timeout check 5s"]
    lines.append("default-server inter 200ms fall 1 rise 1 on-marked-down shutdown-sessions")
    lines += [f"server {m.name} 127.0.0.1:{m.pgport} check port {m.address.rpartition(':')[2]}" for m in members]
    return "\n".join([*lines, ""])


def test_a_cluster_is_operated_and_reached_through_haproxy(cluster, tmp_path):
    a, b, c = members = cluster.plan(3, PGPOD_SYNCHRONOUS_REPLICAS=1)
    c.env["PGPOD_CANDIDATE"] = "false"
    cluster.launch(members)
    service, ports = f"127.0.0.1:{free_port()}", {check: free_port() for check in ("", "/sync", "GET /async?lag=1GB")}
    config = round_robin(service, [member.address for member in members])
    (tmp_path / "haproxy.cfg").write_text(config + "".join(checked(p, check, members) for check, p in ports.items()))
    haproxy = Daemon([program("haproxy"), "-db", "-f", tmp_path / "haproxy.cfg"], tmp_path / "log")
    cluster.cleanups.callback(haproxy.kill)

    def reached():
        try:
            return [a.value("SELECT inet_server_port()", port=port) for port in ports.values() for _ in range(3)]
        except psycopg.OperationalError:
            return None

    def wait_for_routes(*wanted):
        haproxy.wait_until(lambda: reached() == [m.pgport for m in wanted for _ in range(3)], f"routes to {wanted}")

    def run(*arguments):
        return pgpod(*arguments, "--address", service, PGPOD_TOKEN=TOKEN)

    wait_for_routes(a, b, c)
    for path in ("/pg/status", "/pg/archive", "/pg/backups"):
        replies = [member.get(f"{path}?member=b") for member in members]
        assert [(reply.status, reply.headers["Pgpod-Member"]) for reply in replies] == [(200, "b")] * 3
    assert request(a.address, "GET", "/?zone=a")[0] == 400
    assert a.get("/pg/status?member=").code == "unknown_member"
    assert a.post("/pg/restart?member=c").code == "invalid_request"

    assert run("switchover").returncode == 0
    wait_for_routes(b, a, c)
    cluster.settle()
    servers = [member.postmaster_pid for member in members]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda m: m.post("/pg/restart", headers={"Idempotency-Key": "once"}).ok(), members))
    assert len({reply["id"] for reply in replies}) == 1
    assert sum(member.postmaster_pid != pid for member, pid in zip(members, servers, strict=True)) == 1
    assert [request(service, "GET", f"/operations/{replies[0]['id']}")[0] for _ in members] == [200] * 3

    until(lambda: run("status", "--check").returncode == 0, "the cluster is well")
    assert pgpod("fence", "--member", "c", "--address", a.address, PGPOD_TOKEN=TOKEN).returncode == 0
    unwell = run("status", "--check", "--member", "c", "--json")
    assert (unwell.returncode, json.loads(unwell.stdout)["name"], unwell.stderr) == (1, "c", "pgpod: c is fenced\n")
