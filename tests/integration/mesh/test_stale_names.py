"""Pods that come back at new addresses, while DNS goes on giving the old ones."""

import signal

import pytest

from tests.harness.waiting import throughout


@pytest.mark.slow
def test_an_update_waits_for_a_pods_name_and_a_handover_outlasts_a_stale_answer(mesh):
    one, two, three = pods = [mesh.add(name, redirected=False) for name in ("one", "two", "three")]
    env = {
        "PGPOD_PRIMARY": one.dns_name,
        "PGPOD_PEERS": ",".join(pod.dns_name for pod in pods),
        "PGPOD_SYNCHRONOUS_REPLICAS": 1,
        "PGPOD_HANDOVER": "true",
        "POSTGRES_INITDB_ARGS": "--no-sync --wal-segsize=1",
    }

    def stop(pod):
        pod.agent.process.send_signal(signal.SIGTERM)
        assert pod.agent.process.wait(60) == 0

    for pod in pods:
        pod.start_agent(**env)
    for pod in pods:
        pod.wait_for(isPodReady=True)

    old_addresses = {pod: pod.ip_address for pod in (two, three)}
    for pod in (two, three):
        stop(pod)
        pod.move(tell_dns=False)
        pod.start_agent(**env)
        pod.wait_for_reason("cannot reach this member by its name yet")
        throughout(lambda: pod.get("/readyz")[0] == 503, "the update is held up", 0.5)  # noqa: B023
        mesh.publish(pod.name, pod.ip_address)
        pod.wait_for(isPodReady=True, reason=None)

    # Another name server, whose cache is older, answers from here on.
    for pod, address in old_addresses.items():
        mesh.publish(pod.name, address)
    stop(one)
    [successor] = [pod for pod in (two, three) if pod.status()["isPrimary"]]
    successor.agent.wait_until(lambda: successor.status()["replicationInfo"], "the other replica streams")
    assert successor.psql("127.0.0.1", "create table confirmed (); select 'done'") == "done"
