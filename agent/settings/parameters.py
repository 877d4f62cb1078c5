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
class OwnedParameter:
    advice: str
    value: str | None = None
    """The enforced value, unless the agent computes another. None if it is always computed, or `only_with_archive`."""
    only_with_archive: bool = False
    """While the agent is given no archive or command, the data directory's own value stays in force."""
    majors: range = range(1000)


# The agent owns these: they are refused in `parameters`, override the data directory's files, and are in the manual.
OWNED_PARAMETERS: Mapping[str, OwnedParameter] = {
    "archive_command": OwnedParameter(_ARCHIVE, only_with_archive=True),
    "archive_library": OwnedParameter(_ARCHIVE, only_with_archive=True, majors=range(15, 1000)),
    "archive_mode": OwnedParameter(_ARCHIVE, only_with_archive=True),
    "config_file": OwnedParameter("put the settings under parameters, or in the data directory's postgresql.conf"),
    "data_directory": OwnedParameter("use PGDATA"),
    "external_pid_file": OwnedParameter("the agent is the postmaster's parent"),
    "hba_file": OwnedParameter("use pg_hba"),
    "hot_standby": OwnedParameter("the agent must be able to query a replica", "on"),
    "listen_addresses": OwnedParameter("use PGPOD_LISTEN"),
    "log_destination": OwnedParameter(_LOGGING, "stderr"),
    "log_line_prefix": OwnedParameter(_LOGGING),
    "logging_collector": OwnedParameter(_LOGGING, "off"),
    "port": OwnedParameter("use PGPORT"),
    "primary_conninfo": OwnedParameter(_ROLE_CHANGES, ""),
    "primary_slot_name": OwnedParameter(_ROLE_CHANGES, ""),
    "promote_trigger_file": OwnedParameter(_ROLE_CHANGES, "", majors=range(16)),
    "recovery_target": OwnedParameter(_TARGET, ""),
    "recovery_target_action": OwnedParameter(_TARGET, "pause"),
    "recovery_target_lsn": OwnedParameter(_TARGET, ""),
    "recovery_target_name": OwnedParameter(_TARGET, ""),
    "recovery_target_time": OwnedParameter(_TARGET, ""),
    "recovery_target_timeline": OwnedParameter(_ROLE_CHANGES, "latest"),
    "recovery_target_xid": OwnedParameter(_TARGET, ""),
    "restart_after_crash": OwnedParameter("the agent restarts PostgreSQL", "off"),
    "restore_command": OwnedParameter("use PGPOD_ARCHIVE or PGPOD_RESTORE_COMMAND", only_with_archive=True),
    "synchronous_standby_names": OwnedParameter("use PGPOD_SYNCHRONOUS_REPLICAS", ""),
    "unix_socket_directories": OwnedParameter("use PGPOD_SOCKET_DIR"),
    "wal_log_hints": OwnedParameter("pg_rewind needs it on", "on"),
}
OWNED: Mapping[str, str] = {name: owned.advice for name, owned in OWNED_PARAMETERS.items()}
# The agent owns these only if it is given a certificate.
OWNED_WITH_TLS: Mapping[str, str] = dict.fromkeys(("ssl", "ssl_cert_file", "ssl_key_file"), _TLS)

_NAME = re.compile(r"[a-z_][a-z0-9_]*(\.[a-z_][a-z0-9_]*)*")
_DIRECTIVES = ("include", "include_dir", "include_if_exists")
_SHORT_OPTIONS = {"-B": "shared_buffers", "-N": "max_connections", "-S": "work_mem"}
_OPTIONS_WITH_A_VARIABLE = {"-p": "port", "-D": "data_directory", "-h": "listen_addresses"}


def enforced_parameters(computed: Mapping[str, str], major: int) -> dict[str, str]:
    """A value for every owned parameter that this version has, and whatever else the agent has worked out."""
    values = dict(computed)
    for name, owned in OWNED_PARAMETERS.items():
        if major not in owned.majors:
            values.pop(name, None)
        elif not owned.only_with_archive:
            values[name] = computed[name] if owned.value is None else computed.get(name, owned.value)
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
