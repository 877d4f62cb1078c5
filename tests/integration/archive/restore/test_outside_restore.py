"""Data that an outside tool restored opens at the moment that it was prepared for, and at no other."""

import pytest

from tests.harness.archive import SMALL_SEGMENTS, broken, notes, now, until_replayed, write, write_and_archive
from tests.harness.backup_tools import as_postgres, restore_with_pgbackrest, use_pgbackrest

TOOL = "pgbackrest --stanza=main"


@pytest.mark.slow
def test_pgbackrest_from_backup_to_a_replica_that_follows_the_restored_primary(cluster):
    members = cluster.plan(2, **SMALL_SEGMENTS)
    repository = use_pgbackrest(cluster.root, members)
    primary, replica = cluster.launch(members)
    primary.sql("CREATE TABLE notes (note text)")
    primary.sql("CREATE SUBSCRIPTION news CONNECTION 'host=/nonexistent' PUBLICATION news WITH (connect = false)")
    primary.sql("ALTER SUBSCRIPTION news ENABLE")
    as_postgres(primary, f"{TOOL} stanza-create && {TOOL} check && {TOOL} backup")
    write(primary, "kept")
    moment = now(primary).replace("T", " ")
    write_and_archive(primary, "regretted")
    until_replayed(replica, primary)
    replica.stop()
    primary.stop()

    restore_with_pgbackrest(primary, f"--type=time --target='{moment}' --archive-mode=off")
    assert "archive_mode = off" in primary.start().wait_for(phase="failed")["reason"]
    with broken(repository):
        as_postgres(primary, 'sed -i /^archive_mode/d "$PGDATA/postgresql.auto.conf"')
        primary.wait_for(phase="failed", reason=lambda reason: "could not fetch WAL" in (reason or ""))
        primary.post("/pg/reload").ok()
        primary.kill()
    assert cluster.launch(members) == [primary, replica]
    write_and_archive(primary, "new")
    until_replayed(replica, primary)
    assert notes(primary) == notes(replica) == ["kept", "new"]
    assert primary.sql("SELECT subenabled FROM pg_subscription") == [(False,)]
    assert "insufficient parameter settings" not in replica.logs()
    assert list(repository.glob("archive/main/*/00000002.history"))
