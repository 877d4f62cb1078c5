"""Logical slots through changes of primary: carried with PGPOD_LOGICAL_SLOTS=failover, and otherwise warned of."""

import itertools
import signal
import threading
from contextlib import contextmanager, suppress

import psycopg
import pytest

from tests.harness.logical import (
    Receiver,
    Subscriber,
    create_slot,
    read_slot,
    slot_warnings,
    to_primary,
    until_protected,
    usable_copies,
    with_failover_slots,
)
from tests.harness.tools import postgres_bindir
from tests.harness.waiting import throughout, until

TABLE = "create table t (id int primary key)"


def switch_over(old, new, members):
    operation = old.post("/cluster/switchover", {"candidate": new.name}).ok()
    assert new.value("select not pg_is_in_recovery()")
    until(lambda: all(m is new or m.status()["isWalReceiverActive"] for m in members), "the others stream")
    return operation


def with_idle_slot(cluster, count, **env):
    """The slot `s` is protected, and its consumer is away."""
    primary, *replicas = members = cluster.form(count, **with_failover_slots(), **env)
    primary.sql(TABLE)
    create_slot(primary, "s")
    until_protected(primary, replicas, "s", read=lambda: read_slot(primary, "s"))
    return members


@contextmanager
def inserting(members):
    stop = threading.Event()

    def insert():
        numbers = itertools.count(1)
        while not stop.wait(0.05):
            with suppress(psycopg.Error), psycopg.connect(to_primary(members), autocommit=True) as connection:
                while not stop.wait(0.01):
                    connection.execute("insert into t values (%s)", [next(numbers)])

    thread = threading.Thread(target=insert)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def rows(member):
    return {number for (number,) in member.sql("select id from t")}


@pytest.mark.core
def test_a_slot_whose_consumer_is_away_survives_switchovers_there_and_back(cluster):
    a, b = members = with_idle_slot(cluster, 2)
    for number, (old, new) in enumerate([(a, b), (b, a), (a, b)]):
        old.sql("insert into t values (%s)", [number])
        assert switch_over(old, new, members)["warnings"] == []
        assert not slot_warnings(new.status(), "inactive_slot")
        until(lambda old=old: usable_copies(old) == {"s"}, "the former primary has a copy")
    assert read_slot(b, "s") == {0, 1, 2}
    until(lambda: a.sql("select slot_name from pg_replication_slots where plugin <> ''") == [("s",)], "one slot")
    assert a.status()["warnings"] == []


def test_without_the_setting_the_status_and_the_switchover_name_the_slot(cluster):
    a, b = members = cluster.plan(2)
    for member in members:
        member.arguments = ["-c", "wal_level=logical"]
    cluster.launch(members)
    create_slot(a, "orders", failover=False)
    assert "slot orders will not survive" in slot_warnings(a.status(), "logical_slot_at_risk")[0]
    operation = b.post("/cluster/switchover").ok()
    assert "slot orders did not survive" in slot_warnings(operation, "logical_slot_lost")[0]
    assert "slot orders on the replica a" in slot_warnings(operation, "logical_slot_stale")[0]
    assert "slot orders did not survive" in slot_warnings(b.status(), "logical_slot_lost")[0]
    cluster.settle()
    assert "pg_drop_replication_slot('orders')" in slot_warnings(a.status(), "logical_slot_stale")[0]
    a.sql("select pg_drop_replication_slot('orders')")
    a.wait_for(warnings=[])
    create_slot(b, "orders", failover=False)
    assert not slot_warnings(b.status(), "logical_slot_lost")


@pytest.mark.slow
def test_the_setting_is_refused_on_an_older_postgresql(cluster):
    member = cluster.add("a", PGPOD_LOGICAL_SLOTS="failover", PGPOD_BINDIR=postgres_bindir(14))
    refused = member.cli("run")
    assert refused.returncode == 2 and "needs PostgreSQL 17 or later, and this is 14" in refused.stderr
    assert not member.pgdata.exists()


@pytest.mark.slow
def test_two_kinds_of_consumer_miss_nothing_in_switchovers_and_a_failover(cluster, namespace):
    members = cluster.launch(cluster.plan_with_lease(namespace, 3, **with_failover_slots()))
    primary = members[0]
    primary.sql(TABLE)
    create_slot(primary, "received")
    consumers = Receiver(cluster, members, "received"), Subscriber(cluster, members, "subscribed")

    def until_consumed():
        wanted = rows(primary)
        until(lambda: all(consumer.ids() >= wanted for consumer in consumers), "the consumers have every row")

    with inserting(members):
        until_protected(primary, members[1:], "received", "subscribed")
        for turn, index in enumerate([1, 0, 1, 2, 0, 2, 1, 0]):
            assert not slot_warnings(switch_over(primary, members[index], members))
            primary = cluster.settle(members)
            if turn % 3 == 2:
                until_consumed()
        # With the kernel still answering for it, a frozen primary leaves its replicas' slot sync workers waiting.
        with primary.frozen(agent=True, postgres=True):
            until(lambda: any(member.status()["isPrimary"] for member in members[1:]), "a replica takes over")
            primary.kill()
        primary = cluster.settle(members[1:])
        until_consumed()
        members[0].start()
        cluster.settle(members)
        assert not slot_warnings(switch_over(primary, members[0], members))
        primary = cluster.settle(members)
    until_consumed()
    assert [consumer.ids() for consumer in consumers] == [rows(primary)] * 2


@pytest.mark.slow
def test_consumers_wait_for_a_silent_replica_and_then_go_on_without_it(cluster):
    a, b, c = members = with_idle_slot(cluster, 3)
    receiver = Receiver(cluster, members, "s")
    with c.frozen(agent=True, postgres=True):
        a.sql("insert into t values (1)")
        until(lambda: receiver.ids() == {1}, "the consumer goes on")
        assert a.value("show synchronized_standby_slots") == "pgpod_b"
        assert "slot s is read without waiting for c" in slot_warnings(a.status())[0]
    until(lambda: a.value("show synchronized_standby_slots") == "pgpod_b,pgpod_c", "c is awaited again")
    until_protected(a, [b, c], "s")


@pytest.mark.slow
def test_a_switchover_waits_neither_for_a_silent_replica_nor_for_a_silent_consumer(cluster):
    a, b, c = members = with_idle_slot(cluster, 3)
    receiver = Receiver(cluster, members, "s")
    a.sql("insert into t values (1)")
    until(lambda: receiver.ids() == {1}, "the consumer reads")
    with c.frozen(agent=True, postgres=True):
        receiver.process.send_signal(signal.SIGSTOP)
        a.sql("insert into t values (2)")
        assert switch_over(a, b, [a, b])["warnings"] == []
        receiver.process.send_signal(signal.SIGCONT)
        b.sql("insert into t values (3)")
        until(lambda: receiver.ids() == {1, 2, 3}, "the consumer goes on")


@pytest.mark.slow
def test_a_slot_that_was_dropped_does_not_come_back_with_a_switchover(cluster):
    a, b = members = with_idle_slot(cluster, 2)
    a.sql("select pg_drop_replication_slot('s')")
    assert switch_over(a, b, members)["warnings"] == []
    assert usable_copies(b) == set() and b.status()["warnings"] == []


@pytest.mark.slow
def test_a_stale_slot_that_keeps_the_others_from_being_copied_is_named_and_left_alone(cluster):
    a, b = members = with_idle_slot(cluster, 2)
    create_slot(a, "plain", failover=False)
    switch_over(a, b, members)
    create_slot(b, "plain")
    until(lambda: "keeps every slot from being copied" in "".join(slot_warnings(a.status())), "a names it")
    refusal = b.post("/cluster/switchover")
    assert refusal.code == "no_candidate" and "a has a stale slot of that name" in refusal.message
    a.sql("select pg_drop_replication_slot('plain')")
    until_protected(b, [a], "s", "plain", read=lambda: read_slot(b, "plain"))


@pytest.mark.slow
def test_an_invalidated_slot_is_reported_and_holds_no_switchover_up(cluster):
    a, b = members = with_idle_slot(cluster, 2, POSTGRES_INITDB_ARGS="--wal-segsize=1")
    for parameter in ("max_slot_wal_keep_size = '4MB'", "wal_keep_size = 0"):
        a.sql(f"alter system set {parameter}")
    a.sql("select pg_reload_conf()")

    def is_reported():
        a.sql("select pg_logical_emit_message(true, 'x', 'x'), pg_switch_wal()")
        a.sql("checkpoint")
        return "invalidated the logical slot s" in "".join(slot_warnings(a.status(), "logical_slot_lost"))

    until(is_reported, "the slot is invalidated")
    switch_over(a, b, members)


@pytest.mark.slow
def test_consumers_never_get_a_commit_that_waits_for_a_synchronous_replica(cluster):
    a, b = members = with_idle_slot(cluster, 2, PGPOD_SYNCHRONOUS_REPLICAS=1)
    receiver = Receiver(cluster, members, "s")
    with b.frozen(agent=True, postgres=True):
        a.sql("set synchronous_commit = local; insert into t values (1)")
        throughout(lambda: not receiver.ids(), "the consumer waits", 9)
    until(lambda: receiver.ids() == {1}, "the consumer goes on")


@pytest.mark.slow
def test_a_replica_without_the_slot_is_passed_over_and_refused_until_it_has_it(cluster):
    a, b, c = members = with_idle_slot(cluster, 3)
    a.sql("insert into t values (1)")
    b.stop()
    b.env["PGPOD_PRIORITY"] = 9
    b.start().wait_ready().post("/pg/reinit").ok()
    cluster.settle()
    until(lambda: "failover to b" in "".join(slot_warnings(a.status())), "the status names the replica")
    refusal = a.post("/cluster/switchover", {"candidate": "b"})
    assert refusal.code == "no_candidate" and "slot s would be lost" in refusal.message
    assert a.post("/cluster/switchover").ok()["result"]["primary"] == c.address
    cluster.settle()
    seen = set()
    until_protected(c, [a, b], "s", read=lambda: seen.update(read_slot(c, "s")))
    c.sql("insert into t values (2)")
    switch_over(c, b, members)
    assert seen | read_slot(b, "s") == {1, 2}


@pytest.mark.slow
def test_a_promotion_names_the_slot_that_it_lost_and_keeps_the_other(cluster):
    a, b = with_idle_slot(cluster, 2)
    create_slot(a, "plain", failover=False)
    assert "slot plain was made without the option failover" in slot_warnings(a.status())[0]
    a.sql("insert into t values (1)")
    until(lambda: rows(b) == {1}, "b has the row")
    assert a.post("/cluster/switchover", {"candidate": "nobody"}).code == "no_candidate"
    a.kill()
    [message] = slot_warnings(b.post("/pg/promote", {"force": True}).ok(), "logical_slot_lost")
    assert "slot plain did not survive" in message
    assert read_slot(b, "s") == {1}


@pytest.mark.slow
def test_members_with_slots_start_once_the_setting_is_turned_off(cluster):
    a, b = members = with_idle_slot(cluster, 2)
    for member in (b, a):
        member.stop()
        member.env["PGPOD_LOGICAL_SLOTS"] = "off"
    cluster.launch(members)
    assert "will not survive" in slot_warnings(a.status())[0]
    assert "delete pg_replslot/s" in slot_warnings(b.status())[0]
    assert a.value("show synchronized_standby_slots") == ""
