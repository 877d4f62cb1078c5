"""A restore that is repeated with another target never leaves the archive restoring the first attempt."""

import shutil

from tests.harness.archive import (
    archiving,
    first_backup,
    notes,
    now,
    restored,
    take_backup,
    write,
    write_and_archive,
)


def test_a_second_restore_needs_leave_to_replace_the_first_and_its_replica_inherits_the_archive(cluster):
    archive, own = cluster.root / "archive", cluster.root / "own"
    source = cluster.lone(**archiving(archive))
    first_backup(source)
    write(source, "1")
    moment = now(source)
    write_and_archive(source, "2")
    source.stop()
    first = restored(cluster, archive, "first", PGPOD_ARCHIVE=own)
    take_backup(first)
    first.stop()

    cluster.members.remove(source)
    shutil.rmtree(source.directory)
    second, replica = cluster.plan(2, PGPOD_RESTORE_FROM=archive, PGPOD_RESTORE_TARGET=moment, PGPOD_ARCHIVE=own)
    replica.start()
    assert "pgpod archive adopt" in second.start().wait_for(phase="failed")["reason"]
    assert not (second.pgdata / "PG_VERSION").exists()
    assert replica.post("/pg/backup").status == 409
    set_aside = second.post("/pg/archive/adopt").ok()["result"]["setAside"]
    cluster.settle([second, replica])
    take_backup(second)

    assert second.post("/cluster/switchover").status == 200
    write_and_archive(replica, "3")
    assert replica.status()["warnings"] == []
    assert notes(restored(cluster, own, "drill")) == ["1", "3"]
    assert len(list(own.glob("*/former/*/*/base/*/backup.json"))) >= 1 and set_aside.startswith(str(own))
