"""Which PostgreSQL parameters are the user's to set, and the official image's `postgres -c …` arguments."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agent.wire.errors import ConfigError

_ROLE_CHANGES = "the agent sets it as roles change"
_LOGGING = "the agent reads PostgreSQL's log; use PGPOD_LOG_FORMAT and PGPOD_LOG_LEVEL"
_TLS = "use PGPOD_TLS_CERT, PGPOD_TLS_KEY and PGPOD_TLS_CA"
_ARCHIVE = "use PGPOD_ARCHIVE or PGPOD_ARCHIVE_COMMAND"
_TARGET = "use PGPOD_RESTORE_TARGET"


@dataclass(frozen=True)
class Owned:
    advice: str
    value: str | None = None
    """What is in force unless the agent works out another. None if it always does, or `only_with_archive`."""
    only_with_archive: bool = False
    """While the agent is given no archive or command, the data directory's own value stays in force."""
    majors: range = range(1000)


# What is refused in `parameters`, what is enforced over the data directory's files, and what the manual lists.
OWNED_PARAMETERS: Mapping[str, Owned] = {
    "archive_command": Owned(_ARCHIVE, only_with_archive=True),
    "archive_library": Owned(_ARCHIVE, only_with_archive=True, majors=range(15, 1000)),
    "archive_mode": Owned(_ARCHIVE, only_with_archive=True),
    "config_file": Owned("put the settings under parameters, or in the data directory's postgresql.conf"),
    "data_directory": Owned("use PGDATA"),
    "external_pid_file": Owned("the agent is the postmaster's parent"),
    "hba_file": Owned("use pg_hba"),
    "hot_standby": Owned("the agent must be able to query a replica", "on"),
    "listen_addresses": Owned("use PGPOD_LISTEN"),
    "log_destination": Owned(_LOGGING, "stderr"),
    "log_line_prefix": Owned(_LOGGING),
    "logging_collector": Owned(_LOGGING, "off"),
    "port": Owned("use PGPORT"),
    "primary_conninfo": Owned(_ROLE_CHANGES, ""),
    "primary_slot_name": Owned(_ROLE_CHANGES, ""),
    "promote_trigger_file": Owned(_ROLE_CHANGES, "", majors=range(16)),
    "recovery_target": Owned(_TARGET, ""),
    "recovery_target_action": Owned(_TARGET, "pause"),
    "recovery_target_lsn": Owned(_TARGET, ""),
    "recovery_target_name": Owned(_TARGET, ""),
    "recovery_target_time": Owned(_TARGET, ""),
    "recovery_target_timeline": Owned(_ROLE_CHANGES, "latest"),
    "recovery_target_xid": Owned(_TARGET, ""),
    "restart_after_crash": Owned("the agent restarts PostgreSQL", "off"),
    "restore_command": Owned("use PGPOD_ARCHIVE or PGPOD_RESTORE_COMMAND", only_with_archive=True),
    "synchronous_standby_names": Owned("use PGPOD_SYNCHRONOUS_REPLICAS", ""),
    "unix_socket_directories": Owned("use PGPOD_SOCKET_DIR"),
    "wal_log_hints": Owned("pg_rewind needs it on", "on"),
}
OWNED: Mapping[str, str] = {name: owned.advice for name, owned in OWNED_PARAMETERS.items()}
# The user's own, unless the agent is given a certificate.
OWNED_WITH_TLS: Mapping[str, str] = dict.fromkeys(("ssl", "ssl_cert_file", "ssl_key_file"), _TLS)

_NAME = re.compile(r"[a-z_][a-z0-9_]*(\.[a-z_][a-z0-9_]*)*")
_DIRECTIVES = ("include", "include_dir", "include_if_exists")
_SHORT_OPTIONS = {"-B": "shared_buffers", "-N": "max_connections", "-S": "work_mem"}
_OPTIONS_WITH_A_VARIABLE = {"-p": "port", "-D": "data_directory", "-h": "listen_addresses"}


def enforced_parameters(worked_out: Mapping[str, str], major: int) -> dict[str, str]:
    """A value for every owned parameter that this version has, and whatever else the agent has worked out."""
    values = dict(worked_out)
    for name, owned in OWNED_PARAMETERS.items():
        if major not in owned.majors:
            values.pop(name, None)
        elif not owned.only_with_archive:
            values[name] = worked_out[name] if owned.value is None else worked_out.get(name, owned.value)
    return values


def check_parameters(parameters: Mapping[str, str]) -> dict[str, str]:
    checked: dict[str, str] = {}
    for written, value in parameters.items():
        name = written.lower()
        if not _NAME.fullmatch(name) or name in _DIRECTIVES:
            raise ValueError(f"{written!r} is not the name of a PostgreSQL parameter; remove or correct it")
        if name in OWNED:
            raise ValueError(f"{name} belongs to the agent: {OWNED[name]}")
        if name in checked:
            raise ValueError(f"{name} is given twice; keep one")
        if "\0" in value:
            raise ValueError(f"the value of {name} holds a NUL character; remove it")
        if name == "wal_level" and value.lower() == "minimal":
            raise ValueError("wal_level=minimal rules out replicas and archiving; use replica or logical")
        checked[name] = value
    return checked


def parse_server_arguments(arguments: Sequence[str]) -> dict[str, str]:
    """The parameters in `postgres -c name=value --name=value -N 200 …`."""
    parameters = {}
    words = iter(arguments[1:] if arguments[:1] in (["postgres"], ("postgres",)) else arguments)
    for word in words:
        option = word[:2]
        rest = word[2:] or (next(words, "") if option != "--" else "")
        if name := _SHORT_OPTIONS.get(option) or _OPTIONS_WITH_A_VARIABLE.get(option):
            parameters[name] = rest
        elif option in ("-c", "--") and "=" in rest:
            name, _, value = rest.partition("=")
            parameters[name.replace("-", "_").lower()] = value
        else:
            raise ConfigError(f"the argument {word!r} is not understood; write parameters as -c name=value")
    return parameters
