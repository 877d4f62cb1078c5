"""The pooler's settings, and the files that PgBouncer gets from them."""

import re
import ssl
from dataclasses import dataclass
from pathlib import Path

from agent.settings.load import SettingsSource
from agent.settings.model import SECRETS, Settings
from agent.settings.small_files import read_limited
from agent.system.tls import Pems
from agent.wire.address import split_address
from agent.wire.errors import ConfigError
from agent.wire.pooler import LOOKUP_FUNCTION, POOLER_ROLE

CONSOLE_USER = "pgpod_console"
INI_FILE = "pgbouncer.ini"
CA_FILE = "ca.crt"
_KEEPS_PREPARED_STATEMENTS = (1, 21)
# PgBouncer would take such a password for a verifier, with which it cannot log in.
_LOOKS_LIKE_VERIFIER = re.compile(r"md5[0-9a-f]{32}|SCRAM-SHA-256\$.*")
_LONGEST_PASSWORD = 900
_DEFAULTS = {
    "pool_mode": "transaction",
    "auth_type": "scram-sha-256",
    "max_client_conn": "1000",
    "default_pool_size": "20",
    "listen_backlog": "1024",
    # The JDBC driver sends it, and from PostgreSQL 12 on its default is exact anyway.
    "ignore_startup_parameters": "extra_float_digits",
    "log_connections": "0",
    "log_disconnections": "0",
    "log_stats": "0",
    "server_connect_timeout": "5",
    "query_wait_timeout": "60",
    "query_timeout": "0",
    "idle_transaction_timeout": "0",
    "dns_max_ttl": "1",
    "dns_nxdomain_ttl": "1",
    "tcp_keepidle": "30",
    "tcp_keepintvl": "10",
    "tcp_keepcnt": "3",
}


def load_settings(source: SettingsSource) -> Settings:
    """The members' own settings are ignored, so that both can share a file. Their secrets are not even read."""
    others = [key for secret in SECRETS if secret != "pooler_password" for key in (secret, f"{secret}_file")]
    settings = source.load_each().model_copy(update=dict.fromkeys(others))
    if not settings.peers:
        raise ConfigError("PGPOD_PEERS is not set; set it to the cluster's DNS name, or to its members' addresses")
    if not settings.has_poolers:
        raise ConfigError("PGPOD_POOLER_PASSWORD is not set; give the members and the pooler the same one")
    if settings.pooler_password and settings.pooler_password_file:
        raise ConfigError("both PGPOD_POOLER_PASSWORD and PGPOD_POOLER_PASSWORD_FILE are set; keep one")
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise ConfigError("only one of PGPOD_TLS_CERT and PGPOD_TLS_KEY is set; set both")
    wants_tls = settings.pgbouncer.get("client_tls_sslmode", "disable") != "disable"
    if wants_tls and not settings.tls_cert and "client_tls_cert_file" not in settings.pgbouncer:
        raise ConfigError("pgbouncer: client_tls_sslmode needs a certificate; set PGPOD_TLS_CERT and PGPOD_TLS_KEY")
    ports = [settings.pgport, settings.listen_port]
    ports += [split_address(settings.metrics_listen, host_required=False)[1]] if settings.metrics_listen else []
    if len(set(ports)) < len(ports):
        raise ConfigError("two of PGPORT, PGPOD_LISTEN and PGPOD_METRICS_LISTEN use one port; give each its own")
    return settings


@dataclass(frozen=True)
class Configuration:
    """All that PgBouncer is given, but for where the primary is."""

    listen_host: str
    port: int
    own: dict[str, str]
    password: str
    pems: Pems | None
    """For clients."""
    ca: bytes | None
    """Set if the members use TLS."""

    @classmethod
    def of(cls, settings: Settings, password: str, pems: Pems | None) -> "Configuration":
        if _LOOKS_LIKE_VERIFIER.fullmatch(password) or len(password.encode()) > _LONGEST_PASSWORD:
            raise ConfigError("PGPOD_POOLER_PASSWORD looks like a hash, or is over 900 bytes; choose another")
        try:
            ca = read_limited(settings.tls_ca) if settings.tls_ca else None
            if ca is not None:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(settings.tls_ca)
        except (ConfigError, OSError) as error:
            raise ConfigError(f"PGPOD_TLS_CA cannot be used ({error}); give a PEM certificate") from None
        return cls(settings.listen_host, settings.pgport, settings.pgbouncer, password, pems, ca)

    def parameters(self, directory: Path, version: tuple[int, ...]) -> dict[str, str]:
        defaults = _DEFAULTS | {"server_tls_sslmode": "prefer"}
        if version >= _KEEPS_PREPARED_STATEMENTS:
            defaults["max_prepared_statements"] = "200"
        if self.pems:
            defaults["client_tls_sslmode"] = "prefer"
            defaults |= {"client_tls_cert_file": f"{directory}/tls.crt", "client_tls_key_file": f"{directory}/tls.key"}
        if self.ca:
            defaults |= {"server_tls_sslmode": "verify-full", "server_tls_ca_file": f"{directory}/{CA_FILE}"}
        owned = {
            "listen_addr": self.listen_host or "*",
            "listen_port": str(self.port),
            "unix_socket_dir": str(directory),
            "auth_file": f"{directory}/users.txt",
            "auth_query": f"select * from {LOOKUP_FUNCTION}($1)",
            "admin_users": CONSOLE_USER,
            # After a failed login PgBouncer refuses clients until its next attempt, which by default is 15 s later.
            "server_login_retry": "0.1",
            # In session pooling too, a connection to a former primary is closed.
            "server_fast_close": "1",
        }
        return defaults | self.own | owned

    def files(
        self,
        directory: Path,
        version: tuple[int, ...],
        console_password: str,
        primary: tuple[str, int] | None,
        *,
        listens: bool = True,
    ) -> dict[str, bytes]:
        """By name, with the main file last. Without a primary, connections go to a socket that does not exist."""
        host, port = primary or (f"{directory}/no-primary", 1)
        parameters = self.parameters(directory, version) | ({} if listens else {"listen_addr": ""})
        lines = ["[databases]", f"* = host={host} port={port} auth_user={POOLER_ROLE}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in parameters.items()]
        users = {POOLER_ROLE: self.password, CONSOLE_USER: console_password}
        files = {"users.txt": "".join(f"{_quoted(name)} {_quoted(word)}\n" for name, word in users.items()).encode()}
        files |= {"tls.crt": self.pems.cert, "tls.key": self.pems.key} if self.pems else {}
        files |= {CA_FILE: self.ca} if self.ca else {}
        return files | {INI_FILE: "".join(f"{line}\n" for line in lines).encode()}


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
