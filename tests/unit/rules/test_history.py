import pytest

from agent.postgres.timelines import History
from agent.rules import history
from agent.rules.intent import Intent
from agent.rules.lease import LeaseRecord
from agent.rules.successor import Terms
from agent.wire.peer import TakeOverRequest
from agent.wire.shared import SharedState
from tests.harness.reports import primary, replica

RECORD = LeaseRecord(leader="a_v", timeline=1, position=100)
RELEASED = RECORD.replace(is_released=True, is_final=True, release_reason="it was told to stop")


@pytest.mark.parametrize(
    ("voters", "terms", "is_automatic", "expected"),
    [
        ([], Terms(record=RECORD), True, ("failover", "a", "a stopped renewing the Lease", False)),
        ([], Terms(record=RELEASED), True, ("failover", "a", "a gave up the Lease, since it was told to stop", True)),
        (
            [],
            Terms(record=RELEASED.replace(position=101, release_reason=None)),
            True,
            ("failover", "a", "a gave up the Lease", False),
        ),
        ([], Terms(force=True), False, ("promote", None, "a caller forced it", False)),
        ([replica("a", led_timeline=1)], Terms(), False, ("promote", "a", "a caller asked for it", True)),
        ([replica("a", 101, led_timeline=1)], Terms(force=True), False, ("promote", "a", "a caller forced it", False)),
        (
            [replica("a", led_timeline=1, lost_wal=(1, 200))],
            Terms(),
            False,
            ("promote", "a", "a caller asked for it, after a came back with less WAL than it had written", False),
        ),
    ],
)
def test_an_election_claims_to_lose_nothing_only_where_the_last_primarys_end_is_known(
    voters, terms, is_automatic, expected
):
    found = history.of_election("now", replica("b"), voters, terms, is_automatic=is_automatic)
    assert (found.kind, found.former, found.cause, found.is_lossless) == expected


@pytest.mark.parametrize(("is_terminating", "kind"), [(False, "switchover"), (True, "handover")])
def test_a_planned_change_begins_at_the_fork_and_loses_nothing(is_terminating, kind):
    request = TakeOverRequest(id="1", candidate="b", report=primary("a", is_terminating=is_terminating), timeline=3)
    promotion, intent = history.of_handover("now", request), Intent(lineage={1: "first", 3: "third"})
    recorded = history.recorded_change("b", intent, promotion, History(3, ((1, 0x100),)), SharedState())
    change = recorded.change
    assert (change.kind, change.former, change.lsn, change.lost_bytes, recorded.former_promotion) == (
        kind,
        "a",
        "0/100",
        0,
        "first",
    )
    assert history.describe_change(change).endswith("nothing was lost")


@pytest.mark.parametrize(
    ("changes", "timeline", "expected"),
    [({}, 1, "first"), ({}, 2, None), ({"lost_wal": (1, 5)}, 1, None), ({"has_stray_wal": True}, 1, None)],
)
def test_only_a_former_primary_with_all_its_wal_says_where_that_ended(changes, timeline, expected):
    intent = Intent(led_timeline=1, lineage={1: "first", 2: "second"}, **changes)
    assert history.promotion_that_wrote(intent, timeline) == expected


@pytest.mark.parametrize(
    ("intent", "resigned_for", "flags", "words"),
    [
        (Intent(), "PostgreSQL hangs", {}, "PostgreSQL hangs"),
        (Intent(lost_wal=(1, 5)), None, {}, "it came back with less WAL than it had written"),
        (Intent(), None, {"is_empty": True}, "its data directory was empty"),
        (Intent(), None, {"is_stopping": True}, "it was told to stop"),
        (Intent(chosen_on_timeline=1), None, {}, "it was demoted"),
        (Intent(), None, {}, None),
    ],
)
def test_a_holder_says_why_it_releases_the_lease(intent, resigned_for, flags, words):
    assert (
        history.why_lease_is_released(intent, resigned_for, **{"is_stopping": False, "is_empty": False} | flags)
        == words
    )
