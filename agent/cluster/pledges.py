"""This member's vote: to support one claim to the role, and no other, for a while."""

import asyncio

from agent.member.state import Member
from agent.wire.errors import Code, Refusal
from agent.wire.peer import Reservation, VoteRequest
from agent.wire.status import Role

PLEDGE_SECONDS = 10
_RECORD_SECONDS = 1.5


class Pledges:
    """A pledge detaches the member, so that its position stands still and the old primary loses its confirmations.

    The timeline number it reserves is durable. The rest need not be: whoever promotes later takes a higher number,
    and a primary that sees a higher number steps down.
    """

    def __init__(self, member: Member) -> None:
        self._member = member
        self._reserved_before = Reservation()
        self._timer: asyncio.TimerHandle | None = None
        self.current: VoteRequest | None = None

    def grant(self, request: VoteRequest) -> None:
        member = self._member
        intent, name = member.intent, member.settings.name
        if self.current and self.current.name != request.name:
            raise Refusal(Code.BUSY, f"{name} supports the promotion of {self.current.name}; ask again when it is over")
        if member.may_write and intent.wants_writes and not request.force:
            raise Refusal(Code.PRIMARY_ALIVE, f"{name} is the primary; use a switchover, or demote it first")
        if intent.reserved.timeline >= request.timeline and intent.reserved.by != request.name:
            raise Refusal(Code.BUSY, f"timeline {request.timeline} is reserved for {intent.reserved.by}; ask again")
        if not self.current:
            self._reserved_before = intent.reserved
        if intent.role is Role.PRIMARY:
            intent = intent.following(request.address)
        member.intend(intent.replace(reserved=Reservation(timeline=request.timeline, by=request.name)))
        self.current = request
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(PLEDGE_SECONDS, self.end)
        member.guide(is_detached=True, is_claiming=request.name == name)

    async def record(self) -> None:
        """The Lease reserves the timeline too, so with it a vote waits for no disk."""
        if not self._member.settings.uses_lease:
            await self._member.record_intent(_RECORD_SECONDS)

    def release(self, claim: str) -> None:
        """The claim was given up before its timeline was used."""
        if self.current and self.current.claim == claim:
            self._member.intend(self._member.intent.replace(reserved=self._reserved_before))
            self.end()

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.current = self._timer = None
        self._member.guide(is_detached=False, is_claiming=False, donor=None)
