"""What this member should be. It is on disk before anything acts on it, so a retry is the same as a first attempt."""

from typing import Literal

from pydantic import ConfigDict, Field

from agent.wire.base import Model
from agent.wire.peer import Reservation
from agent.wire.status import Role

_LINEAGE_KEPT = 32


class Handover(Model):
    """The candidate may have been asked to take over, so this primary must not resume on its own."""

    id: str
    name: str
    address: str


class Intent(Model):
    # What a later release adds survives a return to this one.
    model_config = ConfigDict(extra="allow")

    role: Role | None = None
    upstream: str | None = None
    chosen_on_timeline: int = 0
    """A caller chose the upstream on this timeline; a failover ends that choice."""
    is_fenced: bool = False
    handover: Handover | None = None
    reinit: Literal["set_aside", "discard"] | None = None
    is_rewinding: bool = False
    """pg_rewind may have begun to write, and the data is worthless unless it finishes."""
    system_id: str | None = None
    volume: str = ""
    """Tells this member from a namesake with another volume."""
    reserved: Reservation = Field(default_factory=Reservation)
    led_timeline: int = 0
    """The last timeline this data was the primary of."""
    lineage: dict[int, str] = Field(default_factory=dict)
    """A mark for each timeline. Two promotions from one position leave equal history files, but not equal marks."""
    revoked: tuple[str, ...] = ()
    """Handovers to this member that it must never obey."""
    took_over: str | None = None
    """The last handover that it did obey."""
    lost_wal: tuple[int, int] | None = None
    """This data was written up to that timeline and position, and came back with less."""
    is_diverged: bool = False
    """This replica has other WAL than its primary on one timeline, and waits for a person."""
    has_stray_wal: bool = False
    """This data took writes apart from the cluster: it was promoted by hand, or is a copy that was run elsewhere."""

    def replace(self, **changes: object) -> "Intent":
        return self.model_copy(update=changes)

    def following(self, upstream: str | None, chosen_on_timeline: int = 0) -> "Intent":
        return self.replace(role=Role.REPLICA, upstream=upstream, chosen_on_timeline=chosen_on_timeline, handover=None)

    def leading(self, timeline: int, name: str, mark: str) -> "Intent":
        lineage = dict(sorted((self.lineage | {timeline: mark}).items())[-_LINEAGE_KEPT:])
        reserved = max(self.reserved, Reservation(timeline=timeline, by=name), key=lambda held: held.timeline)
        leading = self.replace(
            role=Role.PRIMARY, upstream=None, led_timeline=timeline, lineage=lineage, reserved=reserved
        )
        return leading.replace(lost_wal=None, is_diverged=False, has_stray_wal=False)

    @property
    def wants_writes(self) -> bool:
        return self.role is Role.PRIMARY and not self.handover and not self.is_fenced
