"""An operator's URL as the control plane. It names the primary and the members; the rest is as without one."""

import logging
import math

from agent.cluster.control.static import StaticControlPlane
from agent.cluster.peers.registry import PeerRegistry
from agent.cluster.replication.synchronous import SynchronousReplicas
from agent.control.interfaces import Network
from agent.control.operator import OperatorAnswer, ask_operator
from agent.member.member import Member
from agent.rules import timings
from agent.rules.control import ControlView
from agent.system import clock
from agent.system.waiting import Backoff, TaskOwner
from agent.wire.errors import OperationalError

log = logging.getLogger(__name__)


class OperatorControlPlane(StaticControlPlane):
    def __init__(
        self, member: Member, peers: PeerRegistry, synchronous: SynchronousReplicas, network: Network, tasks: TaskOwner
    ) -> None:
        super().__init__(member, peers, synchronous)
        self._network = network
        self._tasks = tasks
        self._answer = OperatorAnswer(primary=None)
        self._answered_at = -math.inf
        self._error: str | None = "no answer has come yet"
        self._backoff = Backoff(0.1, 5)

    def view(self) -> ControlView:
        named, system_id = self._answer.primary, self._answer.system_id
        return ControlView(
            has_operator=True,
            unavailable=self._error and f"waiting for the operator: {self._error}",
            system_id=str(system_id) if system_id else None,
            named_primary=named,
            names_me=named is not None and self._peers.is_me(named),
        )

    async def refresh(self, *, is_waiting: bool) -> float | None:
        member, observer = self._member, self._member.observer
        # The controller's timer may fire a little early.
        if not self._error and clock.now() - self._answered_at < 0.9 * (timings.RETRY if is_waiting else self.interval):
            return None
        try:
            answer = await ask_operator(
                self._network, member.settings, member.secrets, observer.system_id, observer.timeline
            )
        except OperationalError as error:
            if str(error) != self._error:
                log.warning("asking the control plane: %s", error)
            self._error = str(error)
            return self._backoff.next_delay()
        self._answer, self._answered_at, self._error = answer, clock.now(), None
        self._backoff.reset()
        if self._peers.set_listed([*answer.members, answer.primary]):
            self._tasks.start(self._peers.ask())
        return None
