"""The bodies of the POST routes, and the operations that they start."""

from enum import StrEnum
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from agent.wire.address import normal_address
from agent.wire.base import Model
from agent.wire.errors import Problem
from agent.wire.warnings import StatusWarning

Address = Annotated[str, AfterValidator(normal_address)]


class Request(Model):
    """Unknown keys are refused, so that a misspelt precondition is never ignored."""

    model_config = ConfigDict(extra="forbid", strict=True)

    member: str | None = None
    """Refuse unless the call reached the member of this name; with `forward`, pass it on to that member."""
    expected_timeline: int | None = Field(None, alias="expectedTimeLineID", ge=0)
    """Refuse unless the member is on this timeline."""
    forward: bool = False
    """Pass the call on to `member`, or to the primary if none is named and the call belongs there."""

    @model_serializer(mode="wrap")
    def _without_unused_forward(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """The first release refuses the key."""
        return {key: value for key, value in serialize(self).items() if key != "forward" or value}


class PromoteRequest(Request):
    force: bool = False
    """Promote even if a primary is alive or unreachable, and accept the loss. Never overrides the Lease."""


class DemoteRequest(Request):
    primary: Address
    """The member to follow."""


class ClusterDemoteRequest(Request):
    force: bool = False
    """Follow the source even if that discards what this cluster wrote."""


class SwitchoverRequest(Request):
    candidate: str | None = None
    """A name or an address. Left out, the best replica is picked."""


class ReinitRequest(Request):
    discard: bool = False
    """Delete the data, and earlier copies, instead of setting it aside."""


class PauseRequest(Request):
    seconds: float | None = Field(None, gt=0, le=366 * 86400)
    """Resume by itself after this long. Left out, the pause has no end."""


class ForgetRequest(Request):
    name: str = Field(min_length=1, max_length=63)
    """The member that is gone."""


class ClusterRestartRequest(Request):
    pending_only: bool = False
    """Restart only the members that have settings waiting for it."""


class State(StrEnum):
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


class TimedStep(Model):
    name: str
    seconds: float


class Operation(Model):
    id: str
    kind: str
    state: State
    started_at: str
    steps: list[TimedStep]
    error: Problem | None = None
    result: dict[str, Any] | None = None
    """What came of it, such as the new `primary`, or a reload's `applied` and `pendingRestart`."""
    warnings: list[StatusWarning] = Field(default_factory=list)
    """The warnings that the member had after the operation and not before it, and those that it caused elsewhere."""
