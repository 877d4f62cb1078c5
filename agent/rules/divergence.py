"""Whether a member's data can follow a primary."""

from collections.abc import Mapping

from agent.postgres.timelines import History
from agent.wire.peer import Report


def history_of(report: Report) -> History:
    return History(report.timeline, report.forks)


def clashes(own: History, lineage: Mapping[int, str], other: Report) -> bool:
    """One timeline number was used twice. pg_rewind would find nothing to do, on data that differs."""
    shared = {own.timeline, *dict(own.forks)} & {other.timeline, *dict(other.forks)}
    marks = ((lineage.get(timeline), other.lineage.get(timeline)) for timeline in shared)
    return own.clashes_with(history_of(other)) or any(mine and theirs and mine != theirs for mine, theirs in marks)


def fork_passed(own: History, replayed: int, other: Report) -> int | None:
    """Where the other's history parts from this one, if replay has gone past that."""
    parting = own.divergence_point(history_of(other))
    return parting if parting is not None and replayed > parting else None


def shared_end(one: Report, other: Report) -> int:
    """The position up to which both have the same WAL."""
    parting = history_of(one).divergence_point(history_of(other))
    return min(one.rank[1], other.rank[1], *([] if parting is None else [parting]))
