"""The size of the databases, which is too slow to measure for every status."""

import asyncio
from contextlib import suppress

from agent.member.interfaces import Database
from agent.postgres.session import SqlError
from agent.system import clock
from agent.system.waiting import TaskOwner

_LIFETIME_SECONDS = 60
_FIRST_WAIT_SECONDS = 0.25


class DatabaseSize:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._measuring: asyncio.Task[None] | None = None
        self._measured_at = -float(_LIFETIME_SECONDS)
        self.bytes = 0
        """0 until it is known."""

    async def refresh(self, tasks: TaskOwner) -> None:
        """Waits a moment for the first measurement, and not at all for later ones."""
        if self.bytes and clock.now() - self._measured_at <= _LIFETIME_SECONDS:
            return
        if not self._measuring or self._measuring.done():
            self._measured_at, self._measuring = clock.now(), tasks.start(self._measure())
        if (left := self._measured_at + _FIRST_WAIT_SECONDS - clock.now()) > 0 and not self.bytes:
            await asyncio.wait([self._measuring], timeout=left)

    async def _measure(self) -> None:
        with suppress(SqlError):
            self.bytes = await self._database.size_bytes()
