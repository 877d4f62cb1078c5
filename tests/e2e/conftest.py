"""The tests share one node and one cluster, and each leaves it whole."""

import time

import pytest

from tests.e2e.deployment import MEMBERS, PASSWORD, Deployment
from tests.e2e.node import add_volume, running_node
from tests.harness.kube import MANIFESTS


@pytest.fixture(scope="session")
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
