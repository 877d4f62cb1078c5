"""The stored detachment of a fast failover: what it forbids, and when it ends.

A member that votes in a fast failover does so against one version of the Lease, and the candidate may take the Lease at
that version only. The old primary may be alive and permitted to write, so all that keeps it from acknowledging commits
is that the voters take no WAL from it. They therefore go on refusing until the Lease shows that the candidate can no
longer win, or, where it has won, until the old primary's permit has run out.

A stored detachment holds whatever the setting is now, since the member may have been restarted without it.
"""

from enum import Enum, auto

from agent.rules.intent import StoredDetachment
from agent.rules.lease import LeaseRecord, ObservedLease, identity_of
from agent.wire.peer import Report


class Outcome(Enum):
    UNDECIDED = auto()
    """The candidate's write may yet land. No length of time changes that."""
    HOLDER_STAYED = auto()
    """The old holder wrote the Lease first, so the detachment ends at once."""
    MAY_BE_REPLACED = auto()
    """Another took the Lease, or it was deleted or restored. The detachment ends one lease duration later."""


def outcome(detachment: StoredDetachment, observed: ObservedLease) -> Outcome:
    if observed.version == detachment.lease_version:
        return Outcome.UNDECIDED
    record = observed.record
    if not record or not observed.version or observed.is_from_backup:
        return Outcome.MAY_BE_REPLACED
    # Every successor reserves a later timeline with the write by which it takes the Lease.
    has_stayed = record.leader == detachment.holder and record.reserved <= detachment.timeline
    is_later = _is_later(observed.version, detachment.lease_version)
    return Outcome.HOLDER_STAYED if has_stayed and is_later else Outcome.MAY_BE_REPLACED


def is_replaced(primary: Report, record: LeaseRecord | None) -> bool:
    """With fast failover, nobody streams from such a primary. That holds a voter too whose volume was lost since."""
    if not record or record.system_id != primary.system_id:
        return False
    return record.reserved > primary.timeline and record.leader != identity_of(primary.name, primary.volume)


def _is_later(version: str, other: str) -> bool:
    return not (version.isdigit() and other.isdigit()) or int(version) > int(other)
