"""Without a control plane: when a former primary may open although a candidate does not answer.

A replica is promoted without force only if the last primary votes for it, or has sent it a final report. A vote makes
the primary a replica, on disk. So the primary sends its final report only to members that answer at that moment, and
names them in it. If all of those answer again, or it crashed and sent none, nobody has replaced it, and nobody can.

Its own volume cannot prove any of that, since it may be an old copy. So a replica must vouch for it, from memory.
A forced promotion would have asked that replica too, unless it was cut off.
"""

from collections.abc import Collection
from enum import Enum, auto

from agent.rules.divergence import in_same_cluster
from agent.wire.peer import LastPrimary, Report
from agent.wire.status import Role


def is_final_report(report: Report) -> bool:
    return report.is_final and report.is_terminating and report.role is Role.PRIMARY


def addressed_to(report: Report, name: str | None) -> Report:
    """A final report says that it is final only to the members that it names."""
    is_withheld = is_final_report(report) and name not in report.final_for
    return report.model_copy(update={"is_final": False}) if is_withheld else report


def after_hearing(remembered: LastPrimary | None, report: Report) -> LastPrimary | None:
    """What a replica remembers of the last primary, given a report from a member of its cluster."""
    if not report.lock_id or not (report.may_write or is_final_report(report)):
        return remembered
    if remembered and report.timeline < remembered.timeline:
        return remembered
    if is_final_report(report):
        return LastPrimary(lock_id=report.lock_id, timeline=report.timeline, final=(report.replayed, report.final_for))
    is_known = remembered and (remembered.lock_id, remembered.timeline, remembered.final) == (
        report.lock_id,
        report.timeline,
        None,
    )
    return remembered if is_known else LastPrimary(lock_id=report.lock_id, timeline=report.timeline)


class Proof(Enum):
    NONE = auto()
    NOT_REPLACED = auto()
    NOT_REPLACED_AND_WHOLE = auto()
    """It also has all the WAL that it wrote."""


def proof_by_witness(me: Report, answers: Collection[Report], candidates: Collection[str]) -> Proof:
    """`candidates` are all the others that this former primary knows."""
    heard = [other for other in in_same_cluster(me, answers) if other.name in candidates]
    if 2 * (len(heard) + 1) <= len(candidates) + 1:
        return Proof.NONE
    memories = [
        last
        for other in heard
        if (last := other.last_primary) and (last.lock_id, last.timeline) == (me.lock_id, me.timeline)
    ]
    finals = [last.final for last in memories if last.final]
    if not finals:
        # A clean shutdown that no witness heard of may have been reported to a silent member.
        return Proof.NOT_REPLACED if memories and not me.is_final else Proof.NONE
    answered = {other.name for other in answers}
    is_proven = all(me.is_final and position == me.replayed and set(told) <= answered for position, told in finals)
    return Proof.NOT_REPLACED_AND_WHOLE if is_proven else Proof.NONE
