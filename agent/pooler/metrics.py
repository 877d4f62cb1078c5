"""The pooler's metrics: its own, and PgBouncer's from the console."""

from contextlib import suppress

import agent
from agent.metrics.page import Family, Page, family
from agent.pooler.console import ConsoleError, Row
from agent.pooler.members import Members
from agent.pooler.route import Route
from agent.pooler.supervisor import Supervisor
from agent.wire.pooler import POOLER_ROLE

_CONSOLE_SECONDS = 2
_INFO = family("pooler_info", "Always 1.", "version", "pgbouncer_version")
_UP = family("pooler_up", "1 if PgBouncer answers.")
_READY = family("pooler_ready", "1 if `/readyz` gives 200.")
_LOOKUP = family("pooler_lookup_success", "0 while the pooler's own login to the primary fails.")
_SETTINGS_VALID = family("pooler_settings_valid", "0 while an edit of the settings is refused.")
_RESTARTS = family("pooler_restarts_total", "Times that PgBouncer exited or hung, and was started again.")
_PRIMARY = family("pooler_primary", "1 for the member that clients are sent to.", "member")
_CHANGES = family("pooler_primary_changes_total", "Times that another member became the primary.")
_CAN_HOLD = family("pooler_member_can_hold", "For each member that answers; 0 if it stops without warning.", "member")
_PAUSED = family("pooler_paused", "1 while clients are held.")
_PAUSES = family("pooler_pauses_total", "Times that clients were held.")
_PAUSED_SECONDS = family("pooler_paused_seconds_total", "How long they were held.")
_CLIENTS = family("pooler_clients", "Client connections: `active` or `waiting`.", "database", "user", "state")
_SERVERS = family("pooler_servers", "Connections to PostgreSQL, by PgBouncer's states.", "database", "user", "state")
_LONGEST_WAIT = family("pooler_longest_wait_seconds", "How long the oldest waiting client has.", "database", "user")
_STATES = ((_CLIENTS, "cl", ("active", "waiting")), (_SERVERS, "sv", ("active", "idle", "used", "tested", "login")))
# With the column of SHOW STATS, and how many of its units make one of the metric's.
_TOTALS = (
    (family("pooler_transactions_total", "Transactions passed on.", "database"), "total_xact_count", 1),
    (family("pooler_queries_total", "Queries passed on.", "database"), "total_query_count", 1),
    (family("pooler_wait_seconds_total", "Time that clients waited for a server.", "database"), "total_wait_time", 1e6),
    (family("pooler_received_bytes_total", "Bytes from clients.", "database"), "total_received", 1),
    (family("pooler_sent_bytes_total", "Bytes to clients.", "database"), "total_sent", 1),
)
POOLER_FAMILIES: tuple[Family, ...] = (
    *(_INFO, _UP, _READY, _LOOKUP, _SETTINGS_VALID, _RESTARTS, _PRIMARY, _CHANGES, _CAN_HOLD),
    *(_PAUSED, _PAUSES, _PAUSED_SECONDS, _CLIENTS, _SERVERS, _LONGEST_WAIT),
    *(total for total, _, _ in _TOTALS),
)


async def render_metrics(
    supervisor: Supervisor, route: Route, members: Members, version: str, *, is_ready: bool, are_settings_valid: bool
) -> bytes:
    page = Page()
    page.add(_INFO, 1, (agent.__version__, version))
    page.add(_UP, await _add_pgbouncer(page, supervisor))
    for metric, value in (
        (_READY, is_ready),
        (_LOOKUP, not route.login_problem),
        (_SETTINGS_VALID, are_settings_valid),
        (_RESTARTS, supervisor.restarts),
        (_CHANGES, route.changes),
        (_PAUSED, supervisor.is_holding),
        (_PAUSES, supervisor.holds),
        (_PAUSED_SECONDS, supervisor.held_seconds),
    ):
        page.add(metric, value)
    if route.primary and route.has_primary:
        page.add(_PRIMARY, 1, (route.primary.view.name,))
    for name, can_hold in {one.view.name: one.can_hold for one in members.watched.values() if one.view}.items():
        page.add(_CAN_HOLD, can_hold, (name,))
    return page.render()


async def _add_pgbouncer(page: Page, supervisor: Supervisor) -> bool:
    if pgbouncer := supervisor.pgbouncer:
        with suppress(ConsoleError):
            pools = await pgbouncer.console.run("SHOW POOLS", _CONSOLE_SECONDS)
            _add_pools(page, pools, await pgbouncer.console.run("SHOW STATS", _CONSOLE_SECONDS))
            return True
    return False


def _add_pools(page: Page, pools: list[Row], statistics: list[Row]) -> None:
    # Anyone can make a pool of the lookup role, with no password, by asking for a database of any name.
    pools = [pool for pool in pools if pool["database"] != "pgbouncer" and pool["user"] != POOLER_ROLE]
    for pool in pools:
        labels = pool["database"], pool["user"]
        for metric, prefix, states in _STATES:
            for state in states:
                page.add(metric, int(pool[f"{prefix}_{state}"]), (*labels, state))
        page.add(_LONGEST_WAIT, int(pool["maxwait"]) + int(pool["maxwait_us"]) / 1e6, labels)
    databases = {pool["database"] for pool in pools}
    for row in (row for row in statistics if row["database"] in databases):
        for metric, column, units in _TOTALS:
            page.add(metric, int(row[column]) / units, (row["database"],))
