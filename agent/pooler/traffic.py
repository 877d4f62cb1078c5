"""Holds and releases the clients of one running PgBouncer, and ends the transactions that it has on a lost primary."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from agent.pooler.console import COMMAND_SECONDS, ConsoleError, ConsoleLost
from agent.pooler.process import PgBouncer
from agent.system import clock
from agent.system.waiting import poll

log = logging.getLogger(__name__)
_LOGINS_SECONDS = 0.5
# A primary that stopped on purpose has closed its connections, which PgBouncer is just about to notice.
_CLOSE_BY_ITSELF_SECONDS = 0.05
# PgBouncer applies its timeouts three times a second.
_SPARE_WAITING_CLIENTS_SECONDS = 0.7
_TIMEOUT_STEP_SECONDS = 0.02
_AT_ONCE = "0.001"


class Traffic:
    def __init__(self, pgbouncer: PgBouncer, on_drained: Callable[[], None]) -> None:
        self._pgbouncer = pgbouncer
        self._console = pgbouncer.console
        # PAUSE does not return while a transaction is open, so it has a connection to itself.
        self._pause_console = pgbouncer.new_console()
        self._on_drained = on_drained
        self._pausing: asyncio.Task[object] | None = None
        self._held_at = 0.0

    @property
    def is_held(self) -> bool:
        return self._pausing is not None

    @property
    def is_drained(self) -> bool:
        """It is held, and has no connection to PostgreSQL. Raises if PAUSE failed."""
        return self._pausing is not None and self._pausing.done() and self._pausing.result() is not None

    async def hold(self) -> None:
        """Open transactions go on, and new ones wait."""
        if self._pausing:
            return
        # PAUSE cuts off a login that is under way, and PgBouncer then refuses clients as if the server were down, until
        # another login succeeds. So the pools are kept from growing, and logins are let finish.
        async with self._restoring("default_pool_size"):
            await self._set("default_pool_size", "1")
            await poll(self._has_no_login, _LOGINS_SECONDS)
            self._pausing = asyncio.create_task(self._pause_console.run("PAUSE", timeout=None))
            self._pausing.add_done_callback(lambda _: self._on_drained())
            self._held_at = clock.now()
            await asyncio.wait([self._pausing], timeout=_TIMEOUT_STEP_SECONDS)

    async def _has_no_login(self) -> bool:
        return not any(int(pool["sv_login"]) for pool in await self._console.run("SHOW POOLS"))

    async def release(self) -> None:
        async def has_resumed() -> bool:
            try:
                await self._console.run("RESUME")
            except ConsoleLost:
                raise
            except ConsoleError:
                # The PAUSE has yet to arrive on the other connection.
                return False
            return True

        if self._pausing:
            if not await poll(has_resumed, COMMAND_SECONDS):
                raise ConsoleLost("PgBouncer does not resume")
            await self._end_pause()

    async def drop_transactions(self) -> None:
        """While held: disconnects the clients that have a transaction open.

        Rejected: KILL, which also disconnects every idle and every waiting client.
        """
        if await self._until_drained(_CLOSE_BY_ITSELF_SECONDS):
            return
        log.warning("ending the transactions that are still open on the former primary")
        clients = [client for client in await self._console.run("SHOW CLIENTS") if client["link"]]
        # From PgBouncer 1.24 a client has an ID, by which it can be ended.
        for client in (client for client in clients if "id" in client):
            with suppress(ConsoleError):
                await self._console.run(f"KILL_CLIENT {int(client['id'])}")
        if not await self._until_drained(_TIMEOUT_STEP_SECONDS):
            await self._drop_by_timeouts()

    async def _drop_by_timeouts(self) -> None:
        began = clock.now()
        # No timeout ends a pooled session that is idle. With this, server_fast_close does.
        await self._console.run("RECONNECT")
        async with self._restoring("query_timeout"), self._restoring("idle_transaction_timeout"):
            await self._set("idle_transaction_timeout", _AT_ONCE)
            while not self.is_drained:
                if (spent := clock.now() - began) > COMMAND_SECONDS:
                    raise ConsoleLost("PgBouncer keeps its connections to the former primary")
                # The timeout also ends waiting clients, so at first it is only for queries older than the hold.
                age_of_hold = clock.now() - self._held_at + 2 * _TIMEOUT_STEP_SECONDS
                limit = f"{age_of_hold:.3f}" if spent < _SPARE_WAITING_CLIENTS_SECONDS else _AT_ONCE
                await self._set("query_timeout", limit)
                await self._until_drained(_TIMEOUT_STEP_SECONDS)

    async def turn_clients_away(self) -> None:
        """For good: a client that connects, or begins a transaction, is disconnected and can try another pooler."""
        await self._set("max_client_conn", "1")
        await self.hold()
        await self._set("query_wait_timeout", _AT_ONCE)

    async def _until_drained(self, timeout: float) -> bool:
        assert self._pausing
        await asyncio.wait([self._pausing], timeout=timeout)
        return self.is_drained

    @asynccontextmanager
    async def _restoring(self, name: str) -> AsyncIterator[None]:
        """Puts the configured value back. After an error PgBouncer is started anew, which does the same."""
        yield
        await self._set(name, self._pgbouncer.parameter(name))

    async def _set(self, name: str, number: str) -> None:
        await self._console.run(f"SET {name} = '{number}'")

    async def _end_pause(self) -> None:
        pausing, self._pausing = self._pausing, None
        if pausing:
            pausing.cancel()
            await asyncio.gather(pausing, return_exceptions=True)

    async def close(self) -> None:
        await self._end_pause()
        await self._pause_console.close()
