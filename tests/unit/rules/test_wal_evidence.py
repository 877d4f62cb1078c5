"""An old copy of a volume neither opens as the primary nor counts as a witness."""

import random

import pytest

from agent.cluster.replication.synchronous import differing_settings
from agent.rules.failover import judge_primary
from agent.rules.lease import LeaseRecord
from agent.rules.quorum import agreed_replicas, wanted_members
from agent.rules.startup import why_namesake_may_write
from agent.rules.successor import Terms, check_completeness, check_witnesses, choose
from agent.rules.wal import find_lost_wal, find_stray_wal, unheard_replicas
from agent.wire.errors import Refusal
from agent.wire.peer import Report
from agent.wire.status import Phase
from tests.harness.reports import blank, primary, replica


def closed(end, **changes):
    fields = {"is_primary": False, "may_write": False, "wal_end": end, "has_led": False}
    return primary("a", 10, **fields | changes)


def standby(name, end, **changes):
    return replica(name, end, **{"wal_end": end, "has_led": False} | changes)


def verdict(me, others, **fields):
    record = LeaseRecord(**{"leader": "a_v", "members": ("a", "b", "c"), "timeline": 1, "reserved": 1} | fields)
    terms = Terms(uses_lease=True, record=record, synchronous=record.synchronous, max_lag=50)
    try:
        check_witnesses(me, others, {}, terms)
        check_completeness(me, others, terms)
    except Refusal as refusal:
        return refusal.code
    return None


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


@pytest.mark.parametrize("seed", range(300))
def test_a_primary_on_any_old_copy_never_opens_or_vouches_without_a_confirmed_commit(seed):
    chance = random.Random(seed)
    names = "bcde"[: chance.randint(1, 4)]
    quorum = chance.randint(1, len(names))
    ends = {name: chance.randint(20, 100) for name in names}
    acknowledged = sorted(ends.values())[-quorum]
    own, recorded = chance.choice([100, chance.randint(20, 100)]), chance.randint(20, 100)
    answers = [standby(name, ends[name]) for name in names if chance.random() < 0.7]
    members = ("a", *names)

    me = closed(own)
    opens = not find_lost_wal(me, answers, (1, recorded)) and not unheard_replicas(me, answers, members, quorum)
    assert not opens or own >= acknowledged
    assert opens or own < 100 or len(answers) < len(names)

    present = [standby("a", own, led_timeline=1), *answers]
    best = max(present, key=lambda report: report.replayed)
    others = [report for report in present if report is not best]
    if verdict(best, others, members=members, synchronous=quorum, position=recorded) is None:
        assert best.replayed >= acknowledged


@pytest.mark.parametrize(
    ("me", "others", "record", "code"),
    [
        # The leader's volume, put back from when it was a replica.
        (standby("a", 100), [], {"synchronous": 1, "timeline": 2, "reserved": 2, "position": 120}, "no_quorum"),
        (standby("a", 100), [], {"timeline": 2, "forks": ((1, 110),), "position": 120}, "behind"),
        (standby("a", 100, lost_wal=(1, 101)), [standby("b", 100), standby("c", 100)], {}, "behind"),
        # It vouches for itself only while its agent has seen its WAL written.
        (standby("b", 100), [standby("a", 100, led_timeline=1)], {"synchronous": 1}, "no_quorum"),
        (standby("b", 100), [standby("a", 100, led_timeline=1, has_led=True)], {"synchronous": 1}, None),
        # A contender whose write landed never led the recorded timeline.
        (standby("a", 100, led_timeline=1, has_led=True), [], {"synchronous": 1, "reserved": 2}, "no_quorum"),
        # A replica with less than it confirmed.
        (standby("b", 100), [standby("c", 80)], {"synchronous": 1, "flushed": {"c": 90}}, "no_quorum"),
        (standby("b", 100), [standby("c", 90)], {"synchronous": 1, "flushed": {"c": 90}}, None),
        # A shutdown checkpoint that reached nobody.
        (standby("b", 100), [standby("c", 100)], {"synchronous": 1, "is_final": True, "position": 110}, None),
        (standby("b", 100), [], {"synchronous": 1, "is_final": True, "position": 110}, "no_quorum"),
        (standby("b", 100), [], {"is_final": True, "position": 110}, "behind"),
        (standby("b", 100), [blank("a")], {"is_final": True, "position": 110}, None),
        (standby("b", 100), [blank("a")], {"is_final": True, "position": 151}, "behind"),
        # A replica that has yet to replay is judged by what it has, once it can get no more.
        (standby("b", 100), [replica("c", 5, is_final=False, wal_end=100, is_detached=True)], {"synchronous": 1}, None),
        (standby("b", 100), [replica("c", 5, is_final=False, wal_end=100)], {"synchronous": 1}, "no_quorum"),
        (
            standby("b", 100),
            [replica("c", 5, is_final=False, wal_end=101, is_detached=True)],
            {"synchronous": 1},
            "no_quorum",
        ),
    ],
)
def test_who_counts_as_a_witness(me, others, record, code):
    assert verdict(me, others, **record) == code


def test_a_quorum_that_was_being_raised_waits_for_the_leader_unless_it_is_back_without_its_wal():
    record = LeaseRecord(leader="a_v", members=("a", "b", "c"), timeline=1, reserved=1, position=120)
    terms = Terms(uses_lease=True, record=record, synchronous=1, max_lag=50)
    me, other = standby("b", 100), standby("c", 100)
    with pytest.raises(Refusal, match="2 of the 3 members"):
        check_completeness(me, [other], terms)
    for leader in (blank("a"), standby("a", 50, lost_wal=(1, 120))):
        check_completeness(me, [other, leader], terms)
        with pytest.raises(Refusal, match="1 of the 2 members"):
            check_completeness(me, [leader], terms)


def test_a_member_that_lost_wal_or_has_other_wal_is_not_chosen():
    assert not choose([standby("a", 100, lost_wal=(1, 200)), standby("b", 100, is_diverged=True)])


def test_only_support_for_another_run_of_this_member_keeps_it_closed():
    me = closed(100, lock_id="here")
    assert why_namesake_may_write(me, [replica("b", supports=("a", "elsewhere"))])
    assert not why_namesake_may_write(me, [replica("b", supports=("a", "here")), replica("d", supports=("c", "x"))])


def test_a_member_that_is_away_leaves_the_list_only_while_enough_remain():
    away = {"b": 0, "c": 11}
    assert [wanted_members(away, (), number, 10) for number in (0, 1, 2)] == [{"b", "c"}, {"b"}, {"b", "c"}]
    assert wanted_members(away, ["c"], 0, 10) == {"b"}


def test_the_number_of_synchronous_replicas_falls_only_with_every_setting():
    assert agreed_replicas(0, in_force=1, others_settings=[0, 1]) == 1
    assert agreed_replicas(0, in_force=1, others_settings=[0, 0]) == 0
    assert agreed_replicas(0, in_force=0, others_settings=[5]) == 0
    assert agreed_replicas(2, in_force=1, others_settings=[1]) == 2
    others = [
        replica("b", safety_settings={"X": "1"}),
        replica("c"),
        replica("d", safety_settings={"X": "2"}, is_candidate=False),
    ]
    [warning] = differing_settings({"X": "0"}, others)
    assert "X is 0 on this member, but 1 on b;" in warning.message


@pytest.mark.parametrize(
    ("stopped", "senders", "unflushed", "unconfirmed", "is_hang"),
    [
        ([], 1, 9, 9, None),
        ([], 1, 29, 0, False),
        ([], 1, 30, 0, True),
        ([], 1, 0, 3600, False),
        (["checkpointer"], 1, 0, 0, False),
        (["walsender"], 1, 0, 0, False),
        (["walsender"], 0, 0, 0, True),
        (["walwriter"], 1, 0, 0, True),
    ],
)
def test_only_what_load_cannot_explain_is_a_hang(stopped, senders, unflushed, unconfirmed, is_hang):
    stall = judge_primary(stopped, senders, 1, unflushed, unconfirmed, hang_seconds=30)
    assert (stall and stall.is_hang) is is_hang


def test_what_a_later_release_adds_is_kept_or_passed_over():
    record = LeaseRecord.model_validate_json('{"format": 1, "laterKey": [1]}')
    assert '"laterKey":[1]' in record.replace(position=5).model_dump_json()
    assert Report.model_validate(replica("b").model_dump() | {"phase": "a later phase"}).phase is Phase.STARTING
