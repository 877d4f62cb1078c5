"""Checks that a replica's WAL is the primary's own, before it streams.

A primary that opened with less WAL than a silent replica had writes other WAL at the same positions of the same
timeline. PostgreSQL does not notice: the replica would confirm commits that it never got, and pg_rewind would look for
the divergence in the wrong place. Such a replica may hold the only copy of some commits, so it waits for a person.
"""

import logging

from agent.cluster.context import Cluster
from agent.member.state import new_mark
from agent.postgres.wal_end import WalEnd
from agent.rules.divergence import clashes, history_of
from agent.system.waiting import PeriodicTask
from agent.wire.errors import Code, OperationalError, Refusal
from agent.wire.peer import CompareWalRequest, Report
from agent.wire.status import ProbeReply

log = logging.getLogger(__name__)
_CALL_SECONDS = 2
_RETRY_SECONDS = 2


class WalComparison:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._tried: WalEnd | None = None
        self._compared: object = None
        self.task = PeriodicTask("comparing WAL with the primary", self._compare, 3600)
        cluster.member.changed.on_difference(self._circumstances, self.task.wake)

    def _circumstances(self) -> object:
        member = self._cluster.member
        return member.guidance.primary, member.observer.wal_end

    def must_wait(self, primary: Report) -> bool:
        """Whether the replica is not to stream yet. It waits for one attempt only."""
        observer = self._cluster.member.observer
        if observer.is_wal_end_due and self._cluster.member.settings.candidate:
            return True
        return observer.wal_end is not self._tried and self._question_from_disk(primary) is not None

    def _question_from_disk(self, primary: Report) -> CompareWalRequest | None:
        member = self._cluster.member
        end = member.observer.wal_end
        # The first release cannot answer. WAL that this very run wrote as the primary is the origin of the rest.
        if not end or not end.last_record or primary.lock_id is None or member.observer.written:
            return None
        fork = end.history.divergence_point(history_of(primary))
        if (fork is not None and end.last_record >= fork) or clashes(end.history, member.intent.lineage, primary):
            return None
        return CompareWalRequest(timeline=primary.timeline, position=end.last_record, header=end.last_header.hex())

    def _question_while_running(self, primary: Report) -> CompareWalRequest | None:
        """PostgreSQL may have reconnected by itself, and overwritten the last record, so only the position tells."""
        observer = self._cluster.member.observer
        if not observer.sample or observer.timeline != primary.timeline or primary.lock_id is None:
            return None
        return CompareWalRequest(timeline=primary.timeline, position=observer.sample.replayed - 1)

    async def _compare(self) -> float | None:
        member = self._cluster.member
        source, primary, end = member.guidance.primary, member.primary_report, member.observer.wal_end
        if not source or not primary or member.intent.reinit:
            self._compared = None
            return None
        if self._compared == (source, end):
            return None
        question = self._question_from_disk(primary) or self._question_while_running(primary)
        try:
            if question:
                path = "/peer/v1/compare-wal"
                reply = await self._cluster.peers.call(source.address, path, question, ProbeReply, _CALL_SECONDS)
                if not reply.ok and member.guidance.primary == source and not member.intent.reinit:
                    self._note_divergence()
            self._compared = source, end
        except OperationalError as error:
            log.debug("%s", error)
            return _RETRY_SECONDS
        finally:
            if self._tried is not end:
                self._tried = end
                member.changed.notify()
        return None

    def _note_divergence(self) -> None:
        """With a mark of its own for the timeline, this data is never rewound to another's, nor another's to it."""
        member = self._cluster.member
        lineage = member.intent.lineage | {member.observer.timeline: new_mark()}
        member.guide(upstream=None, primary=None)
        member.primary_report = None
        member.intend(member.intent.replace(is_diverged=True, lineage=lineage))

    async def answer(self, request: CompareWalRequest) -> ProbeReply:
        member = self._cluster.member
        sample, place = await member.observer.refresh(), member.observer.position
        if not sample or not sample.is_primary or not place or sample.timeline != request.timeline:
            raise Refusal(Code.NO_PRIMARY, f"{member.settings.name} is not the primary of timeline {request.timeline}")
        if request.position >= sample.position:
            return ProbeReply(ok=False, reason="the primary's WAL ends before that")
        size = member.observer.segment_size
        own = await member.data.record_header(place.history, request.position, size) if request.header else b""
        # A segment that was recycled here can no longer be compared.
        is_same = (request.header or "").startswith(own.hex())
        return ProbeReply(ok=is_same, reason=None if is_same else "the primary has another record there")
