import random

import pytest

from agent.rules import logical_slots as rules
from agent.rules.control import ControlView
from agent.rules.handover import ranked_candidates
from agent.rules.successor import choose
from tests.harness.reports import ON_TIMELINE_2, logical_slot, primary, replica

SLOT, COPY = logical_slot("s"), logical_slot("s", is_synced=True)


def names(found):
    return [one.name for one in found]


def test_a_successor_with_the_slots_comes_before_one_with_priority():
    assert names(choose([replica("b", 200, priority=9), replica("c", logical_slots=(COPY,))])) == ["c", "b"]


@pytest.mark.parametrize("flaw", ["is_temporary", "is_invalid", "is_stale"])
def test_a_copy_that_cannot_be_used_counts_for_nothing(flaw):
    holder = replica("c", logical_slots=(logical_slot("s", is_synced=True, **{flaw: True}),))
    assert names(choose([replica("b", 200), holder])) == ["b", "c"]
    assert rules.missing_slots([SLOT], holder) == ["s"]


def test_slots_never_outrank_safety():
    holder = replica("c", logical_slots=(COPY,))
    assert names(choose([replica("b", 1 << 30), holder])) == ["b", "c"]
    assert names(choose([replica("b", **ON_TIMELINE_2), holder])) == ["b", "c"]
    assert names(choose([replica("b"), holder], eligible=["b"])) == ["b"]
    assert names(choose([replica("b"), replica("c", logical_slots=(COPY,), is_diverged=True)])) == ["b"]


def test_a_switchover_prefers_the_replica_with_the_primarys_own_slots():
    others = [replica("b", 1 << 30, logical_slots=(logical_slot("other"),)), replica("c", logical_slots=(COPY,))]
    assert names(ranked_candidates(primary("a", logical_slots=(SLOT,)), others, [], ControlView())) == ["c", "b"]


@pytest.mark.parametrize(
    ("own", "theirs", "is_on", "is_stale"),
    [
        (SLOT, [SLOT], False, True),
        (COPY, [SLOT], False, True),
        (logical_slot("s", is_active=True), [], False, False),
        (COPY, [SLOT], True, False),
        (SLOT, [SLOT], True, False),
        (SLOT, None, True, False),
        (SLOT, [], True, True),
        (SLOT, [logical_slot("s", is_invalid=True)], True, True),
        (logical_slot("s", is_failover=False), [SLOT], True, True),
    ],
)
def test_what_is_stale_on_a_replica(own, theirs, is_on, is_stale):
    assert bool(rules.stale_slots([own], theirs, is_copying=is_on, replaces_own=is_on)) == is_stale


def test_only_a_failover_slot_that_lives_on_at_the_primary_is_replaced():
    assert rules.slots_to_replace([SLOT], [COPY], 0) == [SLOT]
    for own, theirs in [
        (COPY, SLOT),
        (logical_slot("s", is_failover=False), SLOT),
        (logical_slot("s", is_active=True), SLOT),
        (SLOT, logical_slot("other")),
        (SLOT, logical_slot("s", is_invalid=True)),
        (SLOT, logical_slot("s", is_failover=False)),
    ]:
        assert rules.slots_to_replace([own], [theirs], 1000) == []


@pytest.mark.parametrize("earlier", [{"restart": 5}, {"catalog_xmin": 699}, {"catalog_xmin": (1 << 32) - 1}])
def test_a_slot_that_is_ahead_of_the_primarys_is_kept_unless_it_holds_up_others(earlier):
    theirs, other = logical_slot("s", **earlier), logical_slot("other")
    assert rules.slots_to_replace([SLOT], [theirs], 1000) == []
    assert rules.slots_to_replace([SLOT], [theirs, other], 1) == []
    assert rules.slots_to_replace([SLOT], [theirs, other], rules.REPLACE_SECONDS + 1) == [SLOT]


def test_a_copy_is_behind_until_it_has_moved_or_gone_as_the_primarys_slot_has():
    assert rules.copies_behind([SLOT], [COPY]) == rules.copies_behind([], [SLOT]) == []
    assert rules.copies_behind([logical_slot("s", confirmed=21)], [COPY]) == ["s"]
    assert rules.copies_behind([SLOT], [SLOT]) == rules.copies_behind([], [COPY]) == ["s"]


def awaited_after(seconds, flushed, required=0, start=None, position=lambda second: 100 * second):
    state = start or rules.await_all("bc", 0)
    for second in seconds:
        state = rules.next_awaited(state, ["b", "c"], flushed(second), position(second), required, second)
    return state


def test_a_replica_that_stands_still_is_awaited_for_a_while_and_again_once_it_has_caught_up():
    def c_at(position):
        return lambda second: {"b": 100 * second, "c": position(second)}

    assert set(awaited_after(range(1, 5), c_at(lambda _: 1)).progressed_at) == {"b", "c"}
    without = awaited_after(range(1, 8), c_at(lambda _: 1))
    assert set(without.progressed_at) == {"b"}
    assert set(awaited_after(range(8, 20), c_at(lambda second: second), start=without).progressed_at) == {"b"}
    assert set(awaited_after([8], c_at(lambda _: 700), start=without).progressed_at) == {"b", "c"}


def test_slow_replicas_and_those_of_an_idle_primary_stay_awaited():
    assert len(awaited_after(range(1, 60), lambda second: {"b": second, "c": second}).progressed_at) == 2
    assert len(awaited_after(range(1, 60), lambda _: {"b": 9, "c": 9}, position=lambda _: 9).progressed_at) == 2


def test_with_no_replica_left_consumers_wait_only_if_commits_do():
    def c_goes_last(second):
        return {"c": 100 * second} if second < 4 else {}

    assert not awaited_after(range(1, 20), c_goes_last).progressed_at
    assert set(awaited_after(range(1, 20), c_goes_last, required=1).progressed_at) == {"c"}


@pytest.mark.parametrize("seed", range(20))
def test_the_awaited_are_candidates_and_include_the_quorum_and_all_that_have_caught_up(seed):
    draw, state, position = random.Random(seed), rules.await_all("bcd", 0), 1
    for second in range(200):
        position += draw.choice([0, 50])
        candidates, required = draw.sample("bcd", draw.randint(1, 3)), draw.randint(0, 2)
        flushed = {name: position - draw.choice([0, 500]) for name in draw.sample("bcde", draw.randint(0, 2))}
        state = rules.next_awaited(state, candidates, flushed, position, required, second)
        assert {name for name in candidates if flushed.get(name) == position} <= set(state.progressed_at)
        assert set(state.progressed_at) <= set(candidates)
        assert len(state.progressed_at) >= min(required, len(candidates))


def test_a_slot_is_lost_unless_a_live_copy_came_through():
    previous = [logical_slot(name) for name in ("kept", "gone", "stale")] + [logical_slot("dead", is_invalid=True)]
    assert rules.lost_slots(previous, [logical_slot("kept"), logical_slot("stale")], {"stale"}) == ["gone", "stale"]


def test_a_switchover_waits_longest_for_a_missing_copy_whose_consumer_runs():
    def seconds(slot, *copies, is_exiting=False, is_copying=True):
        candidate = replica("b", logical_slots=copies, copies_logical_slots=is_copying)
        return rules.seconds_to_wait_for_copies([slot], candidate, is_exiting=is_exiting)

    busy = logical_slot("s", is_active=True, confirmed=99)
    assert seconds(SLOT, COPY) == seconds(busy, is_copying=False) == 0
    assert 0 < seconds(busy, COPY) == seconds(busy, is_exiting=True) < seconds(SLOT) < seconds(busy)


def test_a_slot_is_abandoned_only_after_standing_still_on_one_timeline():
    idle, late = logical_slot("orders", is_active=False), rules.UNREAD_SECONDS
    seen = rules.UnreadSlots().after([idle], 1, 0).after([idle], 1, 10)
    assert seen.is_abandoned(idle, 1, late)
    assert not seen.is_abandoned(idle, 1, late - 1)
    assert not seen.is_abandoned(idle, 2, late)
    assert not seen.is_abandoned(logical_slot("orders", is_active=False, confirmed=idle.confirmed + 1), 1, late)
    read = logical_slot("orders", is_active=True)
    assert not seen.is_abandoned(read, 1, late)
    assert not seen.after([read], 1, 20).after([idle], 1, 30).is_abandoned(idle, 1, late)
