"""What a former primary checks each time before its server starts, under any control plane."""

import logging
from collections.abc import Iterable

from agent.cluster.context import Cluster
from agent.cluster.opening import why_namesake_may_write
from agent.cluster.wal_evidence import Position, find_lost_wal, find_stray_wal
from agent.member.state import Member
from agent.wire.errors import OperationalError
from agent.wire.peer import Report
from agent.wire.status import Role

log = logging.getLogger(__name__)
# A restart after a crash waits for no silent member.
_ASK_SECONDS = 0.25


def step_down_if_wal_is_lost(cluster: Cluster, answers: Iterable[Report]) -> bool:
    """Whether it did. As a replica it can still share what it has, and be promoted by force."""
    member = cluster.member
    me, answers = cluster.reporter.report_from_memory(), list(answers)
    stray = None if me.has_led else find_stray_wal(me, answers, lambda position: _own_digest(member, position))
    lost = stray or find_lost_wal(me, answers, _recorded_position(cluster))
    if lost:
        log.error("%s; it stays closed, and a replica is to take over", lost.reason)
        led_timeline = member.intent.led_timeline or member.observer.timeline
        intent = member.intent.following(None)
        member.intend(intent.replace(led_timeline=led_timeline, lost_wal=lost.until, has_stray_wal=stray is not None))
    return lost is not None


def _own_digest(member: Member, position: int) -> str | None:
    end = member.observer.wal_end
    return member.data.wal_digest(end.history, position, member.observer.segment_size) if end else None


def _recorded_position(cluster: Cluster) -> Position | None:
    # A lone member has no replica to give way to, so a person may put older data under it.
    known = [cluster.member.observer.written] if cluster.peers.known.members else []
    record = cluster.tenure.lease.last_record if cluster.tenure else None
    if cluster.tenure and record and record.leader == cluster.tenure.lease.identity:
        known.append((record.timeline, record.position))
    return max(filter(None, known), default=None)


async def may_start_primary(cluster: Cluster) -> bool:
    """The data may have changed since the control plane consented: by a crash, or by hand while it was fenced."""
    member = cluster.member
    if member.intent.system_id not in (None, member.observer.system_id):
        raise OperationalError(
            f"PGDATA now holds cluster {member.observer.system_id}, not {member.intent.system_id}; "
            "put its data back, or restart the agent to take this data on"
        )
    outcome = await cluster.peers.ask([peer.address for peer in cluster.peers.live().values()], _ASK_SECONDS)
    answers = list(outcome.answers.values())
    if member.intent.role is not Role.PRIMARY or step_down_if_wal_is_lost(cluster, answers):
        return False
    # Those members have now heard that this one holds the Lease, and confirm no other run of it from here on.
    if cluster.tenure and (reason := why_namesake_may_write(cluster.reporter.report_from_memory(), answers)):
        raise OperationalError(reason)
    return True
