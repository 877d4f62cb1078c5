"""Logs in to the primary as PgBouncer does, to tell whether clients can be looked up there."""

import asyncio
from pathlib import Path

import psycopg

from agent.postgres.connecting import cut, error_message
from agent.wire.pooler import LOOKUP_FUNCTION, POOLER_ROLE

_SECONDS = 2
_QUERY = f"select pg_is_in_recovery(), (select count(*) from {LOOKUP_FUNCTION}(''))"


async def why_login_fails(place: tuple[str, int], database: str, password: str, ca_file: Path | None) -> str | None:
    host, port = place
    connection = None
    try:
        async with asyncio.timeout(_SECONDS):
            connection = await psycopg.AsyncConnection.connect(
                host=host,
                port=port,
                dbname=database,
                user=POOLER_ROLE,
                password=password,
                application_name="pgpod pooler",
                gssencmode="disable",
                sslmode="verify-full" if ca_file else "prefer",
                sslrootcert=str(ca_file) if ca_file else None,
                autocommit=True,
            )
        # psycopg answers a cancellation by waiting for the server, which may be frozen.
        timer = asyncio.get_running_loop().call_later(_SECONDS, cut, connection)
        try:
            row = await (await connection.execute(_QUERY)).fetchone()
        finally:
            timer.cancel()
    except TimeoutError:
        return f"it did not answer within {_SECONDS}s"
    except psycopg.Error as error:
        return error_message(error)
    finally:
        if connection:
            await connection.close()
    return "it is a standby" if row and row[0] else None
