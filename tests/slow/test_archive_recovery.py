"""A backup of a cluster that is far from PostgreSQL's defaults is restored with no setting given."""

from tests.harness.archive import first_backup, notes, restored, write_and_archive

ORIGINS = "SELECT count(*) FROM pg_replication_origin_status"


def add_origins(member, first, last):
    names = f"(SELECT 'o' || n AS name FROM generate_series({first}, {last}) n) origins"
    member.sql(f"SELECT pg_replication_origin_create(name) FROM {names}")
    member.sql(f"SELECT pg_replication_origin_advance(name, '0/1') FROM {names}")


def test_large_segments_origins_and_prepared_transactions(cluster):
    archive = cluster.root / "archive"
    source = cluster.add("source", PGPOD_ARCHIVE=archive, POSTGRES_INITDB_ARGS="--wal-segsize=64")
    source.start().wait_ready()
    is_18 = source.value("SHOW server_version_num") >= "180000"
    limit = "max_active_replication_origins" if is_18 else "max_replication_slots"
    source.stop()
    source.arguments = ["--", "postgres", "-c", f"{limit}=60", "-c", "max_prepared_transactions=3"]
    source.start().wait_ready()
    add_origins(source, 1, 20)
    first_backup(source)
    add_origins(source, 21, 40)
    source.sql("BEGIN; INSERT INTO notes VALUES ('prepared'); PREPARE TRANSACTION 'open'")
    write_and_archive(source, "committed")
    source.kill()

    copy = restored(cluster, archive, "copy")
    copy.sql("COMMIT PREPARED 'open'")
    assert notes(copy) == ["committed", "prepared"] and copy.value(ORIGINS) == 40

    overridden = cluster.add("overridden", PGPOD_RESTORE_FROM=archive)
    overridden.arguments = ["--", "postgres", "-c", f"{limit}=5"]
    assert limit in overridden.start().wait_for(phase="failed")["reason"]
