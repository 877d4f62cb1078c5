"""A broken archive fills a small volume."""

import psycopg
import pytest

from tests.harness.archive import archive_status, archiving, broken, first_backup, notes, pgpod, until_archive, write


def write_until_full(member):
    acknowledged = []
    with pytest.raises(psycopg.Error):
        for number in range(100):
            write(member, f"{number:02}")
            acknowledged.append(f"{number:02}")
    return acknowledged


@pytest.mark.parametrize("cure", ["the volume grows", "the archive is mended"])
def test_a_full_disk_is_named_loses_no_wal_and_is_recovered_from(cluster, small_volume, cure):
    archive = cluster.root / "archive"
    member = cluster.add("small", PGDATA=str(small_volume.path / "data"), **archiving(archive))
    member.wrapper = small_volume.enter
    member.start()
    member.wait_ready()
    first_backup(member)
    with broken(archive):
        acknowledged = write_until_full(member)
        assert "room" in member.wait_for(phase="disk_full")["reason"]
        status = archive_status(member)
        assert status["state"] == "failing" and status["pendingSegments"] >= len(acknowledged) > 10
        assert "pgpod_archive_pending_segments" in str(member.get("/metrics").body)
        assert member.get("/healthz").status == 200 and member.get("/readyz").status == 503
        member.kill()
        member.start()
        member.wait_for(phase="disk_full")
        if cure == "the volume grows":
            small_volume.grow("200m")
            member.wait_ready()
            assert archive_status(member)["pendingSegments"] >= len(acknowledged)
    member.wait_ready()
    write(member, "after")
    assert {*acknowledged, "after"} <= {*notes(member)}
    until_archive(member, state="ok", pendingSegments=0, missingSegments=0)
    assert pgpod("archive", "verify", archive).returncode == 0
