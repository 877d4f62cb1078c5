"""A WAL directory and a tablespace, each on a volume of its own."""

import shutil

import pytest

from tests.harness.archive import SMALL_SEGMENTS, archive_status, archiving, first_backup
from tests.harness.lived_in import give_own_volume, make_directory, writes_that_are_lost
from tests.harness.waiting import until


def segments(directory):
    return list(directory.glob("0000000?????????????????"))


def test_a_failed_first_start_leaves_nothing_in_the_way_and_the_wal_follows_the_setting(cluster):
    wal, space = cluster.root / "wal", make_directory(cluster.root / "space")
    a = cluster.add("a", POSTGRES_INITDB_WALDIR=wal, **SMALL_SEGMENTS)
    script = make_directory(a.env["PGPOD_INIT_DIR"]) / "1.sql"
    statements = f"create tablespace fast location '{space}'; create table t tablespace fast as select 1 as n;"
    script.write_text(f"{statements} select 1/0;")
    a.start().wait_for(phase="failed")
    script.write_text(statements)
    a.wait_ready()
    assert (a.pgdata / "pg_wal").readlink() == wal and segments(wal)

    a.sql("insert into t values (2)")
    a.kill()
    a.env |= {"POSTGRES_INITDB_WALDIR": None, "PGPOD_WAL_DIR": cluster.root / "faster"}
    assert a.start().wait_ready().value("select sum(n) from t") == 3
    assert segments(cluster.root / "faster") and not segments(wal)

    a.stop()
    (cluster.root / "faster").rename(cluster.root / "remounted")
    a.env["PGPOD_WAL_DIR"] = cluster.root / "remounted"
    assert a.start().wait_ready().value("select sum(n) from t") == 3


@pytest.mark.slow
def test_a_replica_s_volumes_outlast_reinit_a_rewind_and_the_loss_of_its_data_volume(cluster):
    wal, space = cluster.root / "wal", cluster.root / "space"
    a, b = cluster.plan(2, PGPOD_WAL_DIR=wal, **SMALL_SEGMENTS)
    volumes = {member: [give_own_volume(member, place) for place in (wal, space)] for member in (a, b)}
    cluster.launch([a, b])
    a.sql(f"create tablespace fast location '{space}'")
    a.sql("create table t tablespace fast as select 1 as n")
    until(lambda: b.value("select to_regclass('t')"), "the table arrives")

    b.post("/pg/reinit").ok()
    assert cluster.settle() is a and b.value("select n from t") == 1
    (copy,) = b.state.glob("set-aside/data-*")
    assert all(any((own / "pgsql_tmp.pgpod" / copy.name).iterdir()) for own in volumes[b])

    a.post("/cluster/switchover").ok()
    assert cluster.settle() is b
    with writes_that_are_lost(b, a):
        b.sql("update t set n = 2")
    b.start()
    assert cluster.settle() is a and b.value("select n from t") == 1
    assert "rewinding to" in b.logs() and list(b.state.glob("set-aside/data-*")) == [copy]
    assert segments(copy / "pg_wal") and list(copy.glob("pg_tblspc/*/PG_*/*/*"))

    until(lambda: all(list(own.glob("pgsql_tmp.pgpod/member-*")) for own in volumes[b]), "the volumes are marked")
    b.kill()
    shutil.rmtree(b.pgdata), shutil.rmtree(b.state)
    b.start()
    assert cluster.settle() is a and b.value("select n from t") == 1
    b.post("/pg/reinit", {"discard": True}).ok()
    assert cluster.settle() is a and segments(volumes[b][0])
    assert not [path for own in volumes[b] for path in own.glob("pgsql_tmp.pgpod/d*")]


def test_a_blank_tablespace_volume_is_never_served_or_passed_on(cluster):
    space = cluster.root / "space"
    a, b = cluster.plan(2, **archiving(cluster.root / "archive"))
    volumes = {member: give_own_volume(member, space) for member in (a, b)}
    cluster.launch([a, b])
    first_backup(a)
    a.sql(f"create tablespace fast location '{space}'")
    a.sql("create table t tablespace fast as select 1 as n")
    until(lambda: b.value("select to_regclass('t')"), "the table arrives")
    (files_a,), (files_b,) = (list(volumes[member].glob("PG_*")) for member in (a, b))

    b.post("/pg/fence").ok()
    files_b.rename(b.directory / "away")
    b.post("/pg/unfence")
    assert str(space / files_b.name) in b.wait_for(phase="failed", isPodReady=False)["reason"]
    assert a.post("/cluster/switchover").status == 409

    files_a.rename(a.directory / "away")
    assert a.post("/pg/backup").status != 200 and "lost its files" in archive_status(a)["lastBackupError"]
    assert b.post("/pg/reinit?wait=0s").status == 202
    b.wait_for(reason=lambda reason: "a cannot be copied" in (reason or ""))
    (a.directory / "away").rename(files_a)
    assert cluster.settle() is a and b.value("select n from t") == 1
