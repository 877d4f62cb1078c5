"""What members ask each other so that an `Idempotency-Key` starts one operation in the whole cluster."""

from pydantic import Field

from agent.wire.base import Model
from agent.wire.operations import Operation

LONGEST_KEY = 256


class KeyRequest(Model):
    key: str = Field(max_length=LONGEST_KEY)
    claimant: str | None = Field(None, max_length=LONGEST_KEY)
    """The member that means to start an operation under the key. None only asks."""


class KeyedOperation(Model):
    operation: Operation
    member: str
    """The member that runs it, or ran it."""
    signature: str = ""
    """The request without its guards, which a repeat must match."""
    is_refusal: bool = False


class KeyReply(Model):
    name: str
    found: KeyedOperation | None = None
    is_deciding: bool = False
    """This member has a call with the key, and may yet start an operation for it."""
    claimants: tuple[str, ...] = ()
    """The members that have told this one that they mean to use the key."""
