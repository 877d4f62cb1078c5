"""Members' reports, for the rules that are tested without a database."""

from agent.wire.peer import DataState, Report
from agent.wire.status import Phase, Role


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
