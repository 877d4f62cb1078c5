"""When a quorum of replicas may replace a silent primary without waiting for its Lease to run out.

Of the N members on record, W replicas confirm each commit. Once N - W replicas have detached, at most W - 1 are left
to the primary, so it can acknowledge no synchronous commit, alive or not; and one of those N - W has every commit that
it did acknowledge. The successor then takes the Lease at the very version by whose record it counted, so the primary
cannot have changed the members or W meanwhile. `detachment.py` says how long the voters stay detached.

Silence decides only whether a failover is worth its cost. No commit depends on that judgement being right.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from agent.rules.lease import LeaseRecord, LeaseView, name_of
from agent.rules.replication import WalSource
from agent.rules.successor import choose
from agent.wire.errors import Code, Refusal
from agent.wire.peer import Report

SETTING = "PGPOD_FAST_FAILOVER"


def why_holder_does_not_allow(members: Collection[str], others: Iterable[Report], *, is_automatic: bool) -> str | None:
    """The holder records in the Lease whether it may be replaced early. `others` are the members that answer."""
    if not is_automatic:
        return "PGPOD_FAILOVER is manual"
    for other in sorted(others, key=lambda report: report.name):
        if other.name in members and SETTING not in other.safety_settings:
            # The first release sends no lock ID.
            return (
                f"{other.name} does not have the setting; give it to every member, and restart them"
                if other.lock_id
                else f"{other.name} runs a release that does not have it; update that member"
            )
    return None


def why_quorum_does_not_allow(record: LeaseRecord) -> str | None:
    wanted = record.synchronous_in_force
    if not wanted:
        return "commits wait for no replica; set PGPOD_SYNCHRONOUS_REPLICAS"
    if record.lowered_to is not None:
        return "the quorum is lowered; bring the missing replicas back"
    if record.synchronous != wanted:
        return "the quorum is being changed"
    if len(record.members) < wanted + 2:
        return (
            f"a successor could not commit, since that takes {wanted + 2} members and the Lease records "
            f"{len(record.members)}; add a replica, or bring one back"
        )
    return None


def is_allowed(record: LeaseRecord | None) -> bool:
    """Whether the holder that wrote this record may be replaced early."""
    if not record or not record.fast_failover or record.is_released or why_quorum_does_not_allow(record):
        return False
    # Otherwise the holder has yet to begin the timeline that it took the Lease for.
    return record.reserved == record.timeline


def primary_to_watch(name: str, lease: LeaseView, source: WalSource | None) -> WalSource | None:
    """For a replica that streams from `source`, or did until that went silent."""
    record = lease.record
    if not record or not source or not is_allowed(record) or name not in record.members:
        return None
    return source if (source.name, source.timeline) == (name_of(record.leader), record.timeline) else None


@dataclass(frozen=True)
class Silence:
    """What one replica has heard of the primary."""

    has_ignored_probes: bool
    """Neither its agent nor a new connection to its PostgreSQL has answered for the length of the setting."""
    seconds_since_wal_message: float
    seconds_since_renewal: float


def is_suspected(silence: Silence, limit: float) -> bool:
    """A primary that is too busy for a new connection still sends WAL."""
    has_signs_of_life = min(silence.seconds_since_wal_message, silence.seconds_since_renewal) < limit
    return silence.has_ignored_probes and not has_signs_of_life


def check_may_take_part(me: Report, lease: LeaseView, version: str, *, is_automatic: bool) -> LeaseRecord:
    """As the candidate or as a voter, against that version of the Lease. Returns its record, or raises `Refusal`."""
    observed, record = lease.observed, lease.record
    if not observed or not record or observed.version != version or observed.is_from_backup:
        raise Refusal(Code.BUSY, f"{me.name} sees another version of the Lease")
    if not is_allowed(record):
        raise Refusal(Code.PRIMARY_UNREACHABLE, "the Lease allows no fast failover now")
    if not is_automatic or me.is_paused:
        raise Refusal(Code.NOT_READY, f"{me.name} takes part in no automatic failover now")
    is_of_this_primary = (me.system_id, me.timeline) == (record.system_id, record.timeline)
    if not is_of_this_primary or me.name not in set(record.members) - {name_of(record.leader)}:
        raise Refusal(Code.NOT_READY, f"{me.name} confirms no commit of this primary")
    return record


def members_needed(record: LeaseRecord) -> int:
    """Enough to leave the primary too few replicas, and to give the successor enough. It counts itself."""
    return max(len(record.members) - record.synchronous, record.synchronous + 1)


def has_quorum(record: LeaseRecord, agreeing: Sequence[Report]) -> bool:
    replicas = set(record.members) - {name_of(record.leader)}
    return len({report.name for report in choose(agreeing, replicas)}) >= members_needed(record)


def has_enough_replicas(record: LeaseRecord, name: str, heard: Iterable[str]) -> bool:
    """For the holder. Every quorum that could replace it includes one of any W replicas."""
    return len(set(heard) & set(record.members) - {name}) >= record.synchronous
