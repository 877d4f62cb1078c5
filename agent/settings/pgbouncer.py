"""Checks the `pgbouncer` setting. PgBouncer's file has no quoting, so a value must not be able to end its line."""

import re

_SOCKET = "the pooler talks to PgBouncer on a socket of its own"
_LOGIN = "clients are looked up in PostgreSQL"
_PROCESS = "the pooler runs PgBouncer and passes its log on"
OWNED_BY_POOLER = {
    "listen_addr": "set PGPOD_LISTEN",
    "listen_port": "set PGPORT",
    **dict.fromkeys(("unix_socket_dir", "unix_socket_mode", "unix_socket_group", "admin_users"), _SOCKET),
    "disable_pqexec": "its commands to PgBouncer are simple queries",
    "server_fast_close": "sessions would stay on a former primary",
    "server_login_retry": "clients would be refused for that long after a change of primary",
    **dict.fromkeys(("auth_file", "auth_user", "auth_query", "auth_dbname"), _LOGIN),
    **dict.fromkeys(("user", "pidfile", "logfile", "conffile"), _PROCESS),
}
_AUTH_TYPES = ("scram-sha-256", "md5")
_MOST_CHARACTERS = 1 << 16


def check_pgbouncer(given: dict[str, str]) -> dict[str, str]:
    """Returns them with names in lower case. PgBouncer itself judges the rest."""
    checked: dict[str, str] = {}
    for name, value in given.items():
        key = name.lower()
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,62}", key, re.ASCII):
            raise ValueError(f"{name!r:.80} is not a name of PgBouncer's; write one such as default_pool_size")
        if key in OWNED_BY_POOLER:
            raise ValueError(f"{key} belongs to the pooler: {OWNED_BY_POOLER[key]}; remove it")
        if key in checked:
            raise ValueError(f"{key} is given twice; keep one")
        if not value.strip().isprintable():
            raise ValueError(f"{key} holds a line break or a control character; write it on one line")
        checked[key] = value.strip()
    if checked.get("auth_type", _AUTH_TYPES[0]) not in _AUTH_TYPES:
        raise ValueError("auth_type must be scram-sha-256 or md5, since the pooler logs in with the client's password")
    if sum(len(key + value) for key, value in checked.items()) > _MOST_CHARACTERS:
        raise ValueError("it has over 64 KiB of text; shorten it")
    return checked
