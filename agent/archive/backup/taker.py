"""Takes one base backup: the server's tar streams, through zstd, straight into the store."""

import asyncio
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from psycopg.conninfo import make_conninfo

from agent.archive.backup.stream import BASE, BackupStream, linked_configuration
from agent.archive.storage.repository import LINKED, Repository
from agent.archive.storage.store import OUTAGE_SECONDS
from agent.archive.storage.threads import LimitedThreads
from agent.archive.view import ArchiveView
from agent.postgres import tablespaces
from agent.postgres.layout import Layout
from agent.postgres.programs import Programs
from agent.postgres.session import SqlSession, settings_databases
from agent.settings.model import Settings
from agent.system.waiting import poll
from agent.wire.archive import Backup, StoredTablespace, StoredTar
from agent.wire.base import rfc3339
from agent.wire.errors import OperationalError

# No member can have this name, so the backup never counts as a synchronous replica.
_APPLICATION = "pgpod backup"
_TERMINATE_WAL_SENDER = (
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = %s AND usename = user"
)
_CHECKPOINT_SECONDS = 1800


class BackupTaker:
    def __init__(self, settings: Settings, layout: Layout, programs: Programs) -> None:
        self._settings = settings
        self._layout = layout
        self._programs = programs
        self._session = SqlSession(
            layout.run, settings.pgport, settings.postgres_user, other_databases=settings_databases(settings)
        )
        self._threads = LimitedThreads(4)

    async def take(self, repository: Repository, view: ArchiveView, on_progress: Callable[[float], None]) -> Backup:
        started = time.time()
        backup_id = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(started))}-{secrets.token_hex(3)}"
        timeout = self._settings.archive_command_timeout + (OUTAGE_SECONDS if repository.store.is_remote else 0)
        retrying = repository.with_long_retries()
        try:
            stream, stored = await self._copy(retrying, backup_id, timeout, on_progress)
            # A standby cannot end a segment.
            finished = time.time() if view.leads_standby else await self._archive_up_to_now(timeout)
        except OperationalError:
            await self._clean_up_failed_backup(repository, backup_id)
            raise
        finally:
            self._session.close()
        backup = Backup(
            id=backup_id,
            member=self._settings.name,
            postgres_version=self._programs.version,
            timeline=stream.timeline,
            start_lsn=stream.start_lsn,
            end_lsn=stream.end_lsn,
            start_time=rfc3339(started),
            end_time=rfc3339(finished),
            segment_size=view.segment_size,
            is_from_standby=view.leads_standby,
            tablespaces=tuple(
                StoredTablespace(oid=int(name), location=part.location, **dict(stored[name]))
                for name, part in stream.parts.items()
                if name != BASE
            ),
            linked_files=stored.get(LINKED),
            **dict(stored[BASE]),
        )
        await self._threads.run(lambda: retrying.complete_backup(backup), timeout)
        return backup

    async def _archive_up_to_now(self, timeout: float) -> float:
        """Switches WAL and waits until it is archived.

        Returns a time after the backup's end that is safe to restore to.
        """
        moment = time.time()
        [row] = await self._session.query("SELECT pg_walfile_name(pg_switch_wal() - 1) AS name", timeout=60)

        async def is_archived() -> bool:
            return not (self._layout.wal / f"archive_status/{row['name']}.ready").exists()

        if not await poll(is_archived, timeout):
            raise OperationalError(f"{row['name']}, the backup's last segment, was not archived in time")
        return moment

    async def _copy(
        self, repository: Repository, backup_id: str, timeout: float, on_progress: Callable[[float], None]
    ) -> tuple[BackupStream, dict[str, StoredTar]]:
        layout, settings, cancelled = self._layout, self._settings, threading.Event()
        # A physical replication connection needs no database, and takes no setting from a role.
        conninfo = make_conninfo(
            host=str(layout.run),
            port=settings.pgport,
            user=settings.postgres_user,
            replication="true",
            application_name=_APPLICATION,
            options="-c client_min_messages=warning",
        )
        stream = BackupStream(conninfo, layout.state, cancelled)

        def store() -> dict[str, StoredTar]:
            with closing(stream):
                tablespaces.check_present(layout.pgdata, "the backup would be incomplete")
                stored = {
                    part.name: repository.put_tar(backup_id, part.name, tar, part.expected_bytes)
                    for part, tar in stream.tars()
                }
            tablespaces.check_present(layout.pgdata, "the backup would be incomplete")
            if linked := list(linked_configuration(layout.pgdata)):
                stored[LINKED] = repository.put_tar(backup_id, LINKED, linked, 0)
            return stored

        upload = asyncio.create_task(self._threads.run(store, None))
        try:
            seen, since = 0, time.monotonic()
            while not (await asyncio.wait([upload], timeout=0.25))[0]:
                if stream.received_bytes != seen:
                    seen, since = stream.received_bytes, time.monotonic()
                    on_progress(min(seen / sum(part.expected_bytes for part in stream.parts.values()), 0.99))
                limit = timeout + (0 if seen else _CHECKPOINT_SECONDS)
                if time.monotonic() - since > limit:
                    raise OperationalError(
                        f"the backup stood still for {limit:g}s: the archive takes neither it nor its WAL"
                    )
            return stream, upload.result()
        finally:
            cancelled.set()
            upload.cancel()
            await asyncio.gather(upload, return_exceptions=True)

    async def _clean_up_failed_backup(self, repository: Repository, backup_id: str) -> None:
        # A WAL sender that waits for the archiver does not notice that its client is gone, and keeps using one of
        # max_wal_senders.
        with suppress(OperationalError):
            await self._session.query(_TERMINATE_WAL_SENDER, [_APPLICATION])
        with suppress(OperationalError):
            await self._threads.run(lambda: repository.delete_backup(backup_id), 5)
