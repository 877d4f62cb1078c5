"""A fault that silently did nothing would make the fault lab pass, so these are seen to strike and to end."""

import random
from contextlib import contextmanager

import psycopg
import pytest

from tests.faults.clients import APP
from tests.faults.lab import Lab
from tests.faults.schedule import Faults
from tests.harness.archive import until_replayed
from tests.harness.tools import need_root
from tests.harness.waiting import until


def is_full(member):
    try:
        member.connect(**APP).close()
    except psycopg.OperationalError as error:
        return "too many clients" in str(error) or "slots are reserved" in str(error)
    return False


@pytest.mark.timeout(600)
def test_the_faults_of_clients_and_volumes_strike_and_end(cluster, namespace, network):
    need_root()
    lab = Lab(cluster, namespace, network, is_synchronous=True)
    primary = lab.primary
    replica = next(member for member in lab.members if member is not primary)

    @contextmanager
    def during(fault):
        faults = Faults(lab, random.Random(1))
        course = getattr(faults, fault)(replica)
        next(course)
        try:
            yield
        finally:
            next(course, None)
            faults.finish_calls()
        if not replica.is_running:
            replica.start()
        assert cluster.settle(lab.members) is primary
        until_replayed(replica, primary)
        lab.pgbench.wait_for_progress(replica)
        lab.pgbench.check_balances(replica)

    with during("pause_replay"):
        until(lambda: replica.value("select pg_get_wal_replay_pause_state()") == "paused", "replay is paused")
    with during("block_replay_with_a_reader"):
        waits = "select wait_event_type from pg_stat_activity where backend_type = 'startup'"
        until(lambda: replica.value(waits) == "Lock", "replay waits for the reader")
    with during("fill_connection_slots"):
        until(lambda: is_full(replica), "no slot is left")
    assert not is_full(replica)
    with during("make_volume_read_only"):
        until(lambda: "Read-only file system" in replica.logs(), "a write fails")
    (replica.state / "newer than the snapshot").touch()
    with during("put_old_volume_back"):
        assert (replica.pgdata / "PG_VERSION").exists() and not (replica.state / "newer than the snapshot").exists()
    lab.checker.verify(primary)
