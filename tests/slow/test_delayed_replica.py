"""A delayed replica while the roles change around it."""

from tests.harness.archive import SMALL_SEGMENTS
from tests.harness.waiting import throughout, until


def test_it_stays_in_the_past_and_ready_through_a_switchover_and_a_failover(cluster, namespace):
    members = cluster.plan_with_lease(namespace, 3, **SMALL_SEGMENTS)
    late = members[2]
    late.env["PGPOD_CANDIDATE"] = "false"
    old = cluster.launch(members)[0]
    (new,) = set(members) - {old, late}
    old.sql("create table precious ()")
    until(lambda: late.value("select to_regclass('precious')"), "the table arrives")
    late.sql("alter system set recovery_min_apply_delay = '1h'")
    late.post("/pg/reload").ok()
    old.sql("drop table precious")

    def is_unmoved():
        return late.status()["isPodReady"] and late.value("select to_regclass('precious')")

    old.post("/cluster/switchover").ok()
    assert cluster.settle([old, new]) is new
    throughout(is_unmoved, late.status, 7)
    new.kill()
    old.wait_for(isPrimary=True)
    old.sql("create table later ()")
    throughout(is_unmoved, late.status, 7)

    late.sql("alter system reset recovery_min_apply_delay")
    late.post("/pg/reload").ok()
    until(lambda: late.value("select to_regclass('later')"), "it follows the new primary")
    assert not list(late.state.glob("set-aside/*"))
