"""The part of a switchover that concerns logical slots. It runs while writes still go on."""

import asyncio
from collections.abc import Sequence

from agent.cluster.operations.runner import OperationRun
from agent.cluster.peers.registry import PeerRegistry
from agent.member.member import Member
from agent.rules import logical_slots as rules
from agent.rules.logical_warnings import of_switchover, why_no_copy
from agent.system import clock
from agent.wire.errors import Code, Refusal
from agent.wire.logical import LogicalSlot
from agent.wire.peer import Report

_ASK_SECONDS = 1
_PAUSE_SECONDS = 0.05


async def hand_over_logical_slots(
    member: Member, peers: PeerRegistry, candidate: Report, run: OperationRun, *, is_exiting: bool
) -> None:
    """Refuses to lose a failover slot, unless this member is about to exit anyway. Of any other loss it warns."""
    sample = member.observer.sample or await member.observer.refresh()
    slots = sample.logical_slots if sample else ()
    if member.settings.keeps_logical_slots and rules.copies_behind(slots, candidate.logical_slots):
        run.step("copy slots")
        slots, candidate = await _wait_for_copies(member, peers, slots, candidate, is_exiting=is_exiting)
        if (missing := rules.missing_slots(slots, candidate)) and not is_exiting:
            raise Refusal(
                Code.NO_CANDIDATE,
                f"the logical slot{'s' * (len(missing) > 1)} {', '.join(missing)} would be lost, so writes were not "
                f"stopped: {why_no_copy(missing[0], candidate)}; ask again when the status no longer warns of it, or "
                "drop a slot that nobody needs",
            )
    run.warn_on_success(of_switchover(member.settings.name, slots, candidate, peers.live_reports()))


async def _wait_for_copies(
    member: Member, peers: PeerRegistry, slots: Sequence[LogicalSlot], candidate: Report, *, is_exiting: bool
) -> tuple[tuple[LogicalSlot, ...], Report]:
    """Returns the latest of both. Each call tells the candidate where the slots stand, which has it copy them."""
    began, address, goals = clock.now(), peers.source(candidate).address, rules.failover_slots(slots)
    while True:
        candidate = (await peers.ask([address], _ASK_SECONDS)).answers.get(candidate.name, candidate)
        slots = sample.logical_slots if (sample := member.observer.sample) else tuple(slots)
        # A busy slot is always a little ahead of its copy, so the goal is where it stood at first.
        wanted = [goals.get(slot.name, slot) for slot in slots]
        if clock.now() - began >= rules.seconds_to_wait_for_copies(wanted, candidate, is_exiting=is_exiting):
            return slots, candidate
        await asyncio.sleep(max(_PAUSE_SECONDS, (clock.now() - began) / 20))
