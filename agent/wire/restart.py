"""A restart of the whole cluster: its record in the shared state, and what members tell each other meanwhile."""

from pydantic import Field

from agent.wire.base import Model
from agent.wire.peer import Report


class Mark(Model):
    """How far one member has come. Only that member changes it, and the higher `serial` holds."""

    serial: int = 0
    has_turn: bool = False
    restarts: tuple[tuple[int, float], ...] = ()
    """Each of its completed restarts: its place among all of them, and its seconds."""


class RestartEnd(Model):
    error: str | None = None
    is_fault_of_settings: bool = False
    """The settings may be the cause, so they are not tried again unasked."""
    skipped: dict[str, str] = Field(default_factory=dict)
    """Why, by member."""


class RestartPlan(Model):
    id: str
    """That of the operation."""
    serial: int
    started_at: str
    asked: str
    """The member that took the request."""
    key: str | None = None
    signature: str = ""
    pending_only: bool = False
    is_automatic: bool = False
    settings_digest: str = ""
    """Of the settings that waited for it."""
    absent: tuple[str, ...] = ()
    """Members that did not answer at the start, and are not waited for."""
    blocks_commits: bool = False
    marks: dict[str, Mark] = Field(default_factory=dict)
    """By member."""
    end: RestartEnd | None = None


class RestartStateRequest(Model):
    reload: bool = False
    """Read the settings again first."""


class RestartState(Model):
    """One member's part in the decision."""

    report: Report
    is_well: bool = False
    """It runs, has read its loaded settings, and takes writes or follows a primary."""
    is_changing_roles: bool = False
    is_delayed: bool = False
    confirming: tuple[str, ...] = ()
    """On the primary: the replicas that confirm its commits now."""
    settings_error: str | None = None
    parameters: dict[str, str] = Field(default_factory=dict)
    """A hash of each value in `parameters`."""
    pending: tuple[str, ...] = ()
    """The settings that wait for a restart."""
    running_limits: dict[str, int] = Field(default_factory=dict)
    """Of the limits that standbys share with their primary."""
    configured_limits: dict[str, int] = Field(default_factory=dict)
    replayed_limits: dict[str, int] = Field(default_factory=dict)
    """The primary's, as far as this member has replayed. A standby cannot start with less."""

    @property
    def name(self) -> str:
        return self.report.name
