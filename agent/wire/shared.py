"""What belongs to the cluster and to no one member: every member stores it, and they merge their copies."""

from pydantic import ConfigDict, Field

from agent.wire.base import Model
from agent.wire.restart import RestartPlan


class Pause(Model):
    """The last pause or resume. Of two, the one with the higher `serial` holds."""

    serial: int = 0
    is_paused: bool = False
    until: float | None = None
    """In seconds since the epoch; None for no end."""


class Forgotten(Model):
    """A member that was forgotten, or has come back since. Of two, the one with the higher `serial` holds."""

    serial: int = 0
    address: str = ""
    is_forgotten: bool = False


class RoleChange(Model):
    time: str
    """When the new primary took the role, in RFC 3339."""
    kind: str
    """`bootstrap`, `switchover`, `handover` (when a primary was told to stop), `promote` or `failover`."""
    former: str | None = Field(None, alias="from")
    """The primary before; null for the first, or if it is not known."""
    to: str
    """The new primary."""
    timeline: int = Field(alias="timeLineID")
    """The timeline that it began."""
    lsn: str
    """Where that timeline begins."""
    cause: str
    """Why, for people."""
    lost_bytes: int | None = None
    """WAL that the former primary had written past `lsn`; null while that is unknown."""


class RecordedChange(Model):
    change: RoleChange
    former_promotion: str | None = None
    """The promotion ID of the timeline that was left."""


class SharedState(Model):
    # What a later release adds is kept, and passed on.
    model_config = ConfigDict(extra="allow")

    system_id: str | None = None
    pause: Pause = Field(default_factory=Pause)
    forgotten: dict[str, Forgotten] = Field(default_factory=dict)
    """By name."""
    changes: dict[str, RecordedChange] = Field(default_factory=dict)
    """By promotion ID."""
    wal_ends: dict[str, int] = Field(default_factory=dict)
    """Where the WAL of a former primary ended, as it found afterwards. By the ID of its promotion."""
    restarts: dict[str, RestartPlan] = Field(default_factory=dict)
    """The last restarts of the cluster, by ID."""


class HistoryReply(Model):
    changes: list[RoleChange]
    """Newest first."""
