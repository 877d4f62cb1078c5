"""Who may succeed a primary, and what it must show first."""

import random
from itertools import combinations, permutations, product

import pytest

from agent.rules import timings
from agent.rules.intent import Intent
from agent.rules.lease import LeaseRecord
from agent.rules.successor import (
    Terms,
    best_wal_source,
    check_completeness,
    check_need_not_give_way,
    check_still_elected,
    check_witnesses,
    choose,
    may_depose_primary,
    may_have_more,
    may_yet_show_wal,
    next_timeline,
    terms_for,
)
from agent.rules.wal import (
    find_lost_wal,
    unheard_replicas,
)
from agent.wire.errors import Refusal
from agent.wire.peer import DataState, Reservation
from agent.wire.status import Phase
from tests.harness.reports import ON_TIMELINE_2, blank, closed, primary, replica, standby
from tests.harness.tables import table
from tests.harness.views import NAMES_ANOTHER, observed, operator, refusal_code, under_lease

SILENT = {"a:8000": "refused"}


def verdict(me, others, silent, terms):
    try:
        check_witnesses(me, others, silent, terms)
        check_completeness(me, others, terms)
    except Refusal as refusal:
        return refusal.code
    return None


def lease(**fields):
    synchronous = fields.pop("wanted", fields.get("synchronous", 0))
    record = LeaseRecord(**({"leader": "a_v", "members": ("a", "b", "c"), "timeline": 1} | fields))
    return Terms(uses_lease=True, record=record, synchronous=synchronous, max_lag=50)


def verdict_by_record(me, others, **fields):
    record = LeaseRecord(**{"leader": "a_v", "members": ("a", "b", "c"), "timeline": 1, "reserved": 1} | fields)
    terms = Terms(uses_lease=True, record=record, synchronous=record.synchronous, max_lag=50)
    try:
        check_witnesses(me, others, {}, terms)
        check_completeness(me, others, terms)
    except Refusal as refusal:
        return refusal.code
    return None


def test_only_a_running_unfenced_candidate_that_stays_is_chosen():
    for flags in product((False, True), repeat=6):
        names = ("is_candidate", "is_standby", "is_fenced", "is_terminating")
        holding = DataState.USABLE if flags[4] else DataState.UNUSABLE
        report = replica("b", holding=holding, **dict(zip(names, flags, strict=False)))
        assert bool(choose([report], ["b"] if flags[5] else [])) == (flags == (True, True, False, False, True, True))
    assert not choose([primary("a"), blank("b")])


def test_a_member_that_lost_wal_or_has_other_wal_is_not_chosen():
    assert not choose([standby("a", 100, lost_wal=(1, 200)), standby("b", 100, is_diverged=True)])


def test_the_order_is_by_timeline_then_position_whoever_asks():
    best_first = [replica("d", 110, **ON_TIMELINE_2), replica("c", 500), replica("a", 100), replica("b", 100)]
    assert all(choose(shuffled) == best_first for shuffled in permutations(best_first))


def test_a_timeline_number_that_anyone_may_have_used_is_not_used_again():
    reserved = {"reserved": Reservation(timeline=4, by="c")}
    assert next_timeline(replica("b"), [replica("a"), replica("x", timeline=9, system_id="8")]) == 2
    assert next_timeline(replica("b"), [replica("a", **reserved)]) == 5
    assert next_timeline(replica("c", **reserved), []) == 2
    assert next_timeline(replica("c", led_timeline=4, **reserved), []) == 5
    assert next_timeline(replica("b"), [], reserved_in_lease=6) == 7


def test_wal_is_fetched_only_along_a_history_that_can_be_followed():
    ahead, forked = replica("c", 300), replica("d", 120, **ON_TIMELINE_2)
    assert best_wal_source(replica("b", 90), [ahead, forked]) is forked
    assert best_wal_source(replica("b", 110), [ahead, forked]) is ahead
    assert (
        best_wal_source(replica("b", 90), [replica("c", 300, is_standby=False), replica("x", 300, system_id="8")])
        is None
    )
    twin = replica("d", 200, lineage={2: "other"}, **ON_TIMELINE_2)
    assert best_wal_source(replica("b", 120, lineage={2: "own"}, **ON_TIMELINE_2), [twin]) is None


@pytest.mark.parametrize(
    ("others", "silent", "terms", "code"),
    [
        ([replica("a", led_timeline=1)], {}, Terms(), None),
        ([replica("a", led_timeline=1)], {"c:8000": "refused"}, Terms(), None),
        ([blank("a"), replica("c")], {}, Terms(), None),
        ([replica("c")], SILENT, Terms(), "primary_unreachable"),
        ([replica("c")], SILENT, Terms(force=True), None),
        ([], SILENT, Terms(final_reports={"a:8000": primary("a", is_final=True)}), None),
        ([], SILENT, Terms(final_reports={"a:8000": primary("a", 101, is_final=True)}), "behind"),
        (
            [],
            SILENT | {"c:8000": "x"},
            Terms(final_reports={"a:8000": primary("a", is_final=True)}),
            "primary_unreachable",
        ),
        ([replica("a", led_timeline=1, is_final=False)], {}, Terms(), "primary_unreachable"),
        (
            [replica("c", led_timeline=1, reserved=Reservation(timeline=2, by="a"))],
            SILENT,
            Terms(),
            "primary_unreachable",
        ),
        ([replica("c", 101)], {}, Terms(), "behind"),
        ([replica("c")], SILENT, Terms(uses_lease=True), "primary_unreachable"),
        ([], SILENT, lease(position=150), None),
        ([], SILENT, lease(position=151), "behind"),
        ([], SILENT, lease(position=101, is_final=True), "behind"),
        ([], SILENT, lease(position=140, timeline=2, forks=((1, 80),)), "behind"),
        ([], SILENT, lease(position=100, is_final=True, synchronous=1), None),
        ([], SILENT, lease(synchronous=1), "no_quorum"),
        ([], SILENT, lease(synchronous=2), None),
        ([replica("c")], SILENT, lease(synchronous=1, position=999), None),
        ([replica("c")], SILENT, lease(synchronous=0, wanted=1), "no_quorum"),
        ([replica("c", is_final=False)], SILENT, lease(synchronous=1), "no_quorum"),
        ([blank("c"), replica("z")], SILENT, lease(synchronous=1), "no_quorum"),
        ([replica("a")], {}, lease(synchronous=0, wanted=1), None),
        ([replica("a", volume="another")], {}, lease(synchronous=0, wanted=1), "no_quorum"),
    ],
)
def test_what_a_successor_must_show(others, silent, terms, code):
    assert verdict(replica("b"), others, silent, terms) == code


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
        (standby("b", 100), [standby("c", 80)], {"synchronous": 1, "flushed_earlier": {"c": (1, 90)}}, "no_quorum"),
        (standby("b", 100), [standby("c", 90)], {"synchronous": 1, "flushed_earlier": {"c": (1, 90)}}, None),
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
    assert verdict_by_record(me, others, **record) == code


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


def test_a_leader_that_is_back_is_not_named_as_the_one_to_bring_back():
    record = LeaseRecord(leader="a_v", members=("a", "b", "c"), timeline=1, reserved=1, synchronous=1)
    terms = Terms(uses_lease=True, record=record, synchronous=1, max_lag=50)
    with pytest.raises(Refusal, match="bring c back"):
        check_completeness(standby("b", 100), [standby("a", 100, led_timeline=1)], terms)


def test_under_any_quorum_no_successor_without_a_confirmed_commit_is_accepted():
    accepted = 0
    for count in range(2, 6):
        names = "abcde"[:count]
        subsets = [set(chosen) for size in range(count + 1) for chosen in combinations(names, size)]
        for quorum, holders, heard in product(range(1, count), subsets, subsets):
            if "a" in holders and len(holders) > quorum and "b" in heard:
                me, *others = (replica(name, 200 if name in holders else 100) for name in ["b", *heard - {"b"}])
                me = replica("b", (best_wal_source(me, others) or me).replayed)
                is_accepted = verdict(me, others, {}, lease(members=tuple(names), synchronous=quorum)) is None
                assert is_accepted == ("a" in heard or len(heard) >= count - quorum)
                assert not is_accepted or me.replayed == 200
                accepted += is_accepted
    assert accepted > 100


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
    if verdict_by_record(best, others, members=members, synchronous=quorum, position=recorded) is None:
        assert best.replayed >= acknowledged


def test_a_former_primary_that_may_be_an_old_copy_does_not_stand_in_for_a_silent_replica():
    silent, synchronous = {"c:8000": "refused"}, Terms(synchronous=1)
    assert verdict(replica("b"), [replica("a", led_timeline=1, has_led=True)], silent, synchronous) is None
    assert verdict(replica("b"), [standby("a", 100, led_timeline=1)], silent, synchronous) == "primary_unreachable"
    assert (
        verdict(replica("b"), [replica("a", led_timeline=1, lost_wal=(1, 200))], silent, Terms())
        == "primary_unreachable"
    )


def test_a_member_on_a_later_timeline_than_the_record_lacks_none_of_it():
    assert verdict(replica("b", 120, **ON_TIMELINE_2), [], SILENT, lease(position=900)) is None


STOPPED = primary("a", is_final=True, is_terminating=True)


@table(
    ("control", "me", "last", "counts"),
    {
        "it would ask this member before reopening": (NAMES_ANOTHER, replica("b"), STOPPED, True),
        "an operator may have let it reopen": (operator(), replica("b"), STOPPED, False),
        "the Lease has its own record": (under_lease(observed()), replica("b"), STOPPED, False),
        "it asks only candidates": (NAMES_ANOTHER, replica("b", is_candidate=False), STOPPED, False),
        "its agent went on, and may have restarted it": (
            NAMES_ANOTHER,
            replica("b"),
            primary("a", is_final=True),
            False,
        ),
        "it had not finished stopping": (NAMES_ANOTHER, replica("b"), primary("a", is_terminating=True), False),
        "a replica may have been promoted since": (
            NAMES_ANOTHER,
            replica("b"),
            replica("a", is_terminating=True),
            False,
        ),
        "it never said anything": (NAMES_ANOTHER, replica("b"), None, False),
    },
)
def test_when_a_silent_members_last_report_is_final(control, me, last, counts):
    terms = terms_for(control, me, {"a:8000": last}, force=False, synchronous=1, max_lag=50)
    assert bool(terms.final_reports) is counts
    assert (terms.record, terms.synchronous) == (control.last_record, 1)


def test_force_deposes_a_live_primary_only_without_the_lease():
    assert may_depose_primary(Terms(force=True))
    assert not may_depose_primary(Terms(force=True, uses_lease=True)) and not may_depose_primary(Terms())


@table(
    ("voter", "may_show", "may_be_ahead"),
    {
        "at its end, with no more": (replica("c"), False, False),
        "at its end, with more": (replica("c", 101), False, True),
        "replaying": (replica("c", 50, is_final=False), True, True),
        "replaying what this member has": (standby("c", 50, is_final=False, is_detached=True), True, False),
        "restarting as a standby": (replica("c", is_standby=False), True, False),
        "fenced": (replica("c", 101, is_final=False, is_fenced=True), False, False),
        "failed": (replica("c", 101, is_final=False, phase=Phase.FAILED), False, False),
    },
)
def test_a_candidate_waits_only_for_a_voter_that_can_still_help(voter, may_show, may_be_ahead):
    assert (may_yet_show_wal([voter]), may_have_more(replica("b"), [voter])) == (may_show, may_be_ahead)


def test_a_stuck_candidate_gives_way_only_to_one_that_can_be_promoted_now():
    assert refusal_code(check_need_not_give_way, replica("b"), [replica("c")]) == "not_ready"
    assert (
        refusal_code(
            check_need_not_give_way, replica("b"), [replica("c", is_final=False), replica("d", is_candidate=False)]
        )
        is None
    )


@table(
    ("intent", "changes", "code"),
    {
        "nothing has changed": (Intent(), {}, None),
        "its own vote has ended": (Intent(), {"has_own_vote": False}, "busy"),
        "the voters may stream again": (Intent(), {"seconds_since_votes": timings.VOTE_RELIED_ON + 0.1}, "busy"),
        "fenced": (Intent(is_fenced=True), {}, "not_ready"),
        "its data is about to go": (Intent(reinit="discard"), {}, "not_ready"),
        "stopping": (Intent(), {"is_terminating": True}, "not_ready"),
    },
)
def test_what_is_checked_again_after_the_lease_was_taken(intent, changes, code):
    usual = {"has_own_vote": True, "seconds_since_votes": 0, "is_terminating": False}
    assert refusal_code(check_still_elected, intent, **usual | changes) == code
