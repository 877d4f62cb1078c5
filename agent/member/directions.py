"""What the cluster tells its member. Each value has one owner, which alone publishes it. None is ever stored."""

from typing import Generic, TypeVar

from agent.rules.control import StartDecision
from agent.rules.logical_slots import SlotDirections
from agent.rules.replication import Detachment, SyncStandbys
from agent.rules.upstream import Upstream
from agent.system.waiting import Notifier

T = TypeVar("T")


class Published(Generic[T]):
    def __init__(self, value: T, changed: Notifier) -> None:
        self.value = value
        self._changed = changed

    def publish(self, value: T) -> None:
        before, self.value = self.value, value
        if value != before:
            self._changed.notify()


class Directions:
    def __init__(self, synchronous_replicas: int, changed: Notifier) -> None:
        self.start_decision = Published(StartDecision(), changed)
        """By the `RoleController`."""
        self.upstream = Published(Upstream(), changed)
        """By the `UpstreamSelector`."""
        self.detachment = Published(Detachment(), changed)
        """By the `Ledger` of votes."""
        self.sync_standbys = Published(SyncStandbys(synchronous_replicas, (), synchronous_replicas), changed)
        """By `SynchronousReplicas`."""
        self.logical_slots = Published(SlotDirections(), changed)
        """By `LogicalSlots`."""
