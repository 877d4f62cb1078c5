"""Keeps the Pods' labels true, since Services route by them."""

from agent.cluster.tenure import Tenure
from agent.member.state import Member
from agent.system.waiting import PeriodicTask
from agent.wire.status import Role

_INTERVAL_SECONDS = 60


class Labels:
    def __init__(self, member: Member, tenure: Tenure) -> None:
        self._member = member
        self._tenure = tenure
        self.task = PeriodicTask("labelling Pods", self._label, _INTERVAL_SECONDS, longest_retry=2)
        member.changed.on_difference(self._circumstances, self.task.wake)

    def _is_leading(self) -> bool:
        member = self._member
        return member.intent.role is Role.PRIMARY and member.has_consent and self._tenure.lease.is_mine

    def _circumstances(self) -> object:
        lease = self._tenure.lease
        return self._is_leading(), self._tenure.pods.by_name, lease.is_a_namesakes, lease.seen is None

    async def _label(self) -> None:
        settings, pods = self._member.settings, self._tenure.pods
        # The Pod of this name is then the other agent's, and Services must go on leading there.
        if self._tenure.lease.is_a_namesakes or not self._tenure.lease.seen:
            return
        by_name = pods.by_name or {}
        role = Role.PRIMARY if self._is_leading() else Role.REPLICA
        # A primary that is cut off cannot take its own label away.
        for name, pod in by_name.items():
            if self._is_leading() and name != settings.name and pod.role == Role.PRIMARY:
                await pods.label(name, Role.REPLICA)
        own = by_name.get(settings.name)
        if own and (own.role, own.address) != (role, settings.own_address):
            await pods.label(settings.name, role, settings.own_address)
