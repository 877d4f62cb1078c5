"""A source that is a running PostgreSQL, asked over replication connections."""

import asyncio
from contextlib import suppress

from agent.host.config import LocalConfig
from agent.postgres.connecting import SqlError
from agent.postgres.replication_connection import ReplicationConnection, is_refusal, open_replication
from agent.postgres.timelines import History
from agent.rules.replication import PROMOTED_ON
from agent.rules.source import NoAnswer, SourceServer, SourceView
from agent.wire.errors import OperationalError
from agent.wire.lsn import format_lsn, parse_lsn

_LOOK_SECONDS = 2
_CALL_SECONDS = 5
_SLOT_EXISTS = "42710"
_FILE_MISSING = "58P01"
# It tells the agent's own looks from the stream, and no pg_hba line or list of synchronous standbys names it.
_APPLICATION = "pgpod look"


class PostgresSource:
    def __init__(self, config: LocalConfig) -> None:
        self._config = config
        self._of_timeline: dict[str, tuple[object, History, int]] = {}
        """What each host showed that changes only with its timeline."""

    @property
    def description(self) -> str:
        return ",".join(self._config.source_address().hosts)

    @property
    def database(self) -> str:
        return self._config.source_address().database

    def _conninfo(self, endpoint: str) -> str:
        self._config.refresh_credentials()
        return self._config.source_conninfo(endpoint, _APPLICATION)

    async def look(self, *, is_thorough: bool) -> SourceView:
        found = await asyncio.gather(*map(self._look_at, self._config.source_address().hosts))
        return SourceView(
            [one for one in found if isinstance(one, SourceServer)], [one for one in found if isinstance(one, NoAnswer)]
        )

    async def _look_at(self, endpoint: str) -> SourceServer | NoAnswer:
        try:
            async with open_replication(self._conninfo(endpoint), _LOOK_SECONDS) as server:
                system_id, timeline, position, *_ = await server.row("IDENTIFY_SYSTEM")
                takes_writes = not server.is_in_recovery
                state = system_id, timeline, takes_writes
                if self._of_timeline.get(endpoint, (None,))[0] != state:
                    history = await _history(server, int(timeline))
                    self._of_timeline[endpoint] = state, history, await _promoted_on(server, history, takes_writes)
                _, history, promoted_on = self._of_timeline[endpoint]
                end = parse_lsn(position)
                return SourceServer(endpoint, system_id, server.major, history, end, takes_writes, promoted_on)
        except SqlError as error:
            return NoAnswer(endpoint, str(error), is_refusal(error))
        except (OperationalError, OSError, ValueError) as error:
            return NoAnswer(endpoint, str(error), True)

    async def ensure_slot(self, endpoint: str, name: str, *, afresh: bool) -> None:
        try:
            async with open_replication(self._conninfo(endpoint), _CALL_SECONDS) as server:
                if not await _has_slot(server, name, afresh):
                    await server.row(f'CREATE_REPLICATION_SLOT "{name}" PHYSICAL RESERVE_WAL')
        except SqlError as error:
            if error.sqlstate != _SLOT_EXISTS:
                raise OperationalError(f"the slot {name} cannot be made on the source {endpoint}: {error}") from None

    async def lacks_wal(self, endpoint: str, history: History, position: int) -> bool:
        timeline = next((ancestor for ancestor, end in history.forks if position < end), history.timeline)
        try:
            async with open_replication(self._conninfo(endpoint), _CALL_SECONDS) as server:
                await server.begin_stream(f"START_REPLICATION PHYSICAL {format_lsn(position)} TIMELINE {timeline}")
        except SqlError as error:
            return error.sqlstate == _FILE_MISSING
        return False

    async def why_member_refuses(self, endpoints: tuple[str, ...]) -> str | None:
        return await why_member_refuses(self._config, endpoints)


async def why_member_refuses(config: LocalConfig, endpoints: tuple[str, ...]) -> str | None:
    config.refresh_credentials()
    try:
        async with open_replication(config.member_conninfo(endpoints, _APPLICATION, is_in_standby=True), _LOOK_SECONDS):
            return None
    except SqlError as error:
        if "password" not in str(error):
            return None
        address = config.shared_login()
        advice = (
            f"the role {address.user} needs that password on the source"
            if address
            else "a standby cluster can make no role, so give the source's own PGPOD_REPLICATION_PASSWORD, or a role "
            "with a password in PGPOD_STANDBY_OF"
        )
        return f"the standby leader does not let this member replicate ({error}); {advice}"


async def _history(server: ReplicationConnection, timeline: int) -> History:
    if timeline == 1:
        return History(1)
    return History.parse(timeline, (await server.row(f"TIMELINE_HISTORY {timeline}"))[1])


async def _promoted_on(server: ReplicationConnection, history: History, takes_writes: bool) -> int:
    """Only a pgpod cluster that was once a standby has the parameter."""
    if takes_writes and history.forks:
        with suppress(SqlError):
            return int((await server.row(f"SHOW {PROMOTED_ON}"))[0])
    return 0


async def _has_slot(server: ReplicationConnection, name: str, afresh: bool) -> bool:
    """PostgreSQL 14 cannot tell, and then refuses to make the slot twice."""
    if server.major >= 15 and not (await server.row(f'READ_REPLICATION_SLOT "{name}"'))[0]:
        return False
    if afresh:
        # One that is in use stays, and the copy then says so.
        with suppress(SqlError):
            await server.row(f'DROP_REPLICATION_SLOT "{name}"')
        return False
    return server.major >= 15
