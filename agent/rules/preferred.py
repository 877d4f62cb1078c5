"""`synchronous_mode: preferred`: how far the primary lowers the quorum while replicas are away.

The Lease has a lower number on record before PostgreSQL goes by it. So an election knows how many members it must
hear from, and at zero that it needs the last primary itself.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from agent.rules import timings


@dataclass(frozen=True)
class Lowering:
    to: int | None = None
    """None while the full number holds."""
    short_since: float | None = None
    """Since when fewer replicas are available than commits wait for."""


def is_preferred(own_mode: str, others_modes: Iterable[str]) -> bool:
    """One member's setting must not weaken the cluster, so every candidate that was heard from has to agree."""
    return all(mode == "preferred" for mode in (own_mode, *others_modes))


def available_replicas(
    names: Iterable[str],
    flushed: Mapping[str, int],
    earlier_position: int,
    earlier_flushed: Mapping[str, int],
    was_available: Collection[str],
) -> frozenset[str]:
    """A replica becomes available by catching up, so that commits do not wait for its backlog. It stays so for as
    long as it keeps flushing, since a frozen one keeps its connection."""

    def is_available(name: str) -> bool:
        is_moving = name in was_available and flushed[name] > earlier_flushed.get(name, 0)
        return flushed[name] >= earlier_position or is_moving

    return frozenset(name for name in names if name in flushed and is_available(name))


def next_lowering(current: Lowering, wanted: int, available: int, now: float) -> Lowering:
    """It rises at once, and falls only after a wait, so that a replica's restart does not leave commits unprotected."""
    required = wanted if current.to is None else min(current.to, wanted)
    if available >= required:
        return Lowering(available if available < wanted else None)
    since = now if current.short_since is None else current.short_since
    return Lowering(available) if now - since >= timings.LOWER_QUORUM_AFTER else Lowering(current.to, since)
