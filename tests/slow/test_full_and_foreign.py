"""A replica's volume that is full to the last byte, and root's files in PGDATA."""

import subprocess

from tests.harness.archive import SMALL_SEGMENTS
from tests.harness.lived_in import writes_that_are_lost
from tests.harness.tools import need_root
from tests.harness.waiting import until


def test_a_replica_that_restarts_on_a_full_volume_says_so_and_resumes(cluster, small_volume):
    a, b = cluster.plan(2, **SMALL_SEGMENTS)
    b.env["PGDATA"], b.wrapper = small_volume.path / "data", small_volume.enter
    cluster.launch([a, b])
    subprocess.run(
        [*small_volume.enter, "dd", "if=/dev/zero", f"of={small_volume.path}/filler", "bs=64k"], capture_output=True
    )
    b.post("/pg/restart?wait=1s")
    b.wait_for(phase="disk_full")
    small_volume.grow("200m")
    assert cluster.settle() is a


def test_root_s_files_are_named_and_do_not_spoil_a_rewind(cluster):
    need_root()
    a, b = cluster.form(2, **SMALL_SEGMENTS)
    (a.pgdata / "notes").mkdir(0o700)
    (a.pgdata / "notes/todo").write_text("root's")
    (warning,) = until(lambda: a.status()["warnings"], "the warning")
    assert warning["code"] == "unreadable_file" and str(a.pgdata / "notes") in warning["message"]

    with writes_that_are_lost(a, b):
        a.sql("create table lost ()")
    (b.pgdata / "copy.bak").touch(0o600)
    a.start().wait_for(phase="failed", reason=lambda reason: "copy.bak" in reason)
    (b.pgdata / "copy.bak").unlink()
    assert cluster.settle() is b and not list(a.state.glob("set-aside/data-*"))
    assert [path.read_text() for path in a.state.glob("set-aside/files-*/notes/todo")] == ["root's"]
