"""The shipped base and the built image on a real kubelet. The tests share one cluster, and each leaves it whole."""

import itertools
import json
import shutil
import threading
import time
from contextlib import contextmanager, suppress

import psycopg
import pytest

from tests.e2e.node import NAME, add_volume, running_node
from tests.harness.kube import MANIFESTS

PASSWORD = "password-of-the-app"
MEMBERS = ["pgpod-0", "pgpod-1", "pgpod-2"]


class Deployment:
    def __init__(self, server):
        self.server = server
        self.namespace = server.new_namespace()
        self.numbers = itertools.count()

    def kubectl(self, *arguments, **options):
        return self.server.kubectl("--namespace", self.namespace, *arguments, timeout=400, **options).stdout

    def items(self, kind):
        listed = self.server.request("GET", f"/api/v1/namespaces/{self.namespace}/{kind}")["items"]
        return {item["metadata"]["name"]: item for item in listed}

    def ready_roles(self):
        return {
            name: pod["metadata"]["labels"].get("pgpod-role")
            for name, pod in self.items("pods").items()
            if "deletionTimestamp" not in pod["metadata"]
            and any(container["ready"] for container in pod["status"].get("containerStatuses", ()))
        }

    def primary(self):
        return next((name for name, role in self.ready_roles().items() if role == "primary"), None)

    def wait_until(self, condition, what):
        deadline = time.monotonic() + 240
        while not condition():
            assert time.monotonic() < deadline, f"waited in vain: {what}\n{self.describe()}"
            time.sleep(0.2)

    def wait_until_whole(self):
        whole = ["primary", "replica", "replica"]
        self.wait_until(lambda: sorted(map(str, self.ready_roles().values())) == whole, "three ready pods")

    def describe(self):
        logs = self.kubectl("logs", "--selector=pgpod-cluster", "--prefix", "--tail=40", check=False)
        return self.kubectl("get", "pods,events", "--show-labels") + logs

    def services(self):
        services = self.items("services").items()
        return {name: (it["metadata"]["uid"], it["spec"]["type"], it["spec"]["clusterIP"]) for name, it in services}

    def connect(self, address):
        limits = {"connect_timeout": 2, "tcp_user_timeout": 2000, "keepalives_idle": 1, "keepalives_interval": 1}
        return psycopg.connect(host=address, user="app", password=PASSWORD, autocommit=True, **limits)

    def psql(self, service, query):
        """From a pod, by the Service's name."""
        login = f'PGPASSWORD=$(cat "$PGPOD_APP_PASSWORD_FILE") psql -XAtq -h {service} -U app -c "$0"'
        return self.kubectl("exec", MEMBERS[0], "--", "sh", "-c", login, query, check=False).strip()

    @contextmanager
    def writing(self, during):
        """Commits through -rw all the while; afterwards every acknowledged row must be there."""
        address = self.services()["pgpod-rw"][2]
        acknowledged, done = {}, threading.Event()

        def write():
            while not done.wait(0.02):
                with suppress(psycopg.Error), self.connect(address) as connection:
                    while not done.wait(0.02):
                        connection.execute("insert into numbers values (%s)", [number := next(self.numbers)])
                        acknowledged[number] = time.monotonic()

        threading.Thread(target=write, daemon=True).start()
        try:
            self.wait_until(lambda: acknowledged, "a first commit")
            yield
            self.wait_until_whole()
            so_far = len(acknowledged)
            self.wait_until(lambda: len(acknowledged) > so_far + 10, "commits afterwards")
        finally:
            done.set()
        rows = dict(acknowledged)
        with self.connect(address) as connection:
            assert rows.keys() <= {number for (number,) in connection.execute("select number from numbers")}
        gap = max(later - earlier for earlier, later in itertools.pairwise(rows.values()))
        print(f"\n{during}: {len(rows)} rows acknowledged, none lost; longest write gap {gap:.1f}s")


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("node")
    with running_node(directory) as server:
        for name in MEMBERS:
            add_volume(server, directory / f"volume-{name}")
        made = Deployment(server)
        secrets = {"token": "token-of-the-e2e", "replication-password": "to-replicate", "app-password": PASSWORD}
        made.kubectl("create", "secret", "generic", "pgpod", *(f"--from-literal={k}={v}" for k, v in secrets.items()))
        started = time.monotonic()
        made.kubectl("apply", "--kustomize", MANIFESTS / "base")
        made.wait_until_whole()
        print(f"\nthree pods ready {time.monotonic() - started:.0f}s after kubectl apply")
        create = "create table if not exists numbers (number int primary key); select 'made'"
        made.wait_until(lambda: made.psql("pgpod-rw", create) == "made", "a write through pgpod-rw")
        yield made


def test_the_services_lead_to_the_right_roles_and_the_doctor_finds_every_member(deployment):
    print(deployment.kubectl("exec", MEMBERS[0], "--", "pgpod", "status"))
    assert deployment.psql("pgpod-rw", "select pg_is_in_recovery()") == "f"
    deployment.wait_until(lambda: deployment.psql("pgpod-ro", "select pg_is_in_recovery()") == "t", "pgpod-ro")
    walks = json.loads(deployment.kubectl("exec", MEMBERS[0], "--", "pgpod", "doctor", "--all", "--json", "pgpod-rw"))
    assert sorted(walk["address"].partition(".")[0] for walk in walks[1:]) == MEMBERS


def test_deleting_the_primarys_pod_loses_no_row_and_leaves_the_services_alone(deployment):
    former, services = deployment.primary(), deployment.services()

    with deployment.writing("the primary's pod deleted"):
        deployment.kubectl("delete", "pod", former)

    assert deployment.primary() != former
    assert deployment.services() == services


@pytest.mark.parametrize("turn", ["first", "second"])
def test_successive_drains_move_the_primary(deployment, turn):
    former = deployment.primary()

    with deployment.writing(f"the primary's pod drained, the {turn} time"):
        deployment.kubectl("drain", NAME, "--pod-selector=pgpod-role=primary", "--delete-emptydir-data")
        deployment.wait_until(lambda: deployment.primary() not in (None, former), "another primary")
        deployment.kubectl("uncordon", NAME)


def test_a_rolling_update_loses_no_row_and_no_container_ever_crashed(deployment, tmp_path):
    """The update swaps in the probes that the meshes' components use."""
    shutil.copytree(MANIFESTS, tmp_path / "shipped")
    update = {"resources": ["shipped/base"], "components": ["shipped/components/exec-probes"]}
    (tmp_path / "kustomization.yaml").write_text(json.dumps(update))

    with deployment.writing("a rolling update"):
        deployment.kubectl("apply", "--kustomize", tmp_path)
        deployment.kubectl("rollout", "status", "statefulset/pgpod", "--timeout=300s")

    assert "Liveness probe" not in deployment.kubectl("get", "events")
    assert all("exec" in pod["spec"]["containers"][0]["livenessProbe"] for pod in deployment.items("pods").values())
    assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in deployment.items("pods").values()] == [
        0
    ] * 3


def test_an_edit_of_the_config_map_reaches_the_running_pods(deployment):
    pods = [pod["metadata"]["uid"] for pod in deployment.items("pods").values()]
    settings = deployment.items("configmaps")["pgpod"]["data"]["pgpod.yaml"] + "  work_mem: 7MB\n"

    deployment.kubectl("patch", "configmap", "pgpod", "--patch", json.dumps({"data": {"pgpod.yaml": settings}}))

    deployment.wait_until(lambda: deployment.psql("pgpod-rw", "show work_mem") == "7MB", "the new setting")
    assert [pod["metadata"]["uid"] for pod in deployment.items("pods").values()] == pods
