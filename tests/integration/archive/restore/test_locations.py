"""Backups and restores of data that lies outside PGDATA."""

import os
import subprocess

import pytest

from agent.system.account import Account
from tests.harness.archive import (
    archive_status,
    archiving,
    first_backup,
    pgpod,
    restored,
    take_backup,
    write_and_archive,
)
from tests.harness.tools import postgres_bindir

LOCATIONS = "SELECT pg_tablespace_location(oid) FROM pg_tablespace WHERE spcname !~ '^pg_' ORDER BY spcname"


def add_tablespace(member, place):
    Account.for_data(member.pgdata).make_directory(place)
    member.sql(f"CREATE TABLESPACE {place.name} LOCATION '{place}'")
    member.sql(f"CREATE TABLE {place.name} TABLESPACE {place.name} AS SELECT generate_series(1, 1000) n")


def contents(*directories):
    return {path: path.read_bytes() for top in directories for path in top.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_tablespaces_a_wal_directory_and_linked_configuration(cluster):
    root, archive = cluster.root, cluster.root / "archive"
    source = cluster.lone(**archiving(archive), PGPOD_WAL_DIR=root / "wal")
    first_backup(source)
    (root / "linked.conf").write_text("work_mem = 7MB\n")
    (source.pgdata / "linked.conf").symlink_to(root / "linked.conf")
    with (source.pgdata / "postgresql.conf").open("a") as own:
        own.write("include 'linked.conf'\ninclude_if_exists 'absent.conf'\n")
    add_tablespace(source, root / "early")
    if os.geteuid() == 0:
        (source.pgdata / "of-root.bak").touch(0o600)
        assert "of-root.bak" in source.post("/pg/backup").body["error"]["message"]
        assert "of-root.bak" in archive_status(source)["lastBackupError"]
        (source.pgdata / "of-root.bak").unlink()
    assert [tablespace["location"] for tablespace in take_backup(source)["tablespaces"]] == [f"{root}/early"]
    source.sql("INSERT INTO early VALUES (0)")
    before_late = source.value("SELECT pg_current_wal_lsn()::text")
    add_tablespace(source, root / "late")
    write_and_archive(source, "last")
    source.stop()
    (root / "linked.conf").unlink()
    assert pgpod("archive", "verify", archive).returncode == 0
    untouched = contents(root / "early", root / "late")

    # The second tablespace is not in the backup. PostgreSQL would replay it into the source's directory.
    only_early = {"PGPOD_RESTORE_TABLESPACES": f"{root}/early={root}/early2"}
    refused = cluster.add("refused", PGPOD_RESTORE_FROM=archive, **only_early).start()
    assert f"PGPOD_RESTORE_TABLESPACES={root}/late=" in refused.wait_for(phase="failed")["reason"]
    refused.stop()
    refused.env["PGPOD_RESTORE_TARGET"] = before_late
    assert refused.start().wait_ready().sql(LOCATIONS) == [(f"{root}/early2",)]

    both = f"{root}/early={root}/early3, {root}/late/={root}/late3"
    copy = restored(cluster, archive, "copy", PGPOD_RESTORE_TABLESPACES=both, PGPOD_WAL_DIR=root / "wal3")
    assert copy.sql(LOCATIONS) == [(f"{root}/early3",), (f"{root}/late3",)]
    assert copy.sql("SELECT (SELECT count(*) FROM early), (SELECT count(*) FROM late)") == [(1001, 1000)]
    assert (copy.pgdata / "pg_wal").readlink() == root / "wal3" and copy.value("SHOW work_mem") == "7MB"
    assert len(os.listdir(copy.pgdata / "pg_tblspc")) == 2
    assert contents(root / "early", root / "late") == untouched
    copy.stop()
    checking = subprocess.run([postgres_bindir() / "pg_checksums", "--check", copy.pgdata], capture_output=True)
    assert checking.returncode == 0, checking
