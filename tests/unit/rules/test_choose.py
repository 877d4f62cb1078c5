"""Who may succeed a primary, and what it must show first."""

import random
from itertools import combinations, permutations, product

import pytest

from agent.rules.divergence import superseded_by
from agent.rules.lease import LeaseRecord
from agent.rules.quorum import Quorum, ReplicationSample
from agent.rules.replication import still_members
from agent.rules.startup import unheard_claimants, why_not_bootstrap, why_not_reopen
from agent.rules.successor import Terms, best_wal_source, check_completeness, check_witnesses, choose, next_timeline
from agent.rules.timings import FORGET_MEMBER
from agent.wire.errors import Refusal
from agent.wire.peer import DataState, KnownMember, Reservation
from agent.wire.status import Role
from tests.harness.reports import blank, primary, replica

SILENT = {"a:8000": "refused"}
ON_TIMELINE_2 = {"timeline": 2, "forks": ((1, 100),)}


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


def test_only_a_running_unfenced_candidate_that_stays_is_chosen():
    for flags in product((False, True), repeat=6):
        names = ("is_candidate", "is_standby", "is_fenced", "is_terminating")
        holding = DataState.USABLE if flags[4] else DataState.UNUSABLE
        report = replica("b", holding=holding, **dict(zip(names, flags, strict=False)))
        assert bool(choose([report], ["b"] if flags[5] else [])) == (flags == (True, True, False, False, True, True))
    assert not choose([primary("a"), blank("b")])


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


@pytest.mark.parametrize("seed", range(40))
def test_the_recorded_quorum_is_never_more_hopeful_than_the_commits(seed):
    """PostgreSQL reloads late, replicas lag, members come and go, and a write of the Lease may land unanswered."""
    chance = random.Random(seed)
    wanted_quorum = chance.choice([1, 2])
    quorum, record = Quorum("a"), LeaseRecord(members=("a", "b", "c"))
    flushed, written, acknowledged = dict.fromkeys("bcde", 0), 10, 10
    wanted, stored, voters = {"b", "c"}, record, quorum.sync_standbys(record)
    for turn in range(120):
        is_calm = turn >= 110
        if not is_calm and chance.random() < 0.2:
            wanted ^= {chance.choice("bcde")}
        wanted |= {"d", "e"} if is_calm else set()
        roll = quorum.advance(
            record, wanted, wanted_quorum, ReplicationSample(turn, written, flushed, (wanted_quorum, voters))
        )
        stored = record.replace(members=roll.members, synchronous=roll.synchronous)
        if is_calm or chance.random() < 0.8:
            record = stored
            quorum.note_recorded()
        if is_calm or chance.random() < 0.6:
            voters = quorum.sync_standbys(record)
        written += 0 if is_calm else 10
        for name in flushed:
            flushed[name] = written if is_calm else chance.choice([flushed[name], written])
        confirmed = sorted((flushed[name] for name in voters), reverse=True)
        acknowledged = max([acknowledged, *confirmed[wanted_quorum - 1 : wanted_quorum]])
        assert sum(flushed[name] >= acknowledged for name in stored.members if name != "a") >= stored.synchronous
    assert (set(record.members), record.synchronous) == ({"a", *wanted}, wanted_quorum)


def test_founding_needs_everyone_empty_and_no_cluster_on_record():
    assert why_not_bootstrap(blank("a"), [blank("b")], {}) is None
    assert why_not_bootstrap(blank("a"), [blank("b")], SILENT)
    assert why_not_bootstrap(blank("a", system_id="7"), [], {})
    for other in (
        replica("b"),
        blank("b", system_id="7"),
        blank("b", holding=DataState.UNUSABLE),
        blank("b", may_write=True),
    ):
        assert why_not_bootstrap(blank("a"), [other], {})


def test_a_former_primary_opens_beside_no_later_timeline_no_rival_and_no_silence():
    me = primary("a", is_primary=False, may_write=False, lineage={1: "m"})
    assert why_not_reopen(me, [replica("b"), blank("c"), replica("x", timeline=5, system_id="8")], {}) is None
    assert why_not_reopen(me, [replica("b")], SILENT)
    assert "compared its WAL with that of c" in why_not_reopen(me, [replica("b")], {}, ["c"])
    assert why_not_reopen(me.model_copy(update={"wal_end": 0}), [replica("b")], {})
    for rival in (replica("b", **ON_TIMELINE_2), replica("b", role=Role.PRIMARY), primary("b", system_id="8")):
        assert why_not_reopen(me, [rival], {})


def test_a_timeline_promised_to_a_member_that_is_not_there_casts_doubt():
    witness = replica("c", reserved=Reservation(timeline=2, by="d"))
    assert unheard_claimants(1, [primary("a"), witness]).keys() == {"d"}
    assert not unheard_claimants(1, [witness, replica("d")]) and not unheard_claimants(2, [witness])


def test_of_two_primaries_exactly_one_steps_down():
    older = primary("a", lineage={1: "1"})
    for newer in (primary("b", lineage={1: "2"}), primary("b", **ON_TIMELINE_2), primary("b", led_timeline=2)):
        assert (superseded_by(older, [newer]), superseded_by(newer, [older])) == (newer, None)


def test_a_member_is_forgotten_only_when_off_the_list_and_long_unseen():
    known = [KnownMember(name=name, address=f"{name}:1", is_candidate=True) for name in "abc"]
    unseen = {"a": FORGET_MEMBER, "b": FORGET_MEMBER - 1, "c": FORGET_MEMBER}
    assert still_members(known, ["a:1"], unseen) == known[:2]
