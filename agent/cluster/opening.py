"""When a member may found the cluster, open as its primary again, or must step down. No I/O.

Each `why_not` function returns None for yes.
"""

from collections.abc import Collection, Iterable, Mapping

from agent.cluster.wal_evidence import in_same_cluster
from agent.wire.peer import DataState, Report
from agent.wire.status import Role


def word_silence(silent: Mapping[str, str]) -> str:
    return "; ".join(why if address.split(":")[0] in why else f"{address}: {why}" for address, why in silent.items())


def why_not_found(me: Report, answers: Iterable[Report], silent: Mapping[str, str]) -> str | None:
    for other in answers:
        if other.holding is not DataState.EMPTY:
            return f"this member is empty and {other.name} is not, so it waits for a primary to clone; promote one"
        if other.system_id:
            return f"{other.name} is empty too, but once held cluster {other.system_id}, so initdb is not run"
        if other.may_write:
            return f"{other.name} may be founding the cluster, so this member waits to clone it"
    if silent:
        return f"initdb waits until every member has said that it is empty: {word_silence(silent)}"
    if me.system_id:
        return (
            f"PGDATA is empty, but held cluster {me.system_id}, so this member waits for a primary to clone; "
            "to found a new cluster instead, delete PGPOD_STATE_DIR (by default <PGDATA>.pgpod) and restart"
        )
    return None


def _standing(report: Report) -> tuple[int, str]:
    timeline = max(report.timeline, report.led_timeline if report.role is Role.PRIMARY else 0)
    return timeline, report.lineage.get(timeline, "") if report.role is Role.PRIMARY else ""


def superseded_by(me: Report, others: Iterable[Report]) -> Report | None:
    """A member on a later timeline; or a primary that was given the same timeline number later."""
    later = [other for other in in_same_cluster(me, others) if _standing(other) > _standing(me)]
    return max(later, key=lambda other: (_standing(other)[0], other.may_write), default=None)


def unheard_claimants(timeline: int, reports: Collection[Report]) -> dict[str, str]:
    """Members that were promised a later timeline, and are not there to say whether they used it."""
    heard = {report.name for report in reports}
    claims = (report.reserved for report in reports if report.reserved.timeline > timeline)
    return {claim.by: f"it may have begun timeline {claim.timeline}" for claim in claims if claim.by not in heard}


def why_namesake_may_write(me: Report, answers: Iterable[Report]) -> str | None:
    for other in answers:
        if other.supports and other.supports[0] == me.name and other.supports[1] != me.lock_id:
            return f"{other.name} still follows another run of {me.name}, which may be alive on a copy of this volume"
    return None


def why_not_reopen(
    me: Report, answers: Iterable[Report], silent: Mapping[str, str], unheard: Collection[str] = ()
) -> str | None:
    """`silent` holds the candidates whose answer is needed and has not come, and `unheard` the replicas whose WAL
    has yet to be compared with this member's."""
    answers = list(answers)
    if later := superseded_by(me, answers):
        return f"{later.name} is on the later timeline {_standing(later)[0]}, so this member will follow"
    for other in answers:
        if other.role is Role.PRIMARY and other.holding is not DataState.EMPTY:
            return f"{other.name} at {other.address} intends to be the primary too; demote one of the two"
    if me.wal_end == 0:
        return "this former primary is finding out where its WAL ends"
    if silent:
        return (
            "this former primary stays closed until every candidate has said that it did not take over "
            f"({word_silence(silent)}); if they are gone for good, run `pgpod promote --force`"
        )
    if unheard:
        return (
            f"this former primary stays closed until it has compared its WAL with that of {', '.join(unheard)}, which "
            "may have commits that this volume lacks; if that cannot be, run `pgpod promote --force`"
        )
    return None
