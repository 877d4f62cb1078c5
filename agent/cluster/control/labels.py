"""Keeps the Pods' role labels true, since Services route by them."""

import math

from agent.control.interfaces import Discovery
from agent.control.lease import Lease
from agent.member.member import Member
from agent.system import clock
from agent.system.waiting import PeriodicTask
from agent.wire.status import Role

_INTERVAL_SECONDS = 60
# Two replicas of one name would otherwise overwrite each other's address as fast as the API server answers.
_ADDRESS_PAUSE_SECONDS = 10


class Labels:
    def __init__(self, member: Member, lease: Lease, discovery: Discovery) -> None:
        self._member = member
        self._lease = lease
        self._discovery = discovery
        self._address_written_at = -math.inf
        self.task = PeriodicTask("labelling Pods", self._run_once, _INTERVAL_SECONDS, longest_retry=2)
        member.changed.on_difference(self._circumstances, self.task.wake)

    def _role(self) -> Role:
        """A primary keeps its label while it is fenced, restarts or hands over."""
        return Role.PRIMARY if self._member.permit.is_valid and self._lease.is_mine else Role.REPLICA

    def _circumstances(self) -> object:
        return self._role(), self._discovery.by_name, self._lease.is_held_by_namesake, self._lease.observed is None

    async def _run_once(self) -> float | None:
        # The Pod of this name is then the other agent's, and Services must go on leading there.
        if self._lease.is_held_by_namesake or not self._lease.observed:
            return None
        settings, pods, role = self._member.settings, self._discovery.by_name or {}, self._role()
        # A primary that is cut off cannot take its own label away.
        for name, pod in pods.items():
            if self._role() is Role.PRIMARY and name != settings.name and pod.role == Role.PRIMARY:
                await self._discovery.label(name, Role.REPLICA)
        own = pods.get(settings.name)
        if not own or (own.role, own.address) == (role, settings.own_address):
            return None
        if own.role == role and (left := self._address_written_at + _ADDRESS_PAUSE_SECONDS - clock.now()) > 0:
            return left
        await self._discovery.label(settings.name, role, settings.own_address)
        if own.address != settings.own_address:
            self._address_written_at = clock.now()
        return None
