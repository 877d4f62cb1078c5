"""Each of the doctor's verdicts, from a path that is really broken."""

import json
import signal
import sys
from contextlib import contextmanager

import pytest

from tests.harness.mesh import Mesh

HOPS = ["name", "tcp", "tls", "agent", "token", "postgres"]


@pytest.fixture(scope="module")
def mesh():
    with Mesh() as made:
        yield made


@pytest.fixture(scope="module")
def plain(mesh):
    """A member outside the mesh."""
    pod = mesh.add("plain", redirected=False).start_agent()
    pod.wait_for(phase="running")
    return pod


@pytest.fixture(scope="module")
def meshed(mesh):
    pod = mesh.add("meshed").start_sidecar().start_agent()
    pod.wait_for(phase="running")
    return pod


@pytest.fixture(scope="module")
def outsider(mesh):
    return mesh.add("outsider", redirected=False)


@pytest.fixture(scope="module")
def insider(mesh):
    return mesh.add("insider").start_sidecar()


@contextmanager
def firewall(host, protocol, port):
    host.drop(protocol, port)
    try:
        yield
    finally:
        host.nft("delete table ip firewall")


def failure(caller, *arguments, **env):
    """The hop at which the last walk ended, the verdict, and all the words."""
    done = caller.pgpod("doctor", "--json", *arguments, **env)
    assert done.returncode == 1, done.stdout + done.stderr
    *passed, last = json.loads(done.stdout)[-1]["hops"]
    assert [hop["name"] for hop in passed] == HOPS[: len(passed)]
    assert all(hop["state"] != "failed" for hop in passed)
    return last["name"], last["verdict"], f"{last['detail']}: {last['fix']}"


def test_a_sound_path_passes_every_hop(insider, meshed):
    done = insider.pgpod("doctor", meshed.dns_name)

    assert done.returncode == 0, done.stdout
    marks = [line.split()[:2] for line in done.stdout.splitlines()[1:]]
    assert marks == [["-" if hop == "tls" else "ok", hop] for hop in HOPS]
    assert meshed.ip_address in done.stdout


def test_without_a_token_the_network_is_still_checked(outsider, plain):
    done = outsider.pgpod("doctor", plain.dns_name, PGPOD_TOKEN=None)

    assert done.returncode == 0
    assert "set PGPOD_TOKEN" in done.stdout
    assert "plain.db.test:5432 answers" in done.stdout


def test_no_such_name(outsider):
    assert failure(outsider, "nobody.db.test")[:2] == ("name", "no_such_name")


def test_a_silent_name_server(mesh, outsider, plain):
    with firewall(mesh.switch, "udp", 53):
        assert failure(outsider, plain.dns_name, "--timeout=500ms")[:2] == ("name", "no_dns")


def test_no_route(outsider):
    assert failure(outsider, "192.0.2.1")[:2] == ("tcp", "no_route")


def test_refused(outsider, plain):
    assert failure(outsider, f"{plain.dns_name}:8001")[:2] == ("tcp", "refused")


@pytest.mark.parametrize(("port", "hop"), [(8000, "tcp"), (5432, "postgres")])
def test_a_dropped_port_is_named(outsider, plain, port, hop):
    with firewall(plain, "tcp", port):
        *found, words = failure(outsider, plain.dns_name, "--timeout=2s")
    assert found == [hop, "dropped"]
    assert f"open TCP port {port}" in words


def test_a_dropped_port_is_named_from_behind_a_sidecar_too(insider, meshed):
    insider.start_sidecar()
    with firewall(meshed, "tcp", 8000):
        *found, words = failure(insider, meshed.dns_name, "--timeout=10s")
    assert found == ["agent", "dropped"]
    assert "open TCP port 8000" in words


def test_a_call_by_pod_ip_gets_the_proxys_503(insider, meshed):
    *found, words = failure(insider, meshed.ip_address)
    assert found == ["agent", "proxy_unavailable"]
    assert "headless Service" in words


def test_a_caller_without_a_sidecar_is_reset(outsider, meshed):
    *found, words = failure(outsider, meshed.dns_name)
    assert found == ["agent", "reset"]
    assert "mTLS" in words


def test_a_proxys_403(insider, meshed):
    meshed.start_sidecar(forbids=True)
    try:
        *found, words = failure(insider, meshed.dns_name)
    finally:
        meshed.start_sidecar()
    assert found == ["agent", "proxy_forbidden"]
    assert "AuthorizationPolicy" in words


def test_a_sidecar_that_takes_the_connection_does_not_pass_for_postgres(insider, meshed):
    assert meshed.pgpod("fence").returncode == 0
    try:
        *found, words = failure(insider, meshed.dns_name)
    finally:
        assert meshed.pgpod("unfence").returncode == 0
        meshed.wait_for(phase="running")
    assert found == ["postgres", "reset"]
    assert "fenced" in words


def test_a_frozen_agent(outsider, plain):
    plain.agent.process.send_signal(signal.SIGSTOP)
    try:
        assert failure(outsider, plain.dns_name, "--timeout=1s")[:2] == ("agent", "silent")
    finally:
        plain.agent.process.send_signal(signal.SIGCONT)


def test_another_program_on_the_port(outsider, plain):
    server = plain.start("other", sys.executable, "-m", "http.server", "8080", "--directory", "/nonexistent")
    server.wait_until(lambda: plain.get("/", 8080)[0], "it listens")
    assert failure(outsider, f"{plain.dns_name}:8080")[:2] == ("agent", "wrong_answer")


def test_a_wrong_token(outsider, plain):
    *found, words = failure(outsider, plain.dns_name, PGPOD_TOKEN="the-wrong-one")
    assert found == ["token", "wrong_token"]
    assert "the-wrong-one" not in words


def test_another_cluster_by_name(outsider, plain):
    assert failure(outsider, plain.dns_name, PGPOD_CLUSTER="billing")[:2] == ("agent", "other_cluster")


@pytest.mark.slow
def test_tls_is_checked_by_name_and_two_clusters_of_one_name_are_told_apart(mesh, outsider, plain):
    secure = mesh.add("secure", redirected=False)
    secure.start_agent(**mesh.authority.issue("member", secure.dns_name).env)
    trusting = {"PGPOD_TLS_CA": mesh.authority.cert}
    secure.agent.wait_until(lambda: outsider.pgpod("doctor", secure.dns_name, **trusting).returncode == 0, "all hops")

    *found, words = failure(outsider, secure.ip_address, **trusting)
    assert found == ["tls", "tls_failed"]
    assert "mismatch" in words
    assert failure(outsider, plain.dns_name, **trusting)[:2] == ("tls", "tls_failed")
    assert "TLS port called in plain text" in failure(outsider, secure.dns_name)[2]

    *found, words = failure(outsider, f"http://{plain.dns_name}", secure.dns_name, **trusting)
    assert found == ["agent", "other_cluster"]
    assert plain.status()["systemID"] in words


@pytest.mark.slow
def test_a_member_behind_a_firewall_names_the_port_as_the_doctor_does(mesh):
    east, west = (mesh.add(name, redirected=False) for name in ("east", "west"))
    settings = {"PGPOD_PRIMARY": east.dns_name}
    east.start_agent(**settings).wait_for(phase="running")

    with firewall(east, "tcp", 8000):
        reason = west.start_agent(**settings).wait_for_reason("silently dropped")
        *found, words = failure(west, "--timeout=1s", **settings)
        assert found == ["tcp", "dropped"]
        assert "open TCP port 8000" in words
        assert words in reason
        west.agent.wait_until(lambda: words in west.agent.output(), "the log says so too")

    west.wait_for(isWalReceiverActive=True)
    done = east.pgpod("doctor", "--all", west.dns_name, "--json")
    assert {walk["address"]: walk["ok"] for walk in json.loads(done.stdout)} == {east.address: True, west.address: True}
