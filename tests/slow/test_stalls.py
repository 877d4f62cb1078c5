"""Faults that show only after many seconds, and races around the Lease on real processes."""

import json
import os
import signal

from tests.harness.checker import Checker
from tests.harness.sabotage import sabotage
from tests.harness.waiting import throughout, until

SMALL = {"POSTGRES_INITDB_ARGS": "--wal-segsize=1"}


def record(namespace):
    return json.loads(namespace.lease()["metadata"]["annotations"]["pgpod-state"])


def test_a_hung_receiver_is_reported_and_replaced(cluster):
    a, b = cluster.form(2, **SMALL)
    checker = Checker(cluster, a)
    receiver = b.value("select pid from pg_stat_wal_receiver")
    os.kill(receiver, signal.SIGSTOP)
    b.wait_for(isPodReady=False, reason=lambda reason: reason and "no WAL has arrived" in reason)
    b.wait_for(isPodReady=True, reason=None)
    assert b.value("select pid from pg_stat_wal_receiver") != receiver
    checker.verify(a)


def test_a_member_that_restarts_keeps_the_promise_that_it_gave(cluster, namespace, network):
    a, b, c = cluster.plan_with_lease(namespace, 3, network, **SMALL, PGPOD_LEASE_DURATION="10s")
    for member in (b, c):
        member.env["PGPOD_CANDIDATE"] = "false"
    cluster.launch([a, c])
    del b.env["PGPOD_CANDIDATE"]
    b.start()
    cluster.settle()
    until(lambda: record(namespace)["members"] == ["a", "b"], "the Lease records the candidates")
    checker = Checker(cluster, a)
    network.cut_from_kubernetes(a), network.cut(a, c), network.cut(c, a)
    throughout(lambda: checker.wait_for_commit(a), "b's promises keep a going", 12)

    network.isolate(a)
    b.kill()
    b.start().wait_for(replayLsn=bool)
    until(lambda: c.post("/pg/promote").status == 200 or b.status()["isPrimary"], "a replica is promoted")
    assert not a.postgres_pids()
    network.heal()
    checker.wait_for_commit(cluster.settle())
    checker.check_one_writer()


def test_a_contender_whose_write_got_no_reply_does_not_confirm_the_old_primary(cluster, namespace, network):
    members = cluster.plan_with_lease(namespace, 2, network, **SMALL)
    for member in members:
        sabotage(member, "freeze-before agent.cluster.operations Run.step take the Lease")
    a, b = cluster.launch(members)
    until(lambda: len(record(namespace)["members"]) == 2, "the Lease records both")
    network.isolate(a)
    until(lambda: "T (stopped)" in b.process_status(), "b is about to take the Lease")
    network.cut_from_kubernetes(b, replies_only=True)
    b.send_signal(signal.SIGCONT)
    until(lambda: record(namespace)["leader"].startswith(b.name), "b's write lands")
    until(lambda: "failover failed" in b.logs(), "b gives up")

    network.let_through(a, b), network.let_through(b, a)
    until(lambda: "knows of another claim" in a.logs(), "a asks b, and is refused")
    throughout(lambda: not a.postgres_pids(), "a stays closed", 4)
