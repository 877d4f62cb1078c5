"""What the stored detachment of a fast failover forbids, and when it ends."""

from dataclasses import replace

from agent.rules.detachment import Outcome, is_replaced, outcome
from agent.rules.intent import Intent, StoredDetachment
from agent.rules.replication import Detachment, SyncStandbys, WalSource, replication_settings
from agent.wire.status import Role
from tests.harness.reports import primary
from tests.harness.tables import table
from tests.harness.views import MISSING, observed, record

STORED = StoredDetachment(holder="a_v", timeline=1, lease_version="5", lease_duration=10)
DETACHED = Intent(role=Role.REPLICA, volume="v", detached_from=STORED)


@table(
    ("seen", "expected"),
    {
        "the version that was voted against": (observed(5), Outcome.UNDECIDED),
        "a renewal": (observed(6), Outcome.HOLDER_STAYED),
        "a release by the holder": (observed(6, is_released=True), Outcome.HOLDER_STAYED),
        "the holder is back after a reboot": (observed(10, lock_id="other"), Outcome.HOLDER_STAYED),
        "a successor": (observed(6, leader="b_v", reserved=2), Outcome.MAY_BE_REPLACED),
        "one that gave up": (observed(7, leader="b_v", reserved=2, is_released=True), Outcome.MAY_BE_REPLACED),
        "the holder's namesake was elected since": (observed(9, reserved=3), Outcome.MAY_BE_REPLACED),
        "a deletion": (MISSING, Outcome.MAY_BE_REPLACED),
        "an earlier version": (observed(4), Outcome.MAY_BE_REPLACED),
        "a backup": (replace(observed(6), is_from_backup=True), Outcome.MAY_BE_REPLACED),
        "a record that cannot be read": (replace(observed(6), record=None), Outcome.MAY_BE_REPLACED),
    },
)
def test_what_the_lease_shows(seen, expected):
    assert outcome(STORED, seen) is expected


@table(
    ("recorded", "expected"),
    {
        "its own record": (record(), False),
        "none": (None, False),
        "another has taken the Lease": (record(leader="b_v", reserved=2), True),
        "its predecessor's, by a watch that lags": (record(leader="b_v"), False),
        "another cluster's": (record(leader="b_v", reserved=2, system_id="8"), False),
    },
)
def test_a_primary_is_replaced_once_another_has_reserved_a_later_timeline(recorded, expected):
    assert is_replaced(primary("a"), recorded) is expected


def settings_with(timeline):
    source = WalSource("a", "a:8000", ("a:5432",), timeline, "session", True)
    return replication_settings(
        "b", DETACHED, 1, source, Detachment(), SyncStandbys(), is_candidate=True, has_new_primary=False
    )


def test_with_no_vote_in_memory_it_takes_wal_from_a_later_timeline_only():
    assert (settings_with(1).endpoints, settings_with(1).ignores_archive) == ((), True)
    assert (settings_with(2).endpoints, settings_with(2).ignores_archive) == (("a:5432",), False)


def test_it_outlasts_a_restart_and_new_data():
    stored = Intent.model_validate_json(DETACHED.model_dump_json())
    started = stored.matched_to_data("7", "w", is_restored_standby=False)
    cloned = started.reinit_asked("a:8000", discards=True).data_set_aside().cloned("7", {})
    assert cloned.for_restored_data(Role.REPLICA, None).detached_from == STORED
