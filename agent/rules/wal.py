"""Whether a member that was the primary still has all the WAL that it wrote.

A volume's identity says nothing of its age: a snapshot, an old copy or damage brings a primary back with less than
it acknowledged. So the end of its WAL is compared with every record of how far it had come.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from agent.postgres.timelines import History
from agent.rules.divergence import clashes, history_of, in_same_cluster
from agent.wire.lsn import format_lsn
from agent.wire.peer import Report
from agent.wire.status import Phase

Position = tuple[int, int]
"""A timeline, and a byte offset in the WAL."""
_STARTING = (Phase.STARTING, Phase.WAITING_FOR_PEERS, Phase.WAITING_FOR_CONTROL_PLANE, Phase.WAITING_FOR_PROXY)


@dataclass(frozen=True)
class LostWal:
    until: Position
    reason: str
    is_stray: bool = False
    """It has other WAL than the replicas, and not merely less."""


def end_of(report: Report) -> Position:
    """The member's WAL goes at least this far."""
    if report.wal_end:
        return max(report.timeline, report.wal_end_timeline), report.wal_end
    return report.timeline, report.position


def find_lost_wal(me: Report, answers: Iterable[Report], recorded: Position | None) -> LostWal | None:
    """`me` is a former primary whose server is down. `recorded` is how far it is known to have come."""
    if not me.wal_end:
        return None
    if me.is_wal_reset:
        reason = f"pg_resetwal has discarded the WAL of the former primary {me.name}"
        return LostWal((me.timeline, me.wal_end + 1), reason) if in_same_cluster(me, answers) else None
    evidence = [(end_of(other), f"{other.name} has WAL up to") for other in in_same_cluster(me, answers)]
    evidence += [(recorded, "it had written up to")] if recorded else []
    furthest, words = max(evidence, default=(end_of(me), ""))
    if furthest <= end_of(me):
        return None
    return LostWal(
        furthest,
        f"the WAL of the former primary {me.name} ends at {_in_words(end_of(me))}, but {words} {_in_words(furthest)}, "
        "so its volume is an old copy or is damaged",
    )


def find_stray_wal(me: Report, answers: Iterable[Report], own_digest: Callable[[int], str | None]) -> LostWal | None:
    """A copy that was run elsewhere can have as much WAL as the replicas, and yet other WAL than every one of them."""
    ends = dict(me.forks) | {me.timeline: me.wal_end or 0}
    matches = {}
    for other in in_same_cluster(me, answers):
        timeline, position, digest = other.wal_digest or (0, 0, "")
        # Two promotions that took one timeline number differ too; the later of those wins.
        promotion_ids = {me.lineage.get(timeline), other.lineage.get(timeline)} - {None}
        if len(promotion_ids) < 2 and 0 < position <= ends.get(timeline, 0) and (own := own_digest(position)):
            matches[other.name] = own == digest
    if not matches or any(matches.values()):
        return None
    return LostWal(
        (me.timeline, ends[me.timeline] + 1),
        f"the former primary {me.name} has other WAL than {', '.join(sorted(matches))} at the same position, "
        "so its volume is a copy that took writes elsewhere, or is damaged",
        is_stray=True,
    )


def _in_words(position: Position) -> str:
    return f"{format_lsn(position[1])} on timeline {position[0]}"


def unheard_replicas(me: Report, answers: Iterable[Report], replicas: Collection[str], synchronous: int) -> list[str]:
    """The replicas that must still say where their WAL ends before a former primary may open; none if enough have.

    A commit is confirmed by `synchronous` replicas, so with fewer than that unheard, one that was heard has it.
    A member that answers with no data has nothing to wait for. Without synchronous replicas, only those are waited
    for that answer and are still reading their WAL.
    """
    answers = list(answers)
    unsure = [other for other in in_same_cluster(me, answers) if other.wal_end == 0]
    if me.is_wal_reset:
        return sorted(set(replicas) - {other.name for other in answers} - {me.name})
    if not synchronous:
        return sorted(other.name for other in unsure if other.phase in _STARTING)
    heard = {other.name for other in answers} - {other.name for other in unsure}
    unheard = sorted(set(replicas) - heard - {me.name})
    return unheard if len(unheard) >= synchronous else []


def find_own_loss(
    me: Report, answers: Collection[Report], recorded: Position | None, own_digest: Callable[[int], str | None]
) -> LostWal | None:
    """A run of the agent that saw this data lead knows that it is no copy."""
    stray = None if me.has_led else find_stray_wal(me, answers, own_digest)
    return stray or find_lost_wal(me, answers, recorded)


def can_compare_last_record(own: History, last_record: int, lineage: Mapping[int, str], primary: Report) -> bool:
    """Whether the primary must have this replica's last record. Past a fork it need not, and a rewind follows."""
    fork = own.divergence_point(history_of(primary))
    # The first release, which sends no lock ID, cannot answer.
    return primary.lock_id is not None and (fork is None or last_record < fork) and not clashes(own, lineage, primary)
