"""`PGPOD_ON_ROLE_CHANGE`, on real members."""

from pathlib import Path

from tests.harness.member import PASSWORD, REPLICATION_PASSWORD, TOKEN
from tests.harness.waiting import until

HOOK = """cd "$NOTES"; env > "$PGPOD_NAME.env"; echo "begin $PGPOD_ROLE" >> "$PGPOD_NAME"
until [ -e go ]; do sleep 0.1; done; echo "end $PGPOD_ROLE" >> "$PGPOD_NAME"
[ ! -e fail ] || { echo 'no such interface'; exit 3; }"""


def failures(member):
    return [warning["message"] for warning in member.status()["warnings"] if warning["code"] == "role_hook_failed"]


def test_runs_come_in_order_hold_nothing_up_and_show_their_failure(cluster):
    notes = cluster.root / "notes"
    notes.mkdir()
    notes.chmod(0o777)
    secrets = {"AWS_SECRET_ACCESS_KEY": "hidden-1", "APP_URL": "postgres://app:hidden-2@db/app"}
    a, b = cluster.plan(2, NOTES=str(notes), **secrets)
    a.env |= {"PGPOD_ON_ROLE_CHANGE": HOOK, "PGPOD_ON_ROLE_CHANGE_TIMEOUT": "10m"}
    b.env |= {"PGPOD_ON_ROLE_CHANGE": 'sleep 600 & echo $! >> "$NOTES/b"; wait', "PGPOD_ON_ROLE_CHANGE_TIMEOUT": "1s"}
    cluster.launch([a, b])

    def lines(name):
        return (notes / name).read_text().splitlines() if (notes / name).exists() else []

    for new in (b, a):
        a.post("/cluster/switchover").ok()
        assert cluster.settle() is new
    assert lines("a") == ["begin primary"]
    (notes / "fail").touch()
    (notes / "go").touch()
    expected = [f"{edge} {role}" for role in ("primary", "replica", "primary") for edge in ("begin", "end")]
    until(lambda: lines("a") == expected and "role primary: it exited with 3" in str(failures(a)), "all three have run")
    assert "no such interface" in a.logs() and "no such interface" not in str(a.status())
    assert 'code="role_hook_failed"' in a.get("/metrics").body
    environment = (notes / "a.env").read_text()
    assert [secret for secret in (PASSWORD, REPLICATION_PASSWORD, TOKEN, "hidden-") if secret in environment] == []

    until(lambda: "time limit of 1s" in str(failures(b)), "the hung command is stopped")
    until(lambda: not Path("/proc", lines("b")[0]).exists(), "its child is gone")

    (notes / "fail").unlink()
    a.post("/pg/restart").ok()
    cluster.settle()
    a.post("/cluster/switchover").ok()
    until(lambda: lines("a")[6:] == ["begin replica", "end replica"] and not failures(a), "a success ends the warning")
