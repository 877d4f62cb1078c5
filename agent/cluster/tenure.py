"""This member's hold on the Lease: taking it, renewing it, letting it go, and the consent that comes of it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

from agent.cluster.operations import Operations
from agent.cluster.peers import Peers
from agent.cluster.promises import Promises
from agent.cluster.roster import Roster
from agent.cluster.synchronous import SynchronousReplicas
from agent.control.interfaces import LeaseBackend, StoreError
from agent.control.lease import RENEWAL_SHARE, WRITING_SHARE, Conflict, Lease, LeaseRecord, identity_of
from agent.member.state import Member
from agent.system import clock
from agent.system.waiting import PeriodicTask
from agent.wire.errors import Code, OperationalError, Refusal
from agent.wire.peer import FailsafeRequest, Report
from agent.wire.status import ProbeReply, Role

log = logging.getLogger(__name__)
_RELEASE_WAIT_SECONDS = 3
_PROMISE_WAIT_SECONDS = 2
_SHORTEST_PAUSE_SECONDS = 0.05


def _urgent(record: LeaseRecord) -> object:
    """What is recorded as soon as it changes, and not at the next renewal."""
    return record.members, record.system_id, record.timeline, record.synchronous, record.synchronous_in_force


class Tenure:
    def __init__(
        self,
        member: Member,
        peers: Peers,
        promises: Promises,
        synchronous: SynchronousReplicas,
        operations: Operations,
        backend: LeaseBackend,
    ) -> None:
        settings = member.settings
        self._member = member
        self._peers = peers
        self._promises = promises
        self._synchronous = synchronous
        self._operations = operations
        self._turn = asyncio.Lock()
        self._renewed_at = 0.0
        self._maybe_recorded: set[str] = set()
        self._last_news: object = None
        self._was_in_office = False
        self.is_in_office = False
        """Whether holding the Lease means consent: not until this agent has asked the others, or was promoted."""
        self.ignores_silence = False
        identity = identity_of(settings.name, member.intent.volume)
        self.lease = Lease(backend.store, settings, identity, member.lock_id, self._on_lease)
        self.pods = backend.discovery
        self.pods.changed.listen(self._on_pods)
        self._roster = Roster(member, peers, self.lease, self.pods)
        self.task = PeriodicTask("keeping the Lease", self._keep, settings.lease_duration, settings.lease_duration / 10)
        member.lease_deadline = 0
        member.changed.on_difference(lambda: member.intent.role, self._note_role)
        member.changed.on_difference(self._circumstances, self.task.wake)

    def _on_pods(self) -> None:
        self._peers.listed = tuple(pod.address for pod in (self.pods.by_name or {}).values() if pod.address)
        self._member.changed.notify()

    def _on_lease(self) -> None:
        seen = self.lease.seen
        # Whoever takes the Lease back from another run asks the members again first.
        self.is_in_office &= not self.lease.is_a_namesakes
        self._publish()
        is_released_from_promise = seen is not None and self._promises.note_lease(seen)
        record = self._record().replace(position=0, flushed={})
        news = self.lease.error, seen and (seen.holder, seen.version is None), record
        if news != self._last_news or is_released_from_promise:
            self._last_news = news
            self._member.changed.notify()

    def _note_role(self) -> None:
        self.is_in_office &= self._member.intent.role is Role.PRIMARY

    def _circumstances(self) -> object:
        member, seen = self._member, self.lease.seen
        is_leading = member.intent.role is Role.PRIMARY
        newcomers = is_leading and frozenset(self._roster.present()) - set(self._record().members)
        return (
            (
                is_leading,
                self.is_in_office,
                member.started_as,
                member.observer.system_id,
                member.is_stopping,
                newcomers,
            ),
            (is_leading and member.observer.is_primary, is_leading and self._synchronous.wanted),
            (seen and (seen.holder, seen.version is None), self._operations.changing_roles is None),
        )

    def _publish(self) -> None:
        member, lease = self._member, self.lease
        record = self._record()
        member.guide(may_only_found=record.system_id is None, voters=self._roster.voters(record))
        self.review_synchronous_replicas()
        member.prolong(lease.held_until, lease.held_until if self.is_in_office else 0)

    def review_synchronous_replicas(self) -> None:
        self._synchronous.review(self.lease.last_record, holds_lease=self.is_in_office)

    def _record(self) -> LeaseRecord:
        return self.lease.last_record or LeaseRecord()

    def is_leaving(self, name: str) -> bool:
        pod = (self.pods.by_name or {}).get(name)
        return pod is None or pod.is_terminating

    def begin(self) -> None:
        self.is_in_office = self._was_in_office = True
        self._roster.reset()
        self._member.guide(waiting=None)
        self._publish()

    def resign(self) -> None:
        """At once, and with no more time for a shutdown than a lost Lease leaves."""
        self.lease.held_until = clock.now()
        self._member.intend(self._member.intent.following(None))
        self._publish()

    @contextmanager
    def ignoring_silence(self, ignores: bool) -> Iterator[None]:
        self.ignores_silence = ignores
        self._member.changed.notify()
        try:
            yield
        finally:
            self.ignores_silence = False

    async def _keep(self) -> float | None:
        member, lease = self._member, self.lease
        async with self._turn:
            is_deleted = lease.seen is not None and lease.seen.version is None
            if not lease.is_mine and not (is_deleted and self.is_in_office and clock.now() < lease.held_until):
                return None
            is_leading = member.intent.role is Role.PRIMARY and not member.is_stopping
            if is_leading and not self.is_in_office:
                return None
            if not is_leading and member.started_as is not Role.PRIMARY:
                if not self._operations.changing_roles or self._operations.changing_roles.kind == "demote":
                    await self._release()
                return None
            if is_leading or clock.now() < lease.held_until:
                return await self._renew()
            return None

    async def _renew(self) -> float:
        member, lease = self._member, self.lease
        interval = lease.duration * RENEWAL_SHARE
        began = clock.now()
        record = self._roster.with_roll(self._roster.with_progress(self._record()), self._synchronous.wanted)
        assert lease.seen
        if (
            _urgent(record) == _urgent(self._record())
            and lease.seen.version
            and began - self._renewed_at < interval / 2
        ):
            self._publish()
            return self._pace(self._renewed_at + interval - began)
        self._maybe_recorded |= set(record.members)
        try:
            await lease.hold(record, lease.seen.version)
            self._roster.note_recorded()
        except Conflict:
            return 0
        except StoreError as error:
            lease.failures += 1
            log.warning("the Lease was not renewed: %s", error)
            await self._ask_for_confirmation()
            return interval / 2
        finally:
            self._publish()
        self._renewed_at, self._maybe_recorded = began, set(record.members)
        is_primary = member.intent.role is Role.PRIMARY
        return self._pace(max(0, began + interval - clock.now())) if is_primary else interval

    def _pace(self, until_renewal: float) -> float:
        """A change of the quorum holds failovers up, so PostgreSQL is looked at more often while it is young."""
        since = self._roster.changing_since
        if since is None or (age := clock.now() - since) >= until_renewal or not self._member.observer.is_primary:
            return until_renewal
        self._member.server_spoke.notify()
        return max(age / 2, _SHORTEST_PAUSE_SECONDS)

    async def _ask_for_confirmation(self) -> None:
        """An outage of the API server alone stops nothing, while everyone who could contend promises not to."""
        member, lease = self._member, self.lease
        names = {*self._record().members, *self._maybe_recorded} - {member.settings.name}
        addresses = {known.name: known.address for known in self._peers.known.members}
        if not lease.is_mine or not names <= addresses.keys() or not self._record().system_id:
            return
        timeline = max(member.observer.timeline, member.intent.led_timeline)
        timeout, asked_at = lease.duration * RENEWAL_SHARE, clock.now()

        async def ask(name: str) -> None:
            request = FailsafeRequest(
                name=name,
                holder=lease.identity,
                timeline=timeline,
                seconds=lease.duration,
                lock_id=member.lock_id,
                lease_version=lease.seen and lease.seen.version,
            )
            await self._peers.call(addresses[name], "/peer/v1/confirm", request, ProbeReply, timeout)

        replies = await asyncio.gather(*map(ask, names), return_exceptions=True)
        if refusals := [str(reply) for reply in replies if isinstance(reply, BaseException)]:
            log.warning("not every member confirms this primary: %s", "; ".join(refusals))
        elif lease.is_mine:
            lease.held_until = max(lease.held_until, asked_at + lease.duration * WRITING_SHARE)

    async def _release(self) -> None:
        member, lease = self._member, self.lease
        record = self._record()
        if self._has_final_position(record):
            record = self._roster.with_progress(record).replace(is_final=True)
        assert lease.seen
        if lease.seen.version:
            with suppress(Conflict):
                await lease.release(record.replace(successor=member.intent.upstream), lease.seen.version)
                log.info("released the Lease")
        self._publish()

    def _has_final_position(self, record: LeaseRecord) -> bool:
        """An old copy of the volume may have shut down cleanly too, but it never passed the checks for opening."""
        observer = self._member.observer
        if not self._was_in_office or not observer.has_shut_down_as_primary or not (control := observer.control):
            return False
        is_whole = (control.timeline, control.checkpoint + 1) >= (record.timeline, record.position)
        return is_whole and control.system_id == record.system_id and not self._member.lost_wal

    async def release_at_exit(self) -> None:
        with suppress(OperationalError):
            for _ in range(2):
                await self._keep()

    async def open(self, version: str | None, record: LeaseRecord | None) -> None:
        """For a founder, or a former primary that may open again."""
        name, wanted = self._member.settings.name, self._synchronous.wanted
        if record:
            record = record.replace(
                members=tuple(sorted({*record.members, name})), synchronous=min(record.synchronous, wanted)
            )
        else:
            # With data but no record, nothing is known of where earlier commits are, but that they are here.
            members = tuple(sorted({name, *self._roster.present()}))
            record = LeaseRecord(members=members, synchronous=0 if self._member.observer.control else wanted)
        async with self._turn:
            sent = clock.now()
            await self.lease.hold(self._roster.with_progress(record.replace(synchronous_in_force=wanted)), version)
            self._renewed_at = sent

    async def check_promises(self) -> None:
        """Before this member contends or votes. The Lease's next change may end its promise, so that is waited for."""
        promises = self._promises
        patience = min(promises.seconds_left, _PROMISE_WAIT_SECONDS)
        if not await self._member.changed.until(lambda: not promises.seconds_left, patience + 0.002):
            raise Refusal(
                Code.PRIMARY_UNREACHABLE,
                f"{self._member.settings.name} has just started, or has confirmed the primary while the API server "
                f"was away, and supports no other for {promises.seconds_left:.1f}s more; ask again then",
            )

    async def check_claim(self, answers: Sequence[Report]) -> None:
        """Before anyone is asked to pledge. A holder that answers, and cannot write, lets go when it pledges."""
        lease = self.lease
        try:
            seen = await lease.read()
        except StoreError as error:
            raise Refusal(Code.PRIMARY_UNREACHABLE, f"nobody can be promoted without the Lease: {error}") from None
        if self._record().system_id not in (None, self._member.observer.system_id):
            raise Refusal(Code.WRONG_CLUSTER, f"the Lease is of cluster {self._record().system_id}; check the volume")
        will_let_go = any(identity_of(report.name, report.volume) == seen.holder for report in answers)
        if (left := lease.seconds_until_free()) and not will_let_go and not lease.is_mine:
            raise Refusal(
                Code.PRIMARY_UNREACHABLE,
                f"the Lease counts as held for {left:.1f}s more, which force does not override; ask again then",
            )
        await self.check_promises()

    async def take(self, timeline: int, pledged: Sequence[Report], judged: LeaseRecord | None) -> None:
        """`judged` is the record that this member was found to be complete by."""
        member, lease = self._member, self.lease
        await member.changed.until(lambda: lease.is_mine or not lease.seconds_until_free(), _RELEASE_WAIT_SECONDS)
        await self.check_promises()
        if not lease.seen or (lease.seconds_until_free() and not lease.is_mine) or lease.last_record != judged:
            raise Refusal(Code.BUSY, "the Lease has changed meanwhile; ask again")
        # A holder that is cut off from the API server goes on with the confirmation of the recorded members alone.
        supporters = {member.settings.name, *(report.name for report in pledged)}
        if judged and not judged.is_released and judged.members and not supporters & set(judged.members):
            raise Refusal(
                Code.NO_QUORUM,
                f"none of the members that the Lease records ({', '.join(judged.members)}) answers; "
                f"if all are gone for good, run `{lease.delete_command}`, restart this pod, and promote with --force",
            )
        await self._take(lease.seen.version, judged, timeline)

    async def take_from_holder(self, version: str | None, timeline: int) -> None:
        seen = self.lease.seen
        if not seen or seen.version != version:
            seen = await self.lease.read()
        if not version or seen.version != version:
            raise Refusal(Code.BUSY, "the Lease has changed since the primary offered it")
        await self._take(version, seen.record, timeline)

    async def _take(self, version: str | None, record: LeaseRecord | None, timeline: int) -> None:
        try:
            await self.open(version, (record or LeaseRecord()).replace(reserved=timeline))
        except Conflict as error:
            raise Refusal(Code.BUSY, f"{error}; ask again") from None

    @asynccontextmanager
    async def lend(self) -> AsyncIterator[str | None]:
        """Holds renewals back, so that the candidate can take the Lease at the version it is given."""
        async with self._turn:
            yield self.lease.seen.version if self.lease.seen and self.lease.is_mine else None

    async def retake(self) -> bool | None:
        """Whether the Lease is still this member's, at a version that no candidate was given. None if unknown."""
        try:
            seen = await self.lease.read()
            if seen.version and seen.record and seen.record.leader != self.lease.identity:
                return False
            if self.lease.is_a_namesakes and self.lease.seconds_until_free():
                return None
            if seen.version:
                await self.open(seen.version, seen.record)
                self._publish()
        except OperationalError:
            return None
        # A deleted Lease cannot be taken at any version, and opening without it has rules of its own.
        if not seen.version:
            self.is_in_office = False
            self._publish()
        return True
