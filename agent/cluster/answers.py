"""What this member answers when another calls under `/peer/v1/`."""

from agent.cluster.claim import assume_role
from agent.cluster.context import Cluster
from agent.cluster.operations import Result, Run
from agent.cluster.promises import knows_of_another_primary
from agent.cluster.promotion import check_tablespaces, until_primary
from agent.cluster.slots import Slots
from agent.cluster.wal_comparison import WalComparison
from agent.member.upkeep import Upkeep
from agent.system.waiting import poll
from agent.wire.errors import Code, OperationalError, Refusal
from agent.wire.peer import (
    CompareWalRequest,
    FailsafeRequest,
    JoinRequest,
    ReleaseRequest,
    Report,
    RevokeReply,
    RevokeRequest,
    TakeOverRequest,
    VoteRequest,
)
from agent.wire.status import ProbeReply, Role

_REPLAY_SECONDS = 4
_REVOKED_KEPT = 32
_YES = ProbeReply(ok=True)


class Answers:
    def __init__(self, cluster: Cluster, slots: Slots, upkeep: Upkeep, comparison: WalComparison) -> None:
        self._comparison = comparison
        self._cluster = cluster
        self._slots = slots
        self._upkeep = upkeep

    async def news(self, report: Report) -> Report:
        self._cluster.peers.callers.add(report.name)
        self._cluster.peers.hear(report)
        return await self._cluster.reporter.report()

    async def join(self, request: JoinRequest) -> Report:
        cluster = self._cluster
        cluster.peers.hear(request.report)
        if not cluster.member.observer.is_primary:
            raise Refusal(Code.NO_PRIMARY, f"{cluster.member.settings.name} is not the primary")
        cluster.peers.known.add(request.report)
        await self._upkeep.prepare_for_replicas()
        # A rewound member is consistent only past the insert position. After a WAL switch no record lies there.
        await cluster.member.database.write_wal_record()
        await self._slots.keep()
        return await self._upkeep.reply_to_joiner(await cluster.reporter.report())

    async def pledge(self, request: VoteRequest) -> Report:
        cluster = self._cluster
        self._check_no_handover()
        if cluster.tenure:
            await cluster.tenure.check_promises()
            self._check_no_handover()
        cluster.pledges.grant(request)
        await cluster.pledges.record()
        return await cluster.reporter.report()

    def _check_no_handover(self) -> None:
        other = self._cluster.operations.changing_roles
        if other and other.kind in ("switchover", "handover", "takeover"):
            raise Refusal(Code.BUSY, f"a {other.kind} is under way on {self._cluster.member.settings.name}; ask again")

    async def compare_wal(self, request: CompareWalRequest) -> ProbeReply:
        return await self._comparison.answer(request)

    async def release(self, request: ReleaseRequest) -> ProbeReply:
        self._cluster.pledges.release(request.claim)
        return _YES

    async def confirm(self, request: FailsafeRequest) -> ProbeReply:
        cluster = self._cluster
        member = cluster.member
        self._check_addressee(request.name)
        lease = cluster.tenure.lease if cluster.tenure else None
        is_contending = (
            cluster.operations.changing_roles or cluster.pledges.current or (lease and lease.may_become_mine)
        )
        me, others = cluster.reporter.report_from_memory(), cluster.peers.live_reports()
        if is_contending or knows_of_another_primary(request, me, others, lease.seen if lease else None):
            raise Refusal(Code.BUSY, f"{member.settings.name} knows of another claim to the role")
        cluster.promises.give(request)
        return _YES

    def _check_addressee(self, name: str) -> None:
        if name != (own := self._cluster.member.settings.name):
            raise Refusal(Code.WRONG_MEMBER, f"this is {own}, not {name}")

    async def revoke(self, request: RevokeRequest) -> RevokeReply:
        self._check_addressee(request.candidate)
        member = self._cluster.member
        if member.intent.took_over != request.id and request.id not in member.intent.revoked:
            member.intend(member.intent.replace(revoked=(*member.intent.revoked[-_REVOKED_KEPT:], request.id)))
        took_over = member.intent.took_over == request.id
        await member.record_intent()
        return RevokeReply(took_over=took_over)

    async def take_over(self, request: TakeOverRequest) -> Report:
        cluster = self._cluster
        self._check_addressee(request.candidate)
        run = cluster.operations.repeated("takeover", request.id, None) or cluster.operations.start(
            "takeover", lambda run: self._take_over(request, run), signature=request.id, changes_roles=True
        )
        await run.changed.until(lambda: run.is_over, None)
        if error := run.operation.error:
            raise Refusal(Code.NOT_READY, error.message)
        return cluster.reporter.report_from_memory()

    async def _take_over(self, request: TakeOverRequest, run: Run) -> Result:
        cluster = self._cluster
        member = cluster.member
        if member.intent.took_over != request.id:
            self._check_fitness(request)
            member.guide(is_claiming=True)
            try:
                await self._replay_and_commit(request, run)
            finally:
                member.guide(is_claiming=False)
        run.step("promote")
        await until_primary(member)
        result = {"primary": member.settings.own_address, "timeLineID": member.observer.timeline}
        if request.key:
            operation_id = request.id.partition(".")[0]
            cluster.operations.note_done_elsewhere(operation_id, "switchover", request.signature, request.key, result)
        return result

    def _check_fitness(self, request: TakeOverRequest) -> None:
        member = self._cluster.member
        intent = member.intent
        if request.id in intent.revoked:
            raise Refusal(Code.TIMELINE_CHANGED, "that handover was revoked")
        if intent.reserved.timeline >= request.timeline and intent.reserved.by != member.settings.name:
            raise Refusal(Code.TIMELINE_CHANGED, f"timeline {request.timeline} was reserved for {intent.reserved.by}")
        is_serving = intent.role is Role.REPLICA and member.postmaster.is_ready and not member.is_terminating
        if not is_serving or intent.is_fenced or intent.reinit or self._cluster.pledges.current:
            raise Refusal(Code.NOT_READY, f"{member.settings.name} is {member.describe()[0]}, and cannot take over")
        if (member.observer.system_id, member.observer.timeline) != (request.report.system_id, request.report.timeline):
            raise Refusal(Code.TIMELINE_CHANGED, f"{member.settings.name} is not on that primary's timeline")

    async def _replay_and_commit(self, request: TakeOverRequest, run: Run) -> None:
        cluster = self._cluster
        member = cluster.member
        run.accept()
        run.step("replay")
        await check_tablespaces(member)

        async def has_last_checkpoint() -> bool:
            sample = await member.observer.refresh()
            self._check_fitness(request)
            return sample is not None and sample.replayed >= request.report.position

        if not await poll(has_last_checkpoint, _REPLAY_SECONDS):
            raise OperationalError(
                f"{member.settings.name} did not get the shutdown checkpoint within {_REPLAY_SECONDS}s"
            )
        if cluster.tenure:
            run.step("take the Lease")
            await cluster.tenure.take_from_holder(request.lease_version, request.timeline)
            self._check_fitness(request)
        await assume_role(cluster, request.timeline, took_over=request.id)
        cluster.peers.hear(request.report)
