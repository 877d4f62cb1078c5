"""What is said of logical slots that will not survive a change of roles, that did not, or that were left behind.

The messages name members, since an operation's reply may be read far from the member that made it.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

from agent.rules.logical_slots import failover_slots, missing_slots
from agent.wire.logical import LogicalSlot
from agent.wire.peer import Report
from agent.wire.warnings import StatusWarning, WarningCode

_START_OVER = "its consumer needs a new slot and a new copy of the data"


def why_no_copy(slot: str, replica: Report) -> str:
    if not replica.is_candidate and not replica.copies_logical_slots:
        return f"{replica.name} is no candidate, and copies no slots"
    if not replica.copies_logical_slots and (replica.is_standby or replica.logical_slots is not None):
        return f"{replica.name} runs an older release, or lacks PGPOD_LOGICAL_SLOTS=failover"
    if not replica.is_streaming:
        return f"{replica.name} is not streaming"
    if any(own.name == slot and own.is_stale for own in replica.logical_slots or ()):
        return f"{replica.name} has a stale slot of that name"
    return f"{replica.name} has no usable copy until the slot's consumer has read on and confirmed it"


def at_risk(
    slots: Iterable[LogicalSlot], candidates: Sequence[Report], unawaited: Collection[str], *, is_on: bool
) -> Iterator[StatusWarning]:
    """For a primary. `candidates` are those that answer, and consumers do not wait for those in `unawaited`."""
    for slot in slots:
        if slot.is_invalid:
            yield StatusWarning(
                code=WarningCode.LOGICAL_SLOT_LOST,
                message=f"PostgreSQL has invalidated the logical slot {slot.name}; drop it, and {_START_OVER}",
            )
        elif slot.is_usable and (risk := _risk(slot, candidates, unawaited, is_on=is_on)):
            yield StatusWarning(code=WarningCode.LOGICAL_SLOT_AT_RISK, message=f"the logical slot {slot.name} {risk}")


def _risk(slot: LogicalSlot, candidates: Sequence[Report], unawaited: Collection[str], *, is_on: bool) -> str | None:
    if not is_on:
        return (
            "will not survive a switchover or a failover, and its consumer would miss changes; from PostgreSQL 17, "
            "set PGPOD_LOGICAL_SLOTS=failover and give the slot the option failover"
        )
    if not slot.is_failover:
        return (
            "was made without the option failover, so it will not survive a switchover or a failover; set that "
            "option on its subscription, or with ALTER_REPLICATION_SLOT"
        )
    lacking = {r.name: why_no_copy(slot.name, r) for r in candidates if missing_slots([slot], r)}
    if lacking:
        return f"would not survive a failover to {' or '.join(lacking)}: {'; '.join(lacking.values())}"
    if unawaited:
        return (
            f"is read without waiting for {' and '.join(sorted(unawaited))}, so a failover to a replica that is away "
            "could leave its consumer ahead, to miss changes; bring that replica back, or forget it"
        )
    return None if candidates else "is not known to have a copy, since no candidate answers; bring one back, or add one"


def stale_copy(slot: LogicalSlot, member: str, *, blocks_copying: bool = False) -> StatusWarning:
    if slot.is_synced:
        remedy = f"fence {member}, delete pg_replslot/{slot.name} from its PGDATA, and unfence it"
    else:
        remedy = f"run on {member}: select pg_drop_replication_slot('{slot.name}')"
    harm = "keeps every slot from being copied there" if blocks_copying else "holds back WAL"
    return StatusWarning(
        code=WarningCode.LOGICAL_SLOT_STALE,
        message=f"the logical slot {slot.name} on the replica {member} follows no slot of the primary, and {harm}; "
        f"once no consumer needs it, {remedy}",
    )


def unread(name: str) -> StatusWarning:
    return StatusWarning(
        code=WarningCode.INACTIVE_SLOT,
        message=f"nothing reads the failover slot {name}, which holds back WAL; point its consumer at the primary, or "
        f"if it has none any more, run: select pg_drop_replication_slot('{name}')",
    )


def not_copied(names: Iterable[str], member: str, error: str) -> StatusWarning:
    return StatusWarning(
        code=WarningCode.LOGICAL_SLOT_STALE,
        message=f"{member} cannot bring its copies of the logical slots {', '.join(names)} up to date: {error}",
    )


def lost(name: str, old: str, new: str, *, has_stale_copy: bool) -> StatusWarning:
    outcome = (
        f"{new} has only a stale slot of that name, which may repeat changes or fail to decode"
        if has_stale_copy
        else f"a slot made anew would skip changes, so {_START_OVER}"
    )
    return StatusWarning(
        code=WarningCode.LOGICAL_SLOT_LOST,
        message=f"the logical slot {name} did not survive the change of primary from {old} to {new}; {outcome}",
    )


def of_switchover(
    primary: str, slots: Sequence[LogicalSlot], successor: Report, replicas: Iterable[Report]
) -> Iterator[StatusWarning]:
    """For the reply of a switchover that succeeds. `replicas` include the successor."""
    carried = failover_slots(successor.logical_slots)
    stale = {slot.name for slot in successor.logical_slots or () if slot.is_stale}
    for slot in slots:
        if slot.is_usable and slot.name not in carried:
            yield lost(slot.name, primary, successor.name, has_stale_copy=slot.name in stale)
    for replica in replicas:
        for slot in replica.logical_slots or ():
            if slot.is_stale and replica.name != successor.name:
                yield stale_copy(slot, replica.name)
    for name in sorted(stale - {slot.name for slot in slots}):
        yield StatusWarning(
            code=WarningCode.LOGICAL_SLOT_STALE,
            message=f"the logical slot {name} was stale on {successor.name}, which is now the primary; it stands where "
            "it was left, and may fail to decode",
        )
