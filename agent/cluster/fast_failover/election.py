"""An election against one version of a Lease that is still held."""

from collections.abc import Collection, Sequence

from agent.cluster.control.lease import LeaseControlPlane
from agent.cluster.control.plane import NameStep
from agent.cluster.fast_failover.voter import Voter
from agent.cluster.peers.registry import PeerRegistry
from agent.rules import fast_failover as rules
from agent.rules import history
from agent.rules.intent import Promotion
from agent.rules.lease import LeaseRecord
from agent.wire.errors import Code, Refusal
from agent.wire.peer import DetachRequest, Report, VoteRequest


class FastElection:
    """An `Election`."""

    def __init__(
        self, control: LeaseControlPlane, peers: PeerRegistry, voter: Voter, version: str, silence: float
    ) -> None:
        self._control = control
        self._peers = peers
        self._voter = voter
        self._version = version
        self._silence = silence

    async def check_candidacy(self, answers: Sequence[Report]) -> None:
        self._voter.check(self._version)

    async def cast_own_vote(self, request: VoteRequest) -> None:
        await self._voter.detach(DetachRequest(vote=request, lease_version=self._version))

    async def ask_for_vote(self, address: str, request: VoteRequest, timeout: float) -> Report:
        body = DetachRequest(vote=request, lease_version=self._version)
        return await self._peers.call(address, "/peer/v1/detach", body, Report, timeout)

    def check_voters(self, me: Report, voters: Sequence[Report]) -> None:
        if not rules.has_quorum(self._voter.check(self._version), [me, *voters]):
            raise Refusal(Code.NO_QUORUM, "too few replicas are left for a fast failover; the Lease must run out")

    async def acquire(self, timeline: int, voters: Collection[str], record: LeaseRecord | None, step: NameStep) -> None:
        await self._control.acquire_while_held(timeline, self._version, self._voter.check(self._version), step)

    def describe(self, promotion: Promotion) -> Promotion:
        return history.of_fast_failover(promotion, self._silence)
