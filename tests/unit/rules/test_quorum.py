"""The Lease's record of members and quorum never promises more than PostgreSQL ensures."""

import random

import pytest

from agent.rules.lease import LeaseRecord
from agent.rules.quorum import (
    Quorum,
    ReplicationSample,
    agreed_replicas,
    number_in_force,
    number_to_configure,
    setting_of,
    wanted_members,
)
from tests.harness.reports import primary, replica
from tests.harness.tables import table
from tests.harness.views import record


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


def test_a_member_that_is_away_leaves_the_list_only_while_enough_remain():
    away = {"b": 0, "c": 11}
    assert [wanted_members(away, (), number, 10) for number in (0, 1, 2)] == [{"b", "c"}, {"b"}, {"b", "c"}]
    assert wanted_members(away, ["c"], 0, 10) == {"b"}


def test_the_number_of_synchronous_replicas_falls_only_with_every_setting():
    assert agreed_replicas(0, in_force=1, others_settings=[0, 1]) == 1
    assert agreed_replicas(0, in_force=1, others_settings=[0, 0]) == 0
    assert agreed_replicas(0, in_force=0, others_settings=[5]) == 0
    assert agreed_replicas(2, in_force=1, others_settings=[1]) == 2


def test_a_member_of_the_first_release_never_lowers_a_quorum_that_it_has_not_turned_off():
    assert setting_of(replica("b", synchronous_setting=0, is_synchronous=True), 2) == 0
    assert [setting_of(replica("b", is_synchronous=True), in_force) for in_force in (0, 2)] == [1, 2]
    assert setting_of(replica("b"), 2) == 0


@table(
    ("recorded", "leader", "number"),
    {
        "the Lease knows best": (record(synchronous_in_force=0), primary("a", synchronous_in_force=2), 0),
        "then the live primary": (None, primary("a", synchronous_in_force=0), 0),
        "never below what the Lease promises": (record(synchronous=2), primary("a", synchronous_in_force=1), 2),
        "the first release says only yes or no": (None, primary("a", is_synchronous=True), 1),
        "with neither, the highest that anyone remembers": (None, None, 3),
    },
)
def test_what_a_replica_takes_the_quorum_to_be(recorded, leader, number):
    assert number_in_force(1, recorded, leader, [replica("c", synchronous_in_force=3), replica("d")]) == number


def test_a_leader_configures_only_what_the_lease_has_on_record_and_a_replica_never_less_than_it_promises():
    assert number_to_configure(2, record(synchronous_in_force=1), is_leader=True) == 1
    assert number_to_configure(2, record(synchronous_in_force=1), is_leader=False) == 2
    assert number_to_configure(0, record(synchronous=1), is_leader=True) == 1
    assert number_to_configure(2, None, is_leader=False) == 2
