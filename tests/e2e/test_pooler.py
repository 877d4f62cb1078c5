"""The pooler's overlay, added to the running cluster, under pgbench from a pod of its own."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.e2e.deployment import PASSWORD
from tests.harness.kube import MANIFESTS
from tests.harness.podman import IMAGE

_CLIENT = "client"


@pytest.fixture(scope="module", autouse=True)
def _poolers_and_a_client(deployment):
    password = {"stringData": {"pooler-password": "for-the-pooler"}}
    deployment.kubectl("patch", "secret", "pgpod", "--patch", json.dumps(password))
    deployment.kubectl("apply", "--kustomize", MANIFESTS / "overlays/pooler")
    deployment.kubectl("apply", "--filename=-", stdin=json.dumps(_client_pod()))
    deployment.wait_until_rolled_out("statefulset/pgpod")
    deployment.wait_until_rolled_out("deployment/pgpod-pooler")
    deployment.wait_until(lambda: deployment.psql("pgpod-pooler", "select current_user") == "app", "pgpod-pooler")
    deployment.kubectl("exec", _CLIENT, "--", "pgbench", "--initialize", "--quiet")
    yield
    deployment.kubectl("delete", "pod", _CLIENT, "--now")


def _client_pod():
    login = {"PGHOST": "pgpod-pooler", "PGUSER": "app", "PGPASSWORD": PASSWORD}
    container = {
        "name": _CLIENT,
        "image": IMAGE,
        "command": ["sleep", "infinity"],
        "workingDir": "/dev/shm",
        "env": [{"name": name, "value": value} for name, value in login.items()],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    user = {"runAsNonRoot": True, "runAsUser": 999, "seccompProfile": {"type": "RuntimeDefault"}}
    spec = {"containers": [container], "securityContext": user}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": _CLIENT}, "spec": spec}


@contextmanager
def pgbench(deployment, during, *options):
    """pgbench never connects again after an error, so one lost connection or failed transaction fails it."""

    def shell(script, *arguments):
        return deployment.kubectl("exec", _CLIENT, "--", "sh", "-c", script, "sh", *arguments)

    def committed():
        return int(shell("psql -XAtc 'select count(*) from pgbench_history'"))

    def wait_for_commits():
        so_far = committed()
        deployment.wait_until(lambda: run.done() or committed() > so_far + 20, "pgbench commits")

    before = committed()
    load = ("--no-vacuum", "--client=4", "--jobs=4", "--rate=20", "--time=380", "--log", *options)
    with ThreadPoolExecutor() as threads:
        run = threads.submit(shell, 'rm -f pgbench_log.*; echo $$ >pid; exec pgbench "$@"', *load)
        try:
            wait_for_commits()
            yield
            deployment.wait_until_whole()
            wait_for_commits()
        finally:
            # Its own signal for the end of --time, after which it reports.
            shell("kill -ALRM $(cat pid) || true")
    assert not run.exception(), f"{run.exception()}\n{deployment.describe()}"
    assert "number of failed transactions: 0 " in run.result()
    processed = int(re.search(r"actually processed: (\d+)", run.result())[1])
    assert committed() == before + processed
    slowest = max(int(line.split()[2]) for line in shell("cat pgbench_log.*").splitlines()) / 1e6
    print(f"\n{during}: {processed} transactions, none failed; slowest {slowest:.2f}s; load {os.getloadavg()[0]:.1f}")


def test_clients_keep_their_connections_and_prepared_statements_through_a_drain_of_the_primary(deployment):
    with pgbench(deployment, "through the poolers, the primary's pod drained", "--protocol=prepared"):
        deployment.drain_the_primary()


def test_clients_keep_their_connections_through_a_rolling_update_of_the_members(deployment):
    with pgbench(deployment, "through the poolers, a rolling update of the members"):
        deployment.kubectl("rollout", "restart", "statefulset/pgpod")
        deployment.wait_until_rolled_out("statefulset/pgpod")

    assert deployment.restarted_pods() == []


def test_no_new_client_is_turned_away_in_a_rolling_update_of_the_poolers(deployment):
    """A pooler that stops disconnects its idle clients, so these connect for each transaction."""
    former = {name for name in deployment.items("pods") if name.startswith("pgpod-pooler-")}
    assert len(former) == 2

    with pgbench(deployment, "a rolling update of the poolers", "--connect", "--rate=10"):
        deployment.kubectl("rollout", "restart", "deployment/pgpod-pooler")
        deployment.wait_until_rolled_out("deployment/pgpod-pooler")
        deployment.wait_until(lambda: not former & deployment.items("pods").keys(), "the former poolers are gone")

    assert deployment.restarted_pods() == []
