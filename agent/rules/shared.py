"""Changes to the cluster's shared state, and how two copies of it are merged.

No member owns that state, so that it outlives any of them under every control plane. `merge` gives the same result in
any order and however often it is repeated, so all copies that meet become equal. Nothing in it can make two members
write: a member with an old copy only fails over, or fails to, when it should not have.
"""

from collections.abc import Iterable, Mapping

from agent.rules.restart_record import merge_restarts
from agent.wire.errors import Code, Refusal
from agent.wire.lsn import parse_lsn
from agent.wire.peer import Report
from agent.wire.shared import Forgotten, Pause, RecordedChange, RoleChange, SharedState

# The whole state must fit in the body of one call.
CHANGES_KEPT = 64
_FORGOTTEN_KEPT = 32
LONGEST_CAUSE = 200


def for_cluster(state: SharedState, system_id: str | None) -> SharedState:
    """A member that joins another cluster brings no pause and no history along."""
    return state if system_id in (None, state.system_id) else SharedState(system_id=system_id)


def merge(own: SharedState, theirs: SharedState) -> SharedState:
    if own.system_id is None:
        return theirs
    if own.system_id != theirs.system_id:
        return own
    forgotten = {
        name: max((state.forgotten[name] for state in (own, theirs) if name in state.forgotten), key=_forgotten_order)
        for name in {*own.forgotten, *theirs.forgotten}
    }
    ends = {
        key: max(own.wal_ends.get(key, 0), theirs.wal_ends.get(key, 0)) for key in {*own.wal_ends, *theirs.wal_ends}
    }
    known = {
        "pause": later_pause(own.pause, theirs.pause),
        "forgotten": forgotten,
        "changes": theirs.changes | own.changes,
        "wal_ends": ends,
        "restarts": merge_restarts(own.restarts, theirs.restarts),
    }
    return _bounded(own.model_copy(update=(theirs.model_extra or {}) | (own.model_extra or {}) | known))


def _forgotten_order(entry: Forgotten) -> tuple[int, bool, str]:
    """Where two cannot be ordered, the member stays one."""
    return entry.serial, not entry.is_forgotten, entry.address


def _bounded(state: SharedState) -> SharedState:
    """Promotion IDs sort by time."""
    forgotten = sorted(state.forgotten.items(), key=lambda item: (item[1].serial, item[0]))[-_FORGOTTEN_KEPT:]
    changes = sorted(state.changes.items(), key=lambda item: (item[1].change.timeline, item[0]))[-CHANGES_KEPT:]
    ends = sorted(state.wal_ends.items())[-CHANGES_KEPT:]
    return state.model_copy(update={"forgotten": dict(forgotten), "changes": dict(changes), "wal_ends": dict(ends)})


def check_all_share_state(others: Iterable[Report], what: str) -> None:
    if old := sorted(other.name for other in others if other.shared_digest is None):
        raise Refusal(Code.NOT_READY, f"{', '.join(old)} runs a release that knows nothing of {what}; update it first")


# Pausing


def later_pause(one: Pause, other: Pause) -> Pause:
    """Where two cannot be ordered, the longer pause holds."""
    return max(one, other, key=lambda pause: (pause.serial, pause.is_paused, pause.until is None, pause.until or 0))


def is_paused(pause: Pause, wall_time: float) -> bool:
    return pause.is_paused and (pause.until is None or wall_time < pause.until)


def paused(state: SharedState, until: float | None) -> SharedState:
    return with_pause(state, Pause(serial=state.pause.serial + 1, is_paused=True, until=until))


def resumed(state: SharedState) -> SharedState:
    return with_pause(state, Pause(serial=state.pause.serial + 1))


def with_pause(state: SharedState, pause: Pause) -> SharedState:
    later = later_pause(state.pause, pause)
    return state if later is state.pause else state.model_copy(update={"pause": later})


# Forgetting


def with_forgotten(state: SharedState, name: str, address: str, *, is_forgotten: bool) -> SharedState:
    serial = max((entry.serial for entry in state.forgotten.values()), default=0) + 1
    entry = Forgotten(serial=serial, address=address, is_forgotten=is_forgotten)
    return _bounded(state.model_copy(update={"forgotten": state.forgotten | {name: entry}}))


def forgotten_members(state: SharedState) -> dict[str, str]:
    """Their addresses, by name."""
    return {name: entry.address for name, entry in state.forgotten.items() if entry.is_forgotten}


# History


def with_change(state: SharedState, promotion_id: str, recorded: RecordedChange) -> SharedState:
    return _bounded(state.model_copy(update={"changes": {promotion_id: recorded} | state.changes}))


def with_wal_end(state: SharedState, promotion_id: str, end: int) -> SharedState:
    if end <= state.wal_ends.get(promotion_id, 0):
        return state
    return _bounded(state.model_copy(update={"wal_ends": state.wal_ends | {promotion_id: end}}))


def history(state: SharedState) -> list[RoleChange]:
    """Newest first. What a failover lost is known once the former primary is back, and has found its WAL's end."""
    newest_first = sorted(state.changes.items(), key=lambda item: (item[1].change.timeline, item[0]), reverse=True)
    return [_with_loss(recorded, state.wal_ends) for _, recorded in newest_first]


def _with_loss(recorded: RecordedChange, wal_ends: Mapping[str, int]) -> RoleChange:
    change, end = recorded.change, wal_ends.get(recorded.former_promotion or "", 0)
    # A former primary with less than its successor is on an old copy, and cannot tell what it once had.
    if change.lost_bytes is not None or not end or end < parse_lsn(change.lsn):
        return change
    return change.model_copy(update={"lost_bytes": end - parse_lsn(change.lsn)})
