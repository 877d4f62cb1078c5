"""After pg_upgrade, which gives the data a new system ID. Without a record of that, it would be another cluster's.

The record names the old system ID and where its WAL ended. Whatever has gone further took writes that the upgraded
data lacks, and is neither replaced nor overruled.
"""

from collections.abc import Iterable

from agent.rules.lease import LeaseRecord
from agent.wire.peer import Report, Upgrade


def _covers(upgrade: Upgrade, timeline: int, position: int) -> bool:
    return (timeline, position) <= (upgrade.timeline, upgrade.position)


def record_after(upgrade: Upgrade | None, record: LeaseRecord) -> LeaseRecord:
    """The Lease's record, as the upgraded member is to read it. That of the old data then counts for nothing."""
    if not upgrade or record.system_id != upgrade.system_id or not _covers(upgrade, record.timeline, record.position):
        return record
    return LeaseRecord(is_released=record.is_released, lock_id=record.lock_id)


def why_old_cluster_goes_on(me: Report, answers: Iterable[Report]) -> str | None:
    """For the upgraded member, before it first opens."""
    if not (upgrade := me.upgrade) or me.led_timeline:
        return None
    for other in answers:
        if other.system_id == upgrade.system_id and (
            other.may_write or not _covers(upgrade, other.timeline, other.replayed)
        ):
            return (
                f"{other.name} has gone on with the data from before the upgrade, and may have commits that this "
                "member lacks; upgrade that member instead, or stop it and run `pgpod promote --force` here"
            )
    return None


def upgraded_primary(me: Report, others: Iterable[Report], major: int) -> Report | None:
    """The primary that has all of this replica's data, under a new system ID. `major` is of this member's programs."""
    for other in others:
        upgrade = other.upgrade
        is_successor = other.is_primary and upgrade and (upgrade.system_id, upgrade.major) == (me.system_id, major)
        if upgrade and is_successor and not me.may_write and _covers(upgrade, me.timeline, me.replayed):
            return other
    return None


def describe_old_data(data_major: int, major: int) -> str:
    return (
        f"PGDATA holds PostgreSQL {data_major} data, and this member runs {major}; it is set aside and cloned once a "
        f"primary runs that `pgpod record-upgrade` was run on; if no upgrade is meant, go back to {data_major}"
    )
