"""Members that went past a fork, or fell too far behind, come back by themselves."""

import shutil
import signal
from contextlib import ExitStack, suppress

import psycopg
import pytest

from agent.postgres.control_file import read_control_file
from tests.harness.sabotage import restore, sabotage
from tests.harness.waiting import until

SMALL_WAL = {"POSTGRES_INITDB_ARGS": "--wal-segsize=1"}


def notes(member):
    return {note for (note,) in member.sql("select note from notes")}


def diverge(cluster, network, old, new, also=None):
    """`old`, and `also`, get a row that `new` never sees. They are left dead, and `new` the primary."""
    old.sql("create table if not exists notes (note text); delete from notes; insert into notes values ('shared')")
    until(lambda: new.value("select to_regclass('notes')") and notes(new) == {"shared"}, "the first row arrives")
    network.cut(new, old)
    old.sql("insert into notes values ('discarded row')")
    if also:
        until(lambda: "discarded row" in notes(also), "the other replica has the row")
        also.kill()
    old.kill()
    new.post("/pg/promote", {"force": True}).ok()
    network.heal()
    new.sql("insert into notes values ('new')")


def assert_repaired(cluster, primary, *others):
    assert cluster.settle() is primary
    for member in others:
        until(lambda m=member: notes(m) == {"shared", "new"}, f"{member} has the primary's rows alone")


def copies(member):
    return sorted(member.state.glob("set-aside/data-*"))


@pytest.mark.core
def test_a_diverged_primary_and_a_diverged_replica_save_their_wal_and_rewind(cluster, network):
    a, b, c = cluster.form(3, network)
    diverge(cluster, network, a, b, also=c)
    a.start(), c.start()
    assert_repaired(cluster, b, a, c)
    for member in (a, c):
        (saved,) = member.state.glob("set-aside/wal-*")
        assert any(b"discarded row" in file.read_bytes() for file in saved.iterdir())
        assert str(saved) in member.logs() and not copies(member)
    a.post("/cluster/switchover", {"candidate": "c"}).ok()
    assert_repaired(cluster, c, a, b)


@pytest.mark.core
def test_a_rewind_and_a_clone_need_no_connection_slot_and_no_right_of_public(cluster, network):
    a, b = cluster.plan(2, network, **SMALL_WAL)
    a.arguments = b.arguments = ["-c", "max_connections=12"]
    cluster.launch([a, b])
    a.sql("revoke connect on database postgres from public; create role owner")
    a.sql("alter role pgpod_replication set statement_timeout = 1; grant owner to pgpod_replication")
    a.sql("alter role pgpod_replication set role = owner")
    diverge(cluster, network, a, b)
    with ExitStack() as stack:
        watcher = stack.enter_context(b.connect())
        # Superusers take the reserved slots too, and those that the agent had.
        with b.frozen(agent=True), suppress(psycopg.OperationalError):
            watcher.execute(
                "select pg_terminate_backend(pid, 5000) from pg_stat_activity where application_name = 'pgpod'"
            )
            while True:
                stack.enter_context(b.connect())
        clients = "select count(*) from pg_stat_activity where backend_type = 'client backend'"
        assert watcher.execute(clients).fetchone() == (12,)

        a.start()
        assert cluster.settle() is b
        assert notes(a) == {"shared", "new"} and not copies(a) and "rewinding to" in a.logs()
        assert [sender["applicationName"] for sender in b.status()["replicationInfo"]] == ["a"]
        a.post("/pg/reinit", {"discard": True}).ok()
        assert cluster.settle() is b
        assert watcher.execute(clients).fetchone() == (12,)
    borrowed = "select count(*) from pg_stat_replication where application_name = 'pgpod agent'"
    until(lambda: b.value(borrowed) == 0, "the WAL senders' slots are given back")


@pytest.mark.slow
def test_the_agent_is_killed_in_each_step_of_a_rewind(cluster, network):
    old, new = cluster.form(2, network, **SMALL_WAL)
    for order, is_cloned in [
        ("die-after agent.member.steps.server ServerSteps.stop", False),
        ("die-after agent.host.rewind copy_durably", False),
        ("die-before agent.host.rewind run_pg_rewind", False),
        ("die-before agent.host.rewind show_progress", True),
        ("die-after agent.member.steps.data DataSteps.rewind", False),
    ]:
        diverge(cluster, network, old, new)
        (old.pgdata / "postgresql.auto.conf").write_text(f"own.note = '{order}'\n")
        assert sabotage(old, order).start().process.wait(60) == -signal.SIGKILL, order
        restore(old).start()
        assert_repaired(cluster, new, old)
        assert bool(copies(old)) == is_cloned, order
        assert old.value("show own.note") == order
        shutil.rmtree(old.state / "set-aside")
        old, new = new, old


def test_with_an_earlier_copy_in_the_way_it_stops_and_says_what_to_do(cluster, network):
    a, b = cluster.form(2, network, **SMALL_WAL)
    assert a.post("/pg/reinit").code == "is_primary"
    b.post("/pg/reinit").ok()
    (earlier,) = copies(b)
    assert read_control_file(earlier).system_id == a.status()["systemID"]
    b.post("/cluster/switchover").ok()
    cluster.settle()

    diverge(cluster, network, b, a)
    sabotage(b, "die-before agent.host.rewind show_progress").start().process.wait(60)
    reason = restore(b).start().wait_for(phase="failed")["reason"]
    assert str(earlier) in reason and "pgpod reinit --discard" in reason
    assert copies(b) == [earlier]

    b.post("/pg/reinit", {"discard": True}).ok()
    assert_repaired(cluster, a, b)
    assert not copies(b)


def test_two_promotions_that_chose_one_timeline_number_end_in_a_clone(cluster, network):
    a, b, c = cluster.form(3, network, **SMALL_WAL)
    a.sql("create table notes (note text); insert into notes values ('shared')")
    a.stop()
    network.isolate(b)
    for member, note in ((b, "discarded row"), (c, "new")):
        assert member.post("/pg/promote", {"force": True}).ok()["result"]["timeLineID"] == 2
        member.sql("insert into notes values (%s)", [note])

    network.heal()
    a.start()
    assert_repaired(cluster, c, a, b)
    assert len(copies(b)) == 1


def test_a_dead_replica_cannot_fill_the_disk_and_is_cloned_again(cluster):
    a, b = cluster.plan(2, **SMALL_WAL)
    a.arguments = ["-c", "max_slot_wal_keep_size=4MB", "-c", "wal_keep_size=0", "-c", "max_wal_size=4MB"]
    a.arguments += ["-c", "min_wal_size=2MB"]
    cluster.launch([a, b])
    b.kill()
    a.sql("create table notes (note text); insert into notes values ('shared'), ('new')")
    for _ in range(4):
        a.sql("select pg_logical_emit_message(true, 'ballast', repeat('x', 8000000)); checkpoint")
    assert len(list((a.pgdata / "pg_wal").iterdir())) < 24

    (b.pgdata / "postgresql.auto.conf").write_text("work_mem = 77MB\n")
    b.start()
    assert_repaired(cluster, a, b)
    assert "no longer has the WAL" in b.logs() and len(copies(b)) == 1
    assert b.value("show work_mem") == "77MB"


@pytest.mark.slow
def test_a_clone_that_becomes_primary_can_serve_a_replica_from_two_timelines_back(cluster):
    a, b, c = cluster.form(3, **SMALL_WAL)
    c.stop()
    a.post("/cluster/switchover").ok()
    cluster.settle().post("/cluster/switchover").ok()
    cluster.settle()
    b.post("/pg/reinit", {"discard": True}).ok()
    assert not (b.pgdata / "pg_wal/00000002.history").exists()

    a.post("/cluster/switchover").ok()
    # The archive would refuse a copy that differed, and then take nothing more.
    assert (b.pgdata / "pg_wal/00000002.history").read_bytes() == (a.pgdata / "pg_wal/00000002.history").read_bytes()
    c.start()
    assert cluster.settle() is b
