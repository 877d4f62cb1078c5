"""More ways in which an outside tool prepares a data directory."""

import json
import shutil

from agent.system.account import Account
from tests.harness.archive import SMALL_SEGMENTS, notes, now, until_replayed, write, write_and_archive
from tests.harness.backup_tools import as_postgres, barman_cloud, restore_with_pgbackrest, use_pgbackrest
from tests.harness.minio import Minio
from tests.harness.waiting import until

TOOL = "pgbackrest --stanza=main"


def until_refused(member, words):
    member.wait_for(phase="failed", reason=lambda reason: words in (reason or ""))


def with_a_backup(primary):
    """Returns a moment between its two rows."""
    primary.sql("CREATE TABLE notes (note text)")
    as_postgres(primary, f"{TOOL} stanza-create && {TOOL} backup")
    write(primary, "1")
    moment = now(primary).replace("T", " ")
    write_and_archive(primary, "2")
    return moment


def test_barman_cloud_from_backup_to_restore(cluster):
    with Minio(cluster.root / "minio") as minio:
        place, sockets = f"--endpoint-url {minio.env['AWS_ENDPOINT_URL']} {minio.new_url()} main", cluster.root / "run"
        Account.for_data(cluster.root).make_directory(sockets)
        member = cluster.lone(
            **SMALL_SEGMENTS,
            **minio.env,
            PGPOD_SOCKET_DIR=sockets,
            PGPOD_ARCHIVE_COMMAND=f"{barman_cloud(cluster.root, 'walarchive')} {place} %p",
            PGPOD_RESTORE_COMMAND=f"{barman_cloud(cluster.root, 'walrestore')} {place} %f %p",
        )
        member.sql("CREATE TABLE notes (note text)")
        own = {name: (member.pgdata / name).read_text() for name in ("postgresql.conf", "pg_hba.conf")}
        options = f"--host {sockets} --user postgres --immediate-checkpoint"
        as_postgres(member, f"{barman_cloud(cluster.root, 'backup')} {options} {place}")
        write(member, "kept")
        moment = now(member)
        write_and_archive(member, "regretted")
        member.stop()
        shutil.rmtree(member.pgdata)
        shutil.rmtree(member.state)

        listing = as_postgres(member, f"{barman_cloud(cluster.root, 'backup_list')} --format json {place}")
        [backup] = json.loads(listing)["backups_list"]
        Account.for_data(cluster.root).make_directory(member.pgdata)
        as_postgres(member, f"{barman_cloud(cluster.root, 'restore')} {place} {backup['backup_id']} {member.pgdata}")
        until_refused(member.start(), "without its WAL")
        as_postgres(member, f"""echo "recovery_target_time = '{moment}'" >> "$PGDATA/postgresql.auto.conf" """)
        as_postgres(member, 'touch "$PGDATA/recovery.signal"')
        assert notes(member.wait_ready()) == ["kept"]
        assert [name for name in own if own[name] != (member.pgdata / name).read_text()] == []
        write_and_archive(member, "new")


def test_a_target_that_is_not_reached_or_not_to_be_opened(cluster):
    member = cluster.add("a", **SMALL_SEGMENTS)
    use_pgbackrest(cluster.root, [member])
    moment = with_a_backup(member.start().wait_ready())
    member.stop()
    restore_with_pgbackrest(member, "--type=time --target='2999-01-01 00:00:00+00'")
    until_refused(member.start(), "ends before the target")
    member.stop()
    restore_with_pgbackrest(member, f"--type=time --target='{moment}' --target-action=shutdown")
    until_refused(member.start(), "recovery_target_action = shutdown")
    member.stop()
    auto_conf = member.pgdata / "postgresql.auto.conf"
    prepared = auto_conf.read_text().replace("shutdown", "promote")
    auto_conf.write_text(prepared.replace("\nre", "\n# set by pgpod instead: re"))
    until_refused(member.start(), "commented out")
    member.stop()
    auto_conf.write_text(prepared)
    as_postgres(member, 'mv "$PGDATA/recovery.signal" "$PGDATA/standby.signal"')
    member.start()
    assert notes(member.wait_ready()) == ["1"]


def test_a_former_primary_that_is_restored_as_a_standby_replays_the_archive_and_stays_one(cluster):
    member = cluster.add("a", **SMALL_SEGMENTS)
    use_pgbackrest(cluster.root, [member])
    with_a_backup(member.start().wait_ready())
    member.stop()
    restore_with_pgbackrest(member, "--type=standby")
    member.start().wait_for(intendedRole="replica", reason=lambda reason: "promote it" in (reason or ""))
    until(lambda: notes(member) == ["1", "2"], "it replays the archive")
    member.post("/pg/promote").ok()
    write(member, "3")


def test_a_server_that_is_killed_as_its_recovery_ends_still_opens_at_the_target(cluster):
    member = cluster.add("a", **SMALL_SEGMENTS)
    repository = use_pgbackrest(cluster.root, [member])
    moment = with_a_backup(member.start().wait_ready())
    member.stop()
    restore_with_pgbackrest(member, f"--type=time --target='{moment}' --target-action=promote")
    once = f"test -e {repository}/killed || (touch {repository}/killed; kill -9 $(head -1 postmaster.pid))"
    with (member.pgdata / "postgresql.auto.conf").open("a") as file:
        file.write(f"recovery_end_command = '{once}'\n")
    assert notes(member.start().wait_ready()) == ["1"]
    assert (repository / "killed").exists() and member.status()["timeLineID"] == 2


def test_restored_data_never_displaces_a_live_primary(cluster):
    members = cluster.plan(2, **SMALL_SEGMENTS)
    use_pgbackrest(cluster.root, members)
    primary, other = cluster.launch(members)
    moment = with_a_backup(primary)
    other.stop()
    restore_with_pgbackrest(other, f"--type=time --target='{moment}' --target-action=promote")
    until_refused(other.start(), "stop every other member")
    other.stop()
    restore_with_pgbackrest(other)
    other.start()
    write(primary, "3")
    assert cluster.settle() is primary
    until_replayed(other, primary)
    assert notes(other) == ["1", "2", "3"] and not list(other.state.glob("set-aside/*"))


def test_a_cluster_with_the_lease_follows_a_restored_member(cluster, namespace):
    members = cluster.plan_with_lease(namespace, 2, **SMALL_SEGMENTS, PGPOD_HANDOVER="false")
    use_pgbackrest(cluster.root, members)
    primary, other = cluster.launch(members)
    moment = with_a_backup(primary)
    until_replayed(other, primary)
    other.stop()
    primary.stop()
    restore_with_pgbackrest(other, f"--type=time --target='{moment}' --target-action=promote")
    namespace.delete_lease()
    other.start()
    until(lambda: not (other.pgdata / "recovery.signal").exists(), "the recovery ends")
    primary.start()
    assert cluster.settle() is other
    assert notes(primary) == notes(other) == ["1"]
