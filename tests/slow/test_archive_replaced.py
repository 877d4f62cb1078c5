"""An archive that is emptied, or adopted by a copy that has gone its own way."""

import shutil
import subprocess

from tests.harness.archive import (
    archive_status,
    archiving,
    backup_ids,
    first_backup,
    notes,
    restored,
    system_directory,
    until_archive,
    write,
    write_and_archive,
)
from tests.harness.waiting import until


def test_a_snapshot_that_outran_the_archive_does_not_continue_it_and_a_renamed_cluster_does(cluster):
    archive = cluster.root / "archive"
    source = cluster.lone(**archiving(archive))
    first_backup(source)
    source.stop()
    snapshot = cluster.add("snapshot", PGPOD_CLUSTER="staging")
    snapshot.arguments = ["-c", "wal_keep_size=0"]
    subprocess.run(["cp", "-a", source.pgdata, source.state, snapshot.directory], check=True)
    write_and_archive(source.start().wait_ready(), "only in the source")
    source.stop()

    source.env["PGPOD_CLUSTER"] = "renamed"
    write(source.start().wait_ready(), "renamed")
    until(lambda: archive_status(source)["lastFailedWAL"], "a push is refused")
    assert source.post("/pg/archive/adopt").ok()["result"]["setAside"] is None
    until_archive(source, state="ok", pendingSegments=0, lastError=None)
    source.stop()

    last = max(path.name[:24] for path in system_directory(archive).glob("wal/*"))
    snapshot.start().wait_ready()
    while write(snapshot, "staging")[0] < last:
        pass
    until(lambda: snapshot.sql("checkpoint") or not (snapshot.pgdata / "pg_wal" / last).exists(), "it is recycled")
    snapshot.stop()
    snapshot.env["PGPOD_ARCHIVE"] = archive
    assert snapshot.start().wait_ready().post("/pg/archive/adopt").ok()["result"]["setAside"]
    until(lambda: backup_ids(snapshot), "the new owner takes a backup")
    assert notes(restored(cluster, archive, "drill")) == notes(snapshot)


def test_an_emptied_archive_is_begun_again_with_a_warning(cluster):
    archive = cluster.root / "archive"
    member = cluster.lone(**archiving(archive))
    first_backup(member)
    shutil.move(archive, cluster.root / "unmounted")
    until(lambda: write(member, "later") and list(archive.glob("*/base/*/backup.json")), "a new backup is taken")
    assert "archive_emptied" in [warning["code"] for warning in member.status()["warnings"]]
    write_and_archive(member, "last")
    assert notes(restored(cluster, archive, "drill")) == notes(member)
