"""When a primary gives its role up, and which replica contends for it unasked."""

from collections.abc import Sequence
from dataclasses import dataclass

from agent.rules import timings
from agent.rules.control import ControlView, Wait
from agent.rules.divergence import in_same_cluster
from agent.rules.lease import LeaseView
from agent.rules.successor import choose
from agent.wire.peer import Report

STALL_SECONDS = 10
_FAILED_STARTS_THAT_DISQUALIFY = 4


@dataclass(frozen=True)
class Stall:
    reason: str
    is_hang: bool = False
    """Load cannot explain it, so it may cost a primary its role. Any other stall is only reported."""


def judge_primary(
    stopped: list[str],
    running_senders: int,
    synchronous: int,
    unflushed: float,
    unconfirmed: float,
    hang_seconds: float,
) -> Stall | None:
    """`stopped` are the kinds of process that a signal has stopped. The times are how long commits have waited for
    the disk, and for replicas, with no byte of progress."""
    if stopped:
        is_hang = "walwriter" in stopped or ("walsender" in stopped and running_senders < synchronous)
        kinds = ", ".join(sorted(set(stopped)))
        return Stall(f"a signal has stopped PostgreSQL's {kinds}; send SIGCONT, or run `pgpod restart`", is_hang)
    if unflushed >= STALL_SECONDS:
        return Stall(
            f"commits wait: no WAL was flushed for {unflushed:.0f}s; check the volume", unflushed >= hang_seconds
        )
    if unconfirmed >= STALL_SECONDS:
        return Stall(f"commits wait: no replica has confirmed any for {unconfirmed:.0f}s; see the replicas' status")
    return None


@dataclass(frozen=True)
class PrimaryHealth:
    is_disk_full: bool = False
    seconds_unresponsive: float = 0
    seconds_hung: float = 0
    hang: str | None = None
    failed_starts: int = 0
    has_recovered: bool = False
    """A server came up after those failures. It may be restarting on purpose now."""
    failure: str | None = None


def why_unable_to_serve(health: PrimaryHealth, lease_duration: float) -> str | None:
    """Never a full disk, since the replicas' would fill the same way."""
    if health.is_disk_full:
        return None
    if health.seconds_unresponsive > lease_duration:
        return "PostgreSQL hangs"
    if health.hang and health.seconds_hung > lease_duration:
        return health.hang
    if health.failed_starts >= _FAILED_STARTS_THAT_DISQUALIFY and not health.has_recovered:
        return f"PostgreSQL keeps crashing, or cannot be started ({health.failure or 'see its log'})"
    return None


def has_successor(me: Report, others: Sequence[Report], control: ControlView) -> bool:
    """Resigning helps only if another member can take the Lease now."""
    record = control.last_record
    return bool(record and not control.unavailable and choose(in_same_cluster(me, others), record.members))


_PAUSED = Wait("the Lease is free and the cluster is paused; run `pgpod resume`, or `pgpod promote` on one member")


def wait_for_free_lease(lease: LeaseView, *, is_automatic: bool, is_paused: bool = False) -> Wait | None:
    if lease.seconds_until_free:
        return Wait(seconds=lease.seconds_until_free + timings.TIMER_SLACK)
    if not is_automatic:
        return Wait("the Lease is free and PGPOD_FAILOVER is manual; run `pgpod promote` on one member")
    return _PAUSED if is_paused else None


def why_not_contend(
    me: Report, answers: Sequence[Report], control: ControlView, *, seconds_free: float, has_just_resigned: bool
) -> Wait | None:
    """Only members that the Lease records contend, the best first, so that they do not turn each other down."""
    if rival := next((other for other in answers if other.may_write), None):
        return Wait(f"the Lease has run out, but {rival.name} is still the primary")
    # This member may have been away when the cluster was paused.
    if any(report.is_paused for report in (me, *in_same_cluster(me, answers))):
        return _PAUSED
    record = control.last_record
    staying = [report for report in (me, *in_same_cluster(me, answers)) if not control.is_leaving(report.name)]
    ranked = choose(staying, record.members if record else None)
    ranked.sort(key=lambda report: not record or report.address != record.successor)
    if me not in ranked or has_just_resigned:
        advice = "" if ranked else "; no other can either, so bring the last primary back, or run `pgpod promote`"
        return Wait(f"the Lease is free, and this member cannot take it unasked{advice}", seconds=timings.RETRY / 2)
    if ranked[0] != me and seconds_free < timings.BEST_REPLICA_FIRST:
        return Wait(f"the Lease is free, and {ranked[0].name} is first in line", seconds=timings.RETRY / 2)
    return None


def replica_to_ask(me: Report, answers: Sequence[Report]) -> Report | None:
    """For a former primary that has lost WAL. That replica checks all that it does for any promotion."""
    others = in_same_cluster(me, answers)
    return None if any(other.may_write or other.is_paused for other in others) else next(iter(choose(others)), None)
