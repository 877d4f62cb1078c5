"""The members and the quorum that the leader records in the Lease: who may succeed it, and who confirms commits."""

import math

from agent.cluster.peers.registry import PeerRegistry
from agent.cluster.shared_state import SharedStateStore
from agent.control.interfaces import Discovery
from agent.member.member import Member
from agent.postgres.config import synchronous_standby_names
from agent.postgres.sample import Sample
from agent.rules.lease import LeaseRecord, with_flushed
from agent.rules.quorum import Quorum, ReplicationSample, wanted_members
from agent.rules.timings import LeaseTimings
from agent.system import clock


class SyncMembership:
    def __init__(
        self, member: Member, peers: PeerRegistry, shared: SharedStateStore, pods: Discovery, timings: LeaseTimings
    ) -> None:
        self._member = member
        self._peers = peers
        self._shared = shared
        self._timings = timings
        self._pods = pods
        self.reset()

    def reset(self) -> None:
        self._quorum = Quorum(self._member.settings.name)
        self._had_pod_at: dict[str, float] = {}
        self._present_at: dict[str, float] = {}
        self.changing_since: float | None = None
        """Set while the record waits for PostgreSQL to reload, or for replicas to catch up."""

    def sync_standbys(self, record: LeaseRecord) -> tuple[str, ...]:
        return self._quorum.sync_standbys(record)

    def note_recorded(self) -> None:
        self._quorum.note_recorded()

    def present(self) -> list[str]:
        """The candidates that answer, have this cluster's data, and have a Pod."""
        system_id, pods = self._member.observer.system_id, self._pods.by_name or {}
        candidates = (report for report in self._peers.live_reports() if report.is_candidate and not report.is_diverged)
        return [r.name for r in candidates if r.system_id == system_id and r.timeline and r.name in pods]

    def advance(self, record: LeaseRecord, in_force: int, lowered_to: int | None) -> LeaseRecord:
        """The record to write next. Only a live primary changes the list."""
        sample = self._member.observer.sample
        if not sample or not sample.is_primary or self._pods.by_name is None:
            return record
        seen, synchronous = self._replication(sample), in_force if lowered_to is None else min(in_force, lowered_to)
        wanted = self._wanted(record, seen, synchronous)
        membership = self._quorum.advance(record, wanted, synchronous, seen)
        is_reached = (set(membership.members), membership.synchronous) == (
            {*wanted, self._member.settings.name},
            synchronous,
        )
        self.changing_since = None if is_reached else self.changing_since or clock.now()
        record = record.replace(
            members=membership.members,
            synchronous=membership.synchronous,
            synchronous_in_force=in_force,
            lowered_to=lowered_to,
        )
        return with_flushed(record, seen.flushed)

    def _replication(self, sample: Sample) -> ReplicationSample:
        member = self._member
        number, names = member.sync_standbys.required, member.sync_standbys.names
        is_loaded = sample.synchronous_standby_names == (synchronous_standby_names(number, names) if number else "")
        senders_agree = all((s["syncPriority"] != "0") == (s["applicationName"] in names) for s in sample.senders)
        rule = (number, names) if is_loaded and senders_agree else None
        return ReplicationSample(sample.taken_at, sample.replayed, sample.flushed_by_replicas, rule)

    def _wanted(self, record: LeaseRecord, seen: ReplicationSample, synchronous: int) -> set[str]:
        """A Pod that is only being replaced keeps its place in an asynchronous cluster."""
        now, duration = clock.now(), self._timings.duration
        present = set(self.present())
        others = {*record.members, *present} - {self._member.settings.name}
        non_candidates = {known.name for known in self._peers.known.members if not known.is_candidate}
        listed = (self._pods.by_name or {}).keys() - non_candidates
        self._had_pod_at = {name: now if name in listed else self._had_pod_at.get(name, now) for name in others}
        self._present_at = {
            name: now if name in present or name in seen.flushed else self._present_at.get(name, -math.inf)
            for name in others
        }
        gone = [name for name in others if now - self._had_pod_at[name] >= self._timings.member_without_pod]
        gone += others & self._shared.forgotten.keys()
        seconds_away = {name: now - moment for name, moment in self._present_at.items()}
        return wanted_members(seconds_away, gone, synchronous, duration)
