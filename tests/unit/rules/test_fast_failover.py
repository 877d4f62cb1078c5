"""When a quorum may replace a silent primary before its Lease runs out."""

import math
from dataclasses import replace
from itertools import combinations

import pytest

from agent.rules import fast_failover as rules
from agent.rules.fast_failover import Silence
from agent.rules.lease import promises_needed_to_recreate, read_record, record_for_new_holder
from agent.rules.replication import WalSource
from tests.harness.reports import replica
from tests.harness.tables import table
from tests.harness.views import MISSING, lease_view, observed, record, refusal_code

ALLOWING = {"fast_failover": True, "synchronous": 1, "synchronous_in_force": 1}
HAS_IT = {"lock_id": "here", "safety_settings": {rules.SETTING: "1s"}}


@table(
    ("others", "is_automatic", "words"),
    {
        "every member has it": ([replica("b", **HAS_IT), replica("c", **HAS_IT)], True, None),
        "one that is not on record need not": ([replica("d")], True, None),
        "one lacks the setting": ([replica("b", **HAS_IT), replica("c", lock_id="x")], True, "c does not have"),
        "one is of the first release": ([replica("b")], True, "b runs a release"),
        "failovers are manual": ([], False, "manual"),
    },
)
def test_what_the_holder_allows(others, is_automatic, words):
    why = rules.why_holder_does_not_allow("abc", others, is_automatic=is_automatic)
    assert words in why if words else why is None


@table(
    ("changes", "expected"),
    {
        "one of two replicas": ({}, True),
        "two of three": ({"members": tuple("abcd"), "synchronous": 2, "synchronous_in_force": 2}, True),
        "the holder does not allow it": ({"fast_failover": False}, False),
        "asynchronous": ({"synchronous": 0, "synchronous_in_force": 0}, False),
        "no replica would be left": ({"members": ("a", "b")}, False),
        "the quorum is being raised": ({"members": tuple("abcd"), "synchronous_in_force": 2}, False),
        "the quorum is lowered": ({"lowered_to": 1}, False),
        "the holder is still being promoted": ({"reserved": 2}, False),
        "released": ({"is_released": True}, False),
    },
)
def test_what_the_record_allows(changes, expected):
    assert rules.is_allowed(record(**ALLOWING | changes)) is expected


def test_neither_the_first_release_nor_a_new_holder_allows_it():
    assert not read_record('{"format": 1, "members": ["a", "b", "c"], "synchronous": 1}')[0].fast_failover
    assert not record_for_new_holder(record(**ALLOWING), "b", "c", 1, has_data=True).fast_failover


def test_a_recorded_replica_watches_the_holder_and_nobody_else():
    lease, source = lease_view(observed(**ALLOWING)), WalSource("a", "a:8000", ("a:5432",), 1, "session", True)
    assert rules.primary_to_watch("b", lease, source) is source
    assert not rules.primary_to_watch("d", lease, source)
    assert not rules.primary_to_watch("b", lease, replace(source, name="c"))
    assert not rules.primary_to_watch("b", lease, replace(source, timeline=2))
    assert not rules.primary_to_watch("b", lease_view(observed()), source)


@table(
    ("silence", "expected"),
    {
        "nothing at all": (Silence(True, math.inf, 1), True),
        "a probe was answered": (Silence(False, math.inf, 5), False),
        "WAL arrives": (Silence(True, 0.9, 5), False),
        "it has just renewed": (Silence(True, 5, 0.9), False),
    },
)
def test_any_sign_of_life_ends_suspicion(silence, expected):
    assert rules.is_suspected(silence, 1) is expected


@table(
    ("me", "seen", "is_automatic", "code"),
    {
        "a recorded replica": (replica("b"), observed(**ALLOWING), True, None),
        "another version": (replica("b"), observed(6, **ALLOWING), True, "busy"),
        "no Lease": (replica("b"), MISSING, True, "busy"),
        "a backup": (replica("b"), replace(observed(**ALLOWING), is_from_backup=True), True, "busy"),
        "not allowed": (replica("b"), observed(), True, "primary_unreachable"),
        "manual": (replica("b"), observed(**ALLOWING), False, "not_ready"),
        "paused": (replica("b", is_paused=True), observed(**ALLOWING), True, "not_ready"),
        "not on record": (replica("d"), observed(**ALLOWING), True, "not_ready"),
        "the holder's namesake": (replica("a"), observed(**ALLOWING), True, "not_ready"),
        "on another timeline": (replica("b", timeline=2), observed(**ALLOWING), True, "not_ready"),
        "of another cluster": (replica("b", system_id="8"), observed(**ALLOWING), True, "not_ready"),
    },
)
def test_who_takes_part(me, seen, is_automatic, code):
    assert refusal_code(rules.check_may_take_part, me, lease_view(seen), "5", is_automatic=is_automatic) == code


@pytest.mark.parametrize(("count", "synchronous"), [(n, w) for n in range(3, 8) for w in range(1, n - 1)])
def test_a_quorum_stops_the_primary_and_lets_its_successor_commit(count, synchronous):
    names = tuple("abcdefg"[:count])
    recorded, replicas = record(members=names, synchronous=synchronous), names[1:]
    for size in range(1, count):
        for voters in combinations(replicas, size):
            stops_primary = len(replicas) - size < synchronous
            can_commit = size - 1 >= synchronous
            assert rules.has_quorum(recorded, [replica(name) for name in voters]) == (stops_primary and can_commit)
            others = set(replicas) - set(voters)
            assert rules.has_enough_replicas(recorded, "a", {"a", "stranger", *others}) != stops_primary
            assert (len(others) >= promises_needed_to_recreate(recorded, synchronous)) != stops_primary


@pytest.mark.parametrize(
    "other", [replica("b"), replica("a"), replica("d"), replica("c", is_terminating=True), replica("c", is_fenced=True)]
)
def test_only_distinct_recorded_replicas_that_will_stay_count(other):
    assert not rules.has_quorum(record(**ALLOWING), [replica("b"), other])
