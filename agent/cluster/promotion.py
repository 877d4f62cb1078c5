"""`POST /pg/promote`: a caller's word that this member is to be the primary."""

import asyncio
import math

from agent.cluster.admit import View, admit
from agent.cluster.claim import Claim
from agent.cluster.context import Cluster
from agent.cluster.opening import unheard_claimants, why_namesake_may_write, why_not_reopen
from agent.cluster.operations import Result, Run
from agent.cluster.peers import ASK_SECONDS, PollResult
from agent.cluster.reopening import step_down_if_wal_is_lost
from agent.cluster.wal_evidence import unheard_replicas
from agent.member.state import Member
from agent.system import randomness
from agent.wire.errors import Code, OperationalError, Refusal
from agent.wire.operations import PromoteRequest
from agent.wire.status import Role

_ATTEMPTS = 4
_PROMOTION_SECONDS = 600
_OPENING_SECONDS = 3


async def promote(cluster: Cluster, request: PromoteRequest, run: Run) -> Result:
    member = cluster.member
    if not member.may_write or not member.intent.wants_writes:
        await check_tablespaces(member)
        await _claim_until_decided(cluster, request, run)
    run.accept()
    run.step("promote")
    await until_primary(member)
    return {"primary": member.settings.own_address, "timeLineID": member.observer.timeline}


async def check_tablespaces(member: Member) -> None:
    """Before the role changes, since afterwards the refusal would leave the cluster with no primary."""
    if problem := await member.data.missing_tablespace():
        raise Refusal(Code.NOT_READY, f"{member.settings.name} cannot be the primary: {problem}")


async def _claim_until_decided(cluster: Cluster, request: PromoteRequest, run: Run) -> None:
    """Two claims at once turn each other down, so each tries again after a random pause."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        run.step("ask")
        outcome = await ask_everyone(cluster)
        view = View(
            cluster.member.intent,
            cluster.reporter.report_from_memory(),
            tuple(outcome.answers.values()),
            uses_lease=cluster.tenure is not None,
        )
        admit("promote", request, view)
        if request.force:
            cluster.synchronous.disregard_members_but(outcome.answers)
        try:
            if cluster.member.intent.role is Role.REPLICA:
                await Claim(cluster, run, force=request.force).make(outcome)
            else:
                await _reopen(cluster, outcome, request)
        except Refusal as refusal:
            if refusal.code is not Code.BUSY or not attempts_left:
                raise
            await asyncio.sleep(randomness.uniform(0.02, 0.4))
        else:
            return


async def ask_everyone(cluster: Cluster, timeout: float = ASK_SECONDS) -> PollResult:
    if not cluster.member.guidance.may_start:
        raise Refusal(Code.NOT_READY, f"not yet: {cluster.member.describe()[1]}")
    return await cluster.peers.ask(timeout=timeout)


async def _reopen(cluster: Cluster, outcome: PollResult, request: PromoteRequest) -> None:
    """For a former primary that is still asking. It has all of its own WAL, and needs no new timeline."""
    member = cluster.member
    await member.changed.until(lambda: not member.observer.is_wal_end_due, _OPENING_SECONDS)
    if member.intent.role is Role.REPLICA or step_down_if_wal_is_lost(cluster, outcome.answers.values()):
        raise Refusal(Code.BUSY, "this member has become a replica meanwhile; ask again")
    if member.intent.is_fenced:
        raise Refusal(Code.FENCED, f"{member.settings.name} was fenced meanwhile; unfence it first")
    me, silent, unheard = cluster.reporter.report_from_memory(), {}, []
    if not request.force and not cluster.tenure:
        claimants = unheard_claimants(me.timeline, [me, *outcome.answers.values()])
        silent = cluster.peers.silent_candidates(outcome) | claimants
        guidance = member.guidance
        unheard = unheard_replicas(me, outcome.answers.values(), guidance.voters, guidance.synchronous_replicas)
        if reason := why_namesake_may_write(me, outcome.answers.values()):
            raise Refusal(Code.PRIMARY_ALIVE, reason)
    if reason := why_not_reopen(me, outcome.answers.values(), silent, unheard):
        raise Refusal(Code.PRIMARY_UNREACHABLE if silent or unheard else Code.PRIMARY_ALIVE, reason)
    if cluster.tenure:
        with cluster.tenure.ignoring_silence(request.force):
            if not await member.changed.until(lambda: member.may_write, _OPENING_SECONDS):
                raise Refusal(Code.PRIMARY_UNREACHABLE, f"this member does not hold the Lease: {member.describe()[1]}")
    elif (handover := member.intent.handover) and not request.force:
        raise Refusal(Code.BUSY, f"{handover.name} has yet to say whether it took over; ask again")
    else:
        member.intend(member.intent.replace(role=Role.PRIMARY, upstream=None, handover=None))
        member.guide(writes_until=math.inf, waiting=None)


async def until_primary(member: Member, timeout: float = _PROMOTION_SECONDS) -> None:
    def is_decided() -> bool:
        return member.observer.is_primary or not member.may_write or member.failure is not None

    await member.changed.until(is_decided, timeout)
    if not member.observer.is_primary:
        phase, reason = member.describe()
        raise OperationalError(f"{member.settings.name} takes no writes yet; it is {phase}: {reason}")
