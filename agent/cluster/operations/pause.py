"""Pausing and resuming the changes of role that nobody asks for."""

from collections.abc import Callable

from agent.cluster.control.plane import ControlPlane
from agent.cluster.operations.runner import OperationRun, Result
from agent.cluster.peers.registry import PeerRegistry
from agent.cluster.peers.sharing import StateSharing
from agent.cluster.shared_state import SharedStateStore
from agent.member.member import Member
from agent.rules import shared as rules
from agent.rules import timings
from agent.system import clock
from agent.wire.base import rfc3339
from agent.wire.errors import Code, OperationalError, Refusal
from agent.wire.operations import PauseRequest, Request
from agent.wire.shared import SharedState

_LEASE_SECONDS = 1


class Pausing:
    def __init__(
        self, member: Member, control: ControlPlane, peers: PeerRegistry, store: SharedStateStore, sharing: StateSharing
    ) -> None:
        self._member = member
        self._control = control
        self._peers = peers
        self._store = store
        self._sharing = sharing

    async def pause(self, request: PauseRequest, run: OperationRun) -> Result:
        run.step("ask")
        polled = await self._peers.ask_for_operation(timings.QUICK_POLL)
        rules.check_all_share_state(polled.answers.values(), "pausing")
        until = clock.wall_time() + request.seconds if request.seconds else None
        not_told = await self._change(run, lambda state: rules.paused(state, until))
        return {"paused": True, "until": rfc3339(until) if until else None, "unreachable": not_told}

    async def resume(self, _request: Request, run: OperationRun) -> Result:
        run.step("ask")
        await self._peers.ask_for_operation(timings.QUICK_POLL)
        return {"paused": False, "unreachable": await self._change(run, rules.resumed)}

    async def _change(self, run: OperationRun, transition: Callable[[SharedState], SharedState]) -> list[str]:
        """Returns the members that could not be told. They learn of it from any other, or from the Lease."""
        store = self._store
        # The others may know of a later pause or resume, which this one must outrank.
        await self._sharing.exchange_with_all()
        if not store.value.system_id:
            raise Refusal(Code.NOT_READY, "this member knows of no cluster yet; wait until it has a primary")
        run.accept()
        run.step("tell the members")
        store.apply(transition)
        told = await self._sharing.exchange_with_all()
        try:
            await store.flush()
        except OperationalError as error:
            if not told:
                raise OperationalError(f"that holds now, but a restart of the agent would forget it: {error}") from None
        await self._member.changed.until(self._is_on_record, _LEASE_SECONDS)
        return [known.name for known in self._peers.known.members if known.name not in told]

    def _is_on_record(self) -> bool:
        """Only the Lease reaches a replica that is cut off from every other member."""
        record = self._control.view().last_record
        return not record or record.is_released or record.pause == self._store.value.pause
