"""What `PGPOD_LOGICAL_SLOTS=failover` asks of PostgreSQL."""

from agent.settings.model import Settings
from agent.wire.errors import ConfigError

AWAITED_SLOTS = "synchronized_standby_slots"
_FIRST_MAJOR = 17
_TRUE = ("on", "true", "yes", "1")


def logical_slot_parameters(settings: Settings) -> dict[str, str]:
    """A member that is no candidate copies no slots, since its queries or its delay would hold back vacuum."""
    if not settings.keeps_logical_slots:
        return {}
    copying = {"hot_standby_feedback": "on", "sync_replication_slots": "on"} if settings.candidate else {}
    return {"wal_level": "logical", AWAITED_SLOTS: ""} | copying


def check_logical_slot_parameters(settings: Settings) -> None:
    for name, needed in logical_slot_parameters(settings).items():
        given = settings.parameters.get(name, needed).lower()
        if given != needed and not (needed == "on" and given in _TRUE):
            raise ConfigError(
                f"parameters: {name} is {given!r}, but PGPOD_LOGICAL_SLOTS=failover sets it"
                f"{f' to {needed}' if needed else ' as replicas come and go'}; remove it"
            )


def check_logical_slot_version(settings: Settings, major: int) -> None:
    if settings.keeps_logical_slots and major < _FIRST_MAJOR:
        raise ConfigError(
            f"PGPOD_LOGICAL_SLOTS is 'failover', which needs PostgreSQL {_FIRST_MAJOR} or later, and this is {major}; "
            "upgrade PostgreSQL, or unset it and set the parameter wal_level for slots that stay on one primary"
        )
