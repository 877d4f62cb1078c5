"""The archive's interface to the rest of the agent, and the owner of its background tasks."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn

from agent.archive.backup.schedule import BackupScheduler
from agent.archive.backup.taker import BackupTaker
from agent.archive.status import ArchiveStatusBuilder
from agent.archive.storage.catalog_cache import CatalogCache
from agent.archive.storage.ownership import Adoption, NotOwner, Ownership
from agent.archive.storage.source import open_source
from agent.archive.storage.threads import LimitedThreads
from agent.archive.view import ArchiveFigures, ArchiveView
from agent.archive.wal.backlog import Backlog
from agent.archive.wal.command_fifo import Answer, CommandFifo
from agent.archive.wal.destinations import BuiltInArchive, Destination, OutsideTool
from agent.archive.wal.fetch import Fetcher
from agent.archive.wal.push import Pusher, PushStats
from agent.archive.wal.standby_retention import StandbyWalRetention, StoredArchiveState
from agent.postgres.control_file import read_control_file
from agent.postgres.layout import Layout
from agent.postgres.programs import Programs
from agent.postgres.session import SqlSession, settings_databases
from agent.postgres.timelines import History, history_name
from agent.settings.model import Settings
from agent.settings.retention import is_suspiciously_short
from agent.system.children import Children
from agent.system.files import Record
from agent.system.waiting import Notifier, PeriodicTask, finish_in_thread
from agent.wire.archive import ArchiveStatus, BackupsReply
from agent.wire.errors import Code, OperationalError, Refusal
from agent.wire.warnings import StatusWarning

if TYPE_CHECKING:
    from agent.archive.follow import ArchiveSource

__all__ = ["Archive", "ArchiveFigures", "ArchiveView"]
log = logging.getLogger(__name__)

# A stopped member waits this long before it archives, since it may be about to learn that its last WAL has diverged.
_WAIT_WHILE_DOWN_SECONDS = 5
_RETRY_SECONDS = 3
_STATUS_LISTING_WAIT_SECONDS = 0.3
_IDLE_INTERVAL_SECONDS = 3600
# A bucket has no rename, so setting an archive aside copies it.
_ADOPTION_SECONDS = 86400
_NO_BUILT_IN = "base backups need the built-in archive; set PGPOD_ARCHIVE to a directory or an s3:// URL"


class Archive:
    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        programs: Programs,
        children: Children,
        view: Callable[[], ArchiveView],
        changed: Notifier,
        followed: "ArchiveSource | None" = None,
    ) -> None:
        """Makes no call and changes nothing on disk."""
        self.parameters_changed = Notifier()
        self._settings = settings
        self._layout = layout
        self._view = view
        self._backlog = Backlog(layout)
        self._push_stats = PushStats()
        self._stored_state = cache(lambda: Record(layout.state / "archive.json", StoredArchiveState(), layout.account))
        self._ownership = ownership = Ownership(settings, layout)
        self._owner_threads = LimitedThreads(2)
        self._catalog_cache = self._scheduler = None
        destination: Destination
        if settings.archive:
            self._catalog_cache = CatalogCache(settings.archive, layout.account, view)
            taker = BackupTaker(settings, layout, programs)
            self._scheduler = BackupScheduler(settings, taker, self._catalog_cache, ownership, view, self._is_archiving)
            destination = BuiltInArchive(self._catalog_cache, ownership, view, settings.archive_command_timeout)
        else:
            destination = OutsideTool(settings, layout, children, view)
        self._pusher = Pusher(destination, layout, self._backlog, self._push_stats, view)
        has_own = bool(settings.archive or settings.restore_command)
        self._can_fetch_wal = has_own or followed is not None
        self._fetcher = Fetcher(destination, layout, self._backlog, view, changed, followed, has_own_archive=has_own)
        session = SqlSession(
            layout.run, settings.pgport, settings.postgres_user, other_databases=settings_databases(settings)
        )
        self._standby_retention = StandbyWalRetention(
            layout,
            session,
            self._backlog,
            self._stored_state,
            view,
            archives=settings.archives,
            push_ready=partial(self._drain_now, with_ready=True),
        )
        description = destination.description if settings.archives else None
        self._status_builder = ArchiveStatusBuilder(
            description, layout, self._backlog, self._push_stats, self._catalog_cache, self._scheduler, ownership, view
        )
        self._push_fifo = CommandFifo(layout.run, "push", layout.account, Answer.NO)
        self._fetch_fifo = CommandFifo(layout.run, "fetch", layout.account, Answer.NO)
        self._draining = PeriodicTask("archive backlog", self._drain, _IDLE_INTERVAL_SECONDS, longest_retry=5)
        self._listing = PeriodicTask("archive listing", self._list_archive, _IDLE_INTERVAL_SECONDS, longest_retry=60)
        self._backing_up = PeriodicTask("base backup", self._back_up, _IDLE_INTERVAL_SECONDS, longest_retry=30)
        retrying = PeriodicTask("archive retry", self._retry, _IDLE_INTERVAL_SECONDS)
        retaining = PeriodicTask("archive slot", self._retain_standby_wal, _IDLE_INTERVAL_SECONDS)
        self._checking_owner = PeriodicTask(
            "archive owner", self._check_owner, _IDLE_INTERVAL_SECONDS, longest_retry=60
        )
        self._periodic_tasks = [
            self._draining,
            self._listing,
            self._backing_up,
            self._checking_owner,
            retrying,
            retaining,
        ]
        self._pusher.on_failure = retrying.wake
        self._drain_lock = asyncio.Lock()
        self._listed = Notifier()
        self._is_running = False
        self._is_being_replaced = False
        self._role: tuple[object, ...] = ()
        self._role_since = time.monotonic()
        changed.listen(self._on_change)

    def prepare(self) -> None:
        self._push_stats.last_archived = self._stored_state().value.last_archived
        self._fetcher.reset()
        if self._settings.archives:
            self._push_fifo.open()
        if self._can_fetch_wal:
            self._fetch_fifo.open()

    def apply_settings(self, settings: Settings) -> None:
        """Takes the backup interval and the retention of settings that were read again."""
        if self._scheduler:
            self._scheduler.settings = settings
            self._backing_up.wake()

    def backup_settings(self) -> dict[str, object]:
        """Returns the backup settings in force, so that a reload can tell what changed."""
        settings = self._scheduler.settings if self._scheduler else self._settings
        retention = settings.backup_retention
        return {
            "backup_interval": settings.backup_interval,
            "backup_retention": (retention, is_suspiciously_short(retention)),
        }

    def parameters(self) -> dict[str, str]:
        parameters: dict[str, str] = {}
        if self._settings.archives:
            # pgBackRest takes no backup unless it finds its name in archive_command.
            remark = " # runs pgbackrest" if "pgbackrest" in (self._settings.archive_command or "") else ""
            parameters |= {"archive_mode": "on", "archive_command": self._push_fifo.command + remark}
        if self._can_fetch_wal:
            parameters["restore_command"] = self._fetch_fifo.command
        if self._backlog.spooled():
            parameters["wal_recycle"] = "off"
        return parameters

    async def run(self) -> NoReturn:
        work: list[Coroutine[Any, Any, NoReturn]] = [task.run() for task in self._periodic_tasks]
        if self._settings.archives:
            work.append(self._push_fifo.serve(self._pusher.on_request))
        if self._can_fetch_wal:
            work.append(self._fetch_fifo.serve(self._fetcher.on_request))
        self._ownership.on_emptied = partial(asyncio.get_running_loop().call_soon_threadsafe, self._on_emptied)
        self._is_running = True
        self._role_since = time.monotonic()
        try:
            async with asyncio.TaskGroup() as tasks:
                for coroutine in work:
                    tasks.create_task(coroutine)
        finally:
            self._is_running = False
            for part in (self._scheduler, self._pusher, self._fetcher):
                if part:
                    await part.close()
        raise AssertionError("the archive's tasks never end")

    def _on_change(self) -> None:
        view = self._view()
        role = (view.system_id, view.is_primary, view.is_following, view.history, view.leads_standby)
        if role != self._role:
            self._role, self._role_since = role, time.monotonic()
            self._is_being_replaced &= not (view.is_primary or view.is_following)
            self._status_builder.forget()
            if self._scheduler:
                self._scheduler.on_role_change()
            for task in self._periodic_tasks:
                task.wake()

    def _on_emptied(self) -> None:
        if self._scheduler:
            self._scheduler.note_emptied_archive()
        self._listing.wake()
        self._backing_up.wake()

    async def _retry(self) -> float | None:
        if not (self._view().is_primary and self._push_stats.failing):
            return None
        if (wait := self._push_stats.last_attempt_at + _RETRY_SECONDS - time.time()) > 0:
            return min(wait, _RETRY_SECONDS)
        with suppress(OperationalError, OSError):
            if await self._pusher.retry():
                await self._standby_retention.wake_archiver()
        return _RETRY_SECONDS

    async def _retain_standby_wal(self) -> float | None:
        self._fetcher.reset_if_idle()
        return await self._standby_retention.run_once() or (
            30 if self._can_fetch_wal and self._view().is_following else None
        )

    async def _back_up(self) -> float | None:
        return await self._scheduler.run_once() if self._scheduler else None

    def _is_archiving(self) -> bool:
        return self._status_builder.why_not_archiving() is None

    async def _check_owner(self) -> float | None:
        """Checks who owns the archive, so that the status shows a conflict before there is any WAL to push."""
        view, catalog_cache = self._view(), self._catalog_cache
        if not (catalog_cache and view.system_id and (view.is_in_charge or self._ownership.problem)):
            return None
        with suppress(NotOwner):
            await self._owner_threads.run(
                lambda: self._ownership.check(catalog_cache.repository(view.system_id), claim=view.is_in_charge),
                self._settings.archive_command_timeout,
            )
        self._status_builder.forget()
        return _RETRY_SECONDS if self._ownership.problem else None

    async def _list_archive(self) -> float | None:
        if not self._catalog_cache or not self._view().system_id:
            return None
        # Listing waits for a second, so that it does not compete with a role change for CPU.
        if (wait := self._role_since + 1 - time.monotonic()) > 0:
            return wait
        self._checking_owner.wake()
        catalog = await self._catalog_cache.fresh(or_recent=True)
        self._status_builder.forget()
        self._listed.notify()
        if not catalog.reaches_the_end():
            self._backing_up.wake()
        missing = list(islice(catalog.missing_names(), 10_000))
        # A restore needs the current timeline's history file, which a new archive does not have yet.
        if catalog.history.forks and catalog.history.timeline not in catalog.histories:
            missing.append(history_name(catalog.history.timeline))
        if missing and not self._ownership.problem:
            self._backing_up.wake()
            if catalog.history == self._view().history:
                await self._standby_retention.archive_if_present(missing)
        return None

    async def _drain(self) -> float | None:
        view = self._view()
        is_down = not (view.is_primary or view.is_following)
        if not self._settings.archives or not (self._backlog.spooled() or (is_down and self._backlog.ready())):
            return None
        delay = _WAIT_WHILE_DOWN_SECONDS if is_down or view.history is None else 0.5
        if (wait := self._role_since + delay - time.monotonic()) > 0:
            return wait
        await self._drain_now(with_ready=is_down)
        return None

    async def _drain_now(self, *, with_ready: bool) -> None:
        async with self._drain_lock:
            history, spool_error = await self._newest_history(), None
            if self._backlog.spooled():
                try:
                    await self._pusher.drain_spool(history)
                except (OperationalError, OSError) as error:
                    spool_error = error
                self.parameters_changed.notify()
            if with_ready and not self._is_being_replaced:
                await self._pusher.drain_ready(history)
            if spool_error:
                raise spool_error

    async def _newest_history(self) -> History | None:
        view = self._view()
        if self._catalog_cache and view.system_id and not view.is_primary and not (view.is_following and view.history):
            with suppress(OperationalError):
                return (await self._catalog_cache.fresh()).history
        return view.history

    async def spool_unarchived_wal(self, *, copy: bool = False) -> None:
        """Saves unarchived WAL in the spool.

        Call it with PostgreSQL down, before it starts as a standby. Pass `copy` before a rewind or a new clone, which
        would overwrite hard-linked files.
        """
        self._is_being_replaced = copy
        self._pusher.forget()
        self._fetcher.reset()
        control, history = read_control_file(self._layout.pgdata), self._view().history
        if self._settings.archives and control and self._backlog.ready() and not self._view().has_stray_wal:
            await finish_in_thread(lambda: self._backlog.spool_ready_files(control, history))
        if self._backlog.spooled():
            self.parameters_changed.notify()
            self._draining.wake()
            if copy:
                await finish_in_thread(self._backlog.unshare)

    async def finish(self, seconds: float) -> None:
        """Pushes as much WAL as it can in that time. The rest stays on the volume until the next start."""
        view = self._view()
        with_ready = not (view.is_primary or view.is_following)
        if self._is_running and self._settings.archives and (self._backlog.spooled() or self._backlog.ready()):
            with suppress(OperationalError, OSError):
                async with asyncio.timeout(seconds):
                    await self._drain_now(with_ready=with_ready)
        if self._push_stats.archived:
            stored_state = self._stored_state()
            last = {"last_archived": self._push_stats.last_archived, "last_archived_to": self._settings.archive}
            stored_state.save(stored_state.value.model_copy(update=last))
            with suppress(OperationalError):
                await stored_state.flush(1)

    @property
    def last_archived_wal(self) -> str | None:
        return self._push_stats.last_archived[0] if self._push_stats.last_archived else None

    def status(self) -> ArchiveStatus:
        """Reads only memory and local files."""
        return self._status_builder.status()

    async def fresh_status(self) -> ArchiveStatus:
        """Refreshes a stale listing first, if that is quick.

        Without such requests the archive is listed once an hour.
        """
        if self._renew_listing():
            await self._listed.until(lambda: not self._renew_listing(), _STATUS_LISTING_WAIT_SECONDS)
        return self._status_builder.status()

    def _renew_listing(self) -> bool:
        is_due = bool(
            self._is_running and self._catalog_cache and self._catalog_cache.is_stale and not self._listing.error
        )
        if is_due:
            self._listing.wake()
        return is_due and bool(self._view().system_id)

    def figures(self) -> ArchiveFigures:
        self._renew_listing()
        return self._status_builder.figures(self._fetcher.fetched)

    @property
    def progress(self) -> float | None:
        return self._scheduler.progress if self._scheduler else None

    def check_backup_allowed(self) -> None:
        if not self._scheduler:
            raise Refusal(Code.NO_ARCHIVE, _NO_BUILT_IN)
        if not self._view().is_in_charge:
            raise Refusal(Code.NOT_READY, "only a running primary takes backups; ask the one that GET /cluster names")
        if cause := self._status_builder.why_not_archiving():
            raise Refusal(Code.NOT_READY, f"a backup needs its WAL archived, so mend the archive first: {cause}")

    async def take_backup(self, on_progress: Callable[[float], None]) -> dict[str, Any]:
        self.check_backup_allowed()
        assert self._scheduler
        try:
            return (await self._scheduler.take(on_progress)).model_dump(mode="json")
        finally:
            self._status_builder.forget()

    def check_adoption_allowed(self) -> None:
        view = self._view()
        if not self._catalog_cache:
            raise Refusal(Code.NO_ARCHIVE, "only the built-in archive has an owner, and PGPOD_ARCHIVE is not set")
        if not self._is_running or not (view.is_in_charge or (self._settings.restore_from and not view.system_id)):
            raise Refusal(
                Code.NOT_READY,
                "only a running primary, or an empty member that is to restore, adopts an archive; "
                "ask the one that GET /cluster names",
            )

    async def take_ownership(self) -> dict[str, Any]:
        self.check_adoption_allowed()
        catalog_cache, system_id, source = self._catalog_cache, self._view().system_id, self._settings.restore_from
        assert catalog_cache
        assert self._scheduler

        def adopt() -> Adoption:
            if source and not system_id:
                return self._ownership.adopt_for_restore(catalog_cache.repository(open_source(source).system_id))
            stored_state = self._stored_state().value
            last = stored_state.last_archived if stored_state.last_archived_to == self._settings.archive else None
            return self._ownership.adopt(catalog_cache.repository(system_id), last[0] if last else None)

        adoption = await self._owner_threads.run(adopt, _ADOPTION_SECONDS)
        if adoption.has_changed:
            kept = f"; what it held is now in {adoption.set_aside}" if adoption.set_aside else ""
            log.warning("this cluster has adopted the archive %s%s", catalog_cache.url, kept)
            self._push_stats.last_error = self._scheduler.last_error = None
            if system_id:
                await catalog_cache.fresh()
                self._scheduler.request_backup()
        self._status_builder.forget()
        for task in self._periodic_tasks:
            task.wake()
        former = adoption.former.cluster if adoption.former else None
        return {"adopted": adoption.has_changed, "formerOwner": former, "setAside": adoption.set_aside}

    def warnings(self) -> list[StatusWarning]:
        return [*self._status_builder.warnings(), *(self._scheduler.warnings() if self._scheduler else ())]

    async def backups(self) -> BackupsReply:
        """Lists the backups. If the archive cannot be listed, the reply has the error and the last known list."""
        if not self._catalog_cache:
            return BackupsReply(problems=[_NO_BUILT_IN])
        if not self._is_running or not self._view().system_id:
            return self._status_builder.backups("this member has not looked at the archive yet")
        try:
            async with asyncio.timeout(5):
                if (await self._catalog_cache.fresh(or_recent=True)).holes():
                    self._listing.wake()
        except (OperationalError, TimeoutError) as error:
            return self._status_builder.backups(str(error) or "the archive was not listed within 5s")
        return self._status_builder.backups(None)
