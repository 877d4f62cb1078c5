"""`pgpod restart --all` on real servers. The simulator has the other cases."""

import json

from tests.harness.outside import Volume


def test_max_connections_falls_on_every_member(cluster):
    volume = Volume(cluster.root / "settings", file="parameters: {max_connections: 60}")
    members = _, replica = cluster.form(2, PGPOD_CONFIG=volume["file"])
    volume.update(file="parameters: {max_connections: 30}")
    command = replica.cli("restart", "--all", "--pending", "--json")
    assert json.loads(command.stdout)["result"]["restarted"] == ["a", "b"], command.stderr
    assert [member.value("show max_connections") for member in members] == ["30", "30"]
    assert not any(member.status()["pendingRestart"] for member in members)
