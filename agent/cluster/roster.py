"""What the holder records in the Lease: how far it has come, and who may succeed it."""

import math

from agent.cluster.peers import Peers
from agent.cluster.quorum import Quorum, Replication, wanted_members
from agent.control.interfaces import Discovery
from agent.control.lease import Lease, LeaseRecord
from agent.member.state import Member
from agent.postgres.config import synchronous_standby_names
from agent.postgres.sample import Sample
from agent.system import clock
from agent.wire.lsn import parse_lsn

_FORKS_KEPT = 32
_LEASE_PERIODS_WITHOUT_POD = 2


class Roster:
    def __init__(self, member: Member, peers: Peers, lease: Lease, pods: Discovery) -> None:
        self._member = member
        self._peers = peers
        self._lease = lease
        self._pods = pods
        self.reset()

    def reset(self) -> None:
        self._quorum = Quorum(self._member.settings.name)
        self._had_pod_at: dict[str, float] = {}
        self._present_at: dict[str, float] = {}
        self.changing_since: float | None = None
        """Set while the record waits for PostgreSQL to reload, or for replicas to catch up."""

    def voters(self, record: LeaseRecord) -> tuple[str, ...]:
        return self._quorum.voters(record)

    def note_recorded(self) -> None:
        self._quorum.note_recorded()

    def with_progress(self, record: LeaseRecord) -> LeaseRecord:
        observer = self._member.observer
        if not (place := observer.position) or record.system_id not in (None, observer.system_id):
            return record
        is_own = record.leader == self._lease.identity
        # The record never goes back: after a crash the control file knows less, and so does an old copy.
        if is_own and (record.timeline, record.position) > (place.history.timeline, place.replayed):
            return record
        return record.replace(
            system_id=observer.system_id,
            timeline=place.history.timeline,
            forks=place.history.forks[-_FORKS_KEPT:],
            position=place.replayed,
            reserved=max(record.reserved, place.history.timeline),
            flushed=record.flushed if is_own and record.timeline == place.history.timeline else {},
        )

    def present(self) -> list[str]:
        system_id, pods = self._member.observer.system_id, self._pods.by_name or {}
        candidates = (report for report in self._peers.live_reports() if report.is_candidate and not report.is_diverged)
        return [r.name for r in candidates if r.system_id == system_id and r.timeline and r.name in pods]

    def with_roll(self, record: LeaseRecord, synchronous: int) -> LeaseRecord:
        """Only a live primary changes the list."""
        sample = self._member.observer.sample
        if not sample or not sample.is_primary or self._pods.by_name is None or self._lease.error:
            return record
        seen = self._replication(sample)
        wanted = self._wanted(record, seen, synchronous)
        roll = self._quorum.advance(record, wanted, synchronous, seen)
        is_reached = (set(roll.members), roll.synchronous) == ({*wanted, self._member.settings.name}, synchronous)
        self.changing_since = None if is_reached else self.changing_since or clock.now()
        flushed = {name: max(record.flushed.get(name, 0), seen.flushed.get(name, 0)) for name in roll.members}
        return record.replace(
            members=roll.members,
            synchronous=roll.synchronous,
            synchronous_in_force=synchronous,
            flushed={name: position for name, position in flushed.items() if position and synchronous},
        )

    def _replication(self, sample: Sample) -> Replication:
        member = self._member
        number, voters = member.guidance.synchronous_replicas, member.guidance.voters
        # A replica that reports more than it was sent has other WAL, and proves nothing.
        flushed = {
            sender["applicationName"]: parse_lsn(sender["flushLsn"])
            for sender in sample.senders
            if sender["flushLsn"] and parse_lsn(sender["flushLsn"]) <= parse_lsn(sender["receivedLsn"] or "0/0")
        }
        is_loaded = sample.synchronous_standby_names == (synchronous_standby_names(number, voters) if number else "")
        senders_agree = all((s["syncPriority"] != "0") == (s["applicationName"] in voters) for s in sample.senders)
        rule = (number, voters) if is_loaded and senders_agree else None
        return Replication(sample.taken_at, sample.replayed, flushed, rule)

    def _wanted(self, record: LeaseRecord, seen: Replication, synchronous: int) -> set[str]:
        """A Pod that is only being replaced keeps its place in an asynchronous cluster."""
        now, duration = clock.now(), self._lease.duration
        present = set(self.present())
        others = {*record.members, *present} - {self._member.settings.name}
        bystanders = {known.name for known in self._peers.known.members if not known.is_candidate}
        listed = (self._pods.by_name or {}).keys() - bystanders
        self._had_pod_at = {name: now if name in listed else self._had_pod_at.get(name, now) for name in others}
        self._present_at = {
            name: now if name in present or name in seen.flushed else self._present_at.get(name, -math.inf)
            for name in others
        }
        gone = [name for name in others if now - self._had_pod_at[name] >= duration * _LEASE_PERIODS_WITHOUT_POD]
        seconds_away = {name: now - moment for name, moment in self._present_at.items()}
        return wanted_members(seconds_away, gone, synchronous, duration)
