"""Data that an outside tool restored opens at the moment that it was prepared for, and at no other."""

from tests.harness.archive import SMALL_SEGMENTS, broken, notes, now, until_replayed, write, write_and_archive
from tests.harness.backup_tools import as_postgres, restore_with_pgbackrest, use_pgbackrest

TOOL = "pgbackrest --stanza=main"


def test_pgbackrest_from_backup_to_a_replica_that_follows_the_restored_primary(cluster):
    members = cluster.plan(2, **SMALL_SEGMENTS)
    repository = use_pgbackrest(cluster.root, members)
    primary, replica = cluster.launch(members)
    primary.sql("CREATE TABLE notes (note text)")
    as_postgres(primary, f"{TOOL} stanza-create && {TOOL} check && {TOOL} backup")
    write(primary, "kept")
    moment = now(primary).replace("T", " ")
    write_and_archive(primary, "regretted")
    until_replayed(replica, primary)
    replica.stop()
    primary.stop()

    restore_with_pgbackrest(primary, f"--type=time --target='{moment}'")
    with broken(repository):
        assert "could not fetch WAL" in primary.start().wait_for(phase="failed")["reason"]
        primary.post("/pg/reload").ok()
        primary.kill()
    assert cluster.launch(members) == [primary, replica]
    write_and_archive(primary, "new")
    until_replayed(replica, primary)
    assert notes(primary) == notes(replica) == ["kept", "new"]
    assert "insufficient parameter settings" not in replica.logs()
    assert list(repository.glob("archive/main/*/00000002.history"))
