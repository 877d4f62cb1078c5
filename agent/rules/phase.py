"""Why a member waits. It is worked out from the last decisions each time, so it can never be left over."""

from agent.rules.control import StartDecision
from agent.rules.upstream import Upstream
from agent.rules.wal import Position
from agent.wire.lsn import format_lsn
from agent.wire.status import Phase, Role


def why_waiting(
    role: Role | None, start_decision: StartDecision, upstream: Upstream, *, is_permitted: bool, loss: str = ""
) -> tuple[Phase, str] | None:
    """`loss` is from `describe_loss`."""
    if is_permitted:
        return None
    decided = (start_decision.phase, start_decision.reason) if start_decision.reason else None
    is_started_replica = role is Role.REPLICA and start_decision.may_start
    if upstream.failure and (is_started_replica or not decided or start_decision.phase is not Phase.FAILED):
        return Phase.FAILED, upstream.failure
    if upstream.primary and start_decision.may_start:
        return None
    if is_started_replica and upstream.absence:
        return Phase.WAITING_FOR_PEERS, loss + (start_decision.reason or upstream.absence)
    return None if is_started_replica else decided


def describe_loss(lost_wal: Position | None, *, is_wal_reset: bool) -> str:
    if is_wal_reset:
        return (
            "pg_resetwal has discarded this member's WAL, so it waits for a replica to take over, and then sets "
            "its data aside and clones; if no other copy is left, delete intent.json in its state directory and "
            "restart: "
        )
    if lost_wal:
        return (
            f"this former primary lacks WAL that it wrote up to {format_lsn(lost_wal[1])}, so it takes no writes until "
            "a replica has taken over, or `pgpod promote --force` accepts the loss: "
        )
    return ""
