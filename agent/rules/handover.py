"""Whom a primary can hand its role to, whether that member takes it, and what a lost reply leaves possible."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from agent.rules.control import ControlView, Wait
from agent.rules.divergence import in_same_cluster
from agent.rules.intent import Handover, Intent
from agent.rules.logical_slots import missing_slots
from agent.rules.successor import choose, why_unfit
from agent.wire.errors import Code, Refusal
from agent.wire.peer import Report, TakeOverRequest
from agent.wire.status import Phase, Role

# Page and record headers take half a percent.
_SHARE_WITHOUT_HEADERS = 0.99
_SPARE_BYTES = 128 << 10
_SECONDS_UNTIL_SHUTDOWN = 0.5
_LEAST_WORTH_FILLING = 1 << 20


def why_not_candidate(me: Report, other: Report, control: ControlView) -> str | None:
    """A member that is named need not have PGPOD_CANDIDATE."""
    if other.system_id != me.system_id:
        return "it does not hold this cluster's data"
    if elsewhere := why_lease_is_not_shared(other, control):
        return elsewhere
    if control.is_leaving(other.name):
        return "its Pod is being deleted"
    return why_unfit(other)


def why_lease_is_not_shared(other: Report, control: ControlView) -> str | None:
    """A handover passes the Lease on, so it needs one on both sides or on neither."""
    if other.has_lease is None or other.has_lease == (control.lease is not None):
        return None
    steps = f"`pgpod demote {other.address}` on the primary, and then `pgpod promote` on {other.name}"
    if control.lease:
        return f"it is at another site, and cannot hold the Lease; to move there, run `pgpod pause`, {steps}"
    return f"it takes the role only by a Lease that this member does not share; to move there, run {steps}"


def ranked_candidates(
    me: Report, answers: Sequence[Report], why_unreachable: Iterable[str], control: ControlView
) -> list[Report]:
    """Best first. Raises `Refusal` if there is none."""
    staying = [other for other in in_same_cluster(me, answers) if not control.is_leaving(other.name)]
    staying = [other for other in staying if not why_lease_is_not_shared(other, control)]
    # One that does not stream may only be reconnecting. The catch-up tells, before writes are stopped.
    if ranked := sorted(choose(staying), key=lambda other: not other.is_streaming):
        return sorted(ranked, key=lambda other: len(missing_slots(me.logical_slots, other)))
    whys = [f"{r.name}: {why_not_candidate(me, r, control) or 'PGPOD_CANDIDATE is false'}" for r in answers]
    found = "; ".join([*whys, *why_unreachable]) or "there is no other member"
    raise Refusal(Code.NO_CANDIDATE, f"no replica can take over ({found}); bring one back first")


@dataclass(frozen=True)
class Candidate:
    name: str
    phase: Phase
    system_id: str | None
    timeline: int
    is_running: bool = True
    has_voted: bool = False


def check_takeover(request: TakeOverRequest, me: Candidate, intent: Intent) -> None:
    """On the candidate, again after every wait. Raises `Refusal`."""
    if request.id in intent.revoked:
        raise Refusal(Code.TIMELINE_CHANGED, "that handover was revoked")
    if intent.reserved.timeline >= request.timeline and intent.reserved.by != me.name:
        raise Refusal(Code.TIMELINE_CHANGED, f"timeline {request.timeline} was reserved for {intent.reserved.by}")
    is_serving = intent.role is Role.REPLICA and me.is_running
    if not is_serving or intent.is_fenced or intent.reinit or me.has_voted:
        raise Refusal(Code.NOT_READY, f"{me.name} is {me.phase}, and cannot take over")
    if (me.system_id, me.timeline) != (request.report.system_id, request.report.timeline):
        raise Refusal(Code.TIMELINE_CHANGED, f"{me.name} is not on that primary's timeline")


def has_shutdown_checkpoint(request: TakeOverRequest, replayed: int) -> bool:
    """A stopped primary reports the position just past the start of that record, which is its last."""
    return replayed >= request.report.position


def wait_for_outcome(handover: Handover, control: ControlView) -> Wait:
    """A lost reply proves nothing, so the old primary stays closed until the Lease or the candidate tells."""
    reason = f"{handover.name} was asked to take over, and this member stays closed until it is known whether it did"
    if control.lease:
        return Wait(reason, Phase.WAITING_FOR_CONTROL_PLANE)
    return Wait(f"{reason}; if it is gone for good, run `pgpod promote --force`")


def wal_to_fill(position: int, segment_size: int, bytes_per_second: float) -> int:
    """With an archive, a shutdown pads the current segment, and the replicas must store all of it before one can be
    promoted. This much can be written beforehand, and still leaves room for what clients write until then."""
    room = segment_size - position % segment_size
    size = int(room * _SHARE_WITHOUT_HEADERS - _SPARE_BYTES - bytes_per_second * _SECONDS_UNTIL_SHUTDOWN)
    return size if size >= _LEAST_WORTH_FILLING else 0
