"""Logical slots as PostgreSQL shows and stores them, and the SQL that drives their synchronization."""

import signal
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from agent.postgres.session import SqlSession
from agent.system.processes import signal_all
from agent.wire.logical import LogicalSlot
from agent.wire.lsn import parse_lsn

# In a slot's state file, the OID of its database follows a header of 16 bytes and the name. A physical slot has none.
_DATABASE_OID = slice(80, 84)
_SYNC = "select pg_sync_replication_slots()"
_SYNC_SECONDS = 10
_SYNCING = """
select pid, backend_type = 'slotsync worker' as is_worker from pg_stat_activity
where backend_type = 'slotsync worker' or (state = 'active' and application_name = 'pgpod' and query = %s)
"""
_HOLD = "select pg_copy_logical_replication_slot(%s, 'pgpodhold' || md5(%s), true, 'pgoutput')"
SYNC_SESSION_SETTINGS = {"statement_timeout": f"{_SYNC_SECONDS - 1}s"}


def parse_logical_slots(rows: Iterable[Mapping[str, Any]]) -> tuple[LogicalSlot, ...]:
    """From rows of pg_replication_slots, in any version. It leaves out slots that are still being made, and those
    that end with their session."""
    slots = (
        LogicalSlot(
            name=row["slot_name"],
            is_failover=bool(row.get("failover")),
            is_synced=bool(row.get("synced")),
            is_temporary=row["temporary"],
            is_invalid=row["wal_status"] == "lost" or bool(row.get("conflicting") or row.get("invalidation_reason")),
            is_active=row["active"],
            restart=parse_lsn(row["restart_lsn"] or "0/0"),
            confirmed=parse_lsn(row["confirmed_flush_lsn"] or "0/0"),
            catalog_xmin=int(row["catalog_xmin"] or 0),
        )
        for row in rows
        if row.get("synced") or (row["confirmed_flush_lsn"] and not row["temporary"])
    )
    return tuple(sorted(slots, key=lambda slot: slot.name))


def has_logical_slots(pgdata: Path) -> bool:
    with suppress(OSError):
        for file in pgdata.glob("pg_replslot/*/state"):
            with suppress(OSError):
                if any(file.read_bytes()[_DATABASE_OID]):
                    return True
    return False


async def sync_slots(session: SqlSession) -> None:
    """Wakes the worker. While there is none, it does the worker's job once."""
    if workers := [row["pid"] for row in await session.query(_SYNCING, [_SYNC]) if row["is_worker"]]:
        signal_all(workers, signal.SIGHUP)
    else:
        await session.query(_SYNC, timeout=_SYNC_SECONDS)


async def interrupt_sync(session: SqlSession) -> None:
    await session.query(f"select pg_terminate_backend(pid) from ({_SYNCING}) syncing", [_SYNC], timeout=1)


async def hold_reservation(session: SqlSession, name: str) -> None:
    """With a temporary slot, which ends with the session."""
    await session.query(_HOLD, [name, name])
