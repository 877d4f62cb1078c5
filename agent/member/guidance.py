"""What the cluster tells its member. It is never stored: after a restart, all of it is asked again."""

from dataclasses import dataclass

from agent.rules.replication import WalSource
from agent.wire.status import Phase


@dataclass(frozen=True)
class Guidance:
    may_start: bool = False
    writes_until: float = 0
    """The control plane's consent, as a moment of `time.monotonic`. Infinite without the Lease."""
    may_only_found: bool = False
    """The consent ends once there is data, until the Lease has its system ID on record."""
    waiting: tuple[Phase, str] | None = (Phase.WAITING_FOR_PROXY, "the agent is starting")
    upstream: WalSource | None = None
    primary: WalSource | None = None
    """The live primary, when that is another member."""
    is_detached: bool = False
    """During a change of roles: take no WAL from the upstream or the archive."""
    donor: WalSource | None = None
    """While detached, take it from this member."""
    is_claiming: bool = False
    yet_to_call: tuple[str, ...] = ()
    """The members that have not reached this one by its name yet."""
    synchronous_replicas: int = 0
    """How many replicas confirm a commit, if this one is or becomes the primary."""
    voters: tuple[str, ...] = ()
    """The members whose confirmation of a commit counts, if this one is or becomes the primary."""
