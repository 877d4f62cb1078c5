"""A standby cluster of PostgreSQL that no agent runs, and that has none of pgpod's roles."""

import pytest

from tests.harness.checker import Checker
from tests.harness.outside import Scrape
from tests.harness.sources import (
    LOGIN,
    REPLICATOR_PASSWORD,
    PlainPostgres,
    check_arrives,
    launch_standby,
    notes,
    plan_site,
    settle_standby,
    source_of,
)
from tests.harness.tools import postgres_bindir
from tests.harness.waiting import until


def says(member, *words):
    return member.wait_for(reason=lambda reason: all(word in (reason or "") for word in words))


@pytest.mark.core
def test_a_cluster_follows_its_source_and_is_promoted_once_that_has_stopped(cluster):
    source = PlainPostgres(cluster, "source").create()
    a, b = launch_standby(plan_site(cluster, "ab", source_of(source), PGPOD_SYNCHRONOUS_REPLICAS=1))
    check_arrives(source, "before", a, b)
    paths = ("/standby-leader", "/leader", "/primary", "/replica", "/read-only")
    assert [a.get(path).status for path in paths] == [200, 200, 503, 503, 200]
    assert [b.get(path).status for path in paths] == [503, 503, 503, 200, 200]
    assert 'pgpod_collector_success{collector="statistics"} 1' in b.get("/metrics").body
    assert b.get("/cluster").body["standbyLeader"] == a.address
    assert a.post("/pg/promote").code == b.post("/pg/promote").code == "primary_alive"

    source.sql("insert into notes values ('last')")
    source.stop()
    a.post("/pg/promote").ok()
    check_arrives(a, "after", b)
    assert notes(b) == {"before", "last", "after"}
    users = "select array_agg(usename::text) from pg_stat_replication"
    until(lambda: a.value(users) == ["pgpod_replication"], "the replica has stopped using the source's role")
    assert not a.sql("select from pg_hba_file_rules where 'replicator' = any(user_name) and address = 'all'")
    assert a.get("/cluster/history").body["changes"][0]["lostBytes"] == 0
    assert not any(REPLICATOR_PASSWORD in member.logs() + str(member.status()) for member in (a, b))


@pytest.mark.slow
def test_it_rides_through_changes_of_the_source_s_primary_and_of_its_own_leader(cluster, namespace):
    first = PlainPostgres(cluster, "first").create()
    second = PlainPostgres(cluster, "second").copy(first)
    site = plan_site(cluster, "abc", source_of(first, second), namespace, PGPOD_STANDBY_SLOT="second_site")
    leader, other, third = launch_standby(site)
    assert first.sql("select slot_name, active from pg_replication_slots") == [("second_site", True)]
    assert Scrape(leader)("is_standby_leader") == Scrape(leader)("source_followed") == 1
    assert leader.cli("status", "--check").returncode == 0
    assert "standby leader" in leader.cli("status").stdout

    assert third.post("/cluster/switchover", {"candidate": other.name}).ok()["result"]["standbyLeader"] == other.address
    assert settle_standby(site)[0] is other
    check_arrives(first, "switched", *site)
    labels = {member.name: "primary" if member is other else "replica" for member in site}
    until(lambda: namespace.role_labels() == labels, "the primary's Service leads to the leader")

    other.kill()
    leader, third = settle_standby([leader, third])
    check_arrives(first, "failed over", leader, third)
    other.start()
    assert settle_standby(site)[0] is leader

    # The source fails over to a standby that lacks WAL which this cluster has, so every member is rewound.
    until(lambda: "failed over" in notes(second), "the source's standby has caught up")
    second.stop()
    check_arrives(first, "abandoned", *site)
    first.kill()
    second.start().promote()
    check_arrives(second, "new timeline", *site)
    assert all("abandoned" not in notes(member) for member in settle_standby(site))
    assert not any(list(member.state.glob("set-aside/data-*")) for member in site)
    assert second.sql("select slot_name, active from pg_replication_slots") == [("second_site", True)]

    assert leader.post("/cluster/restart").ok()["state"] == "succeeded"
    leader.stop()
    check_arrives(second, "handed over", *settle_standby([other, third]))


@pytest.mark.slow
def test_the_cut_over_loses_nothing_and_the_way_back_needs_no_clone(cluster, namespace):
    source = PlainPostgres(cluster, "source").create()
    site = plan_site(cluster, "abc", source_of(source), namespace, PGPOD_SYNCHRONOUS_REPLICAS=1)
    leader, *_ = launch_standby(site)
    checker = Checker(cluster, source, [source, *site])
    source.stop()
    leader.post("/pg/promote").ok()
    checker.verify(leader)
    assert cluster.settle(site) is leader

    # The stored role wins over the setting, on a blank volume too.
    for member in site:
        member.stop()
    leader, *_ = cluster.launch(site)
    checker.verify(leader)

    follows = f"host=127.0.0.1 port={leader.pgport} user=pgpod_replication password=the-replication-password"
    with (source.pgdata / "postgresql.auto.conf").open("a") as file:
        file.write(f"primary_conninfo = '{follows}'\n")
    (source.pgdata / "standby.signal").touch()
    check_arrives(leader, "written here", source.start())
    assert site[0].cli("demote", "--cluster").returncode == 0
    end = leader.status()["replayLsn"]
    until(lambda: source.value("select pg_last_wal_replay_lsn() >= %s", [end]), "the old source has all the WAL")
    source.promote()
    checker.verify(source)
    check_arrives(source, "back", *settle_standby(site))
    assert not any(list(member.state.glob("set-aside/*")) for member in site)


@pytest.mark.slow
def test_a_rehearsal_is_given_up_only_by_force(cluster):
    source = PlainPostgres(cluster, "source").create()
    a, b = site = launch_standby(plan_site(cluster, "ab", source_of(source)))
    a.post("/pg/promote", {"force": True}).ok()
    check_arrives(a, "rehearsed", b)
    source.sql("insert into notes values ('real')")
    a.wait_for(warnings=lambda found: "source_takes_writes" in str(found))
    assert a.post("/cluster/demote").code == "primary_alive"
    assert a.status()["isPrimary"]

    # A source that was down at the demotion turns out to lack what this cluster wrote.
    source.stop()
    b.post("/cluster/demote").ok()
    source.start()
    says(a, "the source lacks", "demote --cluster --force")
    assert notes(a) == {"rehearsed"}
    b.post("/cluster/demote", {"force": True}).ok()
    check_arrives(source, "again", a, b)
    assert notes(a) == notes(b) == {"real", "again"}
    assert not any(list(member.state.glob("set-aside/data-*")) for member in settle_standby(site))


@pytest.mark.slow
def test_a_source_that_crashed_is_replaced_only_by_force(cluster):
    source = PlainPostgres(cluster, "source").create()
    a, b, c = launch_standby(plan_site(cluster, "abc", source_of(source), PGPOD_SYNCHRONOUS_REPLICAS=1))
    check_arrives(source, "before", a, b, c)
    source.kill()
    refused = a.post("/pg/promote")
    assert (refused.code, "shutdown checkpoint" in refused.message) == ("primary_unreachable", True)
    assert says(a, "the source cannot be followed")["isStandbyLeader"]
    a.kill()
    b.post("/pg/promote", {"force": True}).ok()
    check_arrives(b, "after", c)
    assert cluster.settle([a.start(), b, c]) is b


@pytest.mark.slow
def test_what_is_wrong_with_the_source_is_named(cluster):
    source, stranger = PlainPostgres(cluster, "source").create(), PlainPostgres(cluster, "stranger").create()
    setting = cluster.root / "standby-of"
    setting.write_text(source_of(source, login="user=replicator password=mistyped"))
    (a,) = plan_site(cluster, "a", None, PGPOD_STANDBY_OF_FILE=setting)
    says(a.start(), "password authentication failed", f"127.0.0.1:{source.pgport}")
    rules = (source.pgdata / "pg_hba.conf").read_text()
    source.set_hba(rules.replace("replication,", ""))
    setting.write_text(source_of(source))
    says(a, "no pg_hba.conf entry for replication connection")
    # Replication alone is enough.
    source.set_hba(rules.replace(",postgres", ""))
    check_arrives(source, "mended", *settle_standby([a]))

    setting.write_text(source_of(stranger))
    assert says(a, "system ID", "correct PGPOD_STANDBY_OF")["phase"] == "failed"
    a.post("/pg/reinit").ok()
    check_arrives(stranger, "another cluster", a)

    (b,) = plan_site(cluster, "b", source_of(source), PGPOD_BINDIR=postgres_bindir(17 if major(source) != 17 else 18))
    says(b.start(), "major version", str(major(source)))
    assert not b.pgdata.exists() or not list(b.pgdata.iterdir())
    assert "mistyped" not in a.logs() and LOGIN not in a.logs()


def major(server):
    return int(server.value("show server_version_num")) // 10000


@pytest.mark.slow
def test_a_leader_copies_its_source_again_when_it_can_neither_stream_nor_be_rewound(cluster):
    first = PlainPostgres(cluster, "first").create(may_rewind=False)
    second = PlainPostgres(cluster, "second").copy(first)
    (a,) = launch_standby(plan_site(cluster, "a", source_of(first, second)))
    second.stop()
    check_arrives(first, "abandoned", a)
    first.kill()
    second.start().promote()
    check_arrives(second, "cloned", a)
    assert "has not granted" in a.logs()

    a.post("/pg/reinit", {"discard": True}).ok()
    a.post("/pg/fence").ok()
    for _ in range(80):
        second.sql("insert into notes values ('filler'); select pg_switch_wal()")
    second.sql("checkpoint")
    second.sql("checkpoint")
    a.post("/pg/unfence").ok()
    check_arrives(second, "cloned again", a)
    assert "no longer has the WAL" in a.logs()
