"""Renders PostgreSQL's configuration, outside the data directory, where no clone or rewind can replace it.

Later lines win: the agent's defaults, the data directory's postgresql.conf, `parameters`, then what the agent owns.
"""

import os
import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from psycopg.conninfo import make_conninfo

from agent.postgres.conf_text import (
    assignments,
    comment_out,
    password_line,
    quote_name,
    quote_value,
    read_numbers,
    trusts_loopback,
)
from agent.postgres.control_file import SHARED_LIMITS
from agent.postgres.layout import Layout
from agent.postgres.server_log import LINE_PREFIX
from agent.settings.model import Settings
from agent.system.files import write_atomically, write_if_changed
from agent.system.tls import Pems
from agent.wire.address import split_address

REPLICATION_ROLE = "pgpod_replication"
MONITOR_ROLE = "pgpod_monitor"
_MEGABYTE = 1 << 20
# Some network file systems report exabytes, of which a quarter is more than PostgreSQL accepts.
_MOST_MEGABYTES = (1 << 31) - 1
_DEFAULT_LIMITS = dict(zip(SHARED_LIMITS, (100, 8, 10, 0, 64), strict=True))
_RECOVERY_TARGETS = ("", "_lsn", "_name", "_time", "_xid")


@dataclass(frozen=True)
class UserConfig:
    parameters: Mapping[str, str] = field(default_factory=dict)
    pg_hba: Sequence[str] = ()


def synchronous_standby_names(count: int, names: Sequence[str]) -> str:
    """With no replica known yet, a name that no member can have keeps commits waiting."""
    return f"ANY {count} ({', '.join(map(quote_name, names or ['(no replica yet)']))})"


class Configuration:
    def __init__(self, settings: Settings, layout: Layout) -> None:
        self._settings = settings
        self._layout = layout
        self.file = layout.run / "postgresql.conf"

    def render(self, user: UserConfig, for_role: Mapping[str, str], pems: Pems | None) -> bool:
        """Whether anything changed that a running server must reload."""
        layout = self._layout
        owned = self._owned(layout.pgdata, layout.run) | dict(for_role)
        files = {"pg_hba.conf": self._hba(user.pg_hba).encode(errors="surrogateescape")}
        if pems:
            # PostgreSQL refuses a key that others can read, which is how Secrets are mounted.
            files |= {"tls.crt": pems.cert, "tls.key": pems.key}
            owned |= {"ssl": "on", "ssl_cert_file": f"{layout.run}/tls.crt", "ssl_key_file": f"{layout.run}/tls.key"}
        files[self.file.name] = self._text(layout.pgdata, user.parameters, owned)
        changed = [write_if_changed(layout.run / name, content, layout.account) for name, content in files.items()]
        return self._disown_auto_conf(owned.keys() - {"wal_retrieve_retry_interval"}) or any(changed)

    def render_private(self, pgdata: Path, directory: Path, parameters: Mapping[str, str]) -> Path:
        """For a server that only the agent talks to, on a socket in `directory`."""
        owned = self._owned(pgdata, directory) | {
            "listen_addresses": "",
            "unix_socket_directories": str(directory),
            "archive_mode": "off",
            "synchronous_standby_names": "",
            "ssl": "off",
        }
        account = self._layout.account
        account.make_directory(directory)
        write_if_changed(directory / "pg_hba.conf", b"local all all trust\n", account)
        write_if_changed(directory / self.file.name, self._text(pgdata, parameters, owned), account)
        return directory / self.file.name

    def _text(self, pgdata: Path, parameters: Mapping[str, str], owned: Mapping[str, str]) -> bytes:
        include = f"include_if_exists {quote_value(str(self._own_file(pgdata)))}\n"
        text = assignments(self._defaults()) + include + assignments(parameters) + assignments(owned)
        return f"# Written by pgpod, and replaced without notice.\n{text}".encode(errors="surrogateescape")

    def _own_file(self, pgdata: Path) -> Path:
        return self._settings.postgres_config_file or pgdata / "postgresql.conf"

    def _defaults(self) -> dict[str, str]:
        volume = os.statvfs(self._layout.wal if self._layout.wal.is_dir() else self._layout.state)
        megabytes = min(volume.f_blocks * volume.f_frsize // _MEGABYTE, _MOST_MEGABYTES)
        defaults = {
            # Huge pages that the node has and the pod may not use end in a bus error.
            "huge_pages": "off",
            "max_slot_wal_keep_size": f"{max(megabytes // 4, 32)}MB",
            "max_replication_slots": "32",
            "unix_socket_permissions": "0700",
            "wal_receiver_timeout": "15s",
            "wal_retrieve_retry_interval": "1s",
        }
        if self._settings.replication_password or self._settings.replication_password_file:
            # A rewind reads back to the last checkpoint before the fork, which no slot protects.
            defaults["wal_keep_size"] = f"{min(megabytes // 16, 512)}MB"
        return defaults | ({"archive_timeout": "5min"} if self._settings.archives else {})

    def _owned(self, pgdata: Path, directory: Path) -> dict[str, str]:
        settings = self._settings
        sockets = [directory]
        if settings.socket_dir and self._may_write_in(settings.socket_dir):
            sockets.append(settings.socket_dir)
        return {
            "data_directory": str(pgdata),
            "hba_file": f"{directory}/pg_hba.conf",
            "listen_addresses": settings.listen_host or "*",
            "port": str(settings.pgport),
            "unix_socket_directories": ",".join(quote_name(str(path)) for path in sockets),
            "log_destination": "stderr",
            "logging_collector": "off",
            "log_line_prefix": LINE_PREFIX,
            "hot_standby": "on",
            "restart_after_crash": "off",
            "wal_log_hints": "on",
            "primary_conninfo": "",
            "primary_slot_name": "",
            "recovery_target_timeline": "latest",
        } | {f"recovery_target{kind}": "" for kind in _RECOVERY_TARGETS}

    def _may_write_in(self, directory: Path) -> bool:
        if not os.access(directory, os.W_OK):
            return False
        found, account = directory.stat(), self._layout.account
        return not account.is_borrowed or found.st_uid == account.uid or bool(found.st_mode & 0o002)

    def _hba(self, user_lines: Sequence[str]) -> str:
        superuser = quote_name(self._settings.postgres_user)
        host = "hostssl" if self._settings.tls_cert else "host"
        lines = [
            f"local all {superuser},{MONITOR_ROLE} trust",
            f"local replication {superuser} trust",
            f"{host} replication,all {REPLICATION_ROLE} all scram-sha-256",
            f"host all {REPLICATION_ROLE},{MONITOR_ROLE} all reject",
            *user_lines,
            *(line for line in _read(self._layout.pgdata / "pg_hba.conf").splitlines() if not trusts_loopback(line)),
            f"host all all all {self._settings.postgres_host_auth_method}",
        ]
        return "".join(f"{line}\n" for line in lines if line.strip() and not line.lstrip().startswith("#"))

    def _disown_auto_conf(self, names: set[str]) -> bool:
        """ALTER SYSTEM would otherwise outrank the agent, and a clone would carry its values along."""
        path = self._layout.pgdata / "postgresql.auto.conf"
        text = _read(path)
        if (mended := comment_out(text, names)) == text:
            return False
        write_atomically(path, mended.encode(errors="surrogateescape"), self._layout.account)
        return True

    def configured_limits(self, user: UserConfig) -> dict[str, int]:
        pgdata = self._layout.pgdata
        text = _read(self._own_file(pgdata)) + "\n" + assignments(user.parameters)
        return _DEFAULT_LIMITS | read_numbers(text + _read(pgdata / "postgresql.auto.conf"), SHARED_LIMITS)

    def write_credentials(self, password: str | None, pems: Pems | None) -> None:
        """libpq reads the files at each attempt, so a new password needs no reload and breaks no open stream."""
        line = password_line(REPLICATION_ROLE, password) if password else ""
        write_if_changed(self._layout.run / "pgpass", line.encode(), self._layout.account)
        if pems and pems.ca:
            write_if_changed(self._layout.run / "ca.crt", pems.ca, self._layout.account)

    def conninfo(self, endpoints: Sequence[str], application_name: str) -> str:
        hosts, ports = zip(*(split_address(endpoint) for endpoint in endpoints), strict=True)
        security = {"sslmode": "prefer"}
        if self._settings.tls_cert:
            authority = f"{self._layout.run}/ca.crt" if self._settings.tls_ca else ssl.get_default_verify_paths().cafile
            security = {"sslmode": "verify-full", "sslrootcert": authority}
        return make_conninfo(
            host=",".join(hosts),
            port=",".join(map(str, ports)),
            user=REPLICATION_ROLE,
            dbname="postgres",
            passfile=f"{self._layout.run}/pgpass",
            application_name=application_name,
            gssencmode="disable",
            connect_timeout=5,
            keepalives_idle=5,
            keepalives_interval=2,
            tcp_user_timeout=15_000,
            options="-c wal_sender_timeout=20s",
            **security,
        )


def _read(path: Path) -> str:
    with suppress(FileNotFoundError):
        return path.read_text(errors="surrogateescape")
    return ""
