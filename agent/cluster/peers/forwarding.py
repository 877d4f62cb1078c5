"""Passes a caller's request on to the member that it is meant for."""

import asyncio
from dataclasses import dataclass
from typing import Any

from agent.client import FORWARDED_HEADER, MEMBER_HEADER, CallFailed, Reply
from agent.cluster.peers.registry import PeerRegistry
from agent.cluster.peers.reports import ReportBuilder
from agent.control.interfaces import Network
from agent.member.member import Member
from agent.system import clock, randomness
from agent.wire.errors import Code, Refusal
from agent.wire.operations import Request
from agent.wire.status import Role

GENERATED_KEY_PREFIX = "pgpod-forwarded-"
"""Of a key that only the forwarding member knows, and that so cannot reach a second member."""
_LOCATE_SECONDS = 2
_READ_SECONDS = 10
# A long wait is made of short calls, since a proxy between members may limit each, and a frozen member must be noticed.
_WAIT_SECONDS_PER_CALL = 2
_SILENCE_SECONDS = 8
_DECIDING_SECONDS = 60
_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class Destination:
    name: str
    address: str


class Forwarder:
    def __init__(self, member: Member, peers: PeerRegistry, reports: ReportBuilder, network: Network) -> None:
        self._member = member
        self._name = member.settings.name
        self._peers = peers
        self._reports = reports
        self._network = network

    async def find_member(self, name: str) -> Destination | None:
        """None for this member. Raises `Refusal` unless that one has just answered."""
        if name == self._name:
            return None
        self._check_may_call()
        peers = self._peers
        likely = [peer.address] if (peer := peers.live().get(name)) else None
        result = await peers.ask(likely, _LOCATE_SECONDS)
        if report := result.answers.get(name):
            return Destination(name, peers.source(report).address)
        names = {known.address: known.name for known in peers.known.members}
        names |= {address: last.name for address, last in peers.last_reports(peers.addresses()).items() if last}
        if likely or name in names.values():
            causes = (why for address, why in result.unreachable.items() if likely or names.get(address) == name)
            raise _unreachable(name, next(causes, "another member answers at its address"))
        known = ", ".join(sorted({self._name, *names.values(), *result.answers}))
        if nameless := [address for address in result.unreachable if address not in names]:
            raise Refusal(
                Code.MEMBER_UNREACHABLE,
                f"{name!r:.80} is none of {known}, and {', '.join(nameless)} did not answer; check the name",
            )
        raise Refusal(Code.UNKNOWN_MEMBER, f"no member is named {name!r:.80}; the members are {known}")

    async def find_primary(self) -> Destination | None:
        """None for this member."""
        if self._reports.from_memory().is_leader:
            return None
        self._check_may_call()
        answers = (await self._peers.ask(timeout=_LOCATE_SECONDS)).answers.values()
        if primary := max((one for one in answers if one.is_leader), key=lambda one: one.timeline, default=None):
            return Destination(primary.name, self._peers.source(primary).address)
        if self._member.intent.role is Role.PRIMARY:
            return None
        raise Refusal(Code.NO_PRIMARY, "this call is for the primary, and none answers; read /cluster, and ask again")

    async def read(self, to: Destination, path: str) -> Reply:
        try:
            reply = await self.call("GET", to.address, path, timeout=_READ_SECONDS)
        except CallFailed as error:
            raise _unreachable(to.name, str(error)) from None
        if reply.headers[MEMBER_HEADER] != to.name:
            raise _unreachable(to.name, "another member answers at its address")
        return reply

    async def operate(self, to: Destination, path: str, request: Request, key: str | None, deadline: float) -> Reply:
        """Waits by repeating the call with one key. The guard `member` keeps any other member from obeying it."""
        body = request.model_dump(mode="json", exclude_unset=True, exclude={"forward"}) | {"member": to.name}
        key = key or GENERATED_KEY_PREFIX + randomness.hex_id()
        running: Reply | None = None
        may_have_arrived, heard_at = False, clock.now()
        while True:
            wait = max(0, min(deadline - clock.now(), _WAIT_SECONDS_PER_CALL))
            timeout = wait + _LOCATE_SECONDS
            try:
                reply = await self.call("POST", to.address, f"{path}?wait={wait * 1000:.0f}ms", body, key, timeout)
            except CallFailed as error:
                if error.never_sent and not may_have_arrived:
                    raise _unreachable(to.name, str(error)) from None
                may_have_arrived, is_silent = True, await self._has_fallen_silent(to, clock.now() - heard_at)
                if running and (is_silent or clock.now() >= deadline):
                    return running
                if is_silent:
                    raise Refusal(
                        Code.OUTCOME_UNKNOWN,
                        f"the call was passed on to {to.name}, which did not reply ({error}); it may have been "
                        "obeyed, so read /cluster, or repeat it with the same Idempotency-Key",
                    ) from None
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if reply.status != 202 or clock.now() >= deadline:
                return reply
            running, may_have_arrived, heard_at = reply, True, clock.now()

    async def _has_fallen_silent(self, to: Destination, seconds_without_reply: float) -> bool:
        """A member gives no reply until it has accepted or refused the call, which may take it a while."""
        if _SILENCE_SECONDS <= seconds_without_reply < _DECIDING_SECONDS:
            return to.name not in (await self._peers.ask([to.address], _LOCATE_SECONDS)).answers
        return seconds_without_reply >= _DECIDING_SECONDS

    async def call(
        self,
        method: str,
        address: str,
        path: str,
        body: dict[str, Any] | None = None,
        key: str | None = None,
        timeout: float = _READ_SECONDS,
    ) -> Reply:
        """To a public route. The header makes the other member answer for itself, so no call goes round in a loop."""
        self._check_may_call()
        headers = {FORWARDED_HEADER: self._name} | ({"Idempotency-Key": key} if key else {})
        return await self._network.call(method, address, path, body, timeout=timeout, headers=headers)

    def _check_may_call(self) -> None:
        if not self._peers.may_call:
            raise Refusal(Code.NOT_READY, f"{self._name} calls nobody until its proxy is ready; ask again")


def _unreachable(name: str, cause: str) -> Refusal:
    return Refusal(Code.MEMBER_UNREACHABLE, f"{name} does not answer ({cause}); ask again when it is back")
