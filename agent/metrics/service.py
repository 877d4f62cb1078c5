"""Answers a scrape, whatever state PostgreSQL is in."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from agent.archive.service import Archive
from agent.metrics import catalog
from agent.metrics.figures import AgentFigures
from agent.metrics.page import Histogram, Page, RenderedFamilies
from agent.metrics.readings import READINGS, ScrapeSnapshot
from agent.metrics.statistics import QUICK_VIEWS, SIZE_VIEWS, Statement
from agent.postgres.config import MONITOR_ROLE
from agent.postgres.layout import Layout
from agent.postgres.programs import Programs
from agent.postgres.session import SqlError, SqlSession, SqlTimeout, settings_databases
from agent.settings.model import Settings
from agent.system.waiting import TaskOwner
from agent.wire.status import Status

if TYPE_CHECKING:
    from agent.metrics.custom import CustomQueries

log = logging.getLogger(__name__)

_STATEMENT_SECONDS = 1.5
_REQUEST_BOUNDS = (0.001, 0.01, 0.1, 1.0, 10.0)
_OPERATION_BOUNDS = (0.25, 1.0, 5.0, 30.0, 300.0, 3600.0)
_AUTOMATIC_OPERATIONS = ("failover", "handover", "takeover")
_USUAL_OUTCOMES = (200, 202, 401, 409, 500)
_METHODS = frozenset({"GET", "HEAD", "POST", "OPTIONS"})
# A longer page is written in a thread, so that probes are answered meanwhile.
_SAMPLES_ON_THE_LOOP = 1000


class Metrics:
    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        programs: Programs,
        *,
        status: Callable[[], Awaitable[tuple[Status, bool]]],
        archive: Archive,
        figures: Callable[[], AgentFigures],
    ) -> None:
        self._settings = settings
        self._layout = layout
        self._status = status
        self._archive = archive
        self._figures = figures
        self._session = self._monitor_session = self._connect("", "pg_catalog")
        # A standby cluster's data may lack the monitoring role. Only the agent's own statements run in this session,
        # since a function that a custom query calls could leave the role.
        self._standby_session = self._connect("", "pg_catalog", as_superuser=True)
        self._quick = Statement(QUICK_VIEWS, programs.major)
        self._sizes = Statement(SIZE_VIEWS, programs.major)
        self._custom = self._custom_queries(programs) if settings.queries else None
        self._errors: dict[str, str] = {}
        self._requests: Counter[tuple[str, str, int]] = Counter()
        self._request_times: dict[str, Histogram] = {}
        self._operations: Counter[tuple[str, str]] = Counter()
        self._operation_times: dict[str, Histogram] = {}
        # These counters start at zero, since Prometheus' increase() ignores the first sample of a series.
        for kind in _AUTOMATIC_OPERATIONS:
            self._expect_operation(kind)
        self._rendered: RenderedFamilies = {}
        self._background = TaskOwner()
        self._scrape: asyncio.Task[bytes] | None = None

    def _connect(
        self, database: str, search_path: str = "pg_catalog,public", *, as_superuser: bool = False
    ) -> SqlSession:
        settings = {"default_transaction_read_only": "on", "statement_timeout": "2s", "search_path": search_path}
        port = self._settings.pgport
        return SqlSession(
            self._layout.run,
            port,
            self._settings.postgres_user if as_superuser else MONITOR_ROLE,
            database=database or None,
            other_databases=settings_databases(self._settings),
            is_superuser=False,
            settings=settings | ({"role": "pg_monitor"} if as_superuser else {}),
        )

    def _custom_queries(self, programs: Programs) -> "CustomQueries":
        from agent.metrics.custom import CustomQueries

        return CustomQueries(self._settings, programs.version, self._connect)

    def observe_request(self, route: str, method: str, status: int, seconds: float) -> None:
        """`route` is a pattern from the route table, never a caller's path."""
        self._requests[route, method if method in _METHODS else "other", status] += 1
        if route not in self._request_times:
            self._request_times[route] = Histogram(_REQUEST_BOUNDS)
        self._request_times[route].observe(seconds)

    def expect_call(self, route: str, kind: str) -> None:
        """Starts a POST route's counters at zero, so that increase() also sees its first call."""
        self._requests.update({(route, "POST", status): 0 for status in _USUAL_OUTCOMES})
        self._expect_operation(kind)

    def _expect_operation(self, kind: str) -> None:
        self._operations.update({(kind, "succeeded"): 0, (kind, "failed"): 0})
        self._operation_times.setdefault(kind, Histogram(_OPERATION_BOUNDS))

    def observe_operation(self, kind: str, state: str, seconds: float) -> None:
        self._expect_operation(kind)
        self._operations[kind, str(state)] += 1
        self._operation_times[kind].observe(seconds)

    async def render(self) -> bytes:
        """Concurrent scrapes share one result, so that many of them cost PostgreSQL no more than one."""
        if not self._scrape or self._scrape.done():
            self._scrape = self._background.start(self._read())
        return await asyncio.shield(self._scrape)

    def close(self) -> None:
        if self._scrape:
            self._scrape.cancel()
        self._session.close()

    async def _read(self) -> bytes:
        page = Page()
        status, is_up = await self._status()
        if (session := self._standby_session if status.standby_of else self._monitor_session) is not self._session:
            self._session.close()
            self._session = session
        if is_up:
            is_up = not isinstance(await self._collect("statistics", self._quick, page), SqlTimeout)
        if is_up:
            await self._collect("sizes", self._sizes, page)
        if self._custom and is_up:
            await self._custom.collect(page, is_primary=status.is_primary)
        elif self._custom:
            self._custom.forget()
        archive = self._archive
        snapshot = ScrapeSnapshot(
            self._settings, self._layout, status, is_up, self._figures(), archive.status(), archive.figures()
        )
        for reading in READINGS:
            reading.add_to(page, snapshot)
        self._add_observations(page)
        if len(page) < _SAMPLES_ON_THE_LOOP:
            return page.render(self._rendered)
        return await asyncio.to_thread(page.render)

    async def _collect(self, name: str, statement: Statement, page: Page) -> SqlError | None:
        error = await self._read_into(page, statement)
        if error and error.is_from_server and self._session.is_connected:
            # A DBA may have revoked or broken one view. The others are still worth having.
            with suppress(TimeoutError):
                async with asyncio.timeout(_STATEMENT_SECONDS):
                    for part in statement.parts:
                        await self._read_into(page, part)
        if error and self._errors.get(name) != str(error):
            log.warning("the scrape lacks some of PostgreSQL's %s: %s", name, error)
        self._errors[name] = str(error)
        page.add(catalog.COLLECTOR_SUCCESS, error is None, [name])
        return error

    async def _read_into(self, page: Page, statement: Statement) -> SqlError | None:
        try:
            rows = await self._session.query(statement.sql, timeout=_STATEMENT_SECONDS, prepare=True)
        except SqlError as error:
            return error
        statement.read(rows[0], page)
        return None

    def _add_observations(self, page: Page) -> None:
        for (route, method, status), count in self._requests.items():
            page.add(catalog.REQUESTS, count, [route, method, str(status)])
        for route, times in self._request_times.items():
            page.add_histogram(catalog.REQUEST_DURATION, times.buckets, times.sum, [route])
        for labels, count in self._operations.items():
            page.add(catalog.OPERATIONS, count, labels)
        for kind, times in self._operation_times.items():
            page.add_histogram(catalog.OPERATION_DURATION, times.buckets, times.sum, [kind])
