"""Takes a call to the member that it belongs to: this one, one that it names, the primary, or the one with its key."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agent.api.routes import Place, Route
from agent.client import MEMBER_HEADER, Reply
from agent.cluster.operations.commands import Commands
from agent.cluster.operations.directory import KeyedCall, OperationDirectory
from agent.cluster.operations.runner import OperationRunner
from agent.cluster.peers.forwarding import GENERATED_KEY_PREFIX, Forwarder
from agent.rules.keys import check_same_request
from agent.system import clock
from agent.wire.errors import Code, Refusal
from agent.wire.keys import KeyedOperation
from agent.wire.operations import Operation, Request, State

_POLL_SECONDS = 0.2
_HTTP_STATUS = {State.SUCCEEDED: 200, State.RUNNING: 202, State.FAILED: 500}


@dataclass(frozen=True)
class ChangingCall:
    route: Route
    request: Request
    key: str | None
    deadline: float
    """Until when the caller waits for the operation."""
    is_forwarded: bool

    @property
    def keyed(self) -> KeyedCall:
        assert self.key
        return KeyedCall(self.key, self.route.path, self.request)


@dataclass(frozen=True)
class Answer:
    member: str
    """Whose answer it is."""
    status: int
    body: Any


class Dispatcher:
    def __init__(
        self,
        name: str,
        commands: Commands,
        operations: OperationRunner,
        directory: OperationDirectory,
        forwarder: Forwarder,
    ) -> None:
        self._name = name
        self._commands = commands
        self._operations = operations
        self._directory = directory
        self._forwarder = forwarder

    async def read_from(self, member: str, path: str) -> Answer | None:
        """None if that is this member."""
        to = await self._forwarder.find_member(member)
        return _relayed(await self._forwarder.read(to, path)) if to else None

    async def find_operation(self, operation_id: str, *, is_forwarded: bool) -> Answer:
        member, operation = await self._directory.by_id(operation_id, asks_others=not is_forwarded)
        return Answer(member, 200, operation.model_dump(mode="json"))

    async def operate(self, call: ChangingCall) -> Answer:
        request, key = call.request, call.key
        if key and (found := await self._directory.from_sources(key)):
            return await self._follow(call, found)
        may_forward = request.forward or (call.route.is_always_forwarded and request.member is None)
        if may_forward and not call.is_forwarded and (answer := await self._forward(call)):
            return answer
        if not self._must_claim_key(call):
            return await self._run_here(call)
        async with self._directory.claiming(call.keyed) as found:
            if not found:
                return await self._run_here(call)
        return await self._follow(call, found)

    def _must_claim_key(self, call: ChangingCall) -> bool:
        key, request = call.key, call.request
        if not key or key.startswith(GENERATED_KEY_PREFIX) or call.route.is_between_members:
            return False
        # The guard alone keeps a call from taking effect on a second member.
        is_guarded = request.member is not None and not request.forward and not call.is_forwarded
        return not is_guarded and request.member in (None, self._name) and not self._operations.knows(key)

    async def _forward(self, call: ChangingCall) -> Answer | None:
        """None if the call is for this member."""
        forwarder, request = self._forwarder, call.request
        if request.member is None and call.route.place is not Place.PRIMARY:
            return None
        try:
            to = await (forwarder.find_primary() if request.member is None else forwarder.find_member(request.member))
        except Refusal:
            # The first call may be the very reason why there is no primary now.
            if call.key and (found := await self._directory.by_key(call.keyed)):
                return await self._follow(call, found)
            raise
        return _relayed(await forwarder.operate(to, call.route.path, request, call.key, call.deadline)) if to else None

    async def _run_here(self, call: ChangingCall) -> Answer:
        route, request = call.route, call.request.model_copy(update={"forward": False})
        run = self._commands.submit(route.name, request, call.key, is_forwarded=route.is_between_members)
        # A refusal is a 409 however short the wait.
        await run.changed.until(lambda: run.is_accepted or run.is_over, None)
        await run.changed.until(lambda: run.is_over, max(0, call.deadline - clock.now()))
        if call.key:
            await self._operations.flush()
        return _outcome(self._name, run.operation, is_refusal=run.is_refusal)

    async def _follow(self, call: ChangingCall, found: KeyedOperation) -> Answer:
        """Answers a repeated call with the operation that its key started."""
        must_be_on = call.request.member if call.route.place is Place.MEMBER else None
        check_same_request(found, call.route.name, call.request, must_be_on=must_be_on)
        while found.operation.state is State.RUNNING and (left := call.deadline - clock.now()) > 0:
            await asyncio.sleep(min(left, _POLL_SECONDS))
            with suppress(Refusal):
                found = await self._directory.by_key(call.keyed) or found
        return _outcome(found.member, found.operation, is_refusal=found.is_refusal)


def _relayed(reply: Reply) -> Answer:
    return Answer(reply.headers[MEMBER_HEADER], reply.status, reply.body)


def _outcome(member: str, operation: Operation, *, is_refusal: bool) -> Answer:
    if is_refusal and operation.error:
        raise Refusal(next((c for c in Code if c == operation.error.code), Code.FAILED), operation.error.message)
    return Answer(member, _HTTP_STATUS[operation.state], operation.model_dump(mode="json"))
