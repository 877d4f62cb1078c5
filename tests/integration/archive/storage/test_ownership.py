"""An archive restores the cluster that owns it, whichever copies of that cluster are pointed at it."""

import json
import shutil
import subprocess

import pytest

from tests.harness.archive import (
    archive_status,
    archiving,
    backup_ids,
    first_backup,
    notes,
    restored,
    system_directory,
    take_backup,
    until_archive,
    write,
    write_and_archive,
)
from tests.harness.waiting import until


def files(archive):
    return {path for path in archive.rglob("*") if path.is_file()}


def assert_is_refused(member, cause):
    write(member, f"from {member.name}")
    until(lambda: archive_status(member)["lastFailedWAL"], "a push is refused")
    status = until_archive(member, state="failing", restorableFrom=None)
    assert cause in status["lastError"] and "pgpod archive adopt" in status["lastError"]
    assert [warning["code"] for warning in member.status()["warnings"]] == ["archive_not_owned"]
    assert member.post("/pg/backup").status == 409


@pytest.mark.slow
def test_copies_stay_out_of_their_sources_archive_until_one_adopts_it(cluster):
    archive = cluster.root / "archive"
    source = cluster.lone(**archiving(archive))
    first_backup(source)
    write_and_archive(source, "shared")
    source.stop()
    before = files(archive)

    snapshot = cluster.add("snapshot", **archiving(archive), PGPOD_CLUSTER="staging")
    subprocess.run(["cp", "-a", source.pgdata, source.state, snapshot.directory], check=True)
    assert_is_refused(snapshot.start().wait_ready(), "this one is named 'staging'")
    snapshot.kill()
    assert files(archive) == before

    # As the first release left it. The copy has its source's name, and has lost its state directory.
    shutil.rmtree(system_directory(archive) / "owner")
    (system_directory(archive) / "end.json").unlink()
    before, copy = files(archive), restored(cluster, archive, "copy")
    copy.stop()
    shutil.rmtree(copy.state)
    copy.env |= {"PGPOD_RESTORE_FROM": None, "PGPOD_ARCHIVE": archive}
    assert_is_refused(copy.start().wait_ready(), "its newest timeline has the origin initdb")
    assert files(archive) == before

    write_and_archive(source.start().wait_ready(), "only in the source")
    until(lambda: "restored from a backup" in archive_status(copy)["lastError"], "the source is on record")
    earlier = backup_ids(source)
    adoption = copy.cli("archive", "adopt", "--json")
    assert json.loads(adoption.stdout)["result"] == {"adopted": True, "formerOwner": "pgpod", "setAside": None}
    until_archive(copy, state="ok", pendingSegments=0, missingSegments=0)
    until(lambda: backup_ids(copy)[:-1] == earlier, "the new owner takes a backup, and keeps the earlier ones")
    assert copy.post("/pg/archive/adopt").ok()["result"]["adopted"] is False
    assert_is_refused(source, "that one was restored from a backup")
    assert notes(restored(cluster, archive, "drill")) == ["from copy", "shared"]

    # The source takes it back. The copy's later timeline would lead a restore away from it.
    set_aside = source.post("/pg/archive/adopt").ok()["result"]["setAside"]
    until_archive(source, state="ok", pendingSegments=0)
    take_backup(source)
    assert notes(restored(cluster, archive, "drill2")) == notes(source)
    assert notes(restored(cluster, set_aside, "drill3")) == ["from copy", "shared"]
