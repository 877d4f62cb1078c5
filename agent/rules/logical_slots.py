"""Which logical slots survive a change of roles, and which replicas their consumers wait for.

PostgreSQL 17 copies the slots that have `failover` to its standbys. No rule here makes or moves a slot, since one that
is made anew on a successor would skip changes in silence.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from agent.wire.logical import LogicalSlot
from agent.wire.peer import Report

STALL_SECONDS = 5
"""Consumers wait this long for a replica that receives nothing."""
REPLACE_SECONDS = 30
"""A former primary's own slot may keep other slots from being copied for this long."""
UNREAD_SECONDS = 60
"""A consumer has this long to come back, as it must after each change of primary, before its slot is warned of."""
_COPY_SECONDS = 1
_IDLE_CONSUMER_SECONDS = 5
# A new copy needs up to two confirmations, which consumers commonly send every 10 s.
_CONSUMER_SECONDS = 25
_XIDS = 1 << 32


@dataclass(frozen=True)
class SlotDirections:
    awaited: tuple[str, ...] = ()
    """The members whose slots are in `synchronized_standby_slots`, if this member is or becomes the primary."""
    stale: frozenset[str] = frozenset()
    """This replica's slots that follow none of the primary's."""

    def mark_stale(self, slots: Iterable[LogicalSlot]) -> tuple[LogicalSlot, ...]:
        return tuple(slot.model_copy(update={"is_stale": True}) if slot.name in self.stale else slot for slot in slots)


def failover_slots(slots: Iterable[LogicalSlot] | None) -> dict[str, LogicalSlot]:
    return {slot.name: slot for slot in slots or () if slot.is_failover and slot.is_usable}


def missing_slots(primary: Iterable[LogicalSlot] | None, replica: Report) -> list[str]:
    """The primary's failover slots that a promotion of the replica would lose."""
    return sorted(failover_slots(primary).keys() - failover_slots(replica.logical_slots).keys())


def copies_behind(primary: Iterable[LogicalSlot] | None, replica: Iterable[LogicalSlot] | None) -> list[str]:
    """The failover slots that the replica has yet to copy, to move on, or to drop as the primary has."""
    theirs = failover_slots(primary)
    copies = {name: copy.confirmed for name, copy in failover_slots(replica).items() if copy.is_synced}
    behind = {name for name, slot in theirs.items() if copies.get(name, -1) < slot.confirmed}
    return sorted(behind | (copies.keys() - theirs.keys()))


def stale_slots(
    own: Iterable[LogicalSlot], primary: Iterable[LogicalSlot] | None, *, is_copying: bool, replaces_own: bool
) -> frozenset[str]:
    """Of a replica. `primary` is None if no primary has told of its slots.

    A slot that has a reader is not stale, since PostgreSQL 16 can decode on a standby.
    """
    followed = None if primary is None else failover_slots(primary)

    def is_stale(slot: LogicalSlot) -> bool:
        if slot.is_synced:
            return not is_copying
        is_to_be_replaced = is_copying and replaces_own and slot.is_failover
        return not slot.is_active and not (is_to_be_replaced and (followed is None or slot.name in followed))

    return frozenset(slot.name for slot in own if is_stale(slot))


def slots_to_replace(
    own: Iterable[LogicalSlot], primary: Iterable[LogicalSlot], seconds_streaming: float
) -> list[LogicalSlot]:
    """A former primary's own slots, which must go before PostgreSQL copies any of the new primary's.

    Only a slot that lives on at the primary is dropped. A copy cannot begin before the slot that it replaces, so until
    the primary's has come that far, the old one is the better to have. It is kept unless it holds up other slots.
    """
    theirs = failover_slots(primary)
    left = [s for s in own if s.is_failover and not s.is_synced and not s.is_active and s.name in theirs]
    ahead = [slot for slot in left if not slot.is_invalid and _is_ahead(slot, theirs[slot.name])]
    holds_up_others = len(theirs) > len(ahead) and seconds_streaming > REPLACE_SECONDS
    return left if not ahead or holds_up_others else []


def _is_ahead(slot: LogicalSlot, other: LogicalSlot) -> bool:
    return slot.restart > other.restart or 0 < (slot.catalog_xmin - other.catalog_xmin) % _XIDS < _XIDS // 2


@dataclass(frozen=True)
class Awaited:
    """The replicas that must have WAL before a consumer gets it, so that no consumer is ahead of a successor."""

    progressed_at: Mapping[str, float] = field(default_factory=dict)
    """When each last received WAL, or had all there was."""
    flushed: Mapping[str, int] = field(default_factory=dict)
    position: int = 0
    """The primary's, at the last check."""


def await_all(candidates: Iterable[str], now: float) -> Awaited:
    """For a new primary, which has yet to see who follows it."""
    return Awaited(dict.fromkeys(candidates, now))


def next_awaited(
    before: Awaited, candidates: Collection[str], flushed: Mapping[str, int], position: int, required: int, now: float
) -> Awaited:
    """A replica is awaited from when it has caught up until it stands still. A slow one stays, and slows consumers.

    `required` replicas confirm each commit. As many stay awaited whatever they do, since consumers must not get
    commits that nobody has confirmed.
    """
    progressed_at = {name: moment for name, moment in before.progressed_at.items() if name in candidates}
    for name in flushed.keys() & candidates:
        has_moved = name in progressed_at and flushed[name] > before.flushed.get(name, math.inf)
        if has_moved or flushed[name] >= (before.position or position):
            progressed_at[name] = now
    ranked = sorted(candidates, key=lambda name: (-progressed_at.get(name, -math.inf), name))
    moving = [name for name in ranked if now - progressed_at.get(name, -math.inf) < STALL_SECONDS]
    kept = ranked[: max(required, len(moving))]
    return Awaited({name: progressed_at.get(name, -math.inf) for name in kept}, flushed, position)


@dataclass(frozen=True)
class UnreadSlots:
    """Since when each of a primary's slots has stood still with no reader, by name, position and timeline."""

    since: Mapping[tuple[str, int, int], float] = field(default_factory=dict)

    def after(self, slots: Iterable[LogicalSlot], timeline: int, now: float) -> "UnreadSlots":
        keys = ((slot.name, slot.confirmed, timeline) for slot in slots if not slot.is_active)
        return UnreadSlots({key: self.since.get(key, now) for key in keys})

    def is_abandoned(self, slot: LogicalSlot, timeline: int, now: float) -> bool:
        since = self.since.get((slot.name, slot.confirmed, timeline), now)
        return slot.is_usable and not slot.is_active and now - since >= UNREAD_SECONDS


def lost_slots(previous: Iterable[LogicalSlot], own: Sequence[LogicalSlot], stale: Collection[str]) -> list[str]:
    """The last primary's slots that did not come through to this one. `stale` is what it had as a replica."""
    kept = {slot.name for slot in own if not slot.is_temporary and slot.name not in stale}
    return sorted(slot.name for slot in previous if slot.is_usable and slot.name not in kept)


def seconds_to_wait_for_copies(slots: Sequence[LogicalSlot], candidate: Report, *, is_exiting: bool) -> float:
    """Before a switchover. A copy that is behind costs repeated changes, and a missing one costs the slot."""
    behind = copies_behind(slots, candidate.logical_slots)
    if not behind or not candidate.copies_logical_slots:
        return 0
    synced = {name for name, copy in failover_slots(candidate.logical_slots).items() if copy.is_synced}
    uncopied = [slot for slot in slots if slot.name in behind and slot.name not in synced]
    if is_exiting or not uncopied:
        return _COPY_SECONDS
    return _CONSUMER_SECONDS if any(slot.is_active for slot in uncopied) else _IDLE_CONSUMER_SECONDS
