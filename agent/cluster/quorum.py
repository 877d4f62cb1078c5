"""Changes the members and the quorum that the Lease records, in an order that never makes it more hopeful. No I/O.

The record promises that every acknowledged commit is on `synchronous` + 1 of its members. A name is recorded before
PostgreSQL may count it. A name is dropped, or the quorum raised, only once PostgreSQL was seen to go by the new rule,
and enough replicas have flushed all that was written before.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from agent.control.lease import LeaseRecord


@dataclass(frozen=True)
class Roll:
    members: tuple[str, ...]
    synchronous: int


@dataclass(frozen=True)
class Replication:
    """One look at the primary."""

    taken_at: float
    position: int
    flushed: Mapping[str, int]
    rule: tuple[int, tuple[str, ...]] | None
    """The number and the names that PostgreSQL and its WAL senders go by; None while they disagree."""


class Quorum:
    def __init__(self, own_name: str) -> None:
        self._name = own_name
        self._leaving: frozenset[str] = frozenset()
        self._maybe_dropped: frozenset[str] = frozenset()
        self._goal: object = None
        self._in_force_at: float | None = None
        self._mark: int | None = None

    def voters(self, record: LeaseRecord) -> tuple[str, ...]:
        """The names that PostgreSQL may count."""
        return tuple(sorted(set(record.members) - self._leaving - self._maybe_dropped - {self._name}))

    def note_recorded(self) -> None:
        """The last roll is in the Lease. Until then a write that dropped a name may have landed unanswered."""
        self._maybe_dropped = frozenset()

    def advance(self, record: LeaseRecord, wanted: Collection[str], synchronous: int, seen: Replication) -> Roll:
        """What to record next."""
        members = {*record.members, *wanted, self._name}
        self._leaving = frozenset(members - {*wanted, self._name})
        if (self._leaving, synchronous) != self._goal:
            self._goal, self._in_force_at, self._mark = (self._leaving, synchronous), None, None
        voters = self.voters(record)
        if self._in_force_at is None and seen.rule == (synchronous, voters):
            self._in_force_at = seen.taken_at
        if self._mark is None and self._in_force_at is not None and seen.taken_at > self._in_force_at:
            self._mark = seen.position
        mark = self._mark
        caught_up = sum(mark is not None and seen.flushed.get(name, 0) >= mark for name in voters)
        if caught_up >= synchronous:
            self._maybe_dropped |= self._leaving
            return Roll(tuple(sorted(members - self._leaving)), synchronous)
        return Roll(tuple(sorted(members)), min(record.synchronous, synchronous))


def wanted_members(
    seconds_away: Mapping[str, float], gone: Collection[str], synchronous: int, limit: float
) -> set[str]:
    """The other members to keep on record. `gone` are those whose Pods are.

    In a synchronous cluster a member that is away for `limit` is left out, if enough others remain. It then confirms
    nothing, so neither a failover nor a restart of the primary has to wait for it.
    """
    staying = set(seconds_away) - set(gone)
    present = {name for name in staying if seconds_away[name] < limit}
    return present if synchronous and len(present) >= synchronous else staying
