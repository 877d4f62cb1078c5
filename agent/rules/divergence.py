"""How two members' data relate: one cluster or two, where their histories diverge, and which is the later."""

from collections.abc import Iterable, Mapping

from agent.postgres.timelines import History
from agent.wire.peer import DataState, Report
from agent.wire.status import Role


def history_of(report: Report) -> History:
    return History(report.timeline, report.forks)


def clashes(own: History, lineage: Mapping[int, str], other: Report) -> bool:
    """One timeline number was used twice. pg_rewind would find nothing to do, on data that differs."""
    shared = {own.timeline, *dict(own.forks)} & {other.timeline, *dict(other.forks)}
    promotion_ids = ((lineage.get(timeline), other.lineage.get(timeline)) for timeline in shared)
    return own.clashes_with(history_of(other)) or any(
        mine and theirs and mine != theirs for mine, theirs in promotion_ids
    )


def fork_passed(own: History, replayed: int, other: Report) -> int | None:
    """Where the other's history diverges from this one, if replay has gone past that."""
    fork = own.divergence_point(history_of(other))
    return fork if fork is not None and replayed > fork else None


def shared_end(one: Report, other: Report) -> int:
    """The position up to which both have the same WAL."""
    fork = history_of(one).divergence_point(history_of(other))
    return min(one.rank[1], other.rank[1], *([] if fork is None else [fork]))


def in_same_cluster(me: Report, others: Iterable[Report]) -> list[Report]:
    """The members that hold usable data of the same cluster."""
    usable = (other for other in others if other.holding is DataState.USABLE and not other.is_diverged)
    return [other for other in usable if other.system_id == me.system_id]


def latest_timeline(report: Report) -> int:
    """A member that is being promoted counts as on its new timeline already."""
    return max(report.timeline, report.led_timeline if report.role is Role.PRIMARY else 0)


def _precedence(report: Report) -> tuple[int, str]:
    timeline = latest_timeline(report)
    return timeline, report.lineage.get(timeline, "") if report.role is Role.PRIMARY else ""


def superseded_by(me: Report, others: Iterable[Report]) -> Report | None:
    """A member on a later timeline; or a primary that was given the same timeline number later."""
    later = [other for other in in_same_cluster(me, others) if _precedence(other) > _precedence(me)]
    return max(later, key=lambda other: (latest_timeline(other), other.may_write), default=None)
