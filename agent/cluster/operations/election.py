"""What a candidacy leaves to its kind of election: how votes are cast, and how the role is acquired."""

from collections.abc import Collection, Sequence
from typing import Protocol

from agent.cluster.control.plane import ControlPlane, NameStep
from agent.cluster.ledger import Ledger
from agent.cluster.peers.registry import PeerRegistry
from agent.rules.intent import Promotion
from agent.rules.lease import LeaseRecord
from agent.wire.peer import Report, VoteRequest


class Election(Protocol):
    """Each method raises `Refusal` or another `OperationalError` if the candidate cannot go on."""

    async def check_candidacy(self, answers: Sequence[Report]) -> None: ...

    async def cast_own_vote(self, request: VoteRequest) -> None: ...

    async def ask_for_vote(self, address: str, request: VoteRequest, timeout: float) -> Report: ...

    def check_voters(self, me: Report, voters: Sequence[Report]) -> None:
        """Beyond what `agent.rules.successor` demands of every election."""

    async def acquire(
        self, timeline: int, voters: Collection[str], record: LeaseRecord | None, step: NameStep
    ) -> None: ...

    def describe(self, promotion: Promotion) -> Promotion:
        """For the history."""


class OrdinaryElection:
    """The last primary has stopped writing, as far as the control plane can tell."""

    def __init__(self, control: ControlPlane, peers: PeerRegistry, ledger: Ledger) -> None:
        self._control = control
        self._peers = peers
        self._ledger = ledger

    async def check_candidacy(self, answers: Sequence[Report]) -> None:
        await self._control.check_candidacy(answers)

    async def cast_own_vote(self, request: VoteRequest) -> None:
        self._ledger.cast_vote(request)

    async def ask_for_vote(self, address: str, request: VoteRequest, timeout: float) -> Report:
        return await self._peers.call(address, "/peer/v1/pledge", request, Report, timeout)

    def check_voters(self, me: Report, voters: Sequence[Report]) -> None:
        pass

    async def acquire(self, timeline: int, voters: Collection[str], record: LeaseRecord | None, step: NameStep) -> None:
        await self._control.acquire_by_election(timeline, voters, record, step)

    def describe(self, promotion: Promotion) -> Promotion:
        return promotion
