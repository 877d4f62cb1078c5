"""The replication settings that follow from a member's role."""

from dataclasses import replace

from agent.rules.intent import Intent
from agent.rules.replication import (
    Detachment,
    ReplicationSettings,
    SyncStandbys,
    WalSource,
    application_name,
    handover_fork,
    replication_settings,
    slot_name,
    still_members,
    why_not_raise,
)
from agent.rules.timings import FORGET_MEMBER
from agent.wire.peer import KnownMember
from agent.wire.status import Role
from tests.harness.reports import ON_TIMELINE_2, primary, replica

SOURCE = WalSource("b", "b:8000", ("b:5432",), 1, "b", True, ips=("192.0.2.1",))
VOTER = WalSource("c", "c:8000", ("c:5432",), 1, "c", False)
SYNC = SyncStandbys(1, ("b", "c"))
REPLICA, ATTACHED = Intent(role=Role.REPLICA), Detachment()


def settings_of(intent=REPLICA, detachment=ATTACHED, sync=SYNC, upstream=SOURCE, has_new_primary=False):
    return replication_settings(
        "a", intent, 1, upstream, detachment, sync, is_candidate=True, has_new_primary=has_new_primary
    )


def test_different_members_never_share_a_slot_and_every_name_is_valid():
    slots = [slot_name(name) for name in ("pg-1", "pg_1", "pg.1", "PG-1", "x" * 57, "x" * 58, "x" * 59, "é")]
    assert slots[0] == "pgpod_pg_1" and len(set(slots)) == len(slots)
    assert all(len(slot) <= 63 and set(slot) <= set("abcdefghijklmnopqrstuvwxyz0123456789_") for slot in slots)


def test_a_standby_confirms_no_commit_until_it_is_on_the_primarys_timeline():
    later = replace(SOURCE, timeline=2)
    assert application_name("a", 1, 100, later) != "a"
    assert application_name("a", 2, 100, later) == "a"
    assert application_name("a", 1, 100, replace(later, is_synchronous=False)) == "a"


def test_after_a_handover_a_standby_that_is_known_not_to_be_past_the_fork_confirms_at_once():
    handed = replace(SOURCE, timeline=3, handover_fork=(2, 100))
    assert application_name("a", 2, 100, handed) == application_name("a", 2, 99, handed) == "a"
    for timeline, wal_end in [(2, 101), (1, 50), (2, 0), (2, None)]:
        assert application_name("a", timeline, wal_end, handed) != "a"


def test_only_a_handover_ends_a_timeline_for_good():
    assert handover_fork(primary("b", 150, **ON_TIMELINE_2)) is None
    assert handover_fork(primary("b", 150, **ON_TIMELINE_2, is_handed_over=True)) == (1, 100)
    assert handover_fork(replica("b", 100, led_timeline=2, is_handed_over=True)) == (1, 100)


def test_a_primary_streams_from_nobody_and_names_standbys_only_if_it_waits_for_them():
    assert settings_of(Intent(role=Role.PRIMARY)) == ReplicationSettings(1, ("b", "c"), ignores_archive=True)
    assert settings_of(Intent(role=Role.PRIMARY), sync=SyncStandbys(0, ("b",))) == ReplicationSettings(
        ignores_archive=True
    )


def test_a_standby_carries_the_quorum_so_that_it_holds_from_the_first_commit_after_a_promotion():
    assert settings_of() == ReplicationSettings(1, ("b", "c"), ("b:5432",), ("192.0.2.1",), "a", "pgpod_a")
    assert settings_of(has_new_primary=True).retries_quickly


def test_a_replica_with_no_source_or_the_only_copy_of_some_commits_streams_from_nobody():
    assert (
        settings_of(upstream=None).endpoints == settings_of(Intent(role=Role.REPLICA, is_diverged=True)).endpoints == ()
    )


def test_a_voter_takes_no_wal_from_its_primary_or_the_archive():
    assert settings_of(detachment=Detachment(True)) == ReplicationSettings(
        1, ("b", "c"), retries_quickly=True, ignores_archive=True, ignores_apply_delay=True
    )


def test_a_candidate_fetches_without_a_slot_since_a_voter_has_none_for_it():
    wanted = settings_of(detachment=Detachment(True, True, VOTER))
    assert (wanted.endpoints, wanted.slot) == (("c:5432",), "")


def test_a_delayed_replica_keeps_its_delay_unless_it_is_itself_promoted():
    assert not Detachment(True).must_replay_everything(is_candidate=False)
    assert Detachment(True, True).must_replay_everything(is_candidate=False)
    assert not Detachment(False, True).must_replay_everything(is_candidate=True)


def test_a_member_is_forgotten_only_when_off_the_list_and_long_unseen():
    known = [KnownMember(name=name, address=f"{name}:1", is_candidate=True) for name in "abc"]
    unseen = {"a": FORGET_MEMBER, "b": FORGET_MEMBER - 1, "c": FORGET_MEMBER}
    assert still_members(known, ["a:1"], unseen) == known[:2]


def test_only_a_raise_beyond_the_other_members_is_refused():
    assert "knows of 2 others" in why_not_raise(1, 3, 2)
    assert not any(why_not_raise(before, wanted, 2) for before, wanted in ((0, 2), (3, 3), (5, 4)))


def test_only_a_replica_that_expects_a_handover_skips_the_archive_and_the_zeroing_of_segments():
    def expecting(intent):
        facts = {"is_candidate": True, "has_new_primary": False, "expects_handover": True}
        return replication_settings("a", intent, 1, SOURCE, ATTACHED, SYNC, **facts)

    assert expecting(REPLICA) == replace(settings_of(), ignores_archive=True, skips_zero_fill=True)
    assert not expecting(Intent(role=Role.PRIMARY)).skips_zero_fill
