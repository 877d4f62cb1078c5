"""The backlog of a demoted primary whose WAL has a volume of its own."""

import shutil
import tempfile
from pathlib import Path

from agent.postgres.layout import mount_point_of
from tests.harness.archive import (
    archiving,
    broken,
    first_backup,
    stored,
    until_archive,
    until_replayed,
    write,
)


def test_the_spool_stays_on_the_wal_volume_until_the_data_is_replaced(cluster):
    volume, archive = Path(tempfile.mkdtemp(prefix="pgpod-test-", dir="/dev/shm")), cluster.root / "archive"
    cluster.cleanups.callback(shutil.rmtree, volume)
    volume.chmod(0o755)
    assert mount_point_of(volume) != mount_point_of(cluster.root)
    members = cluster.plan(2, **archiving(archive))
    for member in members:
        member.env["PGPOD_WAL_DIR"] = volume / member.name
    old, new = cluster.launch(members)
    first_backup(old)
    with broken(archive):
        backlog = write(old, *"abc")
        until_replayed(new, old)
        old.post("/cluster/switchover").ok()
        cluster.settle()
        spooled = {path.name for path in volume.glob("a/pgsql_tmp.pgpod/archive-spool/*/0*")}
        assert spooled >= {*backlog} and not list(old.state.glob("archive-spool/*/0*"))

        old.post("/pg/reinit", {"discard": True}).ok()
        cluster.settle()
        assert {path.name for path in old.state.glob("archive-spool/*/0*")} == spooled
        assert not list(volume.glob("a/pgsql_tmp.pgpod/archive-spool/*/0*"))
        new.kill()
    until_archive(old, state="standby", pendingSegments=0)
    assert all(stored(archive, name).exists() for name in backlog)
