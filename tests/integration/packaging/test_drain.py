"""What a member does when its pod is evicted."""

import signal
import socket

import pytest

from tests.harness.waiting import until

_LINGERING = "once Services no longer lead to this Pod"


def test_an_evicted_primary_moves_with_the_shipped_quorum_though_a_replica_is_frozen(cluster, namespace):
    members = cluster.plan_with_lease(namespace, 3, PGPOD_SYNCHRONOUS_REPLICAS=1)
    primary, frozen, spare = cluster.launch(members)
    primary.sql("create table kept as select 7 as it")

    with frozen.frozen(agent=True, postgres=True):
        namespace.terminate_pod(primary.name)
        assert primary.stop(signal.SIGTERM) == 0
        spare.wait_for(isPrimary=True)

    assert cluster.settle([frozen, spare]) is spare
    assert spare.value("select it from kept") == 7
    namespace.server.wait_until(
        lambda: [name for name, role in namespace.role_labels().items() if role == "primary"] == [spare.name],
        "pgpod-rw selects the new primary alone",
    )


@pytest.mark.slow
def test_a_deleted_pod_stays_with_its_ports_closed_unless_the_cluster_waits_for_it(cluster, namespace):
    first, second, third = cluster.launch(cluster.plan_with_lease(namespace, 3))

    assert third.stop() == 0
    assert _LINGERING not in third.logs(), "only its container was stopped, so the address stays"

    namespace.terminate_pod(first.name)
    first.send_signal(signal.SIGTERM)
    until(lambda: _LINGERING in first.logs(), "the former primary lingers")
    for port in (int(first.listen.rpartition(":")[2]), first.pgport):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port), 2)
    assert first.is_running
    assert first.process.wait(30) == 0
    assert second.status()["isPrimary"]

    namespace.terminate_pod(second.name)
    assert second.stop() == 0
    assert _LINGERING not in second.logs(), "nobody took its role over"
