"""An old copy of a volume is told from the real one."""

from agent.postgres.timelines import History
from agent.rules.wal import (
    can_compare_last_record,
    end_of,
    find_lost_wal,
    find_own_loss,
    find_stray_wal,
    unheard_replicas,
)
from agent.wire.status import Phase
from tests.harness.reports import ON_TIMELINE_2, blank, closed, primary, replica, standby
from tests.harness.tables import table


def test_wal_is_lost_when_the_record_or_any_replica_is_further_on():
    assert find_lost_wal(closed(100), [standby("b", 100), blank("c")], (1, 100)) is None
    assert find_lost_wal(closed(100), [], (1, 101)).until == (1, 101)
    assert find_lost_wal(closed(100), [], (2, 50)).until == (2, 50)
    restarted = replica("b", 20, wal_end=108)
    assert "b has WAL up to 0/6C" in find_lost_wal(closed(100), [restarted], (1, 90)).reason
    not_back_on_its_timeline = replica("b", 20, wal_end=108, wal_end_timeline=2)
    assert find_lost_wal(closed(100, timeline=2), [not_back_on_its_timeline], None).until == (2, 108)
    strangers = [standby("x", 500, system_id="8"), standby("b", 500, is_diverged=True)]
    assert find_lost_wal(closed(100), strangers, None) is None


def test_wal_is_stray_only_when_every_replica_that_can_be_compared_has_other_wal():
    def is_stray(*digests, **fields):
        others = [standby(name, 90, wal_digest=digest, **fields) for name, digest in zip("bc", digests, strict=False)]
        return find_stray_wal(closed(100, lineage={1: "m"}), others, lambda _: "own") is not None

    assert is_stray((1, 90, "other")) and is_stray((1, 90, "other"), None)
    assert not is_stray((1, 90, "other"), (1, 80, "own")) and not is_stray(None)
    assert not is_stray((1, 101, "other")) and not is_stray((2, 90, "other"))
    assert not is_stray((1, 90, "other"), lineage={1: "another promotion"})


def test_a_former_primary_hears_every_replica_that_may_alone_have_a_commit():
    me, members = closed(100), ("a", "b", "c")
    assert unheard_replicas(me, [standby("b", 90)], members, 1) == ["c"]
    assert unheard_replicas(me, [standby("b", 90)], members, 2) == []
    assert unheard_replicas(me, [standby("b", 90), blank("c")], members, 1) == []
    assert unheard_replicas(me, [standby("b", 90), replica("c", wal_end=0)], members, 1) == ["c"]
    assert unheard_replicas(me, [replica("b", wal_end=0)], members, 0) == []
    assert unheard_replicas(me, [replica("b", wal_end=0, phase=Phase.STARTING)], members, 0) == ["b"]


def test_nothing_is_concluded_before_the_end_of_wal_is_known():
    assert find_lost_wal(closed(0), [standby("b", 500)], (1, 500)) is None
    assert end_of(replica("b", 20, wal_end=0)) == (1, 20)


def test_after_pg_resetwal_any_replica_is_better_and_every_one_is_waited_for():
    me = closed(900, is_wal_reset=True)
    assert "pg_resetwal" in find_lost_wal(me, [standby("b", 50)], None).reason
    assert find_lost_wal(me, [blank("b")], None) is None
    assert unheard_replicas(me, [blank("b")], "abc", 0) == ["c"]


def test_a_run_that_saw_its_data_lead_suspects_no_copy_but_still_notices_damage():
    other = [standby("b", 90, wal_digest=(1, 90, "other"))]
    assert find_own_loss(closed(100), other, None, lambda _: "own").is_stray
    assert find_own_loss(closed(100, has_led=True), other, None, lambda _: "own") is None
    assert not find_own_loss(closed(100, has_led=True), other, (1, 101), lambda _: "own").is_stray


def test_wal_that_is_no_longer_on_disk_is_not_taken_for_other_wal():
    assert find_stray_wal(closed(100), [standby("b", 90, wal_digest=(1, 90, "other"))], lambda _: None) is None


@table(
    ("last_record", "leader", "expected"),
    {
        "on one timeline": (500, primary("b", lock_id="x"), True),
        "before the fork": (99, primary("b", lock_id="x", **ON_TIMELINE_2), True),
        "from the fork on, a rewind follows": (100, primary("b", lock_id="x", **ON_TIMELINE_2), False),
        "after a clash, a clone follows": (50, primary("b", lock_id="x", lineage={1: "other"}), False),
        "the first release cannot answer": (50, primary("b"), False),
    },
)
def test_when_the_primary_must_have_a_replicas_last_record(last_record, leader, expected):
    assert can_compare_last_record(History(1), last_record, {1: "own"}, leader) is expected
