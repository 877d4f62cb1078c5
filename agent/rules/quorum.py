"""Changes the members and the quorum that the Lease records, so that the record is true at every moment.

The record promises that every acknowledged commit is on `synchronous` + 1 of its members. A name is recorded before
PostgreSQL may count it. A name is dropped, or the quorum raised, only once PostgreSQL was seen to go by the new rule,
and enough replicas have flushed all that was written before.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from agent.rules.lease import LeaseRecord
from agent.wire.errors import Code, Refusal
from agent.wire.peer import Report


@dataclass(frozen=True)
class Membership:
    members: tuple[str, ...]
    synchronous: int


@dataclass(frozen=True)
class ReplicationSample:
    """The primary and its WAL senders at one moment."""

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
        self._catch_up_to: int | None = None

    def sync_standbys(self, record: LeaseRecord) -> tuple[str, ...]:
        """The names that PostgreSQL may count."""
        return tuple(sorted(set(record.members) - self._leaving - self._maybe_dropped - {self._name}))

    def note_recorded(self) -> None:
        """The last membership is in the Lease. Until then a write that dropped a name may have landed unanswered."""
        self._maybe_dropped = frozenset()

    def advance(
        self, record: LeaseRecord, wanted: Collection[str], synchronous: int, seen: ReplicationSample
    ) -> Membership:
        """What to record next."""
        members = {*record.members, *wanted, self._name}
        self._leaving = frozenset(members - {*wanted, self._name})
        if (self._leaving, synchronous) != self._goal:
            self._goal, self._in_force_at, self._catch_up_to = (self._leaving, synchronous), None, None
        sync_standbys = self.sync_standbys(record)
        if self._in_force_at is None and seen.rule == (synchronous, sync_standbys):
            self._in_force_at = seen.taken_at
        if self._catch_up_to is None and self._in_force_at is not None and seen.taken_at > self._in_force_at:
            self._catch_up_to = seen.position
        goal = self._catch_up_to
        caught_up = sum(goal is not None and seen.flushed.get(name, 0) >= goal for name in sync_standbys)
        if caught_up >= synchronous:
            self._maybe_dropped |= self._leaving
            return Membership(tuple(sorted(members - self._leaving)), synchronous)
        return Membership(tuple(sorted(members)), min(record.synchronous, synchronous))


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


def agreed_replicas(own_setting: int, in_force: int, others_settings: Iterable[int]) -> int:
    """The number is the cluster's. A primary raises it to its own setting, but it falls only as far as every
    candidate's setting has, so one member with a lower setting cannot make the cluster asynchronous."""
    return max(own_setting, min(in_force, max(others_settings, default=0)))


@dataclass(frozen=True)
class HeardSettings:
    number: int
    mode: str
    heard_at: float


def settings_that_still_count(absent: Mapping[str, HeardSettings], lowered_at: float) -> dict[str, HeardSettings]:
    """An edit that lowers this member's setting is meant for every member, and one that is gone can never say that it
    has it. So a member that no longer answers counts only if it has been heard from since."""
    return {name: settings for name, settings in absent.items() if settings.heard_at > lowered_at}


def setting_of(other: Report, in_force: int) -> int:
    if other.synchronous_setting is not None:
        return other.synchronous_setting
    # The first release says only whether its setting is above zero.
    return max(1, in_force) if other.is_synchronous else 0


def number_in_force(known: int, record: LeaseRecord | None, primary: Report | None, others: Iterable[Report]) -> int:
    """What the present or the last primary went by, as a replica can tell."""
    if record and record.synchronous_in_force is not None:
        return record.synchronous_in_force
    recorded = record.synchronous if record else 0
    if primary:
        told = primary.synchronous_in_force
        return max(recorded, int(primary.is_synchronous) if told is None else told)
    return max(recorded, known, *(other.synchronous_in_force or 0 for other in others))


def number_to_configure(wanted: int, record: LeaseRecord | None, *, is_leader: bool) -> int:
    """The Lease has a change on record before PostgreSQL goes by it."""
    if record and is_leader and record.synchronous_in_force is not None:
        return record.synchronous_in_force
    return max(wanted, record.synchronous if record else 0)


def lowering_to_configure(wanted: int | None, record: LeaseRecord | None, *, is_leader: bool) -> int | None:
    """With the Lease, PostgreSQL goes by a lower number only while that is both wanted and on record."""
    if not record or wanted is None:
        return wanted
    return max(wanted, record.lowered_to) if is_leader and record.lowered_to is not None else None


def check_second_site_can_commit(own_setting: int, mode: str, answers: Iterable[Report]) -> None:
    """Before a single replica at a second site is promoted. Its only replicas are the first site's members."""
    replicas = sum(other.is_candidate for other in answers)
    if mode == "required" and own_setting > replicas:
        raise Refusal(
            Code.NO_QUORUM,
            f"commits here would wait for {own_setting} synchronous replicas, and {replicas} answer; set this "
            "member's synchronous_replicas to 0, and ask again",
        )
