"""Calls through one name, while a member still runs the first release."""

from tests.harness import release
from tests.harness.member import TOKEN
from tests.harness.outside import pgpod


def test_a_member_of_the_first_release_is_forwarded_to_and_its_keys_are_found(cluster):
    old, new = members = cluster.plan(2, PGPOD_SYNCHRONOUS_REPLICAS=1)
    old.env["PYTHONPATH"] = release.extract(cluster.root / "release")
    cluster.launch(members)
    assert [new.get(path).status for path in ("/sync", "/async")] == [200, 503]
    assert new.get(f"/pg/status?member={old.name}").ok()["name"] == old.name

    key = {"Idempotency-Key": "once"}
    first = old.post("/pg/reload", headers=key).ok() | {"warnings": []}
    assert new.post("/pg/reload", headers=key).ok() == first == new.get(f"/operations/{first['id']}").ok()
    assert new.post("/pg/fence", headers=key).code == "key_reused"
    new.post("/pg/reload", headers={"Idempotency-Key": "another"}).ok()
    assert [len(member.get("/operations").ok()) for member in members] == [1, 1]
    assert new.post("/pg/backup", {"forward": True}).headers["Pgpod-Member"] == old.name

    def run(command, asked, named):
        return pgpod(command, "--address", asked.address, "--member", named.name, PGPOD_TOKEN=TOKEN)

    assert [run("reload", asked, old).returncode for asked in members] == [0, 0]
    assert f"this is {old.name}" in run("reload", old, new).stderr
    assert "too old" in run("status", old, new).stderr
    new.post("/cluster/switchover", {"forward": True}).ok()
    assert cluster.settle() is new
