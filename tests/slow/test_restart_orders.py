"""`pgpod restart --all` on three real servers, with limits that move both ways, and with a bad setting."""

import json

from tests.harness.outside import Volume
from tests.harness.waiting import until

STARTED = "select pg_postmaster_start_time()"


def parameters(**values):
    return json.dumps({"parameters": {name: str(value) for name, value in values.items()}})


def test_limits_move_both_ways_and_a_bad_setting_stops_at_the_first_member(cluster):
    volume = Volume(cluster.root / "settings", file=parameters(max_connections=60))
    members = a, b, c = cluster.form(3, PGPOD_CONFIG=volume["file"], PGPOD_SYNCHRONOUS_REPLICAS=1)

    good = {"max_connections": 30, "max_locks_per_transaction": 100}
    volume.update(file=parameters(**good))
    command = c.cli("restart", "--all", "--pending", "--json")
    assert json.loads(command.stdout)["result"]["restarted"] == ["b", "c", "a", "b", "c"], command.stderr
    for member in members:
        assert {name: int(member.value(f"show {name}")) for name in good} == good
        assert not member.status()["pendingRestart"]

    before = a.value(STARTED), c.value(STARTED)
    volume.update(file=parameters(**good, shared_preload_libraries="no_such_library"))
    reply = a.post("/cluster/restart")
    assert reply.status == 500 and "restart of b failed" in reply.message and "no_such_library" in reply.message
    assert c.get(f"/operations/{reply.body['id']}").body["error"] == reply.body["error"]
    assert (a.value(STARTED), c.value(STARTED)) == before
    assert b.value("show shared_preload_libraries") == ""


def test_the_automatic_restart_lowers_a_limit_under_the_lease(cluster, namespace):
    volume = Volume(cluster.root / "settings", file=parameters(max_connections=60))
    members = cluster.launch(
        cluster.plan_with_lease(namespace, 2, PGPOD_CONFIG=volume["file"], PGPOD_AUTO_RESTART="on")
    )
    volume.update(file=parameters(max_connections=30))
    until(lambda: all(member.value("show max_connections") == "30" for member in members), "the limit has fallen")
    assert cluster.settle() is members[0]
