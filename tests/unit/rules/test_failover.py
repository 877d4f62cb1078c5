"""When a primary gives its role up, and which replica contends."""

import pytest

from agent.rules import timings
from agent.rules.failover import (
    PrimaryHealth,
    has_successor,
    judge_primary,
    replica_to_ask,
    wait_for_free_lease,
    why_not_contend,
    why_unable_to_serve,
)
from tests.harness.reports import primary, replica
from tests.harness.tables import table
from tests.harness.views import MISSING, NAMES_ME, lease_view, observed, under_lease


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


@table(
    ("health", "words"),
    {
        "healthy": (PrimaryHealth(), None),
        "silent for one duration": (PrimaryHealth(seconds_unresponsive=10), None),
        "silent for longer": (PrimaryHealth(seconds_unresponsive=11), "hangs"),
        "hung for one duration": (PrimaryHealth(hang="no flush", seconds_hung=10), None),
        "hung for longer": (PrimaryHealth(hang="no flush", seconds_hung=11), "no flush"),
        "a few crashes": (PrimaryHealth(failed_starts=3), None),
        "a crash loop": (PrimaryHealth(failed_starts=4, failure="SIGSEGV"), "SIGSEGV"),
        "a crash loop that has ended": (PrimaryHealth(failed_starts=4, has_recovered=True), None),
        "a successor's disk would fill too": (
            PrimaryHealth(is_disk_full=True, seconds_unresponsive=99, failed_starts=9),
            None,
        ),
    },
)
def test_when_a_primary_is_unable_to_serve(health, words):
    reason = why_unable_to_serve(health, 10)
    assert words in reason if words else reason is None


@table(
    ("other", "control", "expected"),
    {
        "a recorded replica": (replica("b"), under_lease(observed()), True),
        "one that the Lease does not record": (replica("d"), under_lease(observed()), False),
        "one of another cluster": (replica("b", system_id="8"), under_lease(observed()), False),
        "nobody could take the Lease": (replica("b"), under_lease(observed(), unavailable="away"), False),
        "there is no Lease": (replica("b"), NAMES_ME, False),
    },
)
def test_a_primary_resigns_only_for_a_successor(other, control, expected):
    assert has_successor(primary("a"), [other], control) is expected


def test_a_replica_sleeps_until_just_after_the_lease_runs_out_and_then_contends_only_if_automatic():
    assert 3 < wait_for_free_lease(lease_view(observed(), seconds_until_free=3), is_automatic=True).seconds < 3.1
    assert wait_for_free_lease(lease_view(observed()), is_automatic=True) is None
    assert "pgpod promote" in wait_for_free_lease(lease_view(observed()), is_automatic=False).reason


FREE = under_lease(observed(is_released=True))


@table(
    ("other", "control", "seconds_free", "words"),
    {
        "the best goes at once": (replica("c", 90), FREE, 0, None),
        "a better one goes first": (replica("c", 110), FREE, 0, "c is first in line"),
        "but is not waited for for ever": (replica("c", 110), FREE, timings.BEST_REPLICA_FIRST, None),
        "nor if its Pod is being deleted": (replica("c", 110), under_lease(observed(), terminating="c"), 0, None),
        "the one that a demotion named goes first": (
            replica("c", 90),
            under_lease(observed(successor="c:8000")),
            0,
            "c is first",
        ),
        "a primary that still writes": (primary("a"), FREE, 99, "a is still the primary"),
        "only recorded members contend": (
            replica("c"),
            under_lease(observed(members=("a", "c"))),
            99,
            "cannot take it unasked",
        ),
        "if none can, a person is told": (
            replica("c"),
            under_lease(observed(members=("a",))),
            99,
            "no other can either",
        ),
        "with no record, any may": (replica("c", 90), under_lease(MISSING), 0, None),
    },
)
def test_who_contends_for_a_free_lease(other, control, seconds_free, words):
    wait = why_not_contend(replica("b"), [other], control, seconds_free=seconds_free, has_just_resigned=False)
    assert words in wait.reason if words else wait is None


def test_a_member_that_has_just_resigned_does_not_take_the_role_back():
    assert why_not_contend(replica("b"), [], FREE, seconds_free=99, has_just_resigned=True)


def test_a_primary_that_lost_wal_asks_the_best_replica_unless_there_is_a_writer():
    assert replica_to_ask(replica("a"), [replica("b"), replica("c", 110)]).name == "c"
    assert replica_to_ask(replica("a"), [replica("b"), primary("c")]) is None
    assert replica_to_ask(replica("a"), [replica("x", system_id="8")]) is None
