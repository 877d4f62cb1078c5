"""Pushes WAL to the archive: on PostgreSQL's request, ahead of its requests, and from the spool."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from agent.archive.storage.compression import CorruptFile
from agent.archive.storage.repository import ConflictingFile, InvalidSegment
from agent.archive.view import ArchiveView
from agent.archive.wal.backlog import Backlog
from agent.archive.wal.command_fifo import Answer
from agent.archive.wal.destinations import Destination
from agent.archive.wal.files import is_abandoned, is_history, is_segment
from agent.postgres.control_file import read_control_file
from agent.postgres.layout import Layout
from agent.postgres.timelines import History
from agent.system.log import redact
from agent.system.waiting import TaskOwner, explain, finish_in_thread
from agent.wire.errors import OperationalError

log = logging.getLogger(__name__)


class PushStats:
    """Counts successful and failed pushes, and remembers the latest of each."""

    def __init__(self) -> None:
        self.archived = self.failed = 0
        self.last_archived: tuple[str, float] | None = None
        self.last_failed: tuple[str, float] | None = None
        self.last_error: str | None = None
        self.failing: dict[str, str] = {}
        """Files whose latest attempt failed, with the cause. The one that was tried last comes last."""
        self.last_attempt_at = time.time()

    def keep_only(self, pending: frozenset[str]) -> None:
        self.failing = {name: cause for name, cause in self.failing.items() if name in pending}

    def record_success(self, name: str) -> None:
        if self.failing.keys() == {name}:
            log.info("archiving works again")
        self.archived += 1
        self.last_attempt_at = time.time()
        self.last_archived = name, self.last_attempt_at
        self.failing.pop(name, None)

    def record_failure(self, name: str, error: Exception) -> None:
        message = redact(explain(error, log))
        if self.failing.pop(name, None) is None:
            log.warning("cannot archive %s: %s", name, message)
        self.failed += 1
        self.last_attempt_at = time.time()
        self.last_failed, self.last_error = (name, self.last_attempt_at), message
        self.failing[name] = message


class Pusher:
    def __init__(
        self,
        destination: Destination,
        layout: Layout,
        backlog: Backlog,
        push_stats: PushStats,
        view: Callable[[], ArchiveView],
    ) -> None:
        self.on_failure: Callable[[], None] = lambda: None
        self._destination = destination
        self._layout = layout
        self._backlog = backlog
        self._push_stats = push_stats
        self._view = view
        self._tasks = TaskOwner()
        self._started: dict[str, asyncio.Task[None]] = {}
        """Pushes of files in pg_wal that PostgreSQL has not yet been told about."""
        self._upcoming: deque[str] = deque()
        self._may_push_ahead = False

    def forget(self) -> None:
        """Cancels all pushes when PostgreSQL is down, since the same names may hold other WAL when it is back."""
        for task in self._started.values():
            task.cancel()
        self._started.clear()
        self._upcoming.clear()
        self._may_push_ahead = False

    async def close(self) -> None:
        await self._tasks.close()

    async def on_request(self, name: str, _local_name: str) -> Answer:
        try:
            task = self._start(name)
            # Pushing ahead starts only after a success. If a file conflicts with the archive, the later ones come from
            # another copy of the cluster and must not be stored.
            if self._may_push_ahead and not is_history(name):
                self._push_ahead(name)
            await asyncio.shield(task)
        except Exception as error:
            self._started.pop(name, None)
            self._may_push_ahead = False
            self._push_stats.record_failure(name, error)
            self.on_failure()
            raise
        self._started.pop(name, None)
        self._may_push_ahead |= is_segment(name)
        self._push_stats.record_success(name)
        return Answer.DONE

    async def retry(self) -> bool:
        """Retries a failed file in pg_wal, for which PostgreSQL would wait a minute.

        Returns whether one was archived.
        """
        name = next((name for name in self._backlog.ready() if name in self._push_stats.failing), None)
        if name:
            try:
                await asyncio.shield(self._start(name))
            except (OperationalError, OSError) as error:
                self._push_stats.record_failure(name, error)
                raise
        return name is not None

    def _start(self, name: str) -> "asyncio.Task[None]":
        task = self._started.get(name)
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            task = self._started[name] = self._tasks.start(self._push(self._layout.wal / name, self._system_id()))
        return task

    def _system_id(self) -> str:
        control = read_control_file(self._layout.pgdata)
        if control is None:
            raise OperationalError(f"{self._layout.pgdata}/global/pg_control cannot be read")
        return control.system_id

    def _push_ahead(self, asked: str) -> None:
        most = 2 * self._destination.parallel - 1
        if most == 1:
            return
        if not self._upcoming:
            ready = self._backlog.ready()
            if any(map(is_history, ready)):
                return
            for name in self._started.keys() - {asked, *ready}:
                self._started.pop(name).cancel()
            self._upcoming.extend(name for name in ready if is_segment(name) and name not in self._started)
        while self._upcoming and len(self._started) < most:
            if (name := self._upcoming.popleft()) > asked:
                self._start(name)

    async def _push(self, path: Path, system_id: str) -> None:
        if path.parent == self._layout.wal and self._view().has_stray_wal:
            raise OperationalError("this data took writes apart from the cluster, so its WAL is not archived")
        try:
            await self._destination.push(path, system_id, self._backlog.origin_of(path))
        except (ConflictingFile, InvalidSegment) as error:
            view = self._view()
            # Two members that were promoted within one segment each leave a .partial file. Skipping this one is safe,
            # since its WAL is also in the new timeline's first segment.
            if isinstance(error, ConflictingFile) and path.name.endswith(".partial"):
                log.warning("the archive keeps another member's %s", path.name)
            # PostgreSQL also archives what it received as a standby on a timeline that it then abandoned.
            elif (
                path.parent == self._layout.wal
                and is_segment(path.name)
                and view.history
                and is_abandoned(path.name, view.history, view.segment_size)
            ):
                log.info("%s is not archived, since timeline %d left it behind", path.name, view.history.timeline)
            else:
                raise

    async def drain_spool(self, history: History | None) -> None:
        view = self._view()

        async def push(path: Path) -> None:
            system_id = path.parent.name
            try:
                if history and system_id == view.system_id and is_abandoned(path.name, history, view.segment_size):
                    raise InvalidSegment(f"timeline {history.timeline} forked off before its end")
                await self._push(path, system_id)
            except InvalidSegment as error:
                why = str(error)
                await finish_in_thread(lambda: self._backlog.set_aside(path, why))
            else:
                self._push_stats.record_success(path.name)
                await finish_in_thread(lambda: self._backlog.release(path))

        # Failed files go last, in rotation, so that no file can block the others.
        retry_order = {name: number for number, name in enumerate(self._push_stats.failing, 1)}
        paths = sorted(self._backlog.spooled(), key=lambda path: retry_order.get(path.name, 0))
        await self._in_batches(paths, push, in_order=False)

    async def drain_ready(self, history: History | None) -> None:
        """Archives `.ready` files while PostgreSQL has no archiver: it leads a standby cluster, or it is down, perhaps
        because this backlog filled its disk."""
        size = self._view().segment_size

        async def push(path: Path) -> None:
            view = self._view()
            if view.leads_standby or not (view.is_primary or view.is_following):
                with suppress(FileNotFoundError):
                    await self._push(path, self._system_id())
                    self._push_stats.record_success(path.name)
                await finish_in_thread(lambda: self._backlog.mark_done(path.name))

        names = (name for name in self._backlog.ready() if not (history and is_abandoned(name, history, size)))
        await self._in_batches([self._layout.wal / name for name in names], push, in_order=True)

    async def _in_batches(self, paths: list[Path], push: Callable[[Path], Awaitable[None]], *, in_order: bool) -> None:
        """Raises the first error. Unless `in_order`, it goes on until a failure suggests that the store is down."""
        rest, errors = deque(paths), []
        while rest:
            alone = is_history(rest[0].name) or rest[0].name in self._push_stats.failing
            batch = [rest.popleft() for _ in range(min(len(rest), 1 if alone else self._destination.parallel))]
            results = await asyncio.gather(*map(push, batch), return_exceptions=True)
            for path, result in zip(batch, results, strict=True):
                if isinstance(result, Exception):
                    self._push_stats.record_failure(path.name, result)
                    errors.append(result)
            is_store_down = all(result and not isinstance(result, ConflictingFile | CorruptFile) for result in results)
            if errors and (in_order or is_store_down):
                break
        if errors:
            raise errors[0]
