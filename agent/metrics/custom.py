"""Runs custom queries: read-only, within limits, and each apart from the others."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from agent.metrics.catalog import QUERY_DURATION, QUERY_FILES_VALID, QUERY_SUCCESS, built_in_families
from agent.metrics.page import Family, Page
from agent.metrics.queries import QueryFiles
from agent.metrics.query_file import Query, version_matches
from agent.metrics.query_rows import page_of
from agent.metrics.result_limit import BYTES_COLUMN, MOST_BYTES, is_too_large, limited
from agent.postgres.session import SqlError, SqlSession, SqlTimeout
from agent.settings.model import Settings
from agent.wire.errors import OperationalError

log = logging.getLogger(__name__)

MOST_ROWS = 2000
QUERY_SECONDS = 2
# With the built-in statistics this stays under Prometheus' default scrape_timeout of 10 s.
ALL_QUERIES_SECONDS = 5
_RECOVERY_IN_PROGRESS = "55000"
_SYNTAX_ERROR = "42601"
_ANY_DATABASE = ""
"""Stands for the database `postgres`, or another one if that has been dropped."""
_DATABASES = "SELECT datname FROM pg_database WHERE datallowconn AND NOT datistemplate ORDER BY 1"


@dataclass(frozen=True)
class _Result:
    query: Query
    seconds: float
    page: Page = field(default_factory=Page)
    error: str | None = None
    good_until: float = 0


class CustomQueries:
    def __init__(self, settings: Settings, version: str, connect: Callable[[str], SqlSession]) -> None:
        self._files = QueryFiles(settings.queries)
        self._default_database = settings.app_db or settings.app_user or settings.postgres_db or _ANY_DATABASE
        self._version = version
        self._connect = connect
        self._results: dict[str, _Result] = {}
        self._was_primary = False
        self._logged: set[str] = set()

    def forget(self) -> None:
        """Drops the results that were cached for `cache_seconds`."""
        self._results = {}

    async def collect(self, page: Page, *, is_primary: bool) -> None:
        if is_primary != self._was_primary:
            self._was_primary = is_primary
            self.forget()
        loaded = await asyncio.to_thread(self._files.load)
        problems = dict(loaded.refused)
        chosen = await asyncio.to_thread(self._choose, loaded.queries, is_primary, problems)
        runner = _QueryRunner(self._connect)
        try:
            # The slowest queries run last, so that only they fail when time runs out.
            order = sorted(chosen, key=lambda key: self._results[key].seconds if key in self._results else 0)
            self._results = {key: await self._result(key, chosen[key], runner) for key in order}
        finally:
            runner.close()
        for key in chosen:
            result = self._results[key]
            page.extend(result.page)
            page.add(QUERY_DURATION, result.seconds, [key])
            if result.error:
                problems[key] = result.error
        for key in chosen | problems:
            page.add(QUERY_SUCCESS, key not in problems, [key])
        page.add(QUERY_FILES_VALID, not self._files.errors)
        self._log_new({*self._files.errors, *(f"custom query {key}: {why}" for key, why in problems.items())})

    def _choose(self, queries: dict[str, Query], is_primary: bool, problems: dict[str, str]) -> dict[str, Query]:
        taken = {name for family in built_in_families() for name in _names_used(family)}
        chosen = {}
        for key, query in queries.items():
            if (is_primary or not query.primary) and version_matches(query.runonserver, self._version):
                names = {name for family in query.families(self._version).values() for name in _names_used(family)}
                if clashes := names & taken:
                    problems[key] = f"the metric {min(clashes)} exists already; rename the query or the column"
                else:
                    taken |= names
                    chosen[key] = query
        return chosen

    async def _result(self, key: str, query: Query, runner: "_QueryRunner") -> _Result:
        started = time.monotonic()
        last = self._results.get(key)
        if last and last.query == query and started < last.good_until:
            return last
        try:
            rows = await runner.rows_of(query, self._default_database)
            page = await asyncio.to_thread(page_of, query, self._version, rows)
        except OperationalError as error:
            is_for_a_primary = isinstance(error, SqlError) and error.sqlstate == _RECOVERY_IN_PROGRESS
            if not (query.master and is_for_a_primary and not self._was_primary):
                return _Result(query, time.monotonic() - started, error=str(error))
            page = Page()
        return _Result(query, time.monotonic() - started, page, good_until=started + query.cache_seconds)

    def _log_new(self, problems: set[str]) -> None:
        for problem in sorted(problems - self._logged):
            log.warning("%s", problem)
        self._logged = problems


def _names_used(family: Family) -> list[str]:
    return [family.name + end for end in (("", "_bucket", "_sum", "_count") if family.kind == "histogram" else ("",))]


class _QueryRunner:
    """Runs one scrape's queries, on one connection at a time.

    A connection that stayed open would block DROP DATABASE.
    """

    def __init__(self, connect: Callable[[str], SqlSession]) -> None:
        self._connect = connect
        self._open: tuple[str, SqlSession] | None = None
        self._deadline = time.monotonic() + ALL_QUERIES_SECONDS

    def close(self) -> None:
        if self._open:
            self._open[1].close()
            self._open = None

    async def rows_of(self, query: Query, default_database: str) -> list[dict[str, Any]]:
        databases = query.target_databases or [default_database]
        if patterns := [name for name in databases if set(name) & set("*?[")]:
            existing = [row["datname"] for row in await self._fetch(_ANY_DATABASE, _DATABASES)]
            matching = [name for name in existing if any(fnmatchcase(name, pattern) for pattern in patterns)]
            databases = [name for name in databases if name not in patterns] + matching
        rows: list[dict[str, Any]] = []
        bytes_left = MOST_BYTES
        for database in dict.fromkeys(databases):
            if not query.predicate_query or _is_true(await self._fetch(database, query.predicate_query)):
                more, size = await self._fetch_at_most(database, query.query, bytes_left)
                rows += more
                bytes_left -= size
            if len(rows) > MOST_ROWS:
                raise OperationalError(f"it gives more than {MOST_ROWS} rows; add a LIMIT, or group them")
        return rows

    async def _fetch_at_most(self, database: str, statement: str, most_bytes: int) -> tuple[list[dict[str, Any]], int]:
        """Returns the rows and their size. A statement that cannot be a subquery, such as SHOW, has no size limit."""
        try:
            if not _is_show(statement):
                rows = await self._fetch(database, limited(statement, most_bytes))
                return rows, max((row.pop(BYTES_COLUMN) for row in rows), default=0)
        except SqlError as error:
            if is_too_large(error):
                raise OperationalError(
                    f"its result is over {MOST_BYTES >> 20} MiB; shorten long texts with left()"
                ) from None
            if error.sqlstate != _SYNTAX_ERROR:
                raise
        return await self._fetch(database, statement), 0

    async def _fetch(self, database: str, statement: str) -> list[dict[str, Any]]:
        seconds = min(QUERY_SECONDS, self._deadline - time.monotonic())
        if seconds < 0.01:
            raise OperationalError(
                f"the {ALL_QUERIES_SECONDS}s for all custom queries ran out; give slow ones cache_seconds"
            )
        if not self._open or self._open[0] != database:
            self.close()
            self._open = (database, self._connect(database))
        session = self._open[1]
        # statement_timeout normally ends the query. The slightly longer client timeout is for a server that hangs.
        client_timeout = seconds + 0.25
        try:
            await session.query(
                f"BEGIN READ ONLY; SET LOCAL statement_timeout = {seconds * 1000:.0f}", timeout=client_timeout
            )
            # A prepared statement cannot contain a second command, which could end the read-only transaction.
            if _is_show(statement):
                rows = await session.query(statement, timeout=client_timeout, prepare=True)
            else:
                await session.query(
                    f"DECLARE rows NO SCROLL CURSOR FOR {statement}", timeout=client_timeout, prepare=True
                )
                rows = await session.query(f"FETCH {MOST_ROWS + 1} FROM rows", timeout=client_timeout)
            await session.query("ROLLBACK", timeout=client_timeout)
        except SqlError as error:
            self.close()
            if isinstance(error, SqlTimeout) or error.sqlstate == "57014":
                raise OperationalError(f"it ran out of time; a query has {QUERY_SECONDS}s at most") from None
            raise
        return rows


def _is_show(statement: str) -> bool:
    return statement.lstrip().lower().startswith("show")


def _is_true(rows: list[dict[str, Any]]) -> bool:
    values = [value for row in rows for value in row.values()]
    if len(values) > 1 or not all(value is None or isinstance(value, bool) for value in values):
        raise OperationalError("its predicate_query must give one boolean, or no row")
    return values == [True]
