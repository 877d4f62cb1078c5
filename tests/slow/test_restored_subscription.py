"""What a restore does to a subscription, on data whose usual databases are hard to enter."""

from tests.harness.archive import archiving, first_backup, restored, write_and_archive


def test_it_is_disabled_with_a_warning_until_someone_decides(cluster):
    archive = cluster.root / "archive"
    source = cluster.lone(**archiving(archive))
    first_backup(source)
    source.sql("create subscription news connection 'host=/nonexistent' publication news with (connect = false)")
    source.sql("alter subscription news enable")
    source.sql("alter database template0 is_template false")
    source.sql("drop database template0")
    write_and_archive(source, "last")
    source.stop()

    copy = restored(cluster, archive, "copy")
    assert copy.sql("select subenabled from pg_subscription") == [(False,)]
    assert "subscription news" in copy.wait_for(warnings=bool)["warnings"][0]["message"]
    copy.sql("alter subscription news set (slot_name = none)")
    copy.wait_for(warnings=[])
