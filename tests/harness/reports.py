"""Members' reports, for the rules that are tested without a database."""

from agent.wire.logical import LogicalSlot
from agent.wire.peer import DataState, Report
from agent.wire.status import Phase, Role

ON_TIMELINE_2 = {"timeline": 2, "forks": ((1, 100),)}


def logical_slot(name, **changes):
    return LogicalSlot(
        name=name, **{"is_failover": True, "restart": 10, "confirmed": 20, "catalog_xmin": 700} | changes
    )


def replica(name, position=100, **changes):
    """A settled standby on timeline 1."""
    fields = {
        "name": name,
        "address": f"{name}:8000",
        "pg_address": f"{name}:5432",
        "session": name,
        "volume": "v",
        "phase": Phase.RUNNING,
        "role": Role.REPLICA,
        "holding": DataState.USABLE,
        "system_id": "7",
        "is_standby": True,
        "is_final": True,
        "timeline": 1,
        "position": position,
        "replayed": position,
    }
    return Report(**(fields | changes))


def primary(name, position=100, **changes):
    fields = {"role": Role.PRIMARY, "is_primary": True, "may_write": True, "is_standby": False, "is_final": False}
    return replica(name, position, **(fields | {"led_timeline": changes.get("timeline", 1)} | changes))


def blank(name, **changes):
    fields = {"holding": DataState.EMPTY, "system_id": None, "is_standby": False, "is_final": False, "timeline": 0}
    return replica(name, 0, **(fields | {"phase": Phase.WAITING_FOR_PEERS} | changes))


def closed(end, **changes):
    """The former primary `a`, whose agent has restarted and has found where its WAL ends."""
    fields = {"is_primary": False, "may_write": False, "wal_end": end, "has_led": False}
    return primary("a", 10, **fields | changes)


def standby(name, end, **changes):
    """A replica that knows where its WAL ends."""
    return replica(name, end, **{"wal_end": end, "has_led": False} | changes)
