"""A member of the first release would never take its turn in a restart of the cluster."""

from tests.harness import release


def test_the_restart_is_refused_and_names_that_member(cluster):
    new, old = cluster.plan(2)
    old.env["PYTHONPATH"] = release.extract(cluster.root / "release")
    cluster.launch([new, old])
    reply = new.post("/cluster/restart")
    assert reply.status == 409 and reply.message.startswith(f"{old.name} runs a release")
