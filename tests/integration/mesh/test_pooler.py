"""A pooler in a pod of its own, which is given one DNS name."""

import os
import signal

import pytest

from tests.harness.mesh import DOMAIN, PGPOD
from tests.harness.pooler import APP_PASSWORD, FOR_POOLERS, POOLER_PASSWORD
from tests.harness.tools import postgres_bindir, program
from tests.harness.waiting import throughout

pytestmark = pytest.mark.slow


def start_members(mesh, pods):
    env = FOR_POOLERS | {"PGPOD_PRIMARY": pods[0].dns_name, "PGPOD_PEERS": ",".join(pod.dns_name for pod in pods)}
    for pod in pods:
        pod.start_agent(**env)
    for pod in pods:
        pod.wait_for(isPodReady=True)
    mesh.publish("db", *(pod.ip_address for pod in pods))
    return env


def start_pooler(pod):
    own = {"PGPOD_PEERS": f"db.{DOMAIN}", "PGPOD_POOLER_PASSWORD": POOLER_PASSWORD, "PGPOD_TOKEN": None}
    path = f"{program('pgbouncer').parent}{os.pathsep}{os.environ['PATH']}"
    pod.agent = pod.start("pooler", PGPOD, "pooler", env=pod.environment(PATH=path, **own))


def wait_for_primary(pooler, member):
    series = f'pgpod_pooler_primary{{member="{member.name}"}} 1'
    pooler.agent.wait_until(lambda: series in pooler.get("/metrics")[1] and pooler.get("/readyz")[0] == 200, series)
    psql = [postgres_bindir() / "psql", "-XAtq", "host=127.0.0.1 user=app", "-c", "select pg_is_in_recovery()"]
    assert pooler.run(*psql, env={"PGPASSWORD": APP_PASSWORD}).stdout.strip() == "f"


def test_nothing_leaves_before_the_sidecar_and_a_switchover_drains_it_through_strict_mtls(mesh):
    one, two = pods = [mesh.add(name).start_sidecar() for name in ("one", "two")]
    start_members(mesh, pods)
    pooler = mesh.add("pooler").start_sidecar(ready=False)
    start_pooler(pooler)
    pooler.agent.wait_until(lambda: "waiting for" in pooler.get("/readyz")[1], "it waits for its sidecar")
    throughout(lambda: pooler.packets_sent() == 0, "nothing leaves the pod", 1)

    pooler.release_sidecar()
    wait_for_primary(pooler, one)
    assert "drain poolers" in one.pgpod("switchover", "--json").stdout
    wait_for_primary(pooler, two)
    assert "not waiting over" not in one.agent.output()


@pytest.mark.slow
def test_it_outlasts_a_frozen_member_behind_the_name_and_a_stale_answer_for_the_next_primary(mesh):
    one, two = pods = [mesh.add(name, redirected=False) for name in ("one", "two")]
    env = start_members(mesh, pods)
    pooler = mesh.add("pooler", redirected=False)
    # Its name server goes on giving these addresses, in this order.
    names = [f"{pod.ip_address} {name}" for pod in (two, one) for name in (pod.dns_name, f"db.{DOMAIN}")]
    (pooler.directory / "hosts").write_text("\n".join(["127.0.0.1 localhost", *names, ""]))

    two.agent.process.send_signal(signal.SIGSTOP)
    start_pooler(pooler)
    wait_for_primary(pooler, one)
    two.agent.process.send_signal(signal.SIGCONT)

    two.agent.process.send_signal(signal.SIGTERM)
    assert two.agent.process.wait(60) == 0
    two.move()
    two.start_agent(**env).wait_for(isPodReady=True, isWalReceiverActive=True)
    assert one.pgpod("switchover").returncode == 0
    wait_for_primary(pooler, two)
