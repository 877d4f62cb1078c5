"""The permit to write, and the watchdog that enforces its end. The Lease lasts for ten seconds."""

import asyncio
import math

import pytest

from agent.member.permit import WritePermit
from agent.rules.timings import LeaseTimings
from agent.system import clock
from agent.system.waiting import Notifier
from agent.wire.errors import OperationalError


class Bench:
    """A permit, and stand-ins for the watchdog, the clock and the data."""

    def __init__(self, timings):
        self.now, self.has_data = 100, False
        self.deadline = self.error = None
        self.is_closed, self.notified, self.unguarded = False, [], []
        changed = Notifier()
        self.permit = WritePermit(timings, self, changed, lambda: self.has_data, self.unguarded.append)
        changed.listen(lambda: self.notified.append(self.permit.is_valid))

    def set(self, deadline):
        if self.error:
            raise self.error
        self.deadline = deadline

    async def close(self):
        self.is_closed = True

    def renew(self, until, is_leader=True, only_to_bootstrap=False):
        self.permit.follow_lease(until, is_leader=is_leader, only_to_bootstrap=only_to_bootstrap)


@pytest.fixture
def bench(request, monkeypatch):
    bench = Bench(getattr(request, "param", LeaseTimings(10)))
    monkeypatch.setattr(clock, "now", lambda: bench.now)
    return bench


@pytest.mark.parametrize("bench", [None], indirect=True)
def test_without_the_lease_it_lasts_until_it_is_revoked_and_arms_nothing(bench):
    permit = bench.permit
    assert not permit.is_valid
    permit.grant(), permit.grant()
    bench.now = 1e12
    assert permit.is_valid and not permit.has_watchdog_fired and permit.shutdown_deadline == math.inf
    assert permit.guard(is_needed=True) and bench.deadline is None
    permit.revoke()
    assert bench.notified == [True, False]


def test_holding_the_lease_permits_only_a_leader(bench):
    bench.renew(107, is_leader=False)
    assert not bench.permit.is_valid
    bench.renew(107)
    bench.renew(109, is_leader=False)
    assert bench.notified == [True, False]


def test_it_runs_out_by_itself(bench):
    bench.renew(107)
    bench.now = 106.9
    assert bench.permit.is_valid
    bench.now = 107
    assert not bench.permit.is_valid


def test_a_routine_renewal_moves_the_watchdog_and_wakes_nobody(bench):
    bench.renew(107)
    bench.permit.guard(is_needed=True)
    assert bench.deadline == 109
    bench.renew(110)
    assert (bench.permit.until, bench.deadline, bench.notified) == (110, 112, [True])


def test_a_late_renewal_and_a_lost_lease_wake_everyone(bench):
    bench.renew(107)
    bench.permit.guard(is_needed=True)
    bench.now = 108
    bench.renew(115)
    bench.renew(108)
    assert (bench.notified, bench.deadline) == ([True, True, False], 110)


def test_no_write_is_permitted_between_initdb_and_the_recording_of_the_system_id(bench):
    bench.renew(107, only_to_bootstrap=True)
    assert bench.permit.is_valid
    bench.has_data = True
    assert not bench.permit.is_valid
    bench.renew(107)
    assert bench.notified == [True, True]


def test_a_revoked_permit_leaves_the_shutdown_its_time_and_the_watchdog_armed(bench):
    bench.renew(107)
    bench.permit.guard(is_needed=True)
    bench.permit.revoke()
    assert (bench.permit.is_valid, bench.permit.shutdown_deadline, bench.deadline) == (False, 108, 109)


def test_a_renewal_does_not_arm_the_watchdog_over_a_standby(bench):
    bench.permit.guard(is_needed=True)
    bench.permit.guard(is_needed=False)
    bench.renew(107)
    assert bench.deadline is None


def test_the_server_counts_as_killed_only_once_the_watchdog_has_had_time_to(bench):
    bench.renew(107)
    bench.now = 109.1
    assert not bench.permit.has_watchdog_fired
    bench.now = 109.5
    assert bench.permit.has_watchdog_fired


def test_a_watchdog_that_cannot_run_is_reported_at_the_start_and_at_each_renewal(bench):
    bench.error = OperationalError("cannot fork")
    assert not bench.permit.guard(is_needed=True)
    bench.renew(107)
    assert bench.unguarded == [bench.error] * 2


def test_closing_ends_the_watchdog(bench):
    asyncio.run(bench.permit.close())
    assert bench.is_closed
