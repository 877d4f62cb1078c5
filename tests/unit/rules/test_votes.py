"""Votes for a candidate, and promises to the Lease's holder."""

import random
from dataclasses import replace

import pytest

from agent.rules.intent import Intent
from agent.rules.lease import LeaseRecord, ObservedLease
from agent.rules.votes import (
    Contender,
    Promises,
    check_no_handover,
    check_vote,
    contenders_among,
    knows_of_another_primary,
    may_promise,
    must_promise,
)
from agent.wire.peer import FailsafeRequest, Reservation, VoteRequest
from agent.wire.status import Role
from tests.harness.reports import primary, replica
from tests.harness.tables import table
from tests.harness.views import lease_view, refusal_code

REQUEST = FailsafeRequest(name="b", holder="a_v", timeline=1, seconds=600, lock_id="here", lease_version="5")

VOTE = VoteRequest(name="c", address="c:8000", timeline=2, claim="1")
FORCED = VOTE.model_copy(update={"force": True})
PRIMARY = Intent(role=Role.PRIMARY)


def seen(version, **record):
    record = LeaseRecord(**{"leader": "a_v", "lock_id": "here", "timeline": 1, "reserved": 1} | record)
    return ObservedLease(str(version), None if record.is_released else record.leader, 600, record, 0)


@table(
    ("request_", "intent", "cast", "could_write", "code"),
    {
        "a free replica": (VOTE, Intent(), None, False, None),
        "one candidate at a time": (FORCED, Intent(), VOTE.model_copy(update={"name": "d"}), False, "busy"),
        "a vote is renewed": (VOTE, Intent(reserved=Reservation(timeline=2, by="c")), VOTE, False, None),
        "a live primary refuses": (VOTE, PRIMARY, None, True, "primary_alive"),
        "unless by force": (FORCED, PRIMARY, None, True, None),
        "a closed primary votes": (VOTE, PRIMARY, None, False, None),
        "so does one that is stopping for a fence": (VOTE, PRIMARY.with_fence(True), None, True, None),
        "no number is given twice, even by force": (
            FORCED,
            Intent(reserved=Reservation(timeline=2, by="d")),
            None,
            False,
            "busy",
        ),
        "a higher number is free": (VOTE, Intent(reserved=Reservation(timeline=1, by="d")), None, False, None),
    },
)
def test_whether_a_member_votes(request_, intent, cast, could_write, code):
    assert refusal_code(check_vote, request_, "b", intent, cast, could_write=could_write) == code


def test_neither_side_of_a_handover_votes():
    assert {refusal_code(check_no_handover, "b", kind) for kind in ("switchover", "handover", "takeover")} == {"busy"}
    assert {refusal_code(check_no_handover, "b", kind) for kind in (None, "promote", "failover", "demote")} == {None}


def test_no_promise_is_given_while_a_takeover_may_land():
    me = replica("b")
    assert may_promise(REQUEST, me, [], lease_view(seen(5)), is_electing=False)
    assert may_promise(REQUEST, me, [], None, is_electing=False)
    assert not may_promise(REQUEST, me, [], lease_view(seen(5)), is_electing=True)
    assert not may_promise(REQUEST, me, [], lease_view(seen(5), may_become_mine=True), is_electing=False)
    assert not may_promise(REQUEST, primary("b"), [], lease_view(seen(5)), is_electing=False)


def test_no_holder_is_confirmed_beside_a_namesake_a_successor_or_a_later_timeline():
    me, holder = replica("b"), primary("a", lock_id="here")
    assert not knows_of_another_primary(REQUEST, me, [holder], seen(5))
    assert not knows_of_another_primary(REQUEST, me, [], None)
    assert knows_of_another_primary(REQUEST, me, [], seen(6, lock_id="on a copy"))
    assert knows_of_another_primary(REQUEST, me, [primary("a", lock_id="on a copy")], seen(5))
    assert knows_of_another_primary(REQUEST, me, [], replace(seen(6), holder="c_v"))
    assert knows_of_another_primary(REQUEST, replica("b", timeline=2), [], seen(5))


def test_a_holder_of_the_first_release_is_confirmed_without_a_lock_id():
    request = REQUEST.model_copy(update={"lock_id": None, "lease_version": None})
    assert not knows_of_another_primary(request, replica("b"), [], seen(5))
    promises = Promises().with_promise(request, now=0)
    assert promises.last_given_to(now=1) is None
    assert promises.after_seeing(seen(6, is_released=True), now=1).no_election_until == 0


@pytest.mark.parametrize(
    ("sighting", "is_ended"),
    [
        (seen(6), False),
        (seen(6, is_released=True), True),
        (seen(4, is_released=True), False),
        (seen(6, is_released=True, lock_id="on a copy"), False),
        (seen(7, is_released=True, leader="b_v"), False),
        (seen(7, is_released=True, reserved=2), False),
        (ObservedLease(None, None, 600, None, 0), False),
    ],
)
def test_a_promise_ends_only_by_the_release_of_its_holder(sighting, is_ended):
    promises = Promises().with_promise(REQUEST, now=0)
    assert promises.last_given_to(now=1) == ("a", "here")
    assert promises.after_seeing(sighting, now=1).no_election_until == (0 if is_ended else 600)


@pytest.mark.parametrize(
    ("sightings", "is_ended"),
    [
        ([], False),
        ([seen(5), seen(5)], False),
        ([seen(5), seen(6)], True),
        ([seen(5, is_released=True)], True),
        ([seen(5), seen(6, leader="c_v", reserved=2), seen(7, leader="c_v", reserved=2, is_released=True)], False),
    ],
)
def test_an_agent_that_starts_assumes_a_promise_until_the_holder_writes_again(sightings, is_ended):
    promises = Promises.assumed_at_start(0, 600)
    for sighting in sightings:
        promises = promises.after_seeing(sighting, now=1)
    assert promises.no_election_until == (0 if is_ended else 600)


def test_an_assumed_promise_lasts_for_the_holders_duration_if_that_is_longer():
    assert Promises.assumed_at_start(5, 10).after_seeing(seen(5), now=6).no_election_until == 605


def test_a_promise_ends_with_time():
    promises = Promises().with_promise(REQUEST, now=0)
    assert promises.in_force(599) and not promises.in_force(600) and promises.last_given_to(600) is None


@pytest.mark.parametrize("seed", range(20))
def test_no_later_promise_and_no_renewal_shortens_an_earlier_promise(seed):
    chance, promises, owed = random.Random(seed), Promises(), 0
    for now in range(40):
        if chance.random() < 0.4:
            changes = {"holder": chance.choice(["a_v", "c_v"]), "seconds": chance.randint(1, 20)}
            promises, owed = (
                promises.with_promise(REQUEST.model_copy(update=changes), now),
                max(owed, now + changes["seconds"]),
            )
        else:
            promises = promises.after_seeing(seen(now, leader=chance.choice(["a_v", "c_v"])), now)
        assert now >= owed or promises.no_election_until == owed


def test_a_namesake_gives_no_promise_that_is_asked_of_another_agent():
    request = REQUEST.model_copy(update={"member_lock_id": "first"})
    assert may_promise(request, replica("b", lock_id="first"), [], None, is_electing=False)
    assert not may_promise(request, replica("b", lock_id="copy"), [], None, is_electing=False)


def test_every_agent_heard_under_a_name_must_promise():
    first, copy, moved = Contender("b", "b:1", "first"), Contender("b", "b2:1", "copy"), Contender("b", "b3:1", "first")
    assert must_promise({"b", "c"}, {"c": "c:1"}, [first], [copy]) == [first, copy, Contender("c", "c:1")]
    assert must_promise({"b"}, {}, [first], [moved]) == [moved]
    assert must_promise(set(), {}, [first], [copy]) == []


def test_a_silent_member_stays_a_contender_until_another_is_heard_under_its_name():
    first, successor = Contender("b", "b:1", "first"), replica("b", lock_id="second")
    assert contenders_among([], [first]) == [first]
    assert contenders_among([successor], [first]) == [Contender("b", successor.address, "second")]
