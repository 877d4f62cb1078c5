"""A planned change of primary, driven by the old one through outgoing calls alone."""

import asyncio
import logging
from contextlib import AbstractAsyncContextManager, nullcontext, suppress

from agent.client import CallFailed
from agent.cluster.candidates import means_me, named_candidate, ranked_candidates
from agent.cluster.choose import next_timeline, why_unfit
from agent.cluster.context import Cluster
from agent.cluster.operations import Result, Run
from agent.cluster.peers import PollResult
from agent.cluster.promotion import ask_everyone, until_primary
from agent.cluster.settling import resume, settle_handover
from agent.postgres.session import SqlError
from agent.rules.intent import Handover
from agent.system import clock
from agent.system.waiting import poll
from agent.wire.errors import Code, OperationalError, Refusal
from agent.wire.peer import Report, Reservation, TakeOverRequest
from agent.wire.status import Phase, Role

log = logging.getLogger(__name__)
_ASK_SECONDS = 1
_CHECKPOINT_SECONDS = 600
_CATCH_UP_SECONDS = 5
_TAKE_OVER_SECONDS = 6
_RESUME_SECONDS = 10
# A sidecar may live for five seconds more, which must be enough to try two candidates.
_HURRIED = 0.25
_HANDOVER_SHARE = 0.6


async def switch_over(cluster: Cluster, wanted: str | None, run: Run) -> Result:
    member = cluster.member
    run.step("choose")
    outcome = await ask_everyone(cluster, _ASK_SECONDS)
    if not member.observer.is_primary or not member.may_write:
        raise Refusal(Code.NO_PRIMARY, f"{member.settings.name} is no running primary; read /cluster, and ask again")
    if wanted and means_me(cluster, wanted):
        return {"primary": member.settings.own_address, "timeLineID": member.observer.timeline}
    candidate = named_candidate(cluster, wanted, outcome) if wanted else ranked_candidates(cluster, outcome)[0]
    run.accept()
    return await _hand_to(cluster, candidate, outcome, run, pace=1)


async def hand_over(cluster: Cluster, run: Run) -> Result:
    """On SIGTERM: tries each candidate in turn, and leaves time to stop when none takes over."""
    member = cluster.member
    deadline = member.stop_deadline - member.settings.stop_timeout * (1 - _HANDOVER_SHARE)
    tried: set[str] = set()
    while True:
        run.step("choose")
        outcome = await ask_everyone(cluster, _ASK_SECONDS / 2)
        left = [candidate for candidate in ranked_candidates(cluster, outcome) if candidate.name not in tried]
        if not left or not member.may_write or clock.now() > deadline:
            raise OperationalError("no replica took over")
        run.accept()
        tried.add(left[0].name)
        try:
            async with asyncio.timeout(deadline - clock.now()):
                return await _hand_to(cluster, left[0], outcome, run, pace=_HURRIED)
        except TimeoutError:
            raise OperationalError("no replica took over in the time that PGPOD_STOP_TIMEOUT leaves") from None
        except OperationalError as error:
            log.warning("%s", error)


async def _hand_to(cluster: Cluster, candidate: Report, outcome: PollResult, run: Run, pace: float) -> Result:
    member = cluster.member
    address = cluster.peers.source(candidate).address
    run.step("checkpoint")
    await _checkpoint(cluster, _CHECKPOINT_SECONDS if pace == 1 else 2)
    run.step("catch up")
    await _wait_for_catch_up(cluster, candidate, _CATCH_UP_SECONDS * pace)
    record = cluster.tenure and cluster.tenure.lease.last_record
    others = [cluster.reporter.report_from_memory(), *outcome.answers.values()]
    timeline = next_timeline(candidate, others, record.reserved if record else 0)
    handover = Handover(id=f"{run.id}.{candidate.name}", name=candidate.name, address=address)
    if not member.may_write or not member.intent.wants_writes:
        raise Refusal(Code.NO_PRIMARY, "this member stopped being the primary meanwhile; read /cluster")

    run.step("stop writes")
    member.intend(member.intent.replace(handover=handover, reserved=Reservation(timeline=timeline, by=candidate.name)))
    member.announce(Phase.DEMOTING, f"handing the role to {candidate.name}")
    await member.changed.until(lambda: member.observer.has_shut_down_as_primary or not member.postmaster.process, None)
    try:
        run.step("promote")
        await _ask_to_take_over(cluster, handover, timeline, run, _TAKE_OVER_SECONDS * pace)
    except OperationalError as error:
        run.step("settle")
        await _recover(cluster, handover, error, _RESUME_SECONDS * pace)
    return {"primary": candidate.address, "timeLineID": timeline}


async def _checkpoint(cluster: Cluster, timeout: float) -> None:
    """Leaves the shutdown little to write. It is only a saving, so the switchover goes on without it."""
    with suppress(SqlError):
        await cluster.member.database.checkpoint(timeout)


async def _wait_for_catch_up(cluster: Cluster, candidate: Report, patience: float) -> None:
    """While writes still go on. Its own word is asked for, since a replica reports replay only now and then."""
    member, peers = cluster.member, cluster.peers
    sample = await member.observer.refresh()
    goal = sample.replayed if sample else member.observer.position.replayed if member.observer.position else 0
    replayed, moved_at = 0, clock.now()

    async def is_decided() -> bool:
        nonlocal replayed, moved_at
        report = (await peers.ask([peers.source(candidate).address], patience)).answers.get(candidate.name)
        if report and report.is_streaming and not why_unfit(report) and report.replayed > replayed:
            replayed, moved_at = report.replayed, clock.now()
        return not report or replayed >= goal or clock.now() - moved_at > patience

    await poll(is_decided, _CHECKPOINT_SECONDS)
    if replayed < goal:
        raise Refusal(
            Code.NO_CANDIDATE, f"{candidate.name} does not catch up, so writes were not stopped; see its /pg/status"
        )


class _NeverAsked(OperationalError):
    """The candidate cannot have heard of this handover."""


async def _ask_to_take_over(cluster: Cluster, handover: Handover, timeline: int, run: Run, timeout: float) -> None:
    member = cluster.member
    if not member.observer.has_shut_down_as_primary or member.intent.handover != handover:
        raise _NeverAsked("PostgreSQL did not shut down cleanly")
    try:
        await member.record_intent()
    except OperationalError as error:
        raise _NeverAsked(str(error)) from None
    lent: AbstractAsyncContextManager[str | None] = cluster.tenure.lend() if cluster.tenure else nullcontext()
    async with lent as version:
        request = TakeOverRequest(
            id=handover.id,
            candidate=handover.name,
            report=cluster.reporter.report_from_memory(),
            timeline=timeline,
            lease_version=version,
            key=run.keys[0] if run.keys else None,
            signature=run.signature,
        )
        try:
            report = await cluster.peers.call(handover.address, "/peer/v1/take-over", request, Report, timeout)
        except CallFailed as error:
            raise _NeverAsked(str(error)) if error.never_sent else error from None
        member.intend(member.intent.following(handover.address))
    cluster.peers.hear(report, handover.address)


async def _recover(cluster: Cluster, handover: Handover, error: OperationalError, patience: float) -> None:
    """Returns if the candidate did take over after all."""
    member = cluster.member
    if isinstance(error, _NeverAsked) and member.intent.handover == handover:
        resume(cluster)

    async def is_settled() -> bool:
        await settle_handover(cluster)
        return not member.intent.handover

    if not await poll(is_settled, patience):
        raise OperationalError(f"{error}; writes stay stopped until {handover.name} says whether it took over")
    if member.intent.role is Role.PRIMARY:
        with suppress(OperationalError):
            await member.changed.until(lambda: member.may_write, patience)
            await until_primary(member, patience)
        raise OperationalError(f"{handover.name} did not take over ({error}); {member.settings.name} stays the primary")

    async def is_open() -> bool:
        report = (await cluster.peers.ask([handover.address])).answers.get(handover.name)
        return report is not None and report.is_primary

    if not await poll(is_open, patience):
        raise OperationalError(
            f"{handover.name} was given the role, but takes no writes yet ({error}); see its /pg/status"
        )
