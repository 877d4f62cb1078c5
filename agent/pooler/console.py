"""A connection to PgBouncer's admin console.

It uses libpq without psycopg's cursors, which answer a cancellation by waiting for the server, and fail on a name that
is not UTF-8. Any client can put such a name into the console's tables by asking for that database.
"""

import asyncio
from pathlib import Path

import psycopg
from psycopg import pq
from psycopg.conninfo import make_conninfo

from agent.pooler.config import CONSOLE_USER
from agent.postgres.connecting import decode_any
from agent.wire.errors import OperationalError

COMMAND_SECONDS = 10
Row = dict[str, str]


class ConsoleError(OperationalError):
    """PgBouncer refused the command."""


class ConsoleLost(ConsoleError):
    """PgBouncer did not answer."""


class Console:
    """Connects at first use, and again after a loss. Commands run one at a time."""

    def __init__(self, directory: Path, port: int, password: str) -> None:
        place = {"host": str(directory), "port": str(port), "dbname": "pgbouncer"}
        self._conninfo = make_conninfo("", user=CONSOLE_USER, password=password, **place).encode()
        self._connection: pq.abc.PGconn | None = None
        self._turn = asyncio.Lock()

    async def run(self, command: str, timeout: float | None = COMMAND_SECONDS) -> list[Row]:
        try:
            async with asyncio.timeout(timeout), self._turn:
                try:
                    results = await self._exchange(command)
                except BaseException:
                    self._disconnect()
                    raise
        except TimeoutError:
            raise ConsoleLost(f"PgBouncer did not answer {command} within {timeout}s") from None
        except psycopg.Error as error:
            raise ConsoleLost(f"PgBouncer does not answer: {' '.join(str(error).split())}") from None
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                message = " ".join(decode_any(result.error_message).split())
                raise ConsoleError(f"PgBouncer refused {command}: {message}")
        return [row for result in results for row in _rows(result)]

    async def _exchange(self, command: str) -> list[pq.abc.PGresult]:
        connection = self._connection or await self._connect()
        connection.send_query(command.encode())
        results: list[pq.abc.PGresult] = []
        while True:
            while connection.is_busy():
                await _until_ready(connection.socket)
                connection.consume_input()
            if (result := connection.get_result()) is None:
                return results
            results.append(result)

    async def _connect(self) -> pq.abc.PGconn:
        self._connection = connection = pq.PGconn.connect_start(self._conninfo)
        while connection.status != pq.ConnStatus.BAD:
            state = connection.connect_poll()
            if state == pq.PollingStatus.OK:
                return connection
            if state != pq.PollingStatus.FAILED:
                await _until_ready(connection.socket, to_write=state == pq.PollingStatus.WRITING)
        raise psycopg.OperationalError(decode_any(connection.error_message))

    async def close(self) -> None:
        async with self._turn:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.finish()
            self._connection = None


async def _until_ready(descriptor: int, *, to_write: bool = False) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    add, remove = (loop.add_writer, loop.remove_writer) if to_write else (loop.add_reader, loop.remove_reader)
    add(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        remove(descriptor)


def _rows(result: pq.abc.PGresult) -> list[Row]:
    names = [decode_any(result.fname(column) or b"") for column in range(result.nfields)]
    return [
        {name: decode_any(result.get_value(row, column) or b"") for column, name in enumerate(names)}
        for row in range(result.ntuples)
    ]
