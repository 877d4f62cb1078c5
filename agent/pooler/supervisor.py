"""The one task that starts PgBouncer and gives it commands. It brings PgBouncer in line with the route."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from agent.pooler.config import Configuration
from agent.pooler.console import ConsoleError
from agent.pooler.members import Members
from agent.pooler.process import PgBouncer, Program
from agent.pooler.route import Primary, Route
from agent.pooler.traffic import Traffic
from agent.rules.pooler import is_same_run
from agent.system import clock
from agent.system.waiting import Backoff, Notifier, TaskOwner, wait_for_event
from agent.wire.errors import OperationalError
from agent.wire.pooler import MemberView

log = logging.getLogger(__name__)
_LOOK_SECONDS = 1
_STEADY_SECONDS = 10
_REPORT_AGAIN_SECONDS = 0.1


class Supervisor:
    def __init__(
        self,
        program: Program,
        directory: Path,
        configuration: Configuration,
        members: Members,
        route: Route,
        changed: Notifier,
    ) -> None:
        self._program = program
        self._directory = directory
        self._configuration = configuration
        self._members = members
        self._route = route
        self._woken = asyncio.Event()
        self._tasks = TaskOwner()
        self._traffic: Traffic | None = None
        self._pointed_at: Primary | None = None
        self._reported: tuple[str, int | None] | None = None
        self._stop_at: float | None = None
        self._held_since: float | None = None
        self._held_seconds = 0.0
        self.pgbouncer: PgBouncer | None = None
        """Only while it runs."""
        self.restarts = 0
        self.holds = 0
        changed.listen(self._woken.set)

    @property
    def is_holding(self) -> bool:
        return self._traffic is not None and self._traffic.is_held

    @property
    def has_opened(self) -> bool:
        """Whether the running PgBouncer has ever been told of a primary."""
        return self.pgbouncer is not None and self._pointed_at is not None

    @property
    def is_stopping(self) -> bool:
        return self._stop_at is not None

    @property
    def held_seconds(self) -> float:
        return self._held_seconds + (clock.now() - self._held_since if self._held_since else 0)

    def adopt(self, configuration: Configuration) -> None:
        self._configuration = configuration
        self._woken.set()

    def stop_within(self, seconds: float) -> None:
        if self._stop_at is None:
            log.info("stopping, once open transactions have ended")
            self._stop_at = clock.now() + seconds
            self._woken.set()

    async def run(self) -> None:
        """Returns once it was told to stop and PgBouncer is gone. Raises if PgBouncer cannot start the first time."""
        backoff, has_run = Backoff(0.1, 5), False
        while not self.is_stopping:
            began, pgbouncer = clock.now(), PgBouncer(self._program, self._directory, self._configuration, self._wake)
            traffic = Traffic(pgbouncer, self._wake)
            try:
                await pgbouncer.start()
                has_run, self.pgbouncer, self._traffic, self._pointed_at = True, pgbouncer, traffic, None
                await self._steer(pgbouncer, traffic)
                await self._drain(pgbouncer, traffic)
                return
            except (OperationalError, OSError) as error:
                if not has_run:
                    raise OperationalError(f"{error}; check PGPORT and PGPOD_LISTEN") from None
                cause = error if pgbouncer.is_running or not self.pgbouncer else pgbouncer.describe_exit()
                log.error("PgBouncer is lost, and its clients with it: %s", cause)
            finally:
                self.pgbouncer = self._traffic = None
                await pgbouncer.kill()
                await traffic.close()
                await self._tasks.close()
            self.restarts += 1
            if clock.now() - began > _STEADY_SECONDS:
                backoff.reset()
            await asyncio.sleep(backoff.next_delay())

    def _wake(self) -> None:
        self._woken.set()

    async def _steer(self, pgbouncer: PgBouncer, traffic: Traffic) -> None:
        while not self.is_stopping:
            self._woken.clear()
            await self._take_steps(pgbouncer, traffic)
            # One that has exited or hangs fails this, and is replaced.
            await pgbouncer.console.run("SHOW VERSION")
            await wait_for_event(self._woken, _LOOK_SECONDS)

    async def _take_steps(self, pgbouncer: PgBouncer, traffic: Traffic) -> None:
        route, primary = self._route, self._route.primary
        if route.why_held or self._must_move():
            await traffic.hold()
        if route.why_held and self._pointed_at and not self._held_since:
            log.info("holding clients, since %s", route.why_held)
            self._held_since, self.holds = clock.now(), self.holds + 1
        if primary and self._must_move():
            await traffic.hold()
            await traffic.drop_transactions()
            await pgbouncer.reload(self._configuration, primary.place)
            self._pointed_at = primary
        elif pgbouncer.configuration != self._configuration:
            await pgbouncer.reload(self._configuration, pgbouncer.primary)
        if not route.why_held and not self._must_move():
            self._reported = None
            await traffic.release()
            self._note_release()
        elif (view := route.hold_to_report) and traffic.is_drained and self._reported != (view.session, view.hold):
            self._reported = view.session, view.hold
            self._tasks.start(self._report_drained(view))

    def _must_move(self) -> bool:
        wanted, pointed_at = self._route.primary, self._pointed_at
        return wanted is not None and not is_same_run(wanted.view, pointed_at.view if pointed_at else None)

    def _note_release(self) -> None:
        if self._held_since:
            log.info("clients go on, after %.2fs", clock.now() - self._held_since)
            self._held_seconds, self._held_since = self.held_seconds, None

    async def _report_drained(self, view: MemberView) -> None:
        try:
            await self._members.report_drained(view)
        except OperationalError:
            await asyncio.sleep(_REPORT_AGAIN_SECONDS)
            self._reported = None
            self._wake()

    async def _drain(self, pgbouncer: PgBouncer, traffic: Traffic) -> None:
        assert self._stop_at is not None
        with suppress(ConsoleError, TimeoutError):
            async with asyncio.timeout(self._stop_at - clock.now()):
                await traffic.turn_clients_away()
                while not traffic.is_drained:
                    self._woken.clear()
                    if self._must_move():
                        await traffic.drop_transactions()
                    else:
                        await wait_for_event(self._woken, _LOOK_SECONDS)
            await pgbouncer.stop()
            return
        log.warning("transactions that are still open after PGPOD_STOP_TIMEOUT are cut off")
