"""Every move of a cluster's life, under load, on a database that is nothing like a fresh one."""

from tests.harness.archive import take_backup, until_archive
from tests.harness.lived_in import LivedIn
from tests.harness.waiting import until


def test_clone_switchover_failover_rewind_backup_and_restore(cluster, network):
    shop = LivedIn(cluster, network)
    a, b = shop.members
    with shop.load() as load:
        b.start()
        assert cluster.settle([a, b]) is a
        shop.check(b)

        load.wait_for_commits(a)
        a.post("/cluster/switchover").ok()
        assert cluster.settle([a, b]) is b
        load.wait_for_commits(b)
        shop.check(a)

        network.cut(a, b)
        shop.sql(b, "create table never_replicated () tablespace fast")
        b.kill()
        a.post("/pg/promote", {"force": True}).ok()
        network.heal()
        load.wait_for_commits(a)
        b.start()
        assert cluster.settle([a, b]) is a
        assert "rewinding to" in b.logs() and not list(b.state.glob("set-aside/data-*"))
        assert shop.sql(b, "select to_regclass('never_replicated')") == [(None,)]
        shop.check(b)

        take_backup(a)
        load.wait_for_commits(a)
    shop.publish(2)
    until(lambda: shop.sql(a, "select count(*) from published") == [(2,)], "the subscription goes on")
    shop.sql(a, "select pg_switch_wal()")
    until_archive(a, pendingSegments=0, state="ok")
    until(lambda: shop.contents(a) == shop.contents(b), "the replica has everything")
    copy = shop.restored_copy()
    assert shop.contents(copy) == shop.contents(a)
    assert shop.is_subscribed(a) and not shop.is_subscribed(copy)
    copy.wait_for(warnings=lambda found: [warning["code"] for warning in found] == ["subscription_disabled"])
    for member in (a, copy):
        shop.check(member)
        shop.sql(member, "commit prepared 'in doubt'")
        assert shop.sql(member, "select count(*) from promised") == [(1,)]
    assert [member.status()["warnings"] for member in (a, b)] == [[], []]
